"""User units for the server and the worker. They are separate, since restarting a unit kills all that it started."""

import os
import re
import socket
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path

from taskyard.home import Home, account_name, default_home
from taskyard.model.errors import TaskyardError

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

[Install]
WantedBy=default.target
"""


def _unit_path(home: Home, role: str) -> Path:
    """One folder holds the units of every TASKYARD_HOME, and of every host that shares the home directory."""
    name = re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())
    if home.path != os.path.abspath(default_home()):
        name += f"-{zlib.crc32(os.fsencode(home.path)):08x}"
    folder = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(folder, "systemd/user", f"taskyard-{role}-{name}.service")


def _unit_names(home: Home, worker: bool) -> list[str]:
    return [_unit_path(home, role).name for role in _roles(worker)]


def _roles(worker: bool) -> list[str]:
    return ["server", "worker"] if worker else ["server"]


def unit_name(home: Home, role: str) -> str:
    return _unit_path(home, role).name


def is_installed(home: Home, role: str = "server") -> bool:
    return _unit_path(home, role).exists()


def write_units(home: Home, *, worker: bool) -> list[str]:
    arguments = {"server": "server run --systemd", "worker": "worker --automatic"}
    for role in _roles(worker):
        _write_unit(home, role, arguments[role])
    return [str(_unit_path(home, role)) for role in _roles(worker)]


def _write_unit(home: Home, role: str, arguments: str) -> None:
    text = _UNIT.format(
        role=role,
        host=socket.gethostname(),
        home=_quoted(f"TASKYARD_HOME={home.path}"),
        python=_quoted(sys.executable),
        arguments=arguments,
    )
    _unit_path(home, role).parent.mkdir(parents=True, exist_ok=True)
    _unit_path(home, role).write_bytes(os.fsencode(text))


def keep_running(home: Home, role: str, arguments: list[str]) -> None:
    """Have systemd run `taskyard` with these arguments from now on, and after every reboot."""
    try:
        _write_unit(home, role, " ".join(_quoted(word).replace("$", "$$") for word in arguments))
    except OSError as error:
        raise TaskyardError(f"cannot write {error.filename}: {error.strerror}.") from None
    _run("systemctl", "--user", "daemon-reload")
    enable_linger()
    _run("systemctl", "--user", "enable", unit_name(home, role))
    _run("systemctl", "--user", "start", unit_name(home, role))


def remove(home: Home, role: str) -> None:
    """What the unit has started runs on."""
    if is_installed(home, role):
        with suppress(TaskyardError):  # without its file it cannot start anyway
            _run("systemctl", "--user", "disable", "--no-reload", unit_name(home, role))
        _unit_path(home, role).unlink()


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("\n", "\\n") + '"'


def check_available(paths: list[str]) -> None:
    try:
        _run("systemctl", "--user", "daemon-reload")
    except TaskyardError as error:
        raise TaskyardError(
            f"{error}\nThe units are in {os.path.dirname(paths[0])}, and not enabled. Use `taskyard server start`."
        ) from None


def enable_linger() -> None:
    try:
        _run("loginctl", "enable-linger", account_name())
    except TaskyardError as error:
        raise TaskyardError(
            f"{error}\nWithout that, a logout stops the units. Ask an administrator to run it."
        ) from None


def enable(home: Home, *, worker: bool) -> None:
    _run("systemctl", "--user", "enable", *_unit_names(home, worker))
    if not worker and (unwanted := _unit_path(home, "worker")).exists():
        _run("systemctl", "--user", "disable", unwanted.name)
        unwanted.unlink()


def start(home: Home, *, worker: bool) -> None:
    if _unit_path(home, "worker").exists() != worker:  # so that the next boot starts the same
        check_available(write_units(home, worker=worker))
        enable(home, worker=worker)
    _run("systemctl", "--user", "start", *_unit_names(home, worker))


def logout_kills() -> bool:
    """Whether logind ends a session's processes. It spares root's unless told otherwise."""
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
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TaskyardError(f"`{' '.join(command)}` failed: {getattr(error, 'strerror', 'no answer')}.") from None
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0].rstrip(".")
        raise TaskyardError(f"`{' '.join(command)}` failed: {cause}.")
    return done.stdout
