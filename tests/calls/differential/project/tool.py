from chosen import call

from . import config


def work():
    from .training import epochs

    return __name__, __package__, config.scale(10), epochs()


if __name__ == "__main__":
    print(call(work))
