"""Take charge of this worker's cgroup, where systemd has delegated one, so that each keeper can have its own below it.

A cgroup that is merely writable, as all are to root, belongs to someone else and is left alone.
"""

import os
import subprocess
import time
from contextlib import suppress

from taskyard.system.home import account_name
from taskyard.worker.host import tree

MOUNT = "/sys/fs/cgroup"
OWN_LEAF = "taskyard"  # for the worker's own processes, since a cgroup that has children may hold none
KEEPER_PREFIX = "keeper-"  # before its pid
_PATIENCE_SECONDS = 10.0


def claim(*, may_move: bool) -> str:
    """Move this process below its delegated cgroup, and return that cgroup's folder. Return "" if there is none.

    With `may_move`, a worker in a login session first asks systemd for a cgroup of its own.
    """
    if not os.path.exists(f"{MOUNT}/cgroup.controllers"):  # version 1, or a mix of both
        return ""
    with suppress(OSError, subprocess.SubprocessError):
        if may_move and _own_folder().rpartition("/")[2].startswith("session-"):
            _enter_new_scope()
        folder = _own_folder().removesuffix(f"/{OWN_LEAF}")
        if folder != _own_folder():  # it has claimed it before, and restarted as a new release
            return folder if _words(f"{folder}/{OWN_LEAF}/cgroup.procs") == [str(os.getpid())] else ""
        wanted = {"cpu", "memory"}.intersection(_words(f"{folder}/cgroup.controllers"))
        if wanted and _words(f"{folder}/cgroup.procs") == [str(os.getpid())] and _is_delegated(folder):
            os.makedirs(f"{folder}/{OWN_LEAF}", exist_ok=True)
            _write(f"{folder}/{OWN_LEAF}/cgroup.procs", "0")
            _write(f"{folder}/cgroup.subtree_control", " ".join(f"+{name}" for name in wanted))
            return folder
    return ""


def controllers(folder: str) -> list[str]:
    """Return the controllers that the keepers' cgroups get, given the folder that `claim` returned."""
    return _words(f"{folder}/cgroup.subtree_control") if folder else []


def remove_unused(folder: str) -> None:
    """Remove the cgroups of keepers that have exited."""
    with suppress(OSError):
        for name in os.listdir(folder):
            pid = name.removeprefix(KEEPER_PREFIX)
            if pid.isdecimal() and tree.start_ticks(int(pid)) is None:
                with suppress(OSError):  # its last processes are still being killed
                    os.rmdir(f"{folder}/{name}")


def _own_folder() -> str:
    lines = tree.read(os.getpid(), "cgroup").decode().splitlines()
    return MOUNT + next((line.removeprefix("0::") for line in lines if line.startswith("0::")), "").rstrip("/")


def _is_delegated(folder: str) -> bool:
    """Ask systemd whether this is the cgroup of a unit with `Delegate=`."""
    unit = folder.rpartition("/")[2]
    if not unit.endswith((".service", ".scope")) or not os.access(f"{folder}/cgroup.subtree_control", os.W_OK):
        return False
    manager = "--user" if "/user@" in folder else "--system"
    return _ask("systemctl", manager, "show", "--property=Delegate", "--", unit).split() == ["Delegate=yes"]


def _enter_new_scope() -> None:
    """Have the account's systemd move this process into a new delegated scope.

    Without linger that scope would end at logout, which a process in a login session may outlive.
    """
    if not os.path.exists(f"/var/lib/systemd/linger/{account_name()}"):
        return
    systemd, unit = "org.freedesktop.systemd1", f"taskyard-worker-{os.getpid()}.scope"
    method = systemd, "/org/freedesktop/systemd1", f"{systemd}.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"
    properties = f"3 PIDs au 1 {os.getpid()} Delegate b true CollectMode s inactive-or-failed"
    _ask("busctl", "--user", "call", *method, unit, "fail", *properties.split(), "0")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _own_folder().endswith(unit) and time.monotonic() < deadline:
        time.sleep(0.01)


def _ask(*command: str) -> str:
    """Run one of systemd's commands, and return its output. Raises an error if it fails."""
    env = {**os.environ, "XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}"}
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=env,
        timeout=_PATIENCE_SECONDS,
        check=True,
    )
    return done.stdout


def _words(path: str) -> list[str]:
    with open(path) as file:
        return file.read().split()


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())
