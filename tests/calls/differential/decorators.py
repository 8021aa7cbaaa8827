import contextlib
import functools

from chosen import Pool


def counted(function):
    calls = []

    @functools.wraps(function)
    def wrapper(*arguments):
        calls.append(arguments)
        return len(calls), function(*arguments)

    return wrapper


@functools.singledispatch
def describe(value):
    return "thing"


@describe.register
def _(value: list):
    return [describe(each) for each in value]


@contextlib.contextmanager
def bracket():
    yield "["


@counted
def work(value):
    with bracket() as opening:
        return opening, describe(value)


with Pool(1) as pool:
    print(list(pool.map(work, [1, [1, [2]]])))
