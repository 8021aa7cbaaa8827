"""Turn calls into bytes, and results back into values."""

import hashlib
import io
import itertools
import marshal
import pickle
import sys
import threading
import time
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Protocol, cast

from cloudpickle import list_registry_pickle_by_value

from taskyard import pickling
from taskyard.client.calls import segments
from taskyard.client.calls.segments import SHARED_BYTES, ArgumentWriter, Segment
from taskyard.internals import numpy as numpy_internals
from taskyard.model.call_graph import Ending, Task
from taskyard.model.calls import Results
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.messages.endpoint import Endpoint
from taskyard.pickling import LARGE_BYTES, SCALARS, Purpose, Rebuilt, Reducer, pickler, stored
from taskyard.pickling.results import stored_bytes
from taskyard.pickling.stored import APART_BYTES, Pickled
from taskyard.transport import blobs

_INLINE_FUNCTION_BYTES = 4096
_INLINE_SETUP_BYTES = 8192  # it goes to a worker with each assignment
_MOST_REMEMBERED = 256
_QUICKEST_RELOAD_SECONDS = 50e-6  # so a tight loop of submissions pays nothing for the search
_MISSING = object()
_noticing = threading.local()
_CALL = Purpose.CALL
# The pickle of arguments that are all in one record is the same but for the reference.
_BEFORE_REFERENCE, _AFTER_REFERENCE = pickle.dumps(Rebuilt(stored.load, b"?" * stored.REFERENCE_BYTES)).split(
    b"?" * stored.REFERENCE_BYTES
)


class CallFailed(TaskyardError):
    """A call ended without returning or raising: its process died, it passed a limit, or its worker was lost."""


class RemoteTraceback(Exception):
    """The cause of an exception that a call raised. Its text is the traceback from the worker."""


class Source(Protocol):
    """A future that is an argument of a call."""

    def origin(self) -> tuple[Any, int]: ...
    def ending(self) -> Ending | None: ...


@dataclass(slots=True)
class CallInputs:
    """What ties one call to others: the futures that it takes, or what it takes to resume it."""

    sources: Mapping[int, Source] | None = None  # by the keys that stand for them in its pickle
    definitions: str = ""  # the blob with the classes and functions that their results may refer to
    joins: Task | None = None  # the call of an earlier run whose outcome it takes
    resume_key: bytes = b""  # by which a later run finds it
    code: str = ""  # the digest of the project's modules that went into that key
    identity: int = 0  # stands for its future in the keys of resumable calls
    item: bytes = b""  # the pickled call, once it is in a chunk


@dataclass(slots=True)
class Needs:
    """The blobs, contexts and futures that some pickles refer to, and that must be sent with them."""

    blobs: dict[str, bytes | Segment] = field(default_factory=dict)  # by name
    lasting: set[str] = field(default_factory=set)  # the blobs that later calls use too, so the server keeps them
    contexts: dict[str, "ContextRef"] = field(default_factory=dict)  # by their key
    inputs: dict[int, Source] | None = None  # futures, by their key
    linked: dict[int, CallInputs] | None = None  # by each call's rank among those that are added together

    def add_blob(self, content: bytes) -> str:
        """Add a blob, and return its name."""
        name = hashlib.sha256(content).hexdigest()
        self.blobs.setdefault(name, content)
        return name


def dumps(value: object, needs: Needs, purpose: Purpose = Purpose.CALL, reducer: Reducer | None = None) -> bytes:
    """Pickle a value, and record in `needs` every context that occurs in it."""
    outer, _noticing.needs = getattr(_noticing, "needs", None), needs
    try:
        return pickling.dumps(value, purpose, reducer)
    finally:
        _noticing.needs = outer


def noticed() -> Needs | None:
    """Return where to record the contexts and futures in the value that this thread is pickling for a call."""
    return getattr(_noticing, "needs", None)


@dataclass(frozen=True)
class ReplicaOptions:
    """The options that were given to `@taskyard.context`."""

    mem: str | None
    gpus: float | None
    gpu_mem: str | None
    max_replicas: int | None
    keep: str


class ContextRef(pickling.StandIn):
    """A placeholder for a context with particular arguments. A call receives the loaded value in its place."""

    def __init__(
        self, load: Callable[..., object], size: ReplicaOptions, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        self.size = size
        shown = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in keywords.items())]
        text = ", ".join(shown)
        self.name = str(getattr(load, "__name__", "context"))  # every user sees this, and only its owner the call
        self.call = f"{self.name}({text if len(text) <= 80 else text[:77] + '...'})"
        inner = Needs()
        self.content = dumps((load, arguments, dict(sorted(keywords.items()))), inner, Purpose.COPY)
        if inner.contexts:
            raise BadInput("a context cannot take another as an argument. Pass both to the call.")
        if inner.inputs:
            raise BadInput("a context cannot take a future as an argument. Give it the future's result().")
        self.key = _key_of(self.content)

    def __repr__(self) -> str:
        return f"<taskyard context {self.call}>"

    def __reduce__(self) -> tuple[object, ...]:
        if needs := noticed():
            needs.contexts[self.key] = self
        return pickling.context_value, (self.key,)


@lru_cache(maxsize=4)
def _key_of(content: bytes) -> str:
    """Hash a context's pickle into the key that identifies it.

    A pickle refers back to a string that it has met, but not to an equal one. The hash ignores that difference.
    """
    import pickletools

    digest, last, others = hashlib.sha256(), None, itertools.count()
    memo: list[Any] = []
    for operation, argument, _ in pickletools.genops(content):
        if operation.name == "MEMOIZE":
            memo.append(last if last else next(others))
        elif operation.name != "FRAME":
            is_reference = operation.name in ("BINGET", "LONG_BINGET")
            meaning = memo[cast(int, argument)] if is_reference else (operation.name, argument)
            last = meaning if isinstance(argument, str) else None
            digest.update(marshal.dumps(meaning, 2))  # that version has no references
    return digest.hexdigest()


@dataclass(slots=True)
class PackedFunction:
    """A pickled function, ready to be put before the arguments of each call."""

    prefix: bytes  # of each call's item
    needs: Needs
    watched: list[tuple[Callable[[], object], object]] | None  # while these hold, it would be pickled the same


class Functions:
    """A cache of pickled functions. It pickles a function again only if what it refers to may have changed."""

    def __init__(self, purpose: Purpose, reducer: Reducer | None) -> None:
        self._purpose, self._reducer = purpose, reducer
        self._known: dict[object, PackedFunction] = {}
        self._by_value: set[str] = set()  # the modules that were registered with cloudpickle when those were pickled

    def pack(self, function: Callable[..., object]) -> PackedFunction:
        """Return the pickled function, from the cache if nothing that it refers to has changed."""
        if (by_value := list_registry_pickle_by_value()) != self._by_value:
            self._known, self._by_value = {}, by_value
        plain = isinstance(function, types.FunctionType | types.BuiltinFunctionType)
        known = self._known.get(function) if plain else None
        if known and all(look() is seen for look, seen in known.watched or ()):
            return known
        needs, watched = Needs(), _watch(function, set()) if plain else None
        sent = pickler.as_global(function) if self._purpose is Purpose.CALL else function
        content = dumps(sent, needs, self._purpose, self._reducer)
        if watched is None and len(content) <= _INLINE_FUNCTION_BYTES:
            return PackedFunction(pickling.INLINE + len(content).to_bytes(4) + content, needs, None)
        name = needs.add_blob(content)
        unwatched = pickling.FRESH if sent is function else pickling.GLOBAL
        packed = PackedFunction((unwatched if watched is None else pickling.KEPT) + name.encode(), needs, watched)
        if watched is not None:
            needs.lasting.add(name)
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._known[function] = packed
        return packed


def _watch(value: object, seen: set[int]) -> list[tuple[Callable[[], object], object]] | None:
    """Return pairs of a getter and its present value. While all stay the same, so does the pickle of `value`.

    Return None if the pickle could change in a way that no getter would show.
    """
    if type(value) in SCALARS or id(value) in seen or pickler.is_importable(value):
        return []
    if isinstance(value, types.ModuleType):
        return None if pickler.is_sent_by_value(value.__name__) else []
    if not isinstance(value, types.FunctionType) or value.__closure__ or value.__dict__ or value.__kwdefaults__:
        return None
    if pickler.hidden_lookups(value.__code__):
        return None
    seen.add(id(value))
    looks: list[Callable[[], object]] = [partial(getattr, value, "__code__"), partial(getattr, value, "__defaults__")]
    looks += [partial(value.__globals__.get, name, _MISSING) for name in pickler.names_in(value.__code__)]
    watched = [(look, look()) for look in looks]
    for part in (*(value.__defaults__ or ()), *(found for _, found in watched[2:] if found is not _MISSING)):
        if (more := _watch(part, seen)) is None:
            return None
        watched += more
    return watched


class Reloads:
    """Notices that one of the user's own modules has been loaded again, as a notebook's are when they are edited."""

    def __init__(self) -> None:
        self._specs: dict[str, object] = {}
        self._modules = 0
        self._asked_at = 0.0

    def happened(self) -> bool:
        """Return whether a module has been reloaded since the last call."""
        before, self._asked_at = self._asked_at, time.monotonic()
        if self._asked_at - before < _QUICKEST_RELOAD_SECONDS:
            return False
        found = any(_spec_of(name) is not spec for name, spec in self._specs.items())
        if found or self._modules != len(sys.modules):
            self._modules = len(sys.modules)
            self._specs = {name: _spec_of(name) for name in pickling.own_modules()}
        return found


def _spec_of(name: str) -> object:
    return getattr(sys.modules.get(name), "__spec__", None)


def _in_blob(content: bytes, needs: Needs) -> Rebuilt:
    """Move a pickle into a blob, and return a small object that unpickles to the same value."""
    return Rebuilt(pickling.load_blob, needs.add_blob(content))


def pack_setup(content: bytes, needs: Needs) -> bytes:
    """Return a pickled setup as it goes into a job's spec. A large one becomes a blob, which each call must name."""
    if len(content) <= _INLINE_SETUP_BYTES:
        return content
    packed = pickle.dumps(_in_blob(content, needs))
    needs.lasting.update(needs.blobs)
    return packed


def seed_prefix() -> bytes:
    """Return the bytes that give an executor's first call the state of numpy's generator, if the script seeded it.

    Only the runner of that one call continues the seeded sequence, so no two runners draw the same numbers.
    """
    if not numpy_internals.was_seeded():
        return b""
    state = pickle.dumps(sys.modules["numpy.random"].get_state())
    return pickling.SEEDED + len(state).to_bytes(4) + state


def pack_arguments(
    arguments: tuple[object, ...], keywords: Mapping[str, object], needs: Needs, writer: ArgumentWriter
) -> bytes:
    """Pickle a call's arguments, and store them apart unless they are small.

    If they are large, each is stored by itself, so that calls can share it.
    """
    if not keywords and SCALARS.issuperset(map(type, arguments)) and sum(map(sys.getsizeof, arguments)) < APART_BYTES:
        return pickle.dumps((arguments, keywords), pickle.HIGHEST_PROTOCOL)
    values, apart_bytes = (*arguments, *keywords.values()), writer.apart_bytes
    whole = _pickled((arguments, keywords), values, needs, apart_bytes)
    if whole.size < apart_bytes:
        return whole.whole()
    if whole.size >= LARGE_BYTES and len(values) > 1:
        each = {id(value): _pickled(value, (value,), needs, SHARED_BYTES) for value in values}
        if sum(pickled.size for pickled in each.values() if pickled.size < SHARED_BYTES) < LARGE_BYTES:
            large = {key: pickled for key, pickled in each.items() if pickled.size >= SHARED_BYTES}
            apart = {key: Rebuilt(stored.load, _store(pickled, needs, writer)) for key, pickled in large.items()}
            rest = tuple(apart.get(id(value), value) for value in arguments)
            return dumps((rest, {key: apart.get(id(value), value) for key, value in keywords.items()}), needs)
    return _BEFORE_REFERENCE + _store(whole, needs, writer) + _AFTER_REFERENCE


def _pickled(value: object, parts: tuple[object, ...], needs: Needs, apart_bytes: int) -> Pickled:
    """Pickle a value as `dumps` does, but keep its large buffers out of band. `parts` are the objects in it."""
    outer, _noticing.needs = getattr(_noticing, "needs", None), needs
    try:
        return Pickled(value, _CALL, apart_bytes, is_plain=all(map(stored.is_plain, parts)))
    finally:
        _noticing.needs = outer


def _store(pickled: Pickled, needs: Needs, writer: ArgumentWriter) -> bytes:
    """Put a value into a segment, add that to `needs`, and return the encoded reference."""
    segment, reference = writer.store(pickled)
    needs.blobs[segment.name] = segment
    return reference


def fetch_large(results: Results, server: Endpoint) -> None:
    """Map or download the results that are stored apart, so that `unpack` can load them."""
    segments.fetch(results.values, server)
    for at, value in enumerate(results.values if results.count == 1 or len(results.values) == 1 else ()):
        if value[:1] in (pickling.RETURNED_BLOB, pickling.RAISED_BLOB):
            content = io.BytesIO()
            content.write(value[:1].lower() + value[1 : -pickling.NAME_BYTES])
            blobs.download(server, value[-pickling.NAME_BYTES :].decode(), content)
            results.values[at] = content.getvalue()


def can_stay_on_server(results: Results) -> bool:
    """Return whether these results are one large value, which need not be fetched until it is asked for."""
    return results.count == 1 and stored_bytes(results.values[0]) >= stored.ALONE_BYTES


def arguments_of(results: Results, at: int) -> str:
    """Describe the arguments of the `at`-th of these calls, if it raised an exception and its runner could say."""
    value = results.value_at(at)
    with suppress(Exception):
        if value[:1] == pickling.RAISED:
            return str(pickle.loads(value.partition(b"\n")[2])[5])
    return ""


def unpack(results: Results, at: int, job: int | None, position: int) -> tuple[Any, BaseException | None]:
    """Unpickle the `at`-th of these results, and return (value, None) or (None, exception)."""
    if not results.values:
        detail = f": {results.detail}" if results.detail else ""
        return None, CallFailed(f"call {job}.{position} {results.state}{detail}")
    value = results.value_at(at)
    try:
        if value[:1] == pickling.RETURNED:
            return pickle.loads(memoryview(value)[1:]), None
        if isinstance(value, segments.Fetched):
            return stored.loads(value.record), None
        return None, _error(value.partition(b"\n")[2])
    except (Exception, SystemExit) as error:
        return None, error


def _error(content: bytes) -> BaseException:
    """Rebuild a call's exception from `pickling.dump_error`, with the worker's traceback as its cause."""
    import tblib

    forms, described, message, text, frames, *_ = pickle.loads(content)
    rebuilt = [error for error in map(_rebuilt, forms) if error is not None]
    faithful = (error for error in rebuilt if pickling.describe(error, named=False) == message)
    error = next(faithful, rebuilt[0] if rebuilt else CallFailed(described))
    error.__cause__ = RemoteTraceback(f"\n{text.rstrip()}")
    with suppress(Exception):
        error.__traceback__ = tblib.Traceback.from_dict(frames).as_traceback() if frames else None
    return error


def _rebuilt(form: bytes) -> BaseException | None:
    """Unpickle one form of an exception, or return None if that fails.

    The later forms skip the constructor, which cannot be called again if it takes other arguments than it passes on.
    """
    with suppress(Exception):
        if isinstance(found := pickle.loads(form), BaseException):
            return found
        kind, arguments, attributes = found
        error: BaseException = kind.__new__(kind)
        error.args = arguments
        vars(error).update(attributes)
        return error
    return None
