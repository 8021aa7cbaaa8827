"""The part of a specification that makes a job one of Python calls, or of the replicas of a context."""

import re
from typing import Annotated

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_RESUME_NAME_LENGTH
from taskyard.model.text import quoted

BlobName = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
InterpreterFlag = Annotated[str, msgspec.Meta(pattern=r"^-(OO?|bb?|B|Xdev|Xutf8)$")]


class ReplicaSpec(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """How to load a context, and how many copies (replicas) of it to keep for how long."""

    key: BlobName  # identifies the context; equal for the same code, arguments and environment
    load: BlobName  # the blob that holds the pickled call which loads it
    max_replicas: Annotated[int, msgspec.Meta(ge=1, le=10**9)] | None = None
    keep: str = "10m"  # how long an idle replica stays loaded
    # The loading call as `contexts` shows it to its owner, such as model('mini').
    call: Annotated[str, msgspec.Meta(max_length=200)] = ""
    origin: Annotated[str, msgspec.Meta(max_length=64)] = ""  # a digest of the client's arguments and module variables


class PythonSpec(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The part of a submission that makes it a job of Python calls or, with `replicas`, of a context's replicas.

    Such a job starts out with no tasks. A runner is the Python process on a worker that runs them.
    """

    executable: str  # the path of the client's interpreter
    version: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,3}\.[0-9]{1,3}$")]  # of that interpreter, such as 3.12
    path: list[str] = []  # the client's sys.path
    session: str = ""  # identifies the client; runners are reused only within one session
    group: str = ""  # jobs with the same group, those of one executor, count together against `max_running`
    executor: str = ""  # identifies an executor that has runners of its own, which end when it shuts down
    detach: bool = False  # the calls go on after their client has gone
    context: int | None = None  # the id of the job whose replicas its calls need
    parent: str | None = None  # the task that submits this job, and lends it its CPUs
    replicas: ReplicaSpec | None = None
    flags: list[InterpreterFlag] = []  # the interpreter's options, such as -O
    setup: bytes = b""  # a pickle of what a runner takes over from the client before it runs these calls
    checksums: bytes = b""  # of the modules of a job with a context, by which a replica tells that it is outdated
    # A runner is replaced after this many calls.
    calls_per_runner: Annotated[int, msgspec.Meta(ge=1, le=10**9)] | None = None
    has_futures: bool = False  # its large results are kept until the client releases them
    # The name under which a later run of the program finds these calls. It needs `detach`.
    resume: Annotated[str, msgspec.Meta(max_length=MAX_RESUME_NAME_LENGTH)] = ""
    droppable: bool = False  # once its client has gone, such a run may cancel the waiting calls that it does not want


def check_blob_name(name: str) -> str:
    """Return the name, or raise BadInput if it does not have the form of a blob's name."""
    if not re.fullmatch("[0-9a-f]{64}", name):
        raise BadInput(f"{quoted(name)} cannot name a value. Give 64 hexadecimal digits.")
    return name
