"""The interface of a provider, which starts, lists and stops a pool's workers in an engine such as Ray or Slurm."""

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
    """The engine refused or did not answer. The message is one line, in the engine's own words if it gave any."""

    def __init__(self, words: str) -> None:
        super().__init__(one_line(words))


class Site(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies the cluster and the pool that a provider works for.

    Both names survive a restart, and label everything that the provider creates in its engine.
    """

    store: str  # up to 16 lower-case letters and digits, the same for every server of one store
    pool: str  # the pool's name
    folder: str  # for this pool's files on the server's host; the provider makes it if it needs it

    @property
    def prefix(self) -> str:
        """The text that goes before a worker's name in an engine that others use too."""
        return f"taskyard.{self.store}.{self.pool}."


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """A request to start one worker."""

    name: str  # never used for another worker
    join: str  # a secret: it travels as TASKYARD_JOIN, and never as an argument
    cpus: int  # in thousandths of a CPU
    mem_bytes: int | None = None  # None if the pool does not set it
    gpus: int = 0  # whole devices; only the machine that the engine picks knows which
    arguments: tuple[str, ...] = ()  # more options of `taskyard worker`, such as labels

    def worker_arguments(self) -> list[str]:
        """Return the options for `taskyard worker`.

        The provider adds those that depend on the engine: GPUs, lifetime and shared files.
        """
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
    """Starts, lists and stops the workers of one pool.

    It is created again when the pool's settings change, and creating it does no I/O. Its methods block for a bounded
    time, and are called one at a time, off the event loop. They raise only `EngineRefusal`. A provider remembers
    nothing that it could not find in the engine again.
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
    """Shorten an engine's message to one printable line. The end is kept, since a log has the cause there."""
    words = re.sub(r"taskyard://[\w.-]+", "taskyard://...", words)  # it may quote a join string, and all users see it
    line = "".join(c for c in " ".join(words.split()) if c.isprintable())
    return line if len(line) <= limit else "..." + line[3 - limit :]


def last_lines(log: Path) -> list[str]:
    """Return the lines in the last few kilobytes of a log."""
    with log.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace").splitlines()


@contextmanager
def refusing() -> Iterator[None]:
    """Turn an OSError on the server's own host into `EngineRefusal`, which is all that a provider may raise."""
    try:
        yield
    except OSError as error:
        raise EngineRefusal(
            f"cannot use {error.filename}: {error.strerror}" if error.filename else str(error)
        ) from None
