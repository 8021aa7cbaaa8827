import array
import collections
import datetime
import fractions
import pathlib
import re

from chosen import call


def same(value):
    return value


loop = []
loop.append(loop)
values = [
    collections.defaultdict(list, a=[1]),
    collections.deque([1], 2),
    array.array("i", [1]),
    bytearray(100_000),
    datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
    fractions.Fraction(1, 3),
    pathlib.Path("a"),
    re.compile("a+"),
    "\udc80",
    range(3),
]
back, looped = call(same, (values, loop))
print(back == values, looped[0] is looped, call(same, float("nan")), call(same, same) is same)
