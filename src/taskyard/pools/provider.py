"""What the server asks of whatever supplies a pool's workers."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Protocol

import msgspec

from taskyard.model.errors import TaskyardError
from taskyard.model.units import amount

_LOG_TAIL_BYTES = 4096


class EngineRefusal(TaskyardError):
    """The engine said no, or did not answer. The message is one line, in the engine's own words where it has any."""

    def __init__(self, words: str) -> None:
        super().__init__(one_line(words))


class Site(msgspec.Struct, frozen=True, kw_only=True):
    """Whose workers these are. Both names outlast a restart, and mark all that a provider makes in its engine."""

    store: str  # up to 16 lower-case letters and digits, the same for every server of one store
    pool: str
    folder: str  # for this pool's files on the server's host; the provider makes it if it needs it

    @property
    def prefix(self) -> str:
        """Goes before a worker's name in an engine that others use too."""
        return f"taskyard.{self.store}.{self.pool}."


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """One worker to start. Its name is never used for another."""

    name: str
    join: str  # a secret: it travels as TASKYARD_JOIN, and never as an argument
    cpus: int  # thousandths
    mem_bytes: int | None = None
    gpus: int = 0  # whole devices; only the machine that the engine picks knows which
    arguments: tuple[str, ...] = ()  # more options of `taskyard worker`, such as labels

    def worker_arguments(self) -> list[str]:
        """For `taskyard worker`. The provider adds what depends on the engine: GPUs, end of life, shared files."""
        memory = [f"--mem={self.mem_bytes}B"] if self.mem_bytes else []
        return [f"--name={self.name}", f"--cpus={amount(self.cpus)}", *memory, *self.arguments]


class ListedWorker(msgspec.Struct, frozen=True):
    """A worker as its engine reports it. A state that the provider does not know counts as `running`.

    `ended` means that the engine saw its processes end. `lost` means that the engine gave it up without seeing that, as
    when it loses contact with a node, so its tasks may still be running.
    """

    name: str
    state: Literal["pending", "running", "ended", "lost"]
    words: str = ""  # the engine's own: why it waits, or how it ended


class Provider(Protocol):
    """One for each pool, made anew when the pool's settings change. Making one does no I/O.

    Its methods block, for a bounded time, and are called one at a time, off the event loop. Each raises
    `EngineRefusal` and nothing else. A provider remembers nothing that it could not find in the engine again.
    """

    def start(self, launch: Launch) -> None:
        """Ask for the worker, unless the engine has one of that name.

        After a refusal the worker may exist all the same, since an answer can be lost. `workers` then shows it.
        """

    def workers(self) -> list[ListedWorker]:
        """List this site's workers. One that was started and is not listed counts as lost, or as ended if local."""

    def stop(self, name: str) -> None:
        """End the worker, tasks and all, and remove what the engine keeps of it. It does not wait.

        Call it for an ended worker too, and again for as long as `workers` lists the name.
        """


def one_line(words: str, limit: int = 500) -> str:
    """An engine's message, fit for a table. Its end is kept, since that is where a log or a traceback has the cause."""
    words = re.sub(r"taskyard://[\w.-]+", "taskyard://...", words)  # it may quote a join string, and all users see it
    line = "".join(c for c in " ".join(words.split()) if c.isprintable())
    return line if len(line) <= limit else "..." + line[3 - limit :]


def last_lines(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace").splitlines()


@contextmanager
def refusing() -> Iterator[None]:
    """For work on the server's own host, since a provider raises nothing but `EngineRefusal`."""
    try:
        yield
    except OSError as error:
        raise EngineRefusal(
            f"cannot use {error.filename}: {error.strerror}" if error.filename else str(error)
        ) from None
