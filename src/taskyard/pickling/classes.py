"""Unpickle the classes that travel by value. A name stands for one such class in every process that it reaches."""

import copyreg
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from taskyard.internals.cloudpickle import class_attributes
from taskyard.pickling import script

# Each class that travels by value, by its name.
named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # the reverse of `named`
defined_here: weakref.WeakSet[Any] = weakref.WeakSet()  # those that this process defined, and did not unpickle
_versions: weakref.WeakKeyDictionary[type, script.Versions] = weakref.WeakKeyDictionary()

sent_from_script: set[type] = set()  # a client keeps these alive, since a result may refer to one by its name alone
known_to_client: set[type] = set()  # in a runner, those same classes
client_collects = False  # in a runner: the results go to the process that sent the calls, as they do unless detached


class Details(NamedTuple):
    """What cloudpickle leaves out of a class."""

    qualified_name: str
    member_attributes: dict[str, dict[str, object]]  # of an enum, what its `__init__` has set on each member
    versions: dict[str, object]  # of the attributes that hold data
    is_global: bool  # it is a global of the script, under its own name
    reducer: Any = None  # what the script has registered for it with `copyreg`


def find(name: str) -> object:
    """Return the class that this process knows by this name. Raise `UnpicklingError` if it has none."""
    if (found := named.get(name)) is None:
        raise pickle.UnpicklingError("the result is of a class that only the process which submitted the call has")
    return found


def find_or_make(name: str, make: Callable[..., object], parts: tuple[object, ...]) -> object:
    """Return the class with this name, creating it with `make(*parts)` if this process does not have it yet."""
    if (found := named.get(name)) is None:
        with _without_hooks(parts):
            found = named.setdefault(name, make(*parts))
        names[found] = name
    return found


@contextmanager
def _without_hooks(parts: tuple[object, ...]) -> Iterator[None]:
    """In a runner, hide the script's `__init_subclass__` methods and metaclass constructors while a class is made.

    They ran when the client defined the class, and what they did arrives with it. Here they would get an empty class.
    """
    flat = [each for part in parts for each in (part if isinstance(part, tuple) else [part])]
    bases = [getattr(each, "__origin__", each) for each in flat] if script.is_loading_call else []
    hooks = {
        (owner, hook): vars(owner)[hook]
        for base in bases
        if isinstance(base, type)
        for owner in base.__mro__
        for hook in (("__new__", "__init__") if issubclass(owner, type) else ("__init_subclass__",))
        if hook in vars(owner) and owner in names
    }
    for owner, hook in hooks:
        delattr(owner, hook)
    try:
        yield
    finally:
        for (owner, hook), method in hooks.items():
            setattr(owner, hook, method)


def fill_class(kind: Any, filling: tuple[Any, ...]) -> None:
    """Complete a class. A call brings its classes up to date, but a result's copy never overwrites the original."""
    if kind in defined_here and not script.is_loading_call:
        return
    fill, state, *more = filling
    details = Details(*more) if more else Details(kind.__qualname__, {}, {}, False)
    if details.versions:
        known, attributes = _versions.setdefault(kind, script.Versions()), class_attributes(state)
        for name, version in details.versions.items():
            if not known.accept(name, version):
                del attributes[name]
    fill(kind, state)
    kind.__qualname__ = details.qualified_name
    for member, values in details.member_attributes.items():
        vars(kind[member]).update(values)
    if details.reducer:
        copyreg.pickle(kind, details.reducer)
    if details.is_global:
        known_to_client.add(kind)
        script.merge("__main__", {kind.__name__: (kind, kind)})
