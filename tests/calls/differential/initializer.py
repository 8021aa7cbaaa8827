import os

from chosen import Pool

connection = None
state = {}


def start(name):
    global connection, extra
    connection, extra = (letter for letter in name), "extra"  # a generator cannot be pickled
    state["name"] = name
    os.environ["STARTED"] = name
    os.chdir("/usr")


def take(_):
    return next(connection), state["name"], extra, os.environ["STARTED"], os.getcwd()


with Pool(1, None, start, ("abcd",)) as pool:
    print(list(pool.map(take, range(3))), pool.submit(take, 0).result())
