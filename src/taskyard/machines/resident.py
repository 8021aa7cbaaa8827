"""The worker on a machine that was added over SSH. It is independent of the connection, and its tasks outlive that."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from taskyard.client.daemon import kept_worker, systemd
from taskyard.machines.tunnel import Orders, Report
from taskyard.model.back_off import BackOff
from taskyard.model.errors import TaskyardError
from taskyard.model.messages.endpoint import Endpoint
from taskyard.system.home import Home, lock_holder, read_login, replace_file

_ROLE = "machine-worker"
_SETTINGS, _STARTED, _LOGIN = "worker.settings", "worker.started", "worker.join"  # files in the worker's home
_START_SECONDS = 20.0  # for a worker under systemd to take its lock
_STABLE_SECONDS = 60.0  # a worker that exits before this has failed to start
_BACK_OFF = BackOff(first_seconds=2.0, longest_seconds=60.0)
_OF_THE_SESSION = (b"SSH_", b"XDG_SESSION_", b"TASKYARD_SERVER", b"TASKYARD_JOIN", b"TASKYARD_HOME")


class _Settings(msgspec.Struct):
    """How to start the worker. They are saved, so that it starts the same after a reboot."""

    arguments: list[str]  # of `taskyard worker`
    variables: dict[bytes, bytes]  # those of an SSH session, which systemd would not give it
    stamp: str  # differs for a worker that must be replaced


class Resident:
    """Starts the worker when it is not running, replaces one that is out of date, and uninstalls it on request."""

    def __init__(self, home: Home) -> None:
        self._home, self._folder = home, Path(home.path).parent
        self.report = Report(folder=str(self._folder), token=self._token_digest(), notice=self._read("notice"))
        self._process: subprocess.Popen[bytes] | None = None  # the last that was started without systemd
        self._started_at: float | None = None  # by the monotonic clock, until that worker has failed or proved stable
        self._has_locked = False  # that worker has come as far as taking its lock
        self._next_start_at = 0.0
        self._failures = 0  # in a row

    def _read(self, name: str) -> str:
        """Return the text of a file in the worker's home, or nothing if there is none."""
        with suppress(FileNotFoundError):
            return Path(self._home.file(name)).read_text(errors="replace")
        return ""

    def _token_digest(self) -> str:
        """Return the digest by which the server knows the worker's token."""
        with suppress(TaskyardError):
            if login := read_login(self._home.file(_LOGIN)):
                return hashlib.sha256(login.token.encode()).hexdigest()
        return ""

    def obey(self, orders: Orders) -> None:
        """Take one step towards what the orders ask for, and update `report`."""
        try:
            if orders.token:
                login = Endpoint(socket=self._home.socket, token=orders.token)
                replace_file(self._home.file(_LOGIN), os.fsencode(login.text()))
                self.report = replace(self.report, token=self._token_digest())
            if orders.remove:
                self._remove(signal.SIGTERM if orders.stop_tasks else signal.SIGUSR1)
            elif self.report.token:
                self._keep(orders.arguments)
        except (OSError, TaskyardError) as error:
            self.report = replace(self.report, problem=str(error))

    def _keep(self, arguments: list[str]) -> None:
        """Make sure that a worker of this release runs with these arguments."""
        stamp = ascii([arguments, self.report.token])
        pid, now = lock_holder(self._home.kept_worker_lock), time.monotonic()
        is_current = bool(pid) and self._read(_STARTED) == ascii([sys.prefix, stamp])
        if is_current and not self.report.is_current:
            self._delete_other_releases()
        self.report = replace(self.report, is_current=is_current, is_upgrading=bool(pid) and not is_current)
        if is_current:
            self._has_locked = True
            if self._started_at is None or now > self._started_at + _STABLE_SECONDS:
                self._started_at, self._failures = None, 0
                self.report = replace(self.report, problem="")
        elif pid:
            self._started_at = None
            _ask_to_leave(pid)
        elif self._started_at is not None:
            self._check_start(now - self._started_at)
        elif now >= self._next_start_at:
            self._start(arguments, stamp)

    def _check_start(self, age_seconds: float) -> None:
        """Find out whether a worker that holds no lock has exited, and if so report the end of its log."""
        has_exited = self._process.poll() is not None if self._process else age_seconds > _START_SECONDS
        if has_exited or self._has_locked:
            said = " ".join(self._read(os.path.basename(self._home.kept_worker_log)).splitlines()[-2:])[-500:]
            self.report = replace(self.report, problem=f"its worker has exited: {said or 'it gave no reason'}")
            self._started_at, self._next_start_at = None, time.monotonic() + _BACK_OFF.seconds(self._failures)
            self._failures += 1

    def _start(self, arguments: list[str], stamp: str) -> None:
        """Save the worker's settings, and start it under systemd or else in the background."""
        variables = {name: value for name, value in os.environb.items() if not name.startswith(_OF_THE_SESSION)}
        replace_file(self._home.file(_SETTINGS), msgspec.msgpack.encode(_Settings(arguments, variables, stamp)))
        self._started_at, self._has_locked = time.monotonic(), False
        refusal, self._process = kept_worker.start(self._home, _ROLE, ["machines", "work"])
        notice = refusal and f"after a reboot its worker starts only once the server reaches it, since {refusal}"
        if refusal and systemd.logout_kills():
            notice = f"a broken connection will end its tasks, since logind kills processes at logout and {refusal}"
        replace_file(self._home.file("notice"), notice.encode(errors="replace"))
        self.report = replace(self.report, notice=notice)

    def _delete_other_releases(self) -> None:
        for release in (self._folder / "releases").iterdir():
            if not release.samefile(sys.prefix):
                shutil.rmtree(release, ignore_errors=True)

    def _remove(self, order: signal.Signals) -> None:
        """Tell the worker to leave with this signal and, once it has, delete everything of Taskyard's."""
        systemd.remove(self._home, _ROLE)
        if pid := lock_holder(self._home.kept_worker_lock):
            _ask_to_leave(pid, order)
        elif not (self._process and self._process.poll() is None):
            subprocess.run(["chmod", "-R", "u+rwX", self._folder], check=False)  # a snapshot may be read-only
            shutil.rmtree(self._folder)
            with suppress(OSError):
                self._folder.parent.rmdir()
            self.report = replace(self.report, is_removed=True)


def _ask_to_leave(pid: int, order: signal.Signals = signal.SIGUSR1) -> None:
    """Tell a worker to exit, by default after finishing its tasks. A repeat changes nothing."""
    with suppress(ProcessLookupError):
        os.kill(pid, order)


def become_worker(home: Home) -> NoReturn:
    """Replace this process with the worker, as its saved settings describe it. Tasks start in the home directory."""
    settings = msgspec.msgpack.decode(Path(home.file(_SETTINGS)).read_bytes(), type=_Settings)
    if lock_holder(home.kept_worker_lock):
        sys.exit()
    replace_file(home.file(_STARTED), ascii([sys.prefix, settings.stamp]).encode())
    log = os.open(home.kept_worker_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(Path.home())
    variables = os.environb | settings.variables
    # Last, so that tasks find `taskyard`, and `python` where the machine has only `python3`.
    variables[b"PATH"] = variables.get(b"PATH", b"/usr/bin:/bin") + os.fsencode(f":{sys.prefix}/bin")
    command = [sys.executable, "-P", "-m", "taskyard", "worker", "--kept", home.file(_LOGIN), *settings.arguments]
    os.execve(sys.executable, command, variables)
