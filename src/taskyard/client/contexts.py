"""Contexts: costly state, such as a model, that a runner loads once."""

import functools
import hashlib
import itertools
import marshal
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, cast, overload

import msgspec

from taskyard import blobs, pickling
from taskyard.client import leases, packing
from taskyard.client.session import session_of
from taskyard.client.specs import job_spec
from taskyard.inheritance.settings import interpreter_flags
from taskyard.inheritance.setup import origin_of
from taskyard.model.calls import PythonSpec, ReplicaSpec
from taskyard.model.errors import BadInput, NotFound
from taskyard.model.spec import Ask, JobSpec, about, check_count, terms_of
from taskyard.model.text import encode_json
from taskyard.model.units import parse_duration, parse_size
from taskyard.pickling import Purpose, script

if TYPE_CHECKING:
    from taskyard.client.client import Client

P = ParamSpec("P")
T = TypeVar("T")

# These differ from one shell, terminal or task to the next, and never matter to what is loaded.
_INCIDENTAL = frozenset(
    {"_", "SHLVL", "OLDPWD", "PWD", "TERM", "COLUMNS", "LINES", "TMUX_PANE", "WINDOWID", "SSH_AUTH_SOCK"}
    | {f"TASKYARD_{name}" for name in ("JOB_ID", "INDEX", "ITEM", "ATTEMPT", "ATTEMPT_ID", "WORKER", "CPUS")}
)


@dataclass(frozen=True)
class _Size:
    mem: str | None
    gpus: float | None
    gpu_mem: str | None
    max_replicas: int | None
    keep: str


class ContextRef(pickling.StandIn):
    """A context with its arguments. In a call it arrives as the loaded value."""

    def __init__(
        self, load: Callable[..., object], size: _Size, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        self.size = size
        shown = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in keywords.items())]
        text = ", ".join(shown)
        self.name = str(getattr(load, "__name__", "context"))  # every user sees this, and only its owner the call
        self.call = f"{self.name}({text if len(text) <= 80 else text[:77] + '...'})"
        inner = packing.Needs()
        self.content = packing.dumps((load, arguments, dict(sorted(keywords.items()))), inner, Purpose.COPY)
        if inner.contexts:
            raise BadInput("a context cannot take another as an argument. Pass both to the call.")
        self.key = _key_of(self.content)

    def __repr__(self) -> str:
        return f"<taskyard context {self.call}>"

    def __reduce__(self) -> tuple[object, ...]:
        packing.notice(self)
        return pickling.context_value, (self.key,)


@functools.lru_cache(maxsize=4)
def _key_of(content: bytes) -> str:
    """A pickle refers back to a string that it has met, but not to an equal one. That must not tell two apart."""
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


class Context(Generic[P, T]):
    def __init__(self, load: Callable[P, T], size: _Size) -> None:
        functools.update_wrapper(self, load)
        self._load, self._size = load, size

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> T:
        """Nothing is loaded here. The result stands for the value, and has its type, in a call's arguments."""
        return cast(T, ContextRef(self._load, self._size, arguments, keywords))


@overload
def context(load: Callable[P, T], /) -> Context[P, T]: ...
@overload
def context(
    *,
    mem: str | None = ...,
    gpus: float | None = ...,
    gpu_mem: str | None = ...,
    max_replicas: int | None = ...,
    keep: str = ...,
) -> Callable[[Callable[P, T]], Context[P, T]]: ...
def context(
    load: Callable[..., object] | None = None,
    /,
    *,
    mem: str | None = None,
    gpus: float | None = None,
    gpu_mem: str | None = None,
    max_replicas: int | None = None,
    keep: str = "10m",
) -> object:
    """Mark a function that loads something costly. It runs once in each runner that needs its result."""
    size = _Size(mem and str(mem), gpus, gpu_mem and str(gpu_mem), max_replicas, str(keep))
    terms_of(Ask(mem=size.mem, gpus=gpus, gpu_mem=size.gpu_mem))
    check_count(max_replicas, "max_replicas", 1)
    with about("keep"):
        parse_duration(size.keep)
    return functools.partial(Context, size=size) if load is None else Context(load, size)


def python_spec(**fields: Any) -> PythonSpec:
    if script.is_loading_call and fields.get("session") != "":  # with an empty session, it only checks options
        raise RuntimeError(
            "a module submits calls as it is imported, and so would again in each runner that imports it. "
            'Put that code in a function, or under `if __name__ == "__main__":`.'
        )
    path = [os.path.abspath(folder) for folder in sys.path]
    return PythonSpec(
        executable=sys.executable, version=pickling.python_version(), path=path, flags=interpreter_flags(), **fields
    )


def replica_spec(
    contexts: Iterable[ContextRef], like: JobSpec | None = None, setup: bytes = b""
) -> tuple[JobSpec, bytes]:
    """The job whose runners hold all of these at once, with the surroundings of `like`, and what they load.

    They adopt `setup` first. It is not a part of the identity of a deployed context.
    """
    held = sorted(contexts, key=lambda each: each.key)
    sizes, like = [each.size for each in held], like or job_spec(None, {"python": python_spec()})
    content = pickling.dumps([(pickling.SETUP_KEY, setup)] * bool(setup) + [(each.key, each.content) for each in held])
    mem, gpu_mem = (sum(parse_size(getattr(size, name) or "0B") for size in sizes) for name in ("mem", "gpu_mem"))
    gpus = sum(size.gpus or 0 for size in sizes)
    spec = JobSpec(
        name=" + ".join(each.name for each in held)[:200],
        mem=f"{mem}B" if mem else None,
        gpu_mem=f"{gpu_mem}B" if gpu_mem else None,
        gpus=gpus if gpus <= 1 else -(-gpus // 1),
        **{name: getattr(like, name) for name in ("cwd", "cwd_given", "base_env", "env", "umask", "queue", "labels")},
        process=like.process,
    )
    assert like.python is not None
    lasting = {name: value for name, value in sorted((like.base_env | like.env).items()) if name not in _INCIDENTAL}
    interpreter = like.python.executable, like.python.path, *like.python.flags
    identity = encode_json(
        [spec.mem, spec.gpu_mem, spec.gpus, spec.cwd, spec.queue, spec.labels, spec.umask, lasting, interpreter]
    )
    replicas = ReplicaSpec(
        key=hashlib.sha256(encode_json([each.key for each in held]) + identity).hexdigest(),
        load=hashlib.sha256(content).hexdigest(),
        max_replicas=min(filter(None, (size.max_replicas for size in sizes)), default=None),
        keep=max((size.keep for size in sizes), key=parse_duration),
        call=" + ".join(each.call for each in held)[:200],
        origin=origin_of(setup) if setup else "",
    )
    spec.python = msgspec.structs.replace(
        like.python,
        group="",
        executor="",
        detach=False,
        parent=None,
        setup=b"",
        calls_per_runner=None,
        replicas=replicas,
    )
    return spec, content


def open_context(client: "Client", spec: JobSpec, content: bytes, *, warn: bool = False) -> int:
    """The id of its job, which may be there already."""
    assert spec.python is not None and spec.python.replicas is not None
    client.status()  # which starts the local server
    blobs.upload(client.endpoint, spec.python.replicas.load, content)
    try:
        submitted = client.submit_spec(spec)
    except NotFound:  # the server was restarted in between, and has forgotten who sent it
        blobs.upload(client.endpoint, spec.python.replicas.load, content)
        submitted = client.submit_spec(spec)
    leases.hold(session_of(client), submitted.id)
    if warn:
        for notice in submitted.notices:
            print(f"taskyard: {notice}", file=sys.stderr)
    return submitted.id


def as_context(value: object) -> ContextRef:
    if not isinstance(value, ContextRef):
        raise BadInput('that is no context. Call a function that has @taskyard.context, as in model("mini").')
    return value
