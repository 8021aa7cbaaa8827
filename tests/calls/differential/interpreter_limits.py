import sys

from chosen import call


def depth(number):
    return depth(number - 1) + 1 if number else 0


def work():
    return depth(5000), len(str(10**6000))


sys.setrecursionlimit(10_000)
sys.set_int_max_str_digits(0)
print(call(work))
