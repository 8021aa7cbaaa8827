"""Python calls: what a job of them is submitted with, and the messages between an executor and the server.

To the server a call and its result are opaque bytes. It never unpickles anything.
"""

import re
from typing import Annotated

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.states import State
from taskyard.model.text import quoted

CLIENT_GONE_SECONDS = 15.0  # after this long without its client, a job's calls are cancelled unless it is detached
UNSEEN_CLIENT_SECONDS = 3600.0  # the same after a restart of the server, for a client on another machine
MOST_JOBS_TO_RETIRE = 1000
MOST_CALLS_IN_A_BATCH = 256  # that a runner gets at once, and that share one record of an attempt
MOST_APPENDED_CALLS = 4096

BlobName = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
InterpreterFlag = Annotated[str, msgspec.Meta(pattern=r"^-(OO?|bb?|B|Xdev|Xutf8)$")]


class ReplicaSpec(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    key: BlobName  # equal for the same code, arguments and environment
    load: BlobName
    max_replicas: Annotated[int, msgspec.Meta(ge=1, le=10**9)] | None = None
    keep: str = "10m"
    call: Annotated[str, msgspec.Meta(max_length=200)] = ""  # for `contexts` to show its owner, as in model('mini')
    origin: Annotated[str, msgspec.Meta(max_length=64)] = ""  # a digest of the client's arguments and module variables


class PythonSpec(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Makes a job of calls or, with `replicas`, of the runners that hold a context. It starts out with no tasks."""

    executable: str
    version: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,3}\.[0-9]{1,3}$")]
    path: list[str] = []
    session: str = ""  # runners are shared only within one
    group: str = ""  # the jobs of one executor count together against `max_running`
    executor: str = ""  # the one that has runners of its own, which end when it shuts down
    detach: bool = False
    context: int | None = None  # the job of the replicas that its calls need
    parent: str | None = None  # the task that submits it, and lends it its CPUs
    replicas: ReplicaSpec | None = None
    flags: list[InterpreterFlag] = []  # the interpreter's options, such as -O
    setup: bytes = b""  # a pickle of what a runner takes over from the client before it runs these calls
    calls_per_runner: Annotated[int, msgspec.Meta(ge=1, le=10**9)] | None = None


class RunnersOf(msgspec.Struct, forbid_unknown_fields=True):
    """The jobs of an executor. Its runners are on the workers that ran them."""

    jobs: Annotated[list[Annotated[int, msgspec.Meta(ge=1, le=2**62)]], msgspec.Meta(max_length=MOST_JOBS_TO_RETIRE)]


class Append(msgspec.Struct, tag=True):
    """Calls from position `start` on. A repeat changes nothing, and an empty item is a call that was cancelled."""

    job: int
    start: int
    items: list[bytes]
    blobs: list[BlobName] = []  # that these calls need
    lasting: list[BlobName] = []  # of those, the ones to keep for later calls too


class Attach(msgspec.Struct, tag=True):
    """This client is alive, and wants the job's results."""

    job: int
    client: Annotated[str, msgspec.Meta(max_length=200)] = ""  # its name, from `presence`
    pins: bool = False  # the job is a context, and this client's end undeploys it


class Delivered(msgspec.Struct, tag=True):
    job: int
    up_to: int  # the id of the last `Results`


class Close(msgspec.Struct, tag=True):
    job: int


class Appended(msgspec.Struct, tag=True):
    job: int
    size: int


class Results(msgspec.Struct):
    """The outcome of some neighbouring calls."""

    id: int
    start: int
    count: int
    state: State
    detail: str
    values: list[bytes]  # one for each call, one for all, or none


class Page(msgspec.Struct, tag=True):
    job: int
    results: list[Results]


class Closed(msgspec.Struct, tag=True):
    job: int
    error: str = ""  # when the client did not ask for that


FromClient = Append | Attach | Delivered | Close
ToClient = Appended | Page | Closed


def check_blob_name(name: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", name):
        raise BadInput(f"{quoted(name)} cannot name a value. Give 64 hexadecimal digits.")
    return name
