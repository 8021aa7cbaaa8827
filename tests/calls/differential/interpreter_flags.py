import sys

from chosen import call
from project import config


def work():
    try:
        str(b"bytes")
    except BytesWarning:
        return eval("__debug__"), sys.flags.optimize, config.describe.__doc__, sys.flags.utf8_mode


print(call(work))
