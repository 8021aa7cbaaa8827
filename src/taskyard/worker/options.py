"""What a worker is told when it starts, and where it keeps its files and its log."""

import json
import os
import sys
import time
from contextlib import suppress

import msgspec

from taskyard.model.messages.endpoint import Endpoint, parse_endpoint

# The agent's exit status tells the supervisor what to do. Any other status is a crash, and it is started again.
DONE, BAD_INPUT, REFUSED, RELOAD = 0, 2, 3, 4
_MOST_LAST_SECONDS = 15.0


class WorkerOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A worker's configuration, which is passed to each of its processes as JSON."""

    home: str  # the state folder, in which the worker has a folder of its own
    socket: str  # the server's socket; empty for a server that it reaches over TLS
    joined: bool = False  # it has a join string, in TASKYARD_JOIN
    automatic: bool = False  # the server started it, on its own host
    pooled: bool = False  # it is a pool's, so nobody will restart it, or stop it once its server has gone
    orphan_seconds: float = 3600.0  # how long a pool's idle worker waits for a silent server
    lifetime_seconds: float | None = None  # how long after `born_at` it must have left
    born_at: float = 0.0  # by time.monotonic, so that a new agent has no more time than the last
    kept: bool = False  # it is kept running by `login --worker`
    shared: bool = False  # --shared: it runs every user's tasks under its own account
    name: str | None = None  # the supervisor fills it in
    cpus: int | None = None  # in thousandths. For this and the next two, None means that they are detected
    mem_bytes: int | None = None
    gpus: list[str] | None = None  # device ids
    resources: dict[str, int] = {}  # amounts of named resources
    labels: dict[str, str] = {}  # for jobs to select workers by
    host: str | None = None  # its machine's name, if that is not the host name
    rack: str | None = None  # the rack that it stands in
    shared_files: bool = True  # whether it sees its submitters' files at the same paths
    cgroup: str = ""  # the folder of its delegated cgroup, if it has one; the supervisor fills it in
    directory: str = "/"  # where its tasks start, without shared files

    def endpoint(self) -> Endpoint:
        """Return the address and credentials with which to reach the server."""
        return parse_endpoint(os.environ["TASKYARD_JOIN"]) if self.joined else Endpoint(socket=self.socket)

    @property
    def last_seconds(self) -> float:
        """The time at the end of its lifetime that it reserves for stopping its tasks and reporting that."""
        return min((self.lifetime_seconds or 0) / 10, _MOST_LAST_SECONDS)

    def life_left_seconds(self) -> float:
        """Return the seconds until it must begin to stop its tasks because its lifetime is ending."""
        return self.born_at + (self.lifetime_seconds or 0) - self.last_seconds - time.monotonic()

    def supervisor_command(self) -> list[str]:
        """Return the command that starts a worker with these options."""
        return python_command("taskyard.worker.supervisor", self)

    def file(self, *names: str) -> str:
        """Return the path of a file in this worker's folder, or with no arguments the folder itself."""
        return os.path.join(self.home, "workers", self.name or "", *names)

    @property
    def journal(self) -> str:
        """The path of its journal."""
        return self.file("journal")

    @property
    def spool(self) -> str:
        """The folder in which output waits until the server has it."""
        return self.file("spool")


def say(message: str) -> None:
    """Write to the worker's log without `logging`, which every keeper would carry. Its terminal may have gone."""
    with suppress(OSError):
        print(message, file=sys.stderr)


def python_command(module: str, options: WorkerOptions) -> list[str]:
    """Return the command that runs one of the worker's modules under this interpreter."""
    # -P: a file in the current directory must not stand in for a module.
    return [sys.executable, "-P", "-m", module, json.dumps(msgspec.to_builtins(options))]


def options_from(argument: str) -> WorkerOptions:
    """Decode the options that `python_command` put on a command line."""
    return msgspec.convert(json.loads(argument), WorkerOptions)
