import logging
import pathlib

from chosen import call
from project import logged

logging.basicConfig(level=logging.INFO, filename="script.log", filemode="w", format="%(message)s")
logging.info("before")


def work():
    logged.work()
    try:
        int("x")
    except ValueError:
        logging.exception("caught")


call(work)
lines = pathlib.Path("script.log").read_text().splitlines()
print(lines[:4], lines[-1], pathlib.Path("module.log").read_text())
