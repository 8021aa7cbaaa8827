"""The variables of imported modules, which a script often sets before it makes a pool, as in `config.RATE = 0.5`.

A runner imports a module anew, and then takes over each value in which the client's copy differs. It keeps its own
where the module computes the value on import and the program never assigns to that name. Such a value, as the choice of
a device, belongs to the process that computed it.
"""

import pickle
import random
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from taskyard import pickling
from taskyard.inheritance import sources
from taskyard.pickling import SCALARS, Purpose, pickler, script
from taskyard.pickling.pickler import is_importable

_Path = tuple[str, ...]  # within a module: a variable, or a class and its attribute
_ABSENT = object()
_SHORT_BYTES = 256


class Value(NamedTuple):
    """One variable as the client sends it. `version` changes whenever its value does."""

    version: object
    content: bytes | None  # None if the script has set it to something that cannot be pickled
    is_certain: bool  # the script assigns to exactly this


class Snapshot(NamedTuple):
    """The client's module variables, and what its script's source says about how it changes them."""

    modules: dict[str, dict[_Path, Value]]
    files: list[str]  # of the user's own modules
    changed_names: frozenset[str]  # by the script
    updated_names: frozenset[str]  # of the containers in which the script may have changed any key
    passed_names: frozenset[str]  # of what the script may have changed in place
    is_dynamic: bool  # the script also sets attributes whose names are known only as it runs


def capture() -> Snapshot:
    """Capture the data in the user's own modules, and whatever the script assigns to in installed ones."""
    in_script = [sources.changes_in(source, is_script=True) for source in sources.script_source()]
    own = pickler.users_modules()
    names = frozenset[str]().union(*(changes.names for changes in in_script))
    updated = frozenset[str]().union(*(changes.updated for changes in in_script))
    passed = frozenset[str]().union(*(changes.passed for changes in in_script))
    is_dynamic = any(changes.is_dynamic for changes in in_script)
    snapshot = Snapshot({}, list(own.values()), names, updated, passed, is_dynamic)
    for name in own:
        module = sys.modules[name]
        values = {path: _capture_unless_computed(snapshot, module, path, value) for path, value in _data_in(module)}
        if found := {path: value for path, value in values.items() if value}:
            snapshot.modules[name] = found
    for target in {path for changes in in_script for path in changes.paths}:
        _capture_assigned(snapshot, target, own)
    return snapshot


def _data_in(module: ModuleType) -> Iterator[tuple[_Path, object]]:
    """Yield a module's variables and the data attributes of its classes, leaving out what is only code."""
    for name, value in list(vars(module).items()):
        if not name.isidentifier() or name.startswith("__") or issubclass(type(value), ModuleType):
            continue
        if not issubclass(type(value), type | FunctionType) or value.__name__ != name or not is_importable(value):
            yield (name,), value
        elif isinstance(value, type) and value.__module__ == module.__name__ and type(value).__module__ != "enum":
            attributes = list(vars(value).items())
            yield from (((name, key), each) for key, each in attributes if pickler.is_data(key, each))


def _is_generator(value: object) -> bool:
    """Return whether this is a random generator. A copy would make every runner draw the same numbers."""
    return issubclass(type(value), random.Random) or type(value).__module__.startswith("numpy.random")


def _version_of(value: object, *, small: bool = False) -> object:
    """Return a token that is equal for equal values: the pickle of a short scalar, or else a digest."""
    if type(value) in SCALARS and sys.getsizeof(value) < _SHORT_BYTES:
        return pickle.dumps(value)
    return pickler.digest(value, small=small)


def _capture_unless_computed(snapshot: Snapshot, module: ModuleType, path: _Path, value: object) -> Value | None:
    """Capture a variable, or return None if the runner is left to make it for itself.

    That is so for a connection, for example, or for a model that is loaded on import.
    """
    if _is_generator(value):
        return None
    if _is_patch(value):
        return _capture_certain(value)
    try:
        try:
            version = _version_of(value, small=True)
        except pickler.TooLarge:
            if _is_left_as_computed(snapshot, module, path[-1], value):
                return None
            version = _version_of(value)
        return Value(version, pickling.dumps(value, Purpose.CALL), is_certain=False)
    except Exception:  # pickling runs the user's code, which can raise anything
        return None


def _is_patch(value: object) -> bool:
    """Return whether a value comes from the script or is a mock, so that an import cannot have put it there."""
    origin = value if issubclass(type(value), type | FunctionType) else type(value)
    return origin.__module__ in ("__main__", "unittest.mock")


def _capture_certain(value: object) -> Value:
    """Capture a value that the script has certainly set, even if only to record that it cannot be pickled."""
    try:
        return Value(_version_of(value), pickling.dumps(value, Purpose.CALL), is_certain=True)
    except Exception:  # pickling runs the user's code, which can raise anything
        return Value(None, None, is_certain=True)


def _capture_assigned(snapshot: Snapshot, target: _Path, own: dict[str, str]) -> None:
    """Add what an assignment of the script, such as `json.dumps = ...`, has put into a module or into its class."""
    owner: Any = vars(sys.modules["__main__"]).get(target[0])
    for part in target[1:-1]:
        owner = vars(owner).get(part) if issubclass(type(owner), ModuleType | type) else None
    if issubclass(type(owner), ModuleType):
        module, path = owner.__name__, target[-1:]
    elif issubclass(type(owner), type) and is_importable(owner):
        module, path = owner.__module__, (*owner.__qualname__.split("."), target[-1])
    else:
        return
    if module in ("sys", "os") or pickler.is_sent_by_value(module) or target[-1] not in vars(owner):
        return
    found = _capture_certain(vars(owner)[target[-1]])
    if found.content is not None or module in own:
        snapshot.modules.setdefault(module, {})[path] = found


def _is_left_as_computed(snapshot: Snapshot, module: ModuleType, name: object, value: object) -> bool:
    """Return whether the module computes this name on import, and no code of the program changes it afterwards."""
    if snapshot.is_dynamic or not isinstance(name, str) or name in snapshot.changed_names:
        return False
    if name in snapshot.passed_names and type(value).__hash__ is None:  # it is mutable, as a list or an array is
        return False
    if name not in sources.computed_names(sources.read(module.__file__ or "")):
        return False
    texts = (text for text in map(sources.read, snapshot.files) if name in text)
    return not any(name in sources.changes_in(text, is_script=False).names for text in texts)


class Updater:
    """Brings a runner's modules into line with the client's."""

    def __init__(self) -> None:
        self._content, self._snapshot = b"", Snapshot({}, [], frozenset(), frozenset(), frozenset(), False)
        self._applied: dict[tuple[str, _Path], Value] = {}  # so a later executor does not undo what a context has set
        self._missing: dict[str, str] = {}  # by their last name, the variables that could not be sent
        self._kept_a_part = False  # the runner has kept its own value for a part of the variable being updated

    def update(self, module: ModuleType, content: bytes) -> None:
        """Apply the pickled `Snapshot` in `content` to one module, skipping the variables that are up to date."""
        if content is not self._content:
            self._content, self._snapshot = content, pickle.loads(content)
        for path, sent in self._snapshot.modules[module.__name__].items():
            earlier = self._applied.get((module.__name__, path))
            if earlier is None or earlier.version != sent.version:
                self._applied[module.__name__, path] = sent
                self._kept_a_part = False
                self._update_one(module, path, sent, earlier)
                script.module_versions[module.__name__, ".".join(path)] = None if self._kept_a_part else sent.version

    def explain(self, error: BaseException) -> None:
        """Add a note to an error that comes from using a variable which the client could not send."""
        if isinstance(error, NameError | AttributeError) and (variable := self._missing.get(error.name or "")):
            error.add_note(
                f"The script has set {variable} to a value that cannot be sent to another process. "
                "Create it in the executor's initializer or in a context."
            )

    def _update_one(self, module: ModuleType, path: _Path, sent: Value, earlier: Value | None) -> None:
        """Set, merge or delete one variable. `earlier` is what was last applied to it."""
        owner: Any = module
        for part in path[:-1]:
            if (owner := getattr(owner, part, None)) is None:
                return
        name = path[-1]
        own = vars(owner).get(name, _ABSENT)
        if sent.content is None:  # a call that uses it must fail, and not carry on with the default
            self._missing[name] = ".".join((module.__name__, *path))
            if own is not _ABSENT:
                delattr(owner, name)
        elif own is _ABSENT or not _has_version(own, sent.version):
            theirs = pickle.loads(sent.content)
            before = pickle.loads(earlier.content) if earlier and earlier.content else _ABSENT
            merged = theirs if sent.is_certain else self._merged(module, name, own, theirs, before, set())
            if merged is not own:
                setattr(owner, name, merged)

    def _merged(self, module: ModuleType, name: object, own: Any, theirs: Any, before: Any, seen: set[int]) -> object:
        """Merge the client's value `theirs` into the runner's `own`, and return the value to use.

        Containers are changed in place, since other code may already refer to them.

        `before` is what the last client sent to this replica. A computed value in which two clients differ depends on
        the client, as a parsed option does, so the replica does not keep its own.
        """
        if own is _ABSENT:
            return theirs
        if id(own) in seen or _has_version(own, _version_of(theirs)):
            return own
        if _is_generator(own):
            self._kept_a_part = True
            return own
        is_alike = type(own) is type(theirs)
        if is_alike and (isinstance(own, dict) or _is_plain_object(own)):
            seen.add(id(own))
            mine, sent = (own, theirs) if isinstance(own, dict) else (vars(own), vars(theirs))
            old = {}
            if type(before) is type(own):
                old = before if isinstance(own, dict) else vars(before)
            is_updated = name in self._snapshot.updated_names  # then no key counts as computed
            merged = {
                key: self._merged(
                    module, None if is_updated else key, mine.get(key, _ABSENT), each, old.get(key, _ABSENT), seen
                )
                for key, each in sent.items()
            }
            if mine is own:
                mine.clear()
            mine.update(merged)
            return own
        clients_agree = before is _ABSENT or _has_version(before, _version_of(theirs))
        if clients_agree and _is_left_as_computed(self._snapshot, module, name, own):
            self._kept_a_part = True
            return own
        if is_alike and type(own) is list:
            own[:] = theirs
        elif is_alike and type(own) is set:
            own.clear()
            own.update(theirs)
        else:
            return theirs
        return own


def _has_version(value: object, version: object) -> bool:
    try:
        return _version_of(value) == version
    except Exception:  # the client's value could be pickled, so it is not this one
        return False


def _is_plain_object(value: object) -> bool:
    """Return whether all of an object's state is in its `__dict__`, and may change."""
    kind = type(value)
    if kind is SimpleNamespace:
        return True
    pickles_plainly = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    is_python_class = kind.__new__ is object.__new__ and hasattr(value, "__dict__")
    return pickles_plainly and is_python_class and kind.__hash__ in (None, object.__hash__)
