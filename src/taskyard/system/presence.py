"""A client process's name, from which another process on the same machine can tell whether the client still lives."""

import functools
import os
import zlib
from contextlib import suppress
from pathlib import Path


def new_name() -> str:
    pid = os.getpid()
    return "/".join((*_place(), str(pid), _start_time(pid) or "", os.urandom(8).hex()))


def is_alive(name: str) -> bool | None:
    """Whether the process with this name exists, even if it is stopped. None if that cannot be seen from here."""
    parts = name.split("/")
    if len(parts) != 6 or not (parts[3].isascii() and parts[3].isdecimal() and 0 < int(parts[3][:10]) < 2**31):
        return False  # no process of this release has such a name
    (machine, boot, namespace, pid, start_time, _), here = parts, _place()
    if not (boot and here[1]):
        return None
    if boot != here[1]:
        return False if machine == here[0] else None
    if namespace != here[2]:
        return None
    if (found := _start_time(int(pid[:10]))) is None:
        return _is_hidden(int(pid[:10]))
    return found == start_time


@functools.cache
def _place() -> tuple[str, str, str]:
    """The machine, its present boot, and the namespace of process ids. Some sandboxes do not show the last two."""
    identity, boot, namespace = os.fsencode(os.uname().nodename), "", ""
    with suppress(OSError):
        identity += Path("/etc/machine-id").read_bytes()
    with suppress(OSError):
        namespace = str(os.stat("/proc/self/ns/pid").st_ino)
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{zlib.crc32(identity):x}", boot, namespace


def _start_time(pid: int) -> str | None:
    """What tells a process from a later one with its id. None if /proc does not show the process."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (OSError, ValueError):
        return None
    return "ended" if state == "Z" else "".join(fields[18:19])


def _is_hidden(pid: int) -> bool:
    """Whether this is another user's process, which /proc hides if it is mounted with `hidepid`."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
