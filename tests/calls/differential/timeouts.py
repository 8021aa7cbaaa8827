import concurrent.futures
import os
import time

from chosen import Pool


def wait(_):
    while not os.path.exists("go"):
        time.sleep(0.01)
    return "done"


with Pool(2) as pool:
    future = pool.submit(wait, 0)
    attempts = (
        lambda: future.result(0.01),
        lambda: next(pool.map(wait, [0], timeout=0.01)),
        lambda: next(concurrent.futures.as_completed([future], 0.01)),
    )
    for attempt in attempts:
        try:
            attempt()
        except TimeoutError:
            print("timed out")
    open("go", "w").close()
    print(future.result())
