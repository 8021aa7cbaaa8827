import sys

from chosen import Pool

LIMIT = 5


def step_one():
    return 1


def by_globals(name):
    return globals()[f"step_{name}"](), globals().get("LIMIT")


def by_module(name):
    return getattr(sys.modules[__name__], name)


def by_eval(text):
    return eval(text)


for function, argument in ((by_globals, "one"), (by_module, "LIMIT"), (by_eval, "LIMIT + step_one()")):
    with Pool(1) as pool:
        print(pool.submit(function, argument).result())
