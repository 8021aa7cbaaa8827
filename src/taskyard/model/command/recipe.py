"""The recipe: a job's command with its placeholders found, from which a worker builds each task's command."""

import posixpath
from typing import Annotated

import msgspec

from taskyard.model.code.record import Code
from taskyard.model.command.environment import Environment
from taskyard.model.command.python_spec import PythonSpec
from taskyard.model.process_state import ProcessState
from taskyard.model.signals import Whom
from taskyard.model.text import from_bytes

# Fields, which say what a placeholder stands for: {}, {index}, {.}, {/}, {/.} and {//}. From 0 up, a field is a column.
ITEM, INDEX, STEM, BASE, BASE_STEM, FOLDER = -1, -2, -3, -4, -5, -6

SCRIPT_VARIABLE = "TASKYARD_SCRIPT"  # the path of the attempt's copy of its script

Word = list[bytes | int]  # literal text and placeholders


class Window(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The size of a terminal, in characters."""

    rows: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    columns: Annotated[int, msgspec.Meta(ge=0, le=65535)]


class EarlySignal(msgspec.Struct, frozen=True):
    """A signal that warns a task some time before its time limit."""

    number: int  # of the signal
    seconds: float  # before the time limit
    to: Whom  # which of the task's processes get it


class Recipe(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Everything that a worker needs to launch any task of one job."""

    words: list[Word]  # the program and its arguments
    prefers_bash: bool = False  # the first word is /bin/sh, which a worker that has bash replaces with that
    # The field that each variable holds. A script reads its values from these, so they are never parsed as code.
    shell_variables: dict[str, int] = {}
    columns: list[bytes] = []  # the names of a table's columns; an item is then a row's cells, joined by NUL
    is_batched: bool = False  # --batch: an item is several values, joined by NUL
    cwd: bytes
    env: list[tuple[bytes, bytes]] = []  # names and values
    umask: int
    process: ProcessState | None = None  # the submitter's; None leaves the task with its worker's
    output: bytes | None = None  # the file for stdout; None: Taskyard keeps the output
    error: bytes | None = None  # the file for stderr; None: wherever stdout goes
    truncate: bool = False  # empty those files first, and do not append
    has_many_tasks: bool = False  # if so, the tasks share any output file whose name has no {index}
    first_serial: int = 0  # the {serial} of its first task; the store sets it
    script: bytes | None = None  # the text of a stored script; `words` are then its arguments
    task_variables: dict[bytes, bytes] = {}  # their values have launch-time placeholders
    early_signal: EarlySignal | None = None
    environment: Environment | None = None  # that the worker builds, and runs the tasks in
    setup: bytes | None = None  # a shell command that each machine runs before the first task
    pin: bool = False  # each task gets fixed cores of its own
    stdin: bool = False  # the submitter will send input
    pty: Window | None = None  # the task gets a terminal of this size
    python: PythonSpec | None = None  # then `words` is empty, and the task is a runner or a call
    # The names in `env` that the user set explicitly. Only these reach a worker that does not share the user's files.
    given_variables: list[bytes] = []
    cwd_given: bool = False  # the user chose `cwd` explicitly
    code: Code | None = None  # its project and modules, as they were at the submission
    collect: list[str] = []  # the patterns of --collect
    follows_tasks: bool = False  # --after-each: a task may need files that were written after the job had begun
    work_folder: str = ""  # the key of the folder in which it runs its snapshot, if it does; the agent sets it

    def argv(self, index: int, item: bytes) -> list[bytes]:
        """Return the program and arguments of the task with this index and item.

        In a batch, an argument with a placeholder for the item is repeated for each of the values.
        """
        values = self.values_in(item)
        return [
            b"".join([part if isinstance(part, bytes) else self.value(part, index, value) for part in word])
            for word in self.words
            for value in (values if any(isinstance(part, int) and part != INDEX for part in word) else [item])
        ]

    def values_in(self, item: bytes) -> list[bytes]:
        """Return the values of a batch, or else just the item."""
        return item.split(b"\0") if self.is_batched else [item]

    def value(self, field: int, index: int, item: bytes) -> bytes:
        """Return what one placeholder stands for in the task with this index and item. A batch is one value a line."""
        if field >= 0:
            return item.split(b"\0")[field]
        if field == INDEX:
            return b"%d" % index
        if field == ITEM:
            return describe_row(self.columns, item) if self.columns else item.replace(b"\0", b"\n")
        if field == FOLDER:
            return posixpath.dirname(item.rstrip(b"/") or item) or b"."
        path = posixpath.basename(item.rstrip(b"/")) if field in (BASE, BASE_STEM) else item
        return posixpath.splitext(path)[0] if field in (STEM, BASE_STEM) else path

    def item_text(self, index: int, item: bytes) -> str:
        """Return a task's item as users see it."""
        return from_bytes(item.replace(b"\0", b" ") if self.is_batched else self.value(ITEM, index, item))

    def parameters(self, item: bytes) -> dict[str, str] | None:
        """Return a task's value in each column of its table or grid, or None if the job has neither."""
        cells = zip(self.columns, item.split(b"\0"), strict=False)
        return {from_bytes(name): from_bytes(value) for name, value in cells} or None


def describe_row(columns: list[bytes], item: bytes) -> bytes:
    """Format a table's row as `column=value` pairs."""
    return b" ".join(b"%s=%s" % pair for pair in zip(columns, item.split(b"\0"), strict=True))
