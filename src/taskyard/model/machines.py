"""Machines that the server reaches over SSH: their records, and the bodies of their routes."""

import re
from typing import Literal

import msgspec

from taskyard.model.api import GpuView, Request
from taskyard.model.command.spec import about, check_labels, process_bytes
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_MACHINES
from taskyard.model.resources import check_name
from taskyard.model.text import quoted
from taskyard.model.units import parse_size, thousandths

Phase = Literal["connecting", "installing", "unreachable", "failed"]  # of a machine that has no link


class NewMachine(Request):
    """A request to start a worker on a machine. The fields from `cpus` on are those options of `taskyard worker`."""

    destination: str  # [USER@]HOST, as `ssh` takes it
    python: str = ""  # the interpreter to use there; by default one is looked for
    agent: str = ""  # the SSH_AUTH_SOCK for `ssh`, if that socket exists on the server's host
    shared_files: bool = False  # the machine has its submitters' files at the same paths
    cpus: float | None = None
    mem: str | None = None
    gpus: str | None = None
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    shared: bool = False

    @property
    def name(self) -> str:
        """The name of the machine and of its worker, which is HOST."""
        return self.destination.rpartition("@")[2]

    def check(self) -> None:
        """Raise BadInput if a field is wrong, or if `ssh` or a shell could take it for anything but a name."""
        if not re.fullmatch(r"(\w[\w.@+-]*@)?\w[\w.:-]*", self.destination, re.ASCII):
            raise BadInput(
                f"{quoted(self.destination)} is not [USER@]HOST. Put any port or other option in ~/.ssh/config."
            )
        check_name(self.name, "machine")
        if not re.fullmatch(r"((~/)?[\w/][\w/.+@-]{0,1000})?", self.python, re.ASCII):
            raise BadInput(f"--python: {quoted(self.python)} is not a plain path. Give one like /opt/bin/python3.")
        with about("--cpus"):
            thousandths(1 if self.cpus is None else self.cpus)
        with about("--mem"):
            parse_size(self.mem or "1G")
        check_labels(self.labels)
        for text in (self.agent, *self.worker_arguments()):
            process_bytes(text)

    def worker_arguments(self) -> list[str]:
        """Return the options of `taskyard worker` on that machine."""
        sizes = {"cpus": self.cpus, "mem": self.mem, "gpus": self.gpus}
        return [
            f"--name={self.name}",
            *(f"--{option}={value}" for option, value in sizes.items() if value is not None),
            *(f"--label={key}={value}" for key, value in self.labels.items()),
            *["--shared"] * self.shared,
            *["--no-shared-files"] * (not self.shared_files),
        ]


class MachineRecord(msgspec.Struct, frozen=True, kw_only=True):
    """A machine that has been added, as it is stored."""

    id: str  # random; it names the folder on the machine, whose home directory others may share
    user: str  # who added it, and so owns its worker
    request: NewMachine
    is_installed: bool = False  # a link has reached it at least once
    is_removing: bool = False  # it is being drained, and is then cleaned up
    is_forced: bool = False  # its removal does not wait for its tasks


class Removal(Request):
    """How to remove a machine."""

    force: bool = False  # stop its tasks; if it is unreachable, forget it at once and count them as dead


class MachineView(msgspec.Struct, kw_only=True):
    """One machine, with all of its workers taken together."""

    name: str  # as it was added, or else its host name
    state: str  # that of its most available worker, or else a `Phase`, "upgrading" or "removing"
    ssh: str | None  # the destination that it was added as; None if its workers were started in another way
    workers: list[str] = []
    versions: list[str] = []  # of Taskyard, on those workers
    python: str | None = None  # the only version whose Python calls it takes, if it was added without shared files
    cpus: float = 0
    cpus_used: float = 0  # allocated to tasks
    mem: int = 0
    mem_used: int = 0  # allocated to tasks
    gpus: list[GpuView] = []
    running: int = 0  # the number of running tasks
    folder: str | None = None  # where Taskyard is installed there, if it was added over SSH
    problem: str | None = None  # what is wrong with it, in words
    notice: str | None = None  # why its worker does not start by itself after a reboot


def check_machine_count(count: int) -> None:
    """Raise TooLarge if this many machines are more than a server may keep."""
    if count > MAX_MACHINES:
        raise TooLarge(f"that is past the limit of {MAX_MACHINES} machines. Start workers with a join string.")
