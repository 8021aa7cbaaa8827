"""The pickler for calls and results. It is cloudpickle's, changed to give the results that a process pool gives."""

import copyreg
import dis
import enum
import functools
import hashlib
import io
import os
import pickle
import pkgutil
import sys
import threading
import types
import typing
from collections.abc import Callable
from typing import Any

import cloudpickle

from taskyard.internals import cloudpickle as layout
from taskyard.internals import interpreter, numpy
from taskyard.pickling import classes, script
from taskyard.pickling.basics import SCALARS, Purpose, Rebuilt, Reducer, StandIn, own_modules
from taskyard.pickling.memmaps import as_inherited, reduce_read_only
from taskyard.pickling.tensors import reduce_tensor

_SMALL_BYTES = 256 * 1024
# The objects of which a runner must use its own and not a copy, by the names of their types. For example, `from random
# import random` names a method of a global generator, and each copy of that generator would draw the same number.
_PER_PROCESS = {
    "Random": interpreter.GLOBAL_GENERATOR,
    "RandomState": numpy.GLOBAL_GENERATOR,
    "_Environ": ("os", "environ"),
}
# A global of one of these types cannot be pickled, and each runner gets a new one.
_MADE_ANEW: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}
# Code that uses one of these can reach globals, or at least classes, that it does not mention.
_FINDS_GLOBALS = frozenset({"globals", "eval", "exec", "__main__"})
_FINDS_CLASSES = frozenset({"__subclasses__", "get_type_hints", "pickle", "joblib", "shelve"})
_EVALUATES_TEXT = frozenset({"query", "eval"})  # methods of pandas, in whose text `@name` is a variable
_METHODS = (
    types.FunctionType,
    classmethod,
    staticmethod,
    property,
    functools.cached_property,
    types.MemberDescriptorType,
)
# Each array or data frame names several of these libraries' classes and functions. Finding out that they can be
# imported takes longer than the rest of the pickling, so the answer is kept.
_DATA_LIBRARIES = frozenset({"builtins", "numpy", "pandas", "pyarrow", "torch"})
_sent_by_name: dict[int, object] = {}  # by id
_CLOUDPICKLE_REDUCERS = layout.own_reducers()
_CACHE_WRAPPER = type(functools.cache(len))
_MODULE_ATTRIBUTES = ("__file__", "__package__", "__path__")


class TooLarge(Exception):
    """A pickle has passed the size that was allowed for it."""


class Hasher:
    """A file-like object that hashes what is written to it, and raises `TooLarge` past `most_bytes`."""

    def __init__(self, most_bytes: float = float("inf")) -> None:
        self.hash, self._bytes_left = hashlib.sha256(), most_bytes

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        raw = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self._bytes_left -= len(raw)
        if self._bytes_left < 0:
            raise TooLarge
        self.hash.update(raw)


def digest(
    value: object, purpose: Purpose = Purpose.DIGEST, *, small: bool = False, reducer: Reducer | None = None
) -> bytes:
    """Hash a value's pickle. With `small`, raise TooLarge as soon as the pickle passes `_SMALL_BYTES`."""
    hasher = Hasher(_SMALL_BYTES) if small else Hasher()
    Pickler(hasher, purpose, reducer).dump(value)
    return hasher.hash.digest()[:16]


def is_sent_by_value(module: str) -> bool:
    """Return whether the functions and classes of this module are pickled whole, and not imported by the runner."""
    registered = cloudpickle.list_registry_pickle_by_value()
    return module == "__main__" or any(f"{module}.".startswith(f"{package}.") for package in registered)


def users_modules() -> dict[str, str]:
    """Return those of `own_modules` that are plain Python source, and that a runner gets by importing them."""

    def is_users(name: str, path: str) -> bool:
        module = sys.modules.get(name)
        is_plain = type(module) is types.ModuleType and module.__name__ == name and path.endswith(".py")
        return is_plain and name.partition(".")[0] != "taskyard" and not is_sent_by_value(name)

    return {name: path for name, path in own_modules().items() if is_users(name, path)}


def is_importable(value: object) -> bool:
    """Return whether a runner gets this function or class by importing its name."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or is_sent_by_value(module):
        return False
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is value


def names_in(code: types.CodeType) -> set[str]:
    """Return the global and attribute names that this code and the code nested in it mention."""
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


@functools.lru_cache(maxsize=1024)
def hidden_lookups(code: types.CodeType) -> type | None:
    """Return the type of the script's globals that this code may look up without naming them, as with `eval`.

    That is `object` for any global, `type` for classes only, and None if it looks up none.
    """
    names = names_in(code)
    if {"sys", "modules"} <= names or (names & _FINDS_GLOBALS and _loads_global(code, _FINDS_GLOBALS)):
        return object
    if names & _EVALUATES_TEXT and any(isinstance(each, str) and "@" in each for each in code.co_consts):
        return object
    return type if names & _FINDS_CLASSES else None


def _loads_global(code: types.CodeType, names: frozenset[str]) -> bool:
    """Return whether the code reads a global with one of these names.

    An attribute, as in `model.eval()`, is not one.
    """
    if any(each.opname == "LOAD_GLOBAL" and each.argval in names for each in dis.get_instructions(code)):
        return True
    return any(_loads_global(inner, names) for inner in code.co_consts if isinstance(inner, types.CodeType))


def as_global(function: object) -> object:
    """Wrap a function of the script so that a runner calls its own copy, which keeps its cache and its defaults."""
    name = getattr(function, "__name__", None)
    if isinstance(name, str) and not isinstance(function, type) and _script_globals().get(name) is function:
        return Rebuilt(script.define, "__main__", name, function, _version(function))
    return function


def _script_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _version(value: Any) -> object:
    """Return a token that changes whenever the value does. Most kinds of value need no second pickle for it."""
    kind = type(value)
    if kind in SCALARS:
        return repr(value) if kind in (float, complex) else (value,), kind.__name__
    if isinstance(value, type) or kind is types.BuiltinFunctionType:
        return value
    if kind is types.ModuleType:
        return value.__name__
    if kind is types.FunctionType and not (value.__closure__ or value.__dict__ or value.__kwdefaults__):
        defaults = value.__defaults__ or ()
        if SCALARS.issuperset(map(type, defaults)):
            return value if is_importable(value) else (value.__code__, tuple(map(_version, defaults)))
    return digest(value)


def _versioned(values: dict[str, Any], owner: str) -> script.Versioned:
    """Pair each value with its version. If one cannot be pickled, the error says that `owner` uses it."""
    sent: script.Versioned = {}
    for name, value in values.items():
        if make := _MADE_ANEW.get(type(value)):
            sent[name] = Rebuilt(make), None
            continue
        try:
            inherited = as_inherited(value)
            sent[name] = inherited, _version(inherited)
        except Exception as error:
            error.add_note(
                f"{owner} uses `{name}`, which cannot be sent to another process. "
                "Create it in the executor's initializer or in a context. To share it, use a multiprocessing.Manager."
            )
            raise
    return sent


def _mark_imported(sent: script.Versioned) -> None:
    """Tell the runner which of these globals are the very objects that a module of the user holds."""
    for name, (value, version) in sent.items():
        home = _home_of(id(value), name, len(sys.modules)) if type(version) is bytes else None
        if home and getattr(sys.modules.get(home[0]), "__dict__", {}).get(home[1]) is value:
            sent[name] = value, script.Imported(*home, version)


@functools.lru_cache(maxsize=1024)
def _home_of(identity: int, name: str, module_count: int) -> tuple[str, str] | None:
    """Return the module and variable that hold the object with this id. The other arguments only renew the cache."""
    for module in _users_modules(module_count):
        for variable, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if id(value) == identity and not variable.startswith("__"):
                return module, variable
    return None


@functools.lru_cache(maxsize=1)
def _users_modules(module_count: int) -> list[str]:
    return list(users_modules())


def small_globals(kind: type) -> dict[str, Any]:
    """Return the script's public globals of this type that have small pickles."""
    found = {name: value for name, value in list(_script_globals().items()) if not name.startswith("_")}
    return {name: value for name, value in found.items() if issubclass(type(value), kind) and is_small(value)}


def _refuse_stand_in(value: object) -> None:
    """Raise an error for a context, so that one is never sent along as a global that a call did not name."""
    if issubclass(type(value), StandIn):
        raise pickle.PicklingError("a call must name the contexts that it needs")


def is_small(value: object) -> bool:
    """Return whether a value can be pickled, holds no context, and is small enough to send in case it is needed."""
    try:
        return type(value) in SCALARS or bool(digest(value, Purpose.COPY, small=True, reducer=_refuse_stand_in))
    except Exception:  # it is too large, or cannot be pickled: a call that does look it up gets a KeyError
        return False


def _name_of(kind: object) -> str:
    """Name a class by its definition, so that each run of a script gives the same name and can share a context."""
    if (name := classes.names.get(kind)) is None:
        name = digest(kind, Purpose.NAME).hex()
        classes.defined_here.add(kind)
        if classes.named.setdefault(name, kind) is not kind:  # its twin has that name
            classes.named[name := os.urandom(16).hex()] = kind
        name = classes.names.setdefault(kind, name)
    return name


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    """Wrap a function in `lru_cache` again, when a cached function is unpickled."""
    return functools.lru_cache(**parameters)(function)


def _partial_method(function: Any, arguments: tuple[object, ...], keywords: dict[str, object]) -> object:
    """Make a `partialmethod` again, when one is unpickled."""
    return functools.partialmethod(function, *arguments, **keywords)


def _register_all(function: Any, registry: dict[type, Callable[..., object]]) -> None:
    """Restore the implementations of a `singledispatch` function, when it is unpickled."""
    for kind, implementation in registry.items():
        function.register(kind, implementation)


_DISPATCH_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values for one `Purpose`. It sends the script's functions and classes by value, with versions."""

    # cloudpickle's own table is a ChainMap, in which each miss is slow. `reducer_override` applies its reducers.
    dispatch_table = copyreg.dispatch_table

    def __init__(
        self,
        file: io.BytesIO | Hasher,
        purpose: Purpose,
        reducer: Reducer | None = None,
        buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback)
        self._purpose, self._reducer = purpose, reducer
        self._added_kinds: set[type | None] = {None}  # of the globals that were added for hidden lookups

    def reducer_override(self, value: Any) -> object:
        """Choose how to pickle an object. `pickle` calls this for all but the simplest built-in types."""
        if id(value) in _sent_by_name:
            return NotImplemented
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            reduced = self._reduce_function(value) if kind is types.FunctionType else self._reduce_class(value)
            if reduced is NotImplemented and str(value.__module__).partition(".")[0] in _DATA_LIBRARIES:
                _sent_by_name[id(value)] = value
            return reduced
        if kind is types.CodeType and self._purpose is Purpose.NAME:  # a class keeps its name when its lines move
            value = value.replace(co_firstlineno=1, co_linetable=b"")
        if kind is types.CodeType and os.path.isfile(value.co_filename):  # a traceback must name the script
            return layout.code_with_its_file(value)
        if self._reducer and (reduction := self._reducer(value)):
            return reduction
        if kind.__name__ in _SPECIAL_NAMES and (special := self._reduce_special(value)) is not NotImplemented:
            return special
        return _CLOUDPICKLE_REDUCERS[kind](value) if kind in _CLOUDPICKLE_REDUCERS else NotImplemented

    def _reduce_special(self, value: Any) -> object:
        """Reduce the objects that cloudpickle refuses, or would copy where a process pool does not."""
        kind = type(value)
        if (place := _PER_PROCESS.get(kind.__name__)) and value is getattr(sys.modules.get(place[0]), place[1], None):
            return pkgutil.resolve_name, (":".join(place),)
        if kind is typing.TypeVar and (making := layout.type_variable(value)):
            return classes.find_or_make, (self._name(value), *making)
        if kind is typing.NewType and not is_importable(value):
            return typing.NewType, (value.__name__, value.__supertype__), {"__module__": value.__module__}
        if kind is typing.ParamSpec and is_sent_by_value(value.__module__):
            return classes.find_or_make, (f"parameters {value.__name__}", typing.ParamSpec, (value.__name__,))
        if kind is _CACHE_WRAPPER and not is_importable(value):
            attributes = {name: each for name, each in vars(value).items() if name != "cache_parameters"}
            return _cached, (value.__wrapped__, value.cache_parameters()), attributes
        if kind in _MADE_ANEW and self._purpose is Purpose.NAME:
            return str, (kind.__name__,)
        if kind is functools.partialmethod:  # from Python 3.14 on, it cannot be made without its function
            return _partial_method, (value.func, value.args, value.keywords)
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if reduction := reduce_read_only(value) or reduce_tensor(value):
            return reduction
        if interpreter.is_pipe_end(value):
            raise pickle.PicklingError(
                "an end of a multiprocessing.Pipe cannot be sent to a call. Use a multiprocessing.Manager's Queue."
            )
        return NotImplemented

    def _name(self, kind: object) -> str:
        return "" if self._purpose is Purpose.NAME else _name_of(kind)

    def _reduce_function(self, function: Any) -> object:
        """Reduce a function. One from the script is sent with the globals that it uses, each with a version."""
        if self._purpose is Purpose.RESULT and classes.client_collects and script.is_clients_function(function):
            return pkgutil.resolve_name, (f"__main__:{function.__name__}",)
        reduction = super().reducer_override(function)
        if (whole := layout.by_value(reduction)) is None:
            return reduction
        if function.__code__ is _DISPATCH_CODE:
            return functools.singledispatch, (function.__wrapped__,), dict(function.registry), None, None, _register_all
        namespace, module = function.__globals__, str(function.__globals__.get("__name__"))
        is_shared = getattr(sys.modules.get(module), "__dict__", None) is namespace and is_sent_by_value(module)
        if not is_shared or self._purpose not in (Purpose.CALL, Purpose.DIGEST):
            return reduction
        used = layout.take_globals(whole)
        if self._purpose is Purpose.DIGEST:  # each global has a version of its own
            return reduction
        sent = _versioned(dict(sorted(used.items())), f"{function.__qualname__}()")
        if module == "__main__" and (kind := hidden_lookups(function.__code__)) not in self._added_kinds:
            self._added_kinds.add(kind)
            sent |= _versioned(small_globals(kind or object), "the script")
        _mark_imported(sent)
        if module == "__main__" and namespace.get(function.__name__) is function:
            script.sent_functions[function.__name__] = function
        attributes = {name: namespace[name] for name in _MODULE_ATTRIBUTES if name in namespace}
        parts = layout.parts_with_namespace(whole, Rebuilt(script.globals_of, module, attributes))
        return whole.make, parts, (whole.fill, whole.state, module, sent), None, None, script.fill_function

    def _reduce_class(self, kind: Any) -> object:
        """Reduce a class. One from the script is sent under a stable name, so that each process makes it once."""
        if self._purpose is Purpose.RESULT and classes.client_collects and kind in classes.known_to_client:
            return classes.find, (classes.names[kind],)
        reduction = super().reducer_override(kind)
        if (whole := layout.by_value(reduction)) is None:
            return reduction
        if self._purpose is Purpose.DIGEST:  # each attribute has a version of its own
            return classes.find, (_name_of(kind),)
        attributes = layout.class_attributes(whole.state)
        attributes.pop("__slotnames__", None)  # a cache, which appears once an instance has been pickled
        if self._purpose is Purpose.NAME:
            interpreter.drop_class_line(kind, attributes)
        members, member_attributes = None, {}
        if issubclass(kind, enum.Enum):
            members = {name: member.value for name, member in kind.__members__.items()}  # with their aliases
            member_attributes = {name: _own_attributes(member) for name, member in kind.__members__.items()}
            for name in members:
                attributes.pop(name, None)
        body = {"__slots__": kind.__slots__} if "__slots__" in vars(kind) and not issubclass(kind, tuple) else {}
        making = self._name(kind), whole.make, layout.class_parts(whole, members, body)
        versions, is_global = {}, False
        if self._purpose is Purpose.CALL:
            data = {name: value for name, value in attributes.items() if is_data(name, value)}
            for name, (value, version) in _versioned(data, f"class {kind.__qualname__}").items():
                attributes[name], versions[name] = value, version
            if is_global := id(_script_globals().get(kind.__name__)) == id(kind):
                classes.sent_from_script.add(kind)
        reducer = copyreg.dispatch_table.get(kind)
        details = classes.Details(kind.__qualname__, member_attributes, versions, is_global, reducer)
        return classes.find_or_make, making, (whole.fill, whole.state, *details), None, None, classes.fill_class


_SPECIAL_NAMES = frozenset(
    {
        *_PER_PROCESS,
        *(kind.__name__ for kind in _MADE_ANEW),
        "TypeVar",
        "NewType",
        "ParamSpec",
        _CACHE_WRAPPER.__name__,
        "cached_property",
        "partialmethod",
        "Connection",
        "ndarray",
        "Tensor",
    }
)


def _own_attributes(member: enum.Enum) -> dict[str, object]:
    """Return the attributes that an enum's `__init__` has set on this member."""
    return {name: value for name, value in vars(member).items() if not _is_reserved(name)}


def is_data(name: str, value: object) -> bool:
    """Return whether a call might change this attribute of a class."""
    return not (_is_reserved(name) or isinstance(value, _METHODS))


def _is_reserved(name: str) -> bool:
    """Return whether an attribute's name belongs to Python, `abc` or `enum`, and not to the user."""
    return name.startswith("_abc_") or (name.startswith("_") and name.endswith("_"))
