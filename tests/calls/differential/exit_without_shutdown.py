import atexit
import os

from chosen import Pool

atexit.register(lambda: print(sorted(os.listdir("made"))))
os.mkdir("made")
pool = Pool(2)
for name in "abc":
    pool.submit(os.mkdir, f"made/{name}")
