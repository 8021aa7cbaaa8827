"""The bodies that carry a job's output and input."""

from typing import Annotated, Literal

import msgspec

from taskyard.model.api.base import IDLE_SECONDS, Count, Request, WaitSeconds
from taskyard.model.api.jobs import (
    Progress,
)
from taskyard.model.command.recipe import Window
from taskyard.model.states import State


class OutputQuery(Request):
    """Which of a job's output to read, in what order, and from where."""

    order: Literal["task", "written", "ended"] = "task"  # by task, by when it was written, or by when attempts ended
    stream: Literal["both", "stdout", "stderr"] = "both"
    attempt: Literal["latest", "all"] | Count = "latest"
    finished_first: bool = False  # under order=task: do not move past a task that may still write
    # Under order=task, also do not begin a task that may still write. In any order, fill in `unfinished`.
    whole: bool = False
    tail: Count | None = None  # begin this many lines before the end; ignored with a cursor
    tail_bytes: Count = 2**62  # but no more than this many bytes before it
    each_task: bool = False  # under order=task: apply `tail` to each task, and not to all of them together
    failed: bool = False  # under order=task: only tasks that finished without succeeding, which `failures` then lists
    items: bool = False  # give each piece the first 1000 characters of its task's item
    # From the previous page; empty for the first.
    cursor: Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,18}\.[0-9]{1,18}\.[0-9]{1,18})?$")] = ""
    wait: WaitSeconds = 0
    # The `summary` of the last page's progress. While that holds and there is no output, wait up to `IDLE_SECONDS`.
    seen: Annotated[str, msgspec.Meta(max_length=1000)] | None = None
    pages: Annotated[int, msgspec.Meta(ge=1, le=32)] = 32  # the most in one answer of the binary form


class Piece(msgspec.Struct, omit_defaults=True, gc=False):
    """Some bytes that one attempt wrote to one stream."""

    index: int  # of the task
    attempt: int  # the attempt's number
    stream: Literal["stdout", "stderr"]
    data: bytes
    item: str | None = None  # of the task, if the query asked for it


class TaskOutcome(msgspec.Struct, gc=False):
    """How a task has ended."""

    index: int
    item: str | None
    state: State
    outcome: str  # how its last attempt ended, as in "exit status 1"; empty if the state says it all


class OutputPage(msgspec.Struct, kw_only=True):
    """One page of a job's output."""

    pieces: list[Piece]
    cursor: str  # pass it to get the next page
    more: bool  # another page is ready now
    progress: Progress
    skipped: bool = False  # the query's `tail` or `tail_bytes` left out earlier output
    unfinished: list[int] = []  # the indexes of these pieces whose tasks have not finished, and so may run again
    # With `wait`, on the very last page: the index and latest attempt of each task that ran more than once.
    reruns: list[tuple[int, int]] = []
    failures: list[TaskOutcome] = []  # with `failed`: the tasks that this page reaches first, also those without output


class InputChunk(Request):
    """A piece of standard input for a task."""

    offset: Count  # how many bytes come before `data`
    data: bytes = b""
    end: bool = False  # the input ends after `data`
    window: Window | None = None  # the terminal's size, for a job with `pty`
    sender: Annotated[str, msgspec.Meta(max_length=64)] = ""  # names the terminal, for a `detachable` job
    takes_over: bool = False  # this sender replaces any other
    read: Count | None = None  # wait for the task to have read more bytes than this
    wait: Annotated[float, msgspec.Meta(ge=0, le=IDLE_SECONDS)] = 5.0  # the most seconds to wait for that, or for space


class InputReceipt(msgspec.Struct):
    """The response to a piece of input."""

    offset: int  # how many bytes the server has; send the rest again
    wanted: bool  # false once the task has ended
    read: int = 0  # how many bytes the task is known to have read; exact once it has ended
    listening: bool = False  # the task's terminal waits for input at `offset`, which is where a new sender begins
    replaced: bool = False  # another sender has taken over
    shortcut: str = ""  # names a socket through which `taskyard run` can feed a task on its own machine
