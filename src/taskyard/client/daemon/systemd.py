"""User units for the server and the worker. They are separate, since restarting a unit kills all that it started."""

import os
import re
import socket
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path

from taskyard.model.errors import TaskyardError
from taskyard.system.home import Home, account_name, default_home, replace_file

_UNIT = """\
[Unit]
Description=Taskyard {role}
ConditionHost={host}

[Service]
Environment={home}
ExecStart={python} -P -m taskyard {arguments}
Restart=on-failure
RestartSec=1
KillMode=mixed
OOMPolicy=continue
Delegate={delegate}

[Install]
WantedBy=default.target
"""


def _unit_path(home: Home, role: str) -> Path:
    """Return the path of the unit file for this role.

    Its name includes the host and the home, since one folder holds the units of every TASKYARD_HOME, and of every host
    that shares the home directory.
    """
    name = re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())
    if home.path != os.path.abspath(default_home()):
        name += f"-{zlib.crc32(os.fsencode(home.path)):08x}"
    folder = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(folder, "systemd/user", f"taskyard-{role}-{name}.service")


def _unit_names(home: Home, worker: bool) -> list[str]:
    return [unit_name(home, role) for role in _roles(worker)]


def _roles(worker: bool) -> list[str]:
    return ["server", "worker"] if worker else ["server"]


def unit_name(home: Home, role: str) -> str:
    return _unit_path(home, role).name


def is_installed(home: Home, role: str = "server") -> bool:
    return _unit_path(home, role).exists()


def write_units(home: Home, *, worker: bool) -> list[str]:
    """Write the unit file of the server and, with `worker`, of its worker. Return their paths."""
    arguments = {"server": "server run --systemd", "worker": "worker --automatic"}
    for role in _roles(worker):
        _write_unit(home, role, arguments[role])
    return [str(_unit_path(home, role)) for role in _roles(worker)]


def _write_unit(home: Home, role: str, arguments: str) -> None:
    home_variable, python = _quoted(f"TASKYARD_HOME={home.path}"), _quoted(sys.executable)
    delegate = "no" if role == "server" else "yes"  # a worker gives each of its tasks a cgroup
    text = _UNIT.format(
        role=role, delegate=delegate, host=socket.gethostname(), home=home_variable, python=python, arguments=arguments
    )
    path = _unit_path(home, role)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(str(path), os.fsencode(text))  # systemd would take a file that a crash left empty for a mask
    except OSError as error:
        raise TaskyardError(f"cannot write {path}: {error.strerror}.") from None


def keep_running(home: Home, role: str, arguments: list[str]) -> None:
    """Have systemd run `taskyard` with these arguments from now on, and after every reboot."""
    _write_unit(home, role, " ".join(_quoted(word).replace("$", "$$") for word in arguments))
    _run("systemctl", "--user", "daemon-reload")
    if refusal := enable_linger():
        raise TaskyardError(refusal)
    _run("systemctl", "--user", "enable", unit_name(home, role))
    _start([unit_name(home, role)])


def remove(home: Home, role: str) -> None:
    """Disable and delete a unit. The processes that it has started keep running."""
    if is_installed(home, role):
        with suppress(TaskyardError):  # without its file it cannot start anyway
            _run("systemctl", "--user", "disable", "--no-reload", unit_name(home, role))
        _unit_path(home, role).unlink()


def _quoted(text: str) -> str:
    """Quote text as one word of a unit file."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("\n", "\\n") + '"'


def check_available(paths: list[str]) -> None:
    """Make systemd reload its units. Raise `TaskyardError` if this account has no systemd to talk to."""
    try:
        _run("systemctl", "--user", "daemon-reload")
    except TaskyardError as error:
        raise TaskyardError(
            f"{error}\nThe units are in {os.path.dirname(paths[0])}, and not enabled. Use `taskyard server start`."
        ) from None


def is_reachable() -> bool:
    """Return whether this account has a systemd to talk to."""
    with suppress(TaskyardError):
        _run("systemctl", "--user", "show", "--property=Version")
        return True
    return False


def properties(home: Home, role: str) -> dict[str, str]:
    """Return what systemd says of a unit's `ActiveState` and `UnitFileState`."""
    shown = _run("systemctl", "--user", "show", "--property=ActiveState,UnitFileState", unit_name(home, role))
    return dict(line.partition("=")[::2] for line in shown.splitlines())


def runs_this_python(home: Home, role: str) -> bool:
    """Return whether an installed unit starts a Python from the same folder as this process's."""
    folder = _quoted(os.path.join(os.path.dirname(sys.executable), "")).removesuffix('"')
    return os.fsencode(f"ExecStart={folder}") in _unit_path(home, role).read_bytes()


def is_lingering() -> bool:
    """Return whether this account's units run while it is logged out."""
    with suppress(TaskyardError):  # logind knows nothing of an account that neither lingers nor is logged in
        return _run("loginctl", "show-user", account_name(), "--property=Linger").split() == ["Linger=yes"]
    return False


def enable_linger() -> str | None:
    """Turn linger on, so that units run while the account is logged out. Return the refusal if it stays off.

    It is looked up first, because logind also refuses the request where an administrator has already turned it on.
    """
    if is_lingering():
        return None
    try:
        _run("loginctl", "enable-linger", account_name())
    except TaskyardError as error:
        return str(error)
    return None


def enable(home: Home, *, worker: bool) -> None:
    """Enable the units. Without `worker`, also remove the worker's unit."""
    _run("systemctl", "--user", "enable", *_unit_names(home, worker))
    if not worker and (unwanted := _unit_path(home, "worker")).exists():
        _run("systemctl", "--user", "disable", unwanted.name)
        unwanted.unlink()


def start(home: Home, *, worker: bool) -> None:
    """Start the server's unit and, with `worker`, the worker's."""
    if _unit_path(home, "worker").exists() != worker:  # so that the next boot starts the same
        check_available(write_units(home, worker=worker))
        enable(home, worker=worker)
    _start(_unit_names(home, worker))


def _start(units: list[str]) -> None:
    """Start the units, even if systemd has given up on them because they were started too often."""
    with suppress(TaskyardError):  # a unit that is not loaded has nothing to reset, and `start` reports other causes
        _run("systemctl", "--user", "reset-failed", *units)
    _run("systemctl", "--user", "start", *units)


def logout_kills() -> bool:
    """Return whether logind kills a user's processes at logout. It spares root's unless told otherwise."""
    if "XDG_SESSION_ID" not in os.environ or os.geteuid() == 0:
        return False
    logind = "org.freedesktop.login1"
    try:
        answer = _run(
            "busctl", "get-property", logind, "/org/freedesktop/login1", f"{logind}.Manager", "KillUserProcesses"
        )
    except TaskyardError:
        return False
    return answer.split() == ["b", "true"]


def _run(*command: str) -> str:
    """Run a command and return its stdout. Raise `TaskyardError` if it fails."""
    # systemctl finds the account's manager through this variable, which `sudo -u` and cron do not set.
    env = {"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}", **os.environ}
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TaskyardError(f"`{' '.join(command)}` failed: {getattr(error, 'strerror', 'no answer')}.") from None
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0].rstrip(".")
        raise TaskyardError(f"`{' '.join(command)}` failed: {cause}.")
    return done.stdout
