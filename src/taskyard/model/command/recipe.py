"""A job's command with its placeholders found, and how one task's values go into it."""

import posixpath
from typing import Annotated

import msgspec

from taskyard.model.calls import PythonSpec
from taskyard.model.process_state import ProcessState
from taskyard.model.signals import Whom
from taskyard.model.text import from_bytes

# What a placeholder stands for. From 0 up: that column of the table's row.
ITEM, INDEX, STEM, BASE, BASE_STEM = -1, -2, -3, -4, -5

SCRIPT_VARIABLE = "TASKYARD_SCRIPT"  # the path of the attempt's copy of its script

Word = list[bytes | int]  # literal text and placeholders


class Window(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rows: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    columns: Annotated[int, msgspec.Meta(ge=0, le=65535)]


class EarlySignal(msgspec.Struct, frozen=True):
    number: int
    seconds: float  # before the time limit
    to: Whom


class Recipe(msgspec.Struct, kw_only=True, omit_defaults=True):
    """All that a worker needs to launch any task of one job."""

    words: list[Word]
    prefers_bash: bool = False  # the first word is /bin/sh, which a worker that has bash replaces with that
    shell_variables: dict[str, int] = {}  # a script reads its values from these, so they are never parsed as code
    columns: list[bytes] = []  # a table's item is its cells, joined by NUL
    cwd: bytes
    env: list[tuple[bytes, bytes]] = []
    umask: int
    process: ProcessState | None = None  # the submitter's; None leaves the task with its worker's
    output: bytes | None = None  # None: kept by Taskyard
    error: bytes | None = None  # None: wherever the output goes
    truncate: bool = False
    has_many_tasks: bool = False  # then they share any output file that is not named after {index}
    script: bytes | None = None  # then `words` are its arguments
    task_variables: dict[bytes, bytes] = {}  # with marks to fill in
    early_signal: EarlySignal | None = None
    stdin: bool = False
    pty: Window | None = None
    python: PythonSpec | None = None  # then `words` is empty, and the task is a runner or a call
    given_variables: list[
        bytes
    ] = []  # those of `env` that were set by hand; they alone reach a worker with other files
    cwd_given: bool = False

    def argv(self, index: int, item: bytes) -> list[bytes]:
        return [
            b"".join([part if isinstance(part, bytes) else self.value(part, index, item) for part in word])
            for word in self.words
        ]

    def value(self, field: int, index: int, item: bytes) -> bytes:
        if field >= 0:
            return item.split(b"\0")[field]
        if field == INDEX:
            return b"%d" % index
        if field == ITEM:
            return describe_row(self.columns, item) if self.columns else item
        path = posixpath.basename(item.rstrip(b"/")) if field in (BASE, BASE_STEM) else item
        return posixpath.splitext(path)[0] if field in (STEM, BASE_STEM) else path

    def item_text(self, index: int, item: bytes) -> str:
        return from_bytes(self.value(ITEM, index, item))


def describe_row(columns: list[bytes], item: bytes) -> bytes:
    return b" ".join(b"%s=%s" % pair for pair in zip(columns, item.split(b"\0"), strict=True))
