import logging
import sys

from chosen import Pool

logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(levelname)s %(name)s %(funcName)s %(message)s")
logging.getLogger("noisy").setLevel(logging.ERROR)


def work(number):
    logging.info("item %d", number)
    logging.debug("hidden")
    logging.getLogger("noisy").warning("hidden")
    if number:
        logging.getLogger("noisy.child").error("about to fail")
        raise ValueError


with Pool(1) as pool:
    pool.map(work, [0])
with Pool(1) as pool:
    pool.submit(work, 1)
