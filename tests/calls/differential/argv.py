import sys

from chosen import call
from project import options


def arguments():
    return sys.argv


print(call(options.rate), call(arguments) == sys.argv)
