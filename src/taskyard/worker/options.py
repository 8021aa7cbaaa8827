"""What a worker is told when it starts, and where it keeps its files and its log."""

import json
import os
import sys
import time
from contextlib import suppress

import msgspec

from taskyard.model.endpoint import Endpoint, parse_endpoint

# The agent's exit status tells the supervisor what to do. Any other status is a crash, and it is started again.
DONE, BAD_INPUT, REFUSED, RELOAD = 0, 2, 3, 4
_MOST_LAST_SECONDS = 15.0


class WorkerOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    home: str
    socket: str  # empty for a server that it reaches over TLS
    joined: bool = False  # it has a join string, in TASKYARD_JOIN
    automatic: bool = False
    pooled: bool = False  # nobody will start it again, or stop it once its server has gone
    orphan_seconds: float = 3600.0  # for which a pool's worker that holds nothing waits for its server
    lifetime_seconds: float | None = None
    born_at: float = 0.0  # by time.monotonic, so that a new agent has no more time than the last
    kept: bool = False  # by `login --worker`
    shared: bool = False
    name: str | None = None  # the supervisor fills it in
    cpus: int | None = None
    mem_bytes: int | None = None
    gpus: list[str] | None = None
    resources: dict[str, int] = {}
    labels: dict[str, str] = {}
    host: str | None = None
    rack: str | None = None
    shared_files: bool = True
    directory: str = "/"  # of its tasks, without shared files

    def endpoint(self) -> Endpoint:
        return parse_endpoint(os.environ["TASKYARD_JOIN"]) if self.joined else Endpoint(socket=self.socket)

    @property
    def last_seconds(self) -> float:
        """The end of its life, which it keeps for stopping its tasks and reporting that."""
        return min((self.lifetime_seconds or 0) / 10, _MOST_LAST_SECONDS)

    def life_left_seconds(self) -> float:
        """Until it stops its tasks."""
        return self.born_at + (self.lifetime_seconds or 0) - self.last_seconds - time.monotonic()

    def file(self, *names: str) -> str:
        return os.path.join(self.home, "workers", self.name or "", *names)

    @property
    def journal(self) -> str:
        return self.file("journal")

    @property
    def spool(self) -> str:
        return self.file("spool")


def say(message: str) -> None:
    """Write to the worker's log without `logging`, which every keeper would carry. Its terminal may have gone."""
    with suppress(OSError):
        print(message, file=sys.stderr)


def supervisor_command(options: WorkerOptions) -> list[str]:
    return python_command("taskyard.worker.supervisor", options)


def python_command(module: str, options: WorkerOptions) -> list[str]:
    # -P: a file in the current directory must not stand in for a module.
    return [sys.executable, "-P", "-m", module, json.dumps(msgspec.to_builtins(options))]


def options_from(argument: str) -> WorkerOptions:
    return msgspec.convert(json.loads(argument), WorkerOptions)
