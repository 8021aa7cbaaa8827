"""The worker that `login --worker` keeps on this host: by a systemd user unit, or else in the background."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from taskyard.client.client import Client
from taskyard.client.daemon import local, systemd
from taskyard.model.api import WorkerView
from taskyard.model.errors import TaskyardError
from taskyard.system.home import Home, account_name, lock_holder, private

_ROLE = "login-worker"
_ATTACH_SECONDS, _EXIT_SECONDS = 30.0, 3.0


def is_kept(home: Home) -> bool:
    """Return whether this host has a login worker, either running or installed as a unit."""
    return bool(lock_holder(home.kept_worker_lock)) or systemd.is_installed(home, _ROLE)


def attached(home: Home, client: Client) -> WorkerView | None:
    """Return the worker as the client's server sees it, if it is attached there."""
    return local.own_worker(client.workers(), lock_holder(home.kept_worker_lock))


def keep(home: Home, login: str, client: Client) -> tuple[WorkerView, str]:
    """Start the login worker, and wait until it has attached.

    Return the worker, and the reason why it will not survive a reboot. The reason is empty if it will.
    """
    home.create()
    problem, process = start(home, _ROLE, ["worker", "--kept", login, *_name_option(client)])
    local.until(lambda: attached(home, client) or (process and process.poll()), _ATTACH_SECONDS)
    if not (found := attached(home, client)):
        log = home.kept_worker_log if problem else f"`journalctl --user -u {systemd.unit_name(home, _ROLE)}`"
        raise TaskyardError(f"you are logged in, but your worker has not attached. See {log}.")
    return found, problem


def start(home: Home, role: str, arguments: list[str]) -> "tuple[str, subprocess.Popen[bytes] | None]":
    """Run `taskyard` with these arguments as the home's kept worker: in a systemd unit, or else in the background.

    Return why systemd could not be used, if it could not, and the process that was started in its place, if any.
    """
    try:
        systemd.keep_running(home, role, arguments)
    except TaskyardError as error:
        systemd.remove(home, role)
        process = None if lock_holder(home.kept_worker_lock) else _start_in_the_background(home, arguments)
        return str(error).partition("\n")[0], process
    return "", None


def _name_option(client: Client) -> list[str]:
    """Return `--name` if the default name belongs to another user, as it does after a login under a new user name.

    A worker that has been given such a name keeps it, since its journal is stored under it.
    """
    user, default = client.identity().user, f"{account_name()}@{socket.gethostname()}"
    owners, own = {each.name: each.user for each in client.workers()}, f"{default}-{user}"
    return ["--name", own] if own in owners or owners.get(default, user) != user else []


def _start_in_the_background(home: Home, arguments: list[str]) -> "subprocess.Popen[bytes]":
    with open(home.kept_worker_log, "ab", opener=private) as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "taskyard", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=os.environ | {"TASKYARD_HOME": home.path},
            start_new_session=True,
        )


def dismiss(home: Home) -> int | None:
    """Tell the login worker to finish its tasks and exit. Return its process id if it is still running."""
    systemd.remove(home, _ROLE)
    if not (pid := lock_holder(home.kept_worker_lock)):
        return None

    def has_ended() -> bool:
        return lock_holder(home.kept_worker_lock) != pid

    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGUSR1)
    if not local.until(has_ended, _EXIT_SECONDS):
        # An idle worker can be slow too, as when systemd has just started it again on a busy machine.
        local.until(lambda: has_ended() or _has_tasks(pid), _ATTACH_SECONDS)
    return None if has_ended() else pid


def _has_tasks(supervisor: int) -> bool:
    """Return whether the worker with this supervisor has any task processes."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        return any(keeper.children() for keeper in psutil.Process(supervisor).children())
    return False
