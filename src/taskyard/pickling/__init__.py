"""The bytes of a call and of its result, as the client and the runner both read them. Runners import little else.

A call is a kind, a function and its pickled arguments. A result is a kind and a pickle, or the name of a blob that
holds one. Large arguments and contexts stand in a pickle as calls of `load_blob` and `context_value`.
"""

import functools
import io
import os
import pickle
import struct
import sys
from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import Any

from taskyard.pickling.classes import fill_class as _fill_class  # noqa: F401 - stored pickles of 0.1.0 use this name
from taskyard.pickling.classes import find_or_make as _find_or_make  # noqa: F401 - and this one

LARGE_BYTES = 64 * 1024  # from this size on, a value is a blob and stays out of the database

GLOBAL = b"g"  # a function of the script in a blob, which is unpickled again only after another function
SEEDED = b"s"  # a state for numpy's generator, followed by a call of another kind
KEPT, FRESH, INLINE = b"k", b"f", b"i"  # a function in a blob, unpickled once or for each call; or before the arguments
RETURNED, RAISED, RETURNED_BLOB, RAISED_BLOB = b"v", b"e", b"V", b"E"
NAME_BYTES = 64
SETUP_KEY = ""  # among the contexts that a replica loads, this entry holds its client's setup

# In a runner's file of results, each record: assignment, position, seconds, and bytes of stdout, stderr and value.
RECORD = struct.Struct("<qqdqqq")

SCALARS = frozenset({int, float, str, bytes, bool, type(None), complex})

blob_folder = ""  # set in a runner
contexts: dict[str, object] = {}

Reducer = Callable[[object], tuple[Any, ...] | None]


class Purpose(Enum):
    """What a pickle is for. That decides how it holds the script's functions and classes."""

    CALL = "call"  # they share the runner's copy of the script's globals
    RESULT = "result"  # a class that the client has sent goes back as its name alone
    COPY = "copy"  # they are complete, and have globals of their own
    NAME = "name"  # as COPY, but it is only hashed, to name a class
    DIGEST = "digest"  # it is only hashed, to tell whether a value has changed


class StandIn:
    """An object whose mere presence in a call changes where the call runs, as a context's does."""


class Rebuilt:
    """Is unpickled as the result of `make(*arguments)`."""

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        self._reduction = make, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduction


def dumps(value: object, purpose: Purpose = Purpose.COPY, reducer: Reducer | None = None) -> bytes:
    """Pickle a value. `reducer` is asked first about each object that is not of a built-in type."""
    if type(value) in SCALARS:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    file = io.BytesIO()
    _pickler()(file, purpose, reducer).dump(value)
    return file.getvalue()


@functools.cache
def _pickler() -> Callable[..., pickle.Pickler]:
    from taskyard.pickling.pickler import Pickler  # it imports cloudpickle, which a scalar does not need

    return Pickler


def load_blob(name: str) -> Any:
    """Anew for each call, so that no call sees what another did to it."""
    with open(os.path.join(blob_folder, name), "rb") as file:
        return pickle.load(file)


def context_value(key: str) -> object:
    if key not in contexts:
        raise RuntimeError("a context is loaded only for the call that it is passed to; pass model(...) to that call")
    return contexts[key]


def dump_error(error: BaseException, text: str) -> bytes:
    """Always readable: the exception may not survive the trip, and then its name, message and traceback do."""
    import tblib

    kind = type(error)
    forms = []
    for form in (error, (kind, error.args, vars(error)), (kind, (describe(error, named=False),), {})):
        try:
            forms.append(dumps(form, Purpose.RESULT))
        except Exception:
            forms.append(b"")
    frames = tblib.Traceback(error.__traceback__).to_dict() if error.__traceback__ else None
    return pickle.dumps((forms, describe(error), describe(error, named=False), text, frames))


def describe(error: BaseException, *, named: bool = True) -> str:
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be shown)"
    return f"{type(error).__qualname__}: {message}" if named else message


def error_summary(value: bytes) -> str:
    """Of a RAISED result: the line before its pickle, which anyone may read."""
    return value[1:].partition(b"\n")[0].decode(errors="replace")


def own_modules() -> dict[str, str]:
    """The files of the user's own modules, by name. Installed packages are left out, since nobody edits them."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {name: path for name, path in files.items() if isinstance(path, str) and not _is_installed(path)}


def users_modules() -> dict[str, str]:
    """Those of `own_modules` that are plain Python source, and that a runner gets by importing them."""
    from taskyard.pickling.pickler import is_sent_by_value

    def is_users(name: str, path: str) -> bool:
        module = sys.modules.get(name)
        is_plain = type(module) is ModuleType and module.__name__ == name and path.endswith(".py")
        return is_plain and name.partition(".")[0] != "taskyard" and not is_sent_by_value(name)

    return {name: path for name, path in own_modules().items() if is_users(name, path)}


def _is_installed(path: str) -> bool:
    in_prefix = path.startswith((sys.prefix + "/lib", sys.base_prefix + "/lib"))
    return in_prefix or "/site-packages/" in path or "/dist-packages/" in path


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"
