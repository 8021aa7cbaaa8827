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
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

LARGE_BYTES = 64 * 1024  # from this size on, a value is a blob and stays out of the database

KEPT, FRESH, INLINE = b"k", b"f", b"i"  # a function in a blob, unpickled once or for each call; or before the arguments
RETURNED, RAISED, RETURNED_BLOB, RAISED_BLOB = b"v", b"e", b"V", b"E"
NAME_BYTES = 64
RESULT_PREFIX = "0" * 16  # of the random name of a result's blob. Other blobs are named by their SHA-256

# In a runner's file of results, each record: assignment, position, seconds, and bytes of stdout, stderr and value.
RECORD = struct.Struct("<qqdqqq")

SCALARS = frozenset({int, float, str, bytes, bool, type(None), complex})
# By their types' names, what must be the runner's own and no copy. `from random import random` names a method of a
# global generator, and each copy of that would draw the same number.
_PER_PROCESS = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "_Environ": ("os", "environ"),
}

blob_folder = ""  # set in a runner
contexts: dict[str, object] = {}
is_loading_call = False  # true while a runner unpickles a call or a context, and so imports their modules

# Classes and type variables that travel by value. A name stands for one of them in every process that it reaches.
_named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_defined_here: weakref.WeakSet[Any] = weakref.WeakSet()


def dumps(value: object) -> bytes:
    if type(value) in SCALARS:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    file = io.BytesIO()
    _pickler()(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


@functools.cache
def _pickler(*, naming: bool = True) -> type[pickle.Pickler]:
    import pkgutil

    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            if (found := _PER_PROCESS.get(type(value).__name__)) and value is getattr(
                sys.modules.get(found[0]), found[1], None
            ):
                return pkgutil.resolve_name, (":".join(found),)
            if type(value) is types.CodeType and os.path.isfile(value.co_filename):  # a traceback must name the script
                make, parts = self.dispatch_table[types.CodeType](value)
                return make, tuple(value.co_filename if part == "<dynamic-code>" else part for part in parts)
            if type(value) is TypeVar and len(reduced := self.dispatch_table[TypeVar](value)) == 2:
                make, parts = reduced
                if make is not getattr:  # which would import it
                    return _find_or_make, (_name(value) if naming else "", make, (*parts[:-1], None))
            reduced = super().reducer_override(value)
            if issubclass(type(value), type) and reduced is not NotImplemented and len(reduced) == 6:
                make, (*parts, _random_id, extra), state, _, _, fill = reduced
                state[0].pop("__slotnames__", None)  # a cache, which appears once an instance has been pickled
                making = _name(value) if naming else "", make, (*parts, None, extra)
                return _find_or_make, making, (fill, state), None, None, _fill_class
            return reduced

    return Pickler


def _name(value: object) -> str:
    """From its definition, so that each run of a script gives the same name and can share a context that uses it."""
    if (name := _names.get(value)) is None:
        import hashlib

        file = io.BytesIO()
        _pickler(naming=False)(file, pickle.HIGHEST_PROTOCOL).dump(value)
        name = hashlib.sha256(file.getbuffer()).hexdigest()[:32]
        _defined_here.add(value)
        if _named.setdefault(name, value) is not value:  # its twin has that name
            _named[name := os.urandom(16).hex()] = value
        name = _names.setdefault(value, name)
    return name


def _find_or_make(name: str, make: Callable[..., object], parts: tuple[object, ...]) -> object:
    if (found := _named.get(name)) is None:
        found = _named.setdefault(name, make(*parts))
        _names[found] = name
    return found


def _fill_class(kind: type, filling: tuple[Callable[[type, object], object], object]) -> None:
    """A call brings its classes up to date. A result holds only a copy, which must not overwrite the original."""
    if is_loading_call or kind not in _defined_here:
        fill, state = filling
        fill(kind, state)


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
            forms.append(dumps(form))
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
    """Their files, by name. Installed packages are left out: there are too many, and nobody edits them."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    installed = sys.prefix + "/lib", sys.base_prefix + "/lib"
    return {name: path for name, path in files.items() if isinstance(path, str) and not path.startswith(installed)}


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"
