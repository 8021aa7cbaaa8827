from chosen import call
from project import config


def work():
    from project.config import DATA, HANDLERS

    return len(DATA), [handler(2) for handler in HANDLERS]


def double(number):
    return 2 * number


config.DATA = list(range(200_000))
config.HANDLERS.append(double)
print(call(work))
