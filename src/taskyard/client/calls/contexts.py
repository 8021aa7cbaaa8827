"""Contexts: costly state, such as a model, that a runner loads once."""

import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

import msgspec

from taskyard import pickling
from taskyard.client.calls import leases
from taskyard.client.calls.packing import ContextRef, ReplicaOptions
from taskyard.client.calls.session import session_of
from taskyard.client.code.capturing import Capture
from taskyard.client.requests.calls import CallRequests
from taskyard.client.submission.specs import job_spec
from taskyard.inheritance.settings import interpreter_flags
from taskyard.inheritance.setup import origin_of
from taskyard.model.command.python_spec import PythonSpec, ReplicaSpec
from taskyard.model.command.spec import Ask, JobSpec, about, check_count, task_config_of
from taskyard.model.errors import BadInput, NotFound
from taskyard.model.text import encode_json
from taskyard.model.units import parse_duration, parse_size
from taskyard.pickling import script
from taskyard.transport import blobs

P = ParamSpec("P")
T = TypeVar("T")

# These differ from one shell, terminal or task to the next, and never matter to what is loaded.
_INCIDENTAL = frozenset(
    {"_", "SHLVL", "OLDPWD", "PWD", "TERM", "COLUMNS", "LINES", "TMUX_PANE", "WINDOWID", "SSH_AUTH_SOCK"}
    | {f"TASKYARD_{name}" for name in ("JOB_ID", "INDEX", "ITEM", "ATTEMPT", "ATTEMPT_ID", "WORKER", "CPUS")}
)


class Context(Generic[P, T]):
    """A function that `@taskyard.context` has decorated."""

    def __init__(self, load: Callable[P, T], size: ReplicaOptions) -> None:
        functools.update_wrapper(self, load)
        self._load, self._size = load, size

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> T:
        """Return a placeholder to pass to calls, which receive the loaded value instead. Nothing is loaded here."""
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
    """Mark a function that loads something costly, such as a model, so that many calls share one loaded copy.

    ```python
    @taskyard.context(gpus=1)
    def model(name):
        return load_model(name)

    with taskyard.Executor() as pool:
        future = pool.submit(predict, model("mini"), "some text")
    ```

    Calling the decorated function loads nothing, and returns a placeholder. A call that gets the placeholder as an
    argument runs in a replica, which is a process that has run the function once, and receives the loaded value.

    `mem`, `gpus` and `gpu_mem` are the resources that each replica holds. `max_replicas` limits how many replicas there
    are at once. `keep` is how long an idle replica stays loaded.
    """
    size = ReplicaOptions(mem and str(mem), gpus, gpu_mem and str(gpu_mem), max_replicas, str(keep))
    task_config_of(Ask(mem=size.mem, gpus=gpus, gpu_mem=size.gpu_mem))
    check_count(max_replicas, "max_replicas", 1)
    with about("keep"):
        parse_duration(size.keep)
    return functools.partial(Context, size=size) if load is None else Context(load, size)


def python_spec(**fields: Any) -> PythonSpec:
    """Describe this interpreter for a job of calls. Refuse if a runner is importing the module that submits them."""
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
    """Return the spec of a job whose replicas hold all of these contexts, and the pickle that they load.

    The job takes its directory, environment and queue from `like`. Replicas adopt `setup` before they load. It is not a
    part of the identity of a deployed context.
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
        tmp=like.tmp,
        process=like.process,
        environment=like.environment,
        setup=like.setup,
        snapshot=like.snapshot,
        collect=like.collect,
        code=like.code,
    )
    assert like.python is not None
    lasting = {name: value for name, value in sorted((like.base_env | like.env).items()) if name not in _INCIDENTAL}
    interpreter = like.python.executable, like.python.path, *like.python.flags
    needs = spec.mem, spec.gpu_mem, spec.gpus, *filter(None, (spec.environment, spec.setup, spec.tmp))
    identity = encode_json([*needs, spec.cwd, spec.queue, spec.labels, spec.umask, lasting, interpreter])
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


def open_context(
    client: CallRequests, spec: JobSpec, content: bytes, *, warn: bool = False, code: Capture | None = None
) -> int:
    """Submit a context's job, or find the existing one, and return its id. This process then has a lease on it."""
    assert spec.python is not None and spec.python.replicas is not None
    client.status()  # which starts the local server
    blobs.upload(client.endpoint, spec.python.replicas.load, content)
    try:
        submitted = client.create_job(spec, code)
    except NotFound:  # the server was restarted in between, and has forgotten who sent it
        blobs.upload(client.endpoint, spec.python.replicas.load, content)
        submitted = client.create_job(spec, code)
    leases.hold(session_of(client), submitted.id)
    if warn:
        for notice in submitted.notices:
            print(f"taskyard: {notice}", file=sys.stderr)
    return submitted.id


def as_context(value: object) -> ContextRef:
    """Return the value if it is a context's placeholder, and otherwise raise `BadInput`."""
    if not isinstance(value, ContextRef):
        raise BadInput('that is no context. Call a function that has @taskyard.context, as in model("mini").')
    return value
