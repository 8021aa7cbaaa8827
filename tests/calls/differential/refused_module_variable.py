from chosen import call
from project import config


def work():
    return "none" if config.DATA is None else next(config.DATA)


config.DATA = (number for number in range(3))
print(call(work))
