import os
import time

from chosen import Pool


def bucket(name):
    open(name, "w").close()
    while not (os.path.exists("a") and os.path.exists("b")):  # so that two processes take part
        time.sleep(0.01)
    return hash("key")


with Pool(2) as pool:
    print(len(set(pool.map(bucket, "ab"))))
