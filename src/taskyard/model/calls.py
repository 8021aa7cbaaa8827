"""The messages between an executor and the server.

To the server a call and its result are opaque bytes. It never unpickles anything.
"""

from typing import Annotated

import msgspec

from taskyard.model.call_graph import Ending, Link, Number
from taskyard.model.command.python_spec import BlobName
from taskyard.model.states import State

CLIENT_GONE_SECONDS = 15.0  # after this long without its client, a job's calls are cancelled unless it is detached
UNSEEN_CLIENT_SECONDS = 3600.0  # the same after a restart of the server, for a client on another machine
MOST_JOBS_TO_RETIRE = 1000  # in one `RunnersOf`
MOST_CALLS_IN_A_BATCH = 256  # that a runner gets at once, and that share one record of an attempt
MOST_APPENDED_CALLS = 4096  # in one `Append`


class RunnersOf(msgspec.Struct, forbid_unknown_fields=True):
    """A request to stop an executor's runners. They are on the workers that ran the executor's jobs."""

    jobs: Annotated[list[Annotated[int, msgspec.Meta(ge=1, le=2**62)]], msgspec.Meta(max_length=MOST_JOBS_TO_RETIRE)]


class Append(msgspec.Struct, tag=True, omit_defaults=True):
    """From the client: add calls to a job. Sending the same calls again changes nothing."""

    job: int
    start: int  # the position of the first
    items: list[bytes]  # one pickle for each call; an empty one is a call that was cancelled
    blobs: list[BlobName] = []  # the blobs that these calls need
    lasting: list[BlobName] = []  # those of `blobs` to keep for later calls too
    links: list[Link] = []  # of those calls that take the results of others, in order
    endings: list[Ending] = []  # of their sources, as far as the client has heard of them
    keys: list[bytes] = []  # of resumable calls: one for each item, or none
    resume: str = ""  # the name that those keys are stored under. The server fills this in


class Attach(msgspec.Struct, tag=True):
    """From the client: it is alive, and wants the job's results."""

    job: int
    # Its name, by which `presence` can tell whether it still lives.
    client: Annotated[str, msgspec.Meta(max_length=200)] = ""
    pins: bool = False  # the job is a context, which is undeployed when this client goes away
    # The client wants what the calls print too, from this cursor on. An empty one means from the start.
    echo_from: Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,18}\.[0-9]{1,18}\.[0-9]{1,18})?$")] | None = None


class Delivered(msgspec.Struct, tag=True, omit_defaults=True):
    """From the client: it has received results, so the server may delete them."""

    job: int
    up_to: int  # the id of the last `Results` that it has, or 0 if there is none to report
    released: list[Number] = []  # the outcomes for which it has no futures left, by their first positions


class Close(msgspec.Struct, tag=True):
    """From the client: it will add no more calls to the job."""

    job: int


class Appended(msgspec.Struct, tag=True):
    """From the server: the calls of an `Append` are saved."""

    job: int
    size: int  # how many calls the job now has


class Results(msgspec.Struct):
    """The outcome of one or more consecutive calls."""

    id: int  # rises with each outcome that is saved
    start: int  # the position of the first call
    count: int  # how many calls
    state: State
    detail: str  # more about their end, in words
    values: list[bytes]  # pickles: one for each call, one for all, or none

    def value_at(self, at: int) -> bytes:
        """Return the pickle of the `at`-th of these calls, which is empty if they have none."""
        values = self.values
        return values[at if len(values) > 1 else 0] if values else b""


class Printed(msgspec.Struct, array_like=True):
    """Some bytes that a call wrote to one stream."""

    position: int
    is_error: bool  # to stderr
    data: bytes


class Page(msgspec.Struct, tag=True, omit_defaults=True):
    """From the server: new results of a job, and the output that came before them."""

    job: int
    results: list[Results]
    printed: list[Printed] = []
    cursor: str = ""  # where that output ends
    has_more: bool = False  # further output or results are stored, and follow at once


class Closed(msgspec.Struct, tag=True):
    """From the server: the job takes no more calls."""

    job: int
    error: str = ""  # the reason, if the client did not ask for that


FromClient = Append | Attach | Delivered | Close
ToClient = Appended | Page | Closed
