"""Hash functions and arguments, so that each run of an unchanged program gets the same hashes.

Different things must never get the same hash. Equal things may get different ones, which only runs a call again. A
plain pickle would differ needlessly: by line numbers, by the order of sets, and by which strings are one object.
"""

import dataclasses
import dis
import hashlib
import marshal
import os
import pickle
import re
import sys
import types
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from taskyard.client.calls.futures import Future
from taskyard.client.calls.packing import ContextRef
from taskyard.client.calls.resuming import other_code, packages
from taskyard.client.code.modules import Modules
from taskyard.client.submission import surroundings
from taskyard.inheritance import settings, sources
from taskyard.inheritance.setup import variables_in
from taskyard.internals.cloudpickle import class_attributes
from taskyard.internals.interpreter import RAW_ENVIRON
from taskyard.model.command.spec import JobSpec
from taskyard.pickling import SCALARS, Purpose, classes, pickler

_READS_ARGUMENTS = frozenset({"argv", "parse_args", "parse_known_args"})
_NAME_IN_SOURCE = re.compile(rb"""["'](\w+)(?=["'])|\$\{?(\w+)""")  # in quotes, or as a shell would expand it
_EXPANDED_NAME = re.compile(r"\$\{?(\w+)")
_RESULT_OPTIONS = ("env", "cwd", "unset_env", "clean_env", "setup")  # those that can change what a call computes
_OWN_PREFIX = "TASKYARD_"  # a call gets its own values of these variables, and not the client's


class _Fingerprinter(pickler.Pickler):
    """Pickles a value with the script's functions, classes and globals, for a hash that is the same in each run."""

    def __init__(self, hasher: pickler.Hasher, within: frozenset[int]) -> None:
        super().__init__(hasher, Purpose.NAME)
        self._within = within  # the ids of the sets whose members are being hashed, so that a cycle ends
        self.modules: set[str] = set()  # that the value refers to, or that its code imports

    def persistent_id(self, value: Any) -> object:
        """Return what to hash in place of a value, or None for the value itself. `pickle` asks about every object."""
        kind = type(value)
        if kind is str:
            text = bytearray(value.encode(errors="surrogatepass"))  # a new object, so it is never a back-reference
            return [text, named] if (named := _named_by(value)) else text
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
        self.modules |= _imports_of(code)
        read: list[object] = []
        if names & _READS_ARGUMENTS:
            read.append(sys.argv[1:])
        if (kind := pickler.hidden_lookups(code)) not in self._added_kinds:
            self._added_kinds.add(kind)
            read.append(pickler.small_globals(kind or object))
        signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        variables = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        return ["code", code.co_code, code.co_exceptiontable, code.co_consts, signature, variables, read]

    def reducer_override(self, value: Any) -> object:
        """Reduce as usual, but leave out the docstring that a dataclass makes of its defaults."""
        self.modules.add(_module_of(value))
        reduction = super().reducer_override(value)
        is_dataclass = isinstance(value, type) and dataclasses.is_dataclass(value)
        if is_dataclass and isinstance(reduction, tuple) and reduction[0] is classes.find_or_make:
            class_attributes(reduction[2][1]).pop("__doc__", None)
        return reduction


def _module_of(value: Any) -> str:
    """Return the name of the module that an object is or comes from."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return str(value.__name__)
    is_definition = issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType)
    return str((value if is_definition else kind).__module__)


@lru_cache(maxsize=1024)
def _imports_of(code: types.CodeType) -> frozenset[str]:
    """Return the modules that the import statements of this code name."""
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")


def _named_by(text: str) -> bytearray | None:
    """Describe the environment variables that a string names, as in `"RATE"` or `"$DATA/train"`, if there are any.

    The code that looks such a name up may be anywhere, as in a helper, a library or a shell.
    """
    if "$" in text:
        return _variables(_EXPANDED_NAME.findall(text))
    return _variables([text]) if text.isascii() and text.isidentifier() and text.encode() in RAW_ENVIRON else None


def _variables(names: Iterable[str]) -> bytearray | None:
    """Describe the values that calls inherit for those of these names that are environment variables, if any are."""
    found = sorted({(name, os.environ[name]) for name in names if name in os.environ and _is_inherited(name)})
    return bytearray(ascii(found).encode()) if found else None


@lru_cache(maxsize=1024)
def _is_inherited(name: str) -> bool:
    """Return whether calls get this variable from the client. `_` is the shell's note of its last command."""
    return name != "_" and not name.startswith(_OWN_PREFIX) and name in surroundings.environment()


def _digest(value: Any, within: frozenset[int] = frozenset()) -> bytes:
    if type(value) in SCALARS and type(value) is not str:
        return hashlib.sha256(marshal.dumps(value, 2)).digest()  # that version has no back-references
    fingerprinter = _Fingerprinter(hasher := pickler.Hasher(), within)
    fingerprinter.dump(value)
    hasher.write(",".join(packages.versions(fingerprinter.modules)).encode())
    return hasher.hash.digest()


def of_value(value: object) -> bytes:
    """Hash a function, or any other value, with all of the script and the versions of the packages that it uses."""
    return _digest(value)


def of_arguments(arguments: tuple[Any, ...], keywords: Mapping[str, object]) -> bytes:
    """Hash the arguments of a call."""
    if not keywords and SCALARS.issuperset(map(type, arguments)):
        named = [_named_by(each) for each in arguments if type(each) is str]
        return hashlib.sha256(marshal.dumps((arguments, named), 2)).digest()
    return of_value((arguments, keywords))


class OptionHashes(NamedTuple):
    """The hashes of the options with which a call is submitted."""

    of_result: bytes = b""  # those that can change what it computes
    of_all: bytes = b""  # with those that only decide where and when it runs


def of_options(options: Mapping[str, object], spec: JobSpec) -> OptionHashes:
    """Hash an executor's options. `spec` was made from them, and has the content of their requirements."""
    of_result = of_value(([options.get(name) or None for name in _RESULT_OPTIONS], spec.environment))
    return OptionHashes(of_result, of_value((repr(sorted(options.items())), spec.max_running))[:4])


def of_surroundings(captured: bytes, initializer: object, seed: bytes) -> bytes:
    """Hash what all calls of a job share, such as the variables of the project's modules, and the directory.

    Of the environment it takes only what the script assigns, and the command line only if a module seems to read it.
    `seed` is the state of numpy's generator that the executor's first call continues.
    """
    variables = {
        (name, repr(path)): value.version if value.content is None else _of_pickle(value.content)
        for name, path, value in variables_in(pickle.loads(captured))
    }
    assigned = (name for text in sources.script_source() for name in sources.changes_in(text, is_script=True).names)
    reads_arguments = any(map(_reads_arguments, map(sources.read, pickler.users_modules().values())))
    read = _variables(assigned), sys.argv[1:] if reads_arguments else None
    state = sys.implementation.cache_tag, sys.flags.optimize, settings.changed_settings(), seed
    return of_value((sorted(variables.items()), read, os.getcwd(), initializer, state, other_code.digests()))


def of_project(code: Modules) -> bytes:
    """Hash the order of the project's folders in `sys.path`, and the variables and packages that its modules name."""
    used = _variables(_names_in(code)), ",".join(packages.versions(_imported_by(code))).encode()
    return of_value((list(map(os.path.relpath, code.path)), used))


@lru_cache(maxsize=1)
def _imported_by(code: Modules) -> frozenset[str]:
    """Return the top-level names that these modules may import."""
    return frozenset(name for _, source in code.sources() for name in packages.imported_by(source))


@lru_cache(maxsize=1)
def _names_in(code: Modules) -> frozenset[str]:
    """Return the words in these modules that may name an environment variable."""
    found = {pair for _, source in code.sources() for pair in _NAME_IN_SOURCE.findall(source)}
    return frozenset((quoted or expanded).decode() for quoted, expanded in found)


def _of_pickle(content: bytes) -> bytes:
    """Hash the value in a pickle."""
    return of_value(pickle.loads(content))


@lru_cache(maxsize=1024)
def _reads_arguments(source: str) -> bool:
    """Return whether a module may read the command line."""
    return not _READS_ARGUMENTS.isdisjoint(re.findall(r"\w+", source))
