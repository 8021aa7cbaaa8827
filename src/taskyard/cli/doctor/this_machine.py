"""The checks that need no server: the installation, this machine's disk and GPUs, and systemd."""

import os
import platform
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from taskyard import __version__
from taskyard.cli.doctor.findings import Finding, ok, problem, warning
from taskyard.client.daemon import systemd
from taskyard.model.configuration.settings import SETTINGS
from taskyard.model.errors import TaskyardError
from taskyard.model.text import plural
from taskyard.model.units import format_size, parse_size
from taskyard.store import space
from taskyard.system import installation
from taskyard.system.home import Home, account_name, lock_holder

_OLDEST_SQLITE = (3, 26)
_DRIVER_SECONDS = 10.0
_REINSTALL = "Install Taskyard again, in an environment of its own."
# Each kind of unit, with what it runs and the command that writes it.
_UNITS = {
    "server": ("the server", "taskyard server install"),
    "worker": ("the server's worker", "taskyard server install"),
    "login-worker": ("your worker", "taskyard login --worker"),
}


def check_installation(home: Home) -> Iterator[Finding]:
    """Check the dependencies, what Python and the kernel must provide, the command on PATH, and the home folder."""
    import sqlite3

    yield ok("installation", f"Taskyard {__version__} on Python {platform.python_version()}, in {sys.prefix}")
    try:
        for unmet in installation.unmet_requirements():
            yield problem("installation", unmet, _REINSTALL)
    except metadata.PackageNotFoundError:
        yield warning("installation", "Taskyard was not installed as a package, so it cannot be checked", _REINSTALL)
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        text = f"this Python has SQLite {sqlite3.sqlite_version}, and a server needs 3.26 or later"
        yield problem("installation", text, "Install Taskyard with a newer Python.")
    if not os.path.exists("/proc/thread-self/children"):
        text = "this kernel does not list a process's children, so no worker can run here"
        yield problem("installation", text, "Use a kernel with CONFIG_PROC_CHILDREN.")
    yield from _check_path()
    if os.path.isdir(home.path) and os.stat(home.path).st_uid != os.geteuid():
        text = f"{home.path} belongs to another account"
        yield problem("installation", text, "Set TASKYARD_HOME to a folder of your own.")
    elif not os.access(folder := _nearest_existing(home.path), os.W_OK | os.X_OK) or not folder.is_dir():
        yield problem("installation", f"cannot write to {folder}", "Set TASKYARD_HOME to a folder of your own.")


def _check_path() -> Iterator[Finding]:
    """Check that the `taskyard` which scripts and tasks will find is this one."""
    own, found = os.path.join(os.path.dirname(sys.executable), "taskyard"), shutil.which("taskyard")
    if not os.path.exists(own):
        return
    remedy = f"Put {os.path.dirname(own)} first on PATH."
    if found is None:
        yield warning("installation", "`taskyard` is not on PATH, so scripts will not find it", remedy)
    elif not any(os.path.exists(each) and os.path.samefile(found, each) for each in (own, sys.argv[0])):
        yield warning("installation", f"the `taskyard` on PATH is {found}, which may be another installation", remedy)


def _nearest_existing(path: str) -> Path:
    return next(each for each in (Path(path), *Path(path).parents) if os.path.exists(each))


def check_disk(home: Home, min_free_bytes: int | None) -> Iterator[Finding]:
    """Check the space in the home folder against `min_free_disk`, or against its default if that is not known."""
    least = parse_size(str(SETTINGS["min_free_disk"].default)) if min_free_bytes is None else min_free_bytes
    free = space.free_bytes(_nearest_existing(home.path))
    yield judge_disk(f"{format_size(free)} free for {home.path}", free, least)


def judge_disk(text: str, free: int, min_free_bytes: int) -> Finding:
    """Rate a disk's free space by the limits at which the server and the workers begin to hold back."""
    remedy = "Free some space there. `taskyard prune --older-than 30d --dry-run` shows what old jobs take."
    if space.is_below_reserve(free, min_free_bytes):
        return problem("disk", f"{text}, which is too little for new tasks", remedy)
    if space.is_low(free, min_free_bytes):
        return warning("disk", f"{text}, which is getting low", remedy)
    return ok("disk", text)


def check_gpus() -> Iterator[Finding]:
    """Look for GPUs as a worker would if it were started from this shell."""
    from taskyard.worker.host.gpus import Gpus

    (gpus := Gpus(None, os.environ, "")).search(_DRIVER_SECONDS)
    found, is_limited = gpus.found, "CUDA_VISIBLE_DEVICES" in os.environ
    if found.problem:
        remedy = "" if gpus.refusal else "Check the driver with `nvidia-smi` or `rocm-smi`. After an upgrade, reboot."
        yield problem("GPUs", found.problem, remedy)
    elif not (found.gpus or is_limited) and os.path.exists("/dev/nvidiactl"):
        remedy = "Install the driver's libnvidia-ml, or start the worker with --gpus 0,1."
        yield problem("GPUs", "this machine has NVIDIA's driver, but its library finds no GPU", remedy)
    elif not found.gpus:
        yield ok("GPUs", "CUDA_VISIBLE_DEVICES shows no GPU here" if is_limited else "this machine has no GPU")
    if found.gpus:
        models = Counter(gpu.model or "of an unknown model" for gpu in found.gpus)
        listed = ", ".join(f"{count} {model}" for model, count in models.items())
        limit = ", as limited by CUDA_VISIBLE_DEVICES" * is_limited
        yield ok("GPUs", f"a worker here would offer {plural(len(found.gpus), 'GPU')} ({listed}){limit}")


def check_systemd(home: Home) -> Iterator[Finding]:
    """Check that this account's server and workers would survive a logout and a reboot."""
    locks = {"server": home.server_lock, "worker": home.automatic_worker_lock, "login-worker": home.kept_worker_lock}
    installed = [role for role in _UNITS if systemd.is_installed(home, role)]
    without_unit = [role for role in ("server", "login-worker") if role not in installed and lock_holder(locks[role])]
    for role in without_unit:
        what, command = _UNITS[role]
        risk = "ends when you log out" if systemd.logout_kills() else "will not come back after a reboot"
        by_hand = "Your systemd cannot be reached, so you will have to start it again by hand."
        yield warning("systemd", f"{what} {risk}", f"Run `{command}`." if systemd.is_reachable() else by_hand)
    if not installed:
        if not without_unit:
            yield ok("systemd", "nothing of yours runs here, so no unit is needed")
        return
    for role in installed:
        yield _check_unit(home, role, is_running=bool(lock_holder(locks[role])))
    if not systemd.is_lingering():
        remedy = f"Run `loginctl enable-linger {account_name()}`, or ask an administrator to."
        yield warning("systemd", "linger is off, so your units stop when you log out", remedy)


def _check_unit(home: Home, role: str, *, is_running: bool) -> Finding:
    """Check one installed unit."""
    name, (_, command) = systemd.unit_name(home, role), _UNITS[role]
    try:
        properties = systemd.properties(home, role)
    except TaskyardError as error:
        return warning("systemd", str(error), "Run this from a login session, where your systemd can be reached.")
    if not systemd.runs_this_python(home, role):
        return warning("systemd", f"{name} starts another installation of Taskyard", f"Run `{command}` again.")
    if properties.get("ActiveState") == "failed" and not is_running:
        return problem("systemd", f"{name} has failed", f"See `journalctl --user -u {name}`, then run `{command}`.")
    if properties.get("UnitFileState") != "enabled":
        return warning("systemd", f"{name} is not enabled, so it will not start after a reboot", f"Run `{command}`.")
    return ok("systemd", f"{name} is enabled and {properties.get('ActiveState')}")
