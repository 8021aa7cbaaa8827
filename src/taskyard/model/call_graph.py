"""The records of Python calls that wait for other calls: those that take futures, and those that are resumed.

A call whose result another call takes is a *source*. A call that takes results is *linked* to its sources.
"""

from typing import Annotated

import msgspec

from taskyard.model.limits import MAX_RESUME_NAME_LENGTH
from taskyard.model.states import State

Task = tuple[int, int]  # a job's id, and a position in that job
Number = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Input = tuple[Number, Number, Number]  # the key by which a call's pickle names a future, and the source's task

MOST_RELEASES = 10_000  # in one `Release`
RENEWAL_SECONDS = 3600.0  # how often a client says that it still has futures with stored results
UNSEEN_HOLDER_SECONDS = 24 * 3600.0  # for how long such results are kept for a silent client on another machine


class Link(msgspec.Struct, array_like=True, gc=False):
    """The sources of one call."""

    position: Number  # of the call, in its job
    inputs: list[Input]
    joins: bool = False  # the call never runs, and ends as its one source does


class Ending(msgspec.Struct, array_like=True, gc=False):
    """How a source has ended."""

    job: Number
    position: Number
    state: State
    detail: str = ""  # more about its end, in words
    value: bytes = b""  # its encoded result or exception; empty if it has neither
    blobs: list[str] = []  # that `value` may need. The server fills this in


class GraphChanges(msgspec.Struct):
    """What one step of the core has changed in the links between calls, to be saved in this order."""

    links: list[tuple[int, Link]] = []  # new ones, each with its job
    values: dict[Task, bytes | None] = {}  # the results that linked calls need; None once none does
    needed_blobs: list[tuple[Task, str]] = []  # a linked call, and a blob that holds one of its inputs
    unlinked: list[tuple[int, int, int]] = []  # calls that need their inputs no more: a job, and a range of positions
    # Blobs to keep for the futures of a client: a job, the first position of an outcome, and a blob of that outcome.
    held: list[tuple[int, int, str]] = []
    causes: list[tuple[int, int, str]] = []  # calls that end without running: a job, a position, and why


class GraphRecord(msgspec.Struct):
    """The stored links, from which the core rebuilds its graph at start-up."""

    links: list[tuple[int, Link]] = []  # each with its job
    values: list[Task] = []  # the sources whose results are stored


class Release(msgspec.Struct, forbid_unknown_fields=True):
    """A client's word that it has no futures left for some stored results. It goes on holding the job's others."""

    # The first position of each outcome to let go of. None means all of the job's.
    starts: Annotated[list[Number], msgspec.Meta(max_length=MOST_RELEASES)] | None = None


class ResumeName(msgspec.Struct, forbid_unknown_fields=True):
    """The name under which a user's program resumes its calls."""

    name: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_RESUME_NAME_LENGTH)]  # as in Executor(resume=NAME)


class ResumeQuery(ResumeName):
    """Which resumable calls to list."""

    job: Number = 0  # the page begins at this job
    position: Number = 0  # and at this position in it


class ResumeKeys(msgspec.Struct):
    """The keys of consecutive resumable calls."""

    job: int
    start: int  # the position of the first
    keys: list[bytes]  # opaque to the server; empty for a call that cannot be resumed, such as one that failed
    is_finished: bool = True  # none of these calls waits or runs
