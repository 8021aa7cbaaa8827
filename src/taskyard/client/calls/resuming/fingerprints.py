"""Hash functions and arguments, so that each run of an unchanged program gets the same hashes.

Different things must never get the same hash. Equal things may get different ones, which only runs a call again. A
plain pickle would differ needlessly: by line numbers, by the order of sets, and by which strings are one object.
"""

import dataclasses
import hashlib
import marshal
import os
import pickle
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from taskyard.client.calls.futures import Future
from taskyard.client.calls.packing import ContextRef
from taskyard.inheritance import sources
from taskyard.inheritance.setup import Setup
from taskyard.internals.cloudpickle import class_attributes
from taskyard.pickling import SCALARS, Purpose, classes, pickler

_READS_ENVIRONMENT = frozenset({"environ", "getenv"})
_READS_ARGUMENTS = frozenset({"argv", "parse_args", "parse_known_args"})
_QUOTED_NAME = re.compile(r"""["'](\w+)["']""")
_OWN_PREFIX = "TASKYARD_"  # a call gets its own values of these variables, and not the client's


class _Sink:
    """A file-like object that hashes what is written to it."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _Fingerprinter(pickler.Pickler):
    """Pickles a value with the script's functions, classes and globals, for a hash that is the same in each run."""

    def __init__(self, sink: _Sink, within: frozenset[int]) -> None:
        super().__init__(sink, Purpose.NAME)  # type: ignore[arg-type]
        self._within = within  # the ids of the sets whose members are being hashed, so that a cycle ends

    def persistent_id(self, value: Any) -> object:
        """Return what to hash in place of a value, or None for the value itself. `pickle` asks about every object."""
        kind = type(value)
        if kind is str:
            return bytearray(value.encode(errors="surrogatepass"))  # a new object, so it is never a back-reference
        if kind is set or kind is frozenset:
            return self._of_set(value)
        if kind is types.CodeType:
            return self._of_code(value)
        if kind is ContextRef:
            return ["context", pickle.loads(value.content)]
        return ["future", value.key] if issubclass(kind, Future) else None

    def _of_set(self, members: set[object] | frozenset[object]) -> object:
        """Describe a set by the sorted hashes of its members."""
        if id(members) in self._within:
            return ["cycle"]
        within = self._within | {id(members)}
        return [type(members).__name__, sorted(_digest(member, within) for member in members)]

    def _of_code(self, code: types.CodeType) -> object:
        """Describe code without its file and lines, and with what it may look up that a pickle would leave out."""
        names = frozenset(code.co_names)
        read: list[object] = []
        if names & _READS_ENVIRONMENT:
            read.append(_variables(_texts_in(code.co_consts)))
        if names & _READS_ARGUMENTS:
            read.append(sys.argv[1:])
        if (kind := pickler.hidden_lookups(code)) not in self._added_kinds:
            self._added_kinds.add(kind)
            read.append(pickler.small_globals(kind or object))
        signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        variables = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        return ["code", code.co_code, code.co_exceptiontable, code.co_consts, signature, variables, read]

    def reducer_override(self, value: Any) -> object:
        """Reduce as usual, but leave out a class's line, and the docstring that a dataclass makes of its defaults."""
        reduction = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduction, tuple) and reduction[0] is classes.find_or_make:
            attributes = class_attributes(reduction[2][1])
            attributes.pop("__firstlineno__", None)
            if dataclasses.is_dataclass(value):
                attributes.pop("__doc__", None)
        return reduction


def _texts_in(constants: tuple[object, ...]) -> Iterator[str]:
    """Yield the strings among the constants of some code."""
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, tuple | frozenset):
            yield from _texts_in(tuple(each))


def _variables(names: Iterable[str]) -> list[tuple[str, str]]:
    """Return those of these names that are environment variables, each with its value."""
    found = {name for name in names if name.isidentifier() and name in os.environ and not name.startswith(_OWN_PREFIX)}
    return [(name, os.environ[name]) for name in sorted(found)]


def _digest(value: Any, within: frozenset[int] = frozenset()) -> bytes:
    if type(value) in SCALARS:
        return hashlib.sha256(marshal.dumps(value, 2)).digest()  # that version has no back-references
    _Fingerprinter(sink := _Sink(), within).dump(value)
    return sink.hash.digest()


def of_value(value: object) -> bytes:
    """Hash a function, or any other value, with all of the script that it uses."""
    return _digest(value)


def of_arguments(arguments: tuple[Any, ...], keywords: Mapping[str, object]) -> bytes:
    """Hash the arguments of a call."""
    if not keywords and SCALARS.issuperset(map(type, arguments)):
        return hashlib.sha256(marshal.dumps(arguments, 2)).digest()
    return of_value((arguments, keywords))


def of_surroundings(captured: bytes, initializer: object) -> bytes:
    """Hash what all calls of a job share: the variables of the project's modules, the directory and the initializer.

    Of the environment and the command line, it takes only what the source of an imported module seems to read.
    """
    setup: Setup = pickle.loads(captured)
    modules = pickle.loads(setup.variables).modules if setup.variables else {}
    variables = {
        (name, repr(path)): value.version if value.content is None else _of_pickle(value.content)
        for name in modules
        for path, value in modules[name].items()
    }
    words = frozenset[str]().union(*map(_read_by, map(sources.read, pickler.users_modules().values())))
    read = _variables(words), sys.argv[1:] if "" in words else None
    version = sys.implementation.cache_tag, sys.flags.optimize
    return of_value((sorted(variables.items()), read, os.getcwd(), initializer, version))


def _of_pickle(content: bytes) -> bytes:
    """Hash the value in a pickle."""
    return of_value(pickle.loads(content))


@lru_cache(maxsize=1024)
def _read_by(source: str) -> frozenset[str]:
    """Return the environment variables that a module may read by name, and "" if it may read the command line."""
    words = set(re.findall(r"\w+", source))
    names = _QUOTED_NAME.findall(source) if words & _READS_ENVIRONMENT else []
    return frozenset([*names, *([""] if words & _READS_ARGUMENTS else [])])
