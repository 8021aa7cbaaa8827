"""A runner's copy of the script's globals.

The functions of a script travel by value, each with the globals that it uses. In a runner they share one namespace, as
they do in a process pool, so an initializer, a cache or an open file lasts from call to call. Each value comes with a
version, and replaces the runner's value only if the client has changed it since it was last sent.
"""

import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

Versioned = dict[str, tuple[object, object]]  # by name, a value and its version

_MOST_CLIENTS = 16  # whose scripts a shared replica remembers

is_loading_call = False  # true while a runner unpickles a call or a context, and so imports their modules
kept_functions: dict[bytes, Callable[..., Any]] = {}  # by blob. Calling one needs no unpickling while no global changes
sent_functions: dict[str, object] = {}  # in a client: those of the script, which a result may refer to by name alone
_only_adds = False
# By module and name, the variables to which this runner has given exactly the client's value, and its version.
module_versions: dict[tuple[str, str], object] = {}


class Imported(NamedTuple):
    """The version of a global that is also a module's variable, as after `from config import SETTINGS`."""

    module: str
    name: str
    version: object

    def resolve(self, copy: object) -> object:
        """Return the module's own object, so that both names stay one, unless it differs from the client's copy."""
        try:
            module = import_module(self.module)
        except Exception:  # the copy is enough for this call, and one that needs the module reports the error
            return copy
        is_same = module_versions.get((self.module, self.name)) == self.version
        return vars(module).get(self.name, copy) if is_same else copy


class Versions:
    """The versions in which the client last sent the names of one namespace or one class."""

    def __init__(self) -> None:
        self._known: dict[str, object] = {}
        self.pinned: set[str] = set()  # names that the client cannot replace

    def __contains__(self, name: str) -> bool:
        return name in self._known

    def accept(self, name: str, version: object) -> bool:
        """Record this version, and return whether its value is to replace the runner's."""
        if name in self.pinned:
            return False
        if name in self._known:
            if _only_adds or self._known[name] == version:
                return False
            kept_functions.clear()
        self._known[name] = version
        return True


class _Namespace:
    """A runner's copy of one module that a client sends by value, with the versions of its globals."""

    def __init__(self, name: str) -> None:
        self.module, self.versions = types.ModuleType(name), Versions()


_by_client: dict[str, dict[str, _Namespace]] = {}
_namespaces: dict[str, _Namespace] = {}  # of the present client: its script, and the modules that it sends by value


def serve_client(client: str) -> None:
    """Switch to the namespaces of this client. Only a replica ever has more than one."""
    global _namespaces
    _namespaces = _by_client[client] = _by_client.pop(client, {})
    if len(_by_client) > _MOST_CLIENTS:
        del _by_client[next(iter(_by_client))]
    sys.modules["__main__"] = _namespace("__main__").module
    kept_functions.clear()


def _namespace(module: str) -> _Namespace:
    if module not in _namespaces:
        _namespaces[module] = _Namespace(module)
    return _namespaces[module]


def globals_of(module: str, attributes: dict[str, object]) -> dict[str, Any]:
    """Return the globals for a function of this module. `attributes` holds `__file__` and the like."""
    found = vars(_namespace(module).module)
    found.update(attributes)
    return found


def merge(module: str, sent: Versioned) -> None:
    """Set the globals that the client has changed since it last sent them, in the runner's copy of a module."""
    namespace = _namespace(module)
    for name, (value, version) in sent.items():
        if namespace.versions.accept(name, version):
            setattr(namespace.module, name, version.resolve(value) if type(version) is Imported else value)


def define(module: str, name: str, value: object, version: object) -> object:
    """Merge one global, and return the runner's value of it."""
    merge(module, {name: (value, version)})
    return getattr(_namespace(module).module, name, value)


def is_clients_function(function: types.FunctionType) -> bool:
    """Return whether the client's script has this function under its name."""
    namespace, name = _namespace("__main__"), function.__name__
    if name not in namespace.versions or function.__qualname__ != name:
        return False
    own = vars(namespace.module).get(name)
    return own is function or (not function.__closure__ and getattr(own, "__code__", None) == function.__code__)


def fill_function(function: types.FunctionType, filling: tuple[Callable[..., object], object, str, Versioned]) -> None:
    """Complete a function of the script, and merge the globals that it uses."""
    fill, state, module, sent = filling
    fill(function, state)
    merge(module, sent)
    # A default that is also a global, such as a sentinel, must remain the same object as that global.
    if function.__defaults__ or function.__kwdefaults__:
        own = {id(value): function.__globals__.get(name, value) for name, (value, _) in sent.items()}
        if function.__defaults__:
            function.__defaults__ = tuple(own.get(id(value), value) for value in function.__defaults__)
        if function.__kwdefaults__:
            function.__kwdefaults__ = {key: own.get(id(value), value) for key, value in function.__kwdefaults__.items()}


@contextmanager
def only_adding() -> Iterator[None]:
    """Within the block, let unpickling add globals but replace none. It is for pickles older than the present call."""
    global _only_adds, is_loading_call
    before, _only_adds, is_loading_call = (_only_adds, is_loading_call), True, True
    try:
        yield
    finally:
        _only_adds, is_loading_call = before


@contextmanager
def pinning_changes(used: Iterable[str]) -> Iterator[None]:
    """Keep the client from replacing the globals that the block assigns, and the containers that it may fill."""
    before = {name: dict(vars(namespace.module)) for name, namespace in _namespaces.items()}
    yield
    for module, old in before.items():
        namespace = _namespaces[module]
        assigned = {name for name, value in vars(namespace.module).items() if name not in old or old[name] is not value}
        filled = {name for name in used if name in old and type(old[name]).__hash__ is None}
        namespace.versions.pinned |= assigned | filled
