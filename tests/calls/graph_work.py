"""What the tests of futures and of resuming call. Runners import this, so it imports little."""

import os

from tests.calls.work import note

LARGE = 2**20


def add(*numbers):
    return sum(numbers)


def same(value):
    return value


def make(size=LARGE, fill=b"x"):
    return fill * size


def spoil(values):
    count = len(values)
    values.clear()
    return count


def total_length(values):
    return sum(map(len, values))


def noted(label, *values):
    note("ran", label)
    return label


def made_where():
    return os.environ["TASKYARD_WORKER"].encode().ljust(LARGE)


def made_and_read_where(value):
    return value.strip().decode(), os.environ["TASKYARD_WORKER"]
