import builtins
import math
import tempfile

from chosen import call
from project import config


def work():
    return config.describe()[-1], math.golden, tempfile.gettempdir(), builtins.ANSWER


config.scale = lambda number: -number
math.golden = 1.618
tempfile.tempdir = "/var/tmp"
builtins.ANSWER = 42
print(call(work))
