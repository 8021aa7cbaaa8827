"""The bytes of a call and of its result, as the client and the runner both read them. Runners import little else.

A call is a kind, a function and its pickled arguments. A result is a kind and a pickle, or the name of a blob that
holds one; see `results.py`. Large arguments and contexts stand in a pickle as calls of `stored.load` and
`context_value`.
"""

import functools
import io
import os
import pickle
import struct
import sys
from collections.abc import Callable
from typing import Any

from taskyard.pickling.basics import SCALARS as SCALARS
from taskyard.pickling.basics import Purpose as Purpose
from taskyard.pickling.basics import Rebuilt as Rebuilt
from taskyard.pickling.basics import Reducer as Reducer
from taskyard.pickling.basics import StandIn as StandIn
from taskyard.pickling.basics import own_modules as own_modules
from taskyard.pickling.classes import fill_class as _fill_class  # noqa: F401 - stored pickles of 0.1.0 use this name
from taskyard.pickling.classes import find_or_make as _find_or_make  # noqa: F401 - and this one

LARGE_BYTES = 64 * 1024  # no pickle of this size goes into a message or the database

GLOBAL = b"g"  # a function of the script in a blob, which is unpickled again only after another function
SEEDED = b"s"  # a state for numpy's generator, followed by a call of another kind
KEPT, FRESH, INLINE = b"k", b"f", b"i"  # a function in a blob, unpickled once or for each call; or before the arguments
RETURNED, RAISED, RETURNED_BLOB, RAISED_BLOB = b"v", b"e", b"V", b"E"
NAME_BYTES = 64
SETUP_KEY = ""  # among the contexts that a replica loads, this entry holds its client's setup

# In a runner's file of results, each record: assignment, position, seconds, and bytes of stdout, stderr and value.
RECORD = struct.Struct("<qqdqqq")


blob_folder = ""  # set in a runner
contexts: dict[str, object] = {}


def dumps(value: object, purpose: Purpose = Purpose.COPY, reducer: Reducer | None = None) -> bytes:
    """Pickle a value. `reducer` is asked first about each object that is not of a built-in type."""
    if type(value) in SCALARS:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    file = io.BytesIO()
    pickler_class()(file, purpose, reducer).dump(value)
    return file.getvalue()


@functools.cache
def pickler_class() -> Callable[..., pickle.Pickler]:
    """Import and return the `Pickler` class, on first use."""
    from taskyard.pickling.pickler import Pickler  # it imports cloudpickle, which a scalar does not need

    return Pickler


def load_blob(name: str) -> Any:
    """Unpickle a blob in a runner. Each call loads it anew, so that no call sees what another did to it."""
    with open(os.path.join(blob_folder, name), "rb") as file:
        return pickle.load(file)


def context_value(key: str) -> object:
    """Return the loaded value of a context in a runner. A context's placeholder unpickles as a call of this."""
    if key not in contexts:
        raise RuntimeError("a context is loaded only for the call that it is passed to; pass model(...) to that call")
    return contexts[key]


def dump_error(error: BaseException, text: str, arguments: str = "") -> bytes:
    """Pickle an exception with its traceback `text`, in a form that the client can always read.

    It holds several forms of the exception. If none can be unpickled, its name, message and traceback still can.
    `arguments` describes those of the call.
    """
    import tblib

    kind = type(error)
    forms = []
    for form in (error, (kind, error.args, vars(error)), (kind, (describe(error, named=False),), {})):
        try:
            forms.append(dumps(form, Purpose.RESULT))
        except Exception:
            forms.append(b"")
    frames = tblib.Traceback(error.__traceback__).to_dict() if error.__traceback__ else None
    return pickle.dumps((forms, describe(error), describe(error, named=False), text, frames, arguments))


def describe(error: BaseException, *, named: bool = True) -> str:
    """Return an exception's message, after its type's name if `named`. This works even if its `__str__` fails."""
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be shown)"
    return f"{type(error).__qualname__}: {message}" if named else message


def error_summary(value: bytes) -> str:
    """Return the line that comes before the pickle in a RAISED result. It can be read without unpickling."""
    return value[1:].partition(b"\n")[0].decode(errors="replace")


def traceback_of(value: bytes) -> str:
    """Return the text of the traceback in a RAISED result. This runs none of the user's code."""
    return str(pickle.loads(value.partition(b"\n")[2])[3])


def python_version() -> str:
    """Return this interpreter's version, such as `3.12`."""
    return f"{sys.version_info.major}.{sys.version_info.minor}"
