"""Name a client process so that another process on the same machine can tell whether it is still alive."""

import functools
import os
import zlib
from contextlib import suppress
from pathlib import Path


def new_name() -> str:
    """Return a unique name that holds this process's machine, boot, pid namespace, id and start time."""
    pid = os.getpid()
    return "/".join((*_place(), str(pid), _start_time(pid) or "", os.urandom(8).hex()))


def is_alive(name: str) -> bool | None:
    """Return whether the process with this name exists, even if stopped.

    None means that it cannot be seen from here.
    """
    parts = name.split("/")
    if len(parts) != 6 or not (parts[3].isascii() and parts[3].isdecimal() and 0 < int(parts[3][:10]) < 2**31):
        return False  # no process of this release has such a name
    machine, boot, namespace, pid, start_time, _ = parts
    our_machine, our_boot, our_namespace = _place()
    if not (boot and our_boot):
        return None
    if boot != our_boot:
        return False if machine == our_machine else None
    if namespace != our_namespace:
        return None
    if (found := _start_time(int(pid[:10]))) is None:
        return _is_hidden(int(pid[:10]))
    return found == start_time


def is_from_earlier_boot(name: str) -> bool:
    """Return whether the process with this name ran on this machine before its last boot."""
    our_machine, our_boot, _ = _place()
    machine, _, rest = name.partition("/")
    return bool(our_boot) and machine == our_machine and rest.partition("/")[0] not in ("", our_boot)


def is_this_boot(boot_id: str) -> bool:
    """Return whether this is the kernel's id for the present boot of this machine."""
    return bool(boot_id) and boot_id == _place()[1]


@functools.cache
def _place() -> tuple[str, str, str]:
    """Return ids of this machine, its present boot, and the pid namespace. Some sandboxes do not show the last two."""
    identity, boot, namespace = os.fsencode(os.uname().nodename), "", ""
    with suppress(OSError):
        identity += Path("/etc/machine-id").read_bytes()
    with suppress(OSError):
        namespace = str(os.stat("/proc/self/ns/pid").st_ino)
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{zlib.crc32(identity):x}", boot, namespace


def _start_time(pid: int) -> str | None:
    """Return a process's start time, which tells it from a later one with its id, or None if /proc lacks it."""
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
