"""User units for the server and the worker. They are separate, since restarting a unit kills all that it started."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from taskyard.home import Home, account_name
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


def _unit_name(role: str) -> str:
    """Hosts that share a home directory also share its units."""
    return f"taskyard-{role}-{re.sub(r'[^A-Za-z0-9.-]', '_', socket.gethostname())}.service"


def _unit_path(role: str) -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user", _unit_name(role))


def _roles(worker: bool) -> list[str]:
    return ["server", "worker"] if worker else ["server"]


def is_installed() -> bool:
    return _unit_path("server").exists()


def write_units(home: Home, *, worker: bool) -> list[str]:
    arguments = {"server": "server run --systemd", "worker": "worker --automatic"}
    for role in _roles(worker):
        text = _UNIT.format(
            role=role,
            host=socket.gethostname(),
            home=_quoted(f"TASKYARD_HOME={home.path}"),
            python=_quoted(sys.executable),
            arguments=arguments[role],
        )
        _unit_path(role).parent.mkdir(parents=True, exist_ok=True)
        _unit_path(role).write_bytes(os.fsencode(text))
    return [str(_unit_path(role)) for role in _roles(worker)]


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("\n", "\\n") + '"'


def check_available(paths: list[str]) -> None:
    try:
        _run("systemctl", "--user", "daemon-reload")
    except TaskyardError as error:
        raise TaskyardError(
            f"{error}\nThe units are in {os.path.dirname(paths[0])}, and not enabled. Use `taskyard server start`."
        ) from None


def enable(*, worker: bool) -> None:
    try:
        _run("loginctl", "enable-linger", account_name())
    except TaskyardError as error:
        raise TaskyardError(
            f"{error}\nWithout that, a logout stops the units. Ask an administrator to run it."
        ) from None
    _run("systemctl", "--user", "enable", *map(_unit_name, _roles(worker)))


def start(*, worker: bool) -> None:
    _run("systemctl", "--user", "start", *map(_unit_name, _roles(worker)))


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
