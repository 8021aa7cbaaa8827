"""The docstring."""

import inspect
import os

from chosen import call


def work():
    return __name__, os.path.basename(__file__), __doc__, inspect.getsource(work).splitlines()[0], work.__module__


print(call(work))
