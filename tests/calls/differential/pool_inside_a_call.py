import concurrent.futures

from chosen import call

OFFSET = 10


def shift(number):
    return number + OFFSET


def work():
    with concurrent.futures.ProcessPoolExecutor(1) as inner:
        return list(inner.map(shift, range(3)))


print(call(work))
