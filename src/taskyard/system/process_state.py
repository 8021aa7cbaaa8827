"""Read and change this process's priorities, resource limits and groups."""

import ctypes
import errno
import os
import resource
from contextlib import suppress
from typing import get_args

from taskyard.model.process_state import UNLIMITED, Limit, LimitName, Privilege, ProcessState

_RESOURCES: dict[LimitName, int] = {name: getattr(resource, f"RLIMIT_{name.upper()}") for name in get_args(LimitName)}
_CAPABILITY_BITS: dict[Privilege, int] = {"groups": 6, "priority": 23, "limits": 24}
_OOM_SCORE_ADJ = "/proc/self/oom_score_adj"
_IOPRIO_WHO_PROCESS = 1
# The C library has no functions for these system calls, and their numbers depend on the architecture.
_SYSTEM_CALLS = {
    "x86_64": {"ioprio_set": 251, "ioprio_get": 252, "rt_sigaction": 13},
    "aarch64": {"ioprio_set": 30, "ioprio_get": 31, "rt_sigaction": 134},
    "riscv64": {"ioprio_set": 30, "ioprio_get": 31, "rt_sigaction": 134},
    "ppc64le": {"ioprio_set": 273, "ioprio_get": 274, "rt_sigaction": 173},
    "s390x": {"ioprio_set": 282, "ioprio_get": 283, "rt_sigaction": 174},
}
libc = ctypes.CDLL(None, use_errno=True)


def current() -> ProcessState:
    """Return this process's priorities, limits and groups, and its privileges to change them."""
    return ProcessState(
        host=os.fsencode(os.uname().nodename).decode(errors="replace"),
        uid=os.geteuid(),
        gid=os.getegid(),
        groups=tuple(sorted(os.getgroups())),
        nice=os.getpriority(os.PRIO_PROCESS, 0),
        policy=_policy(),
        io_priority=_io_priority(),
        oom_score_adj=int(_read(_OOM_SCORE_ADJ) or 0),
        limits=tuple(map(_limit, _RESOURCES)),
        cores=f"{sum(1 << core for core in os.sched_getaffinity(0)):x}",
        privileges=_privileges(),
    )


def status_field(name: str) -> bytes | None:
    """Return a field of /proc/self/status, or None where the kernel or a sandbox does not have it."""
    words = _read("/proc/self/status").partition(b"\n%s:" % name.encode())[2].split(maxsplit=1)
    return words[0] if words else None


def set_limit(limit: Limit) -> None:
    """Set one of this process's resource limits."""
    soft, hard = (resource.RLIM_INFINITY if each == UNLIMITED else each for each in (limit.soft, limit.hard))
    resource.setrlimit(_RESOURCES[limit.name], (soft, hard))


def set_io_priority(priority: int) -> None:
    """Set this process's I/O class and level, encoded as for ioprio_set(2)."""
    system_call("ioprio_set", _IOPRIO_WHO_PROCESS, 0, priority)


def set_oom_score_adj(adjustment: int) -> None:
    """Set how readily the kernel kills this process when memory runs out."""
    with open(_OOM_SCORE_ADJ, "wb", buffering=0) as file:
        file.write(b"%d" % adjustment)


def system_call(name: str, *arguments: int | bytes) -> int:
    """Make a system call for which the C library has no function. Raises OSError if it fails."""
    numbers = _SYSTEM_CALLS.get(os.uname().machine)
    if numbers is None or ctypes.sizeof(ctypes.c_long) != 8:  # a 32-bit Python has other numbers than its kernel
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in (numbers[name], *arguments)]
    if (result := libc.syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def _limit(name: LimitName) -> Limit:
    """Read one of this process's resource limits."""
    soft, hard = (each if 0 <= each < UNLIMITED else UNLIMITED for each in resource.getrlimit(_RESOURCES[name]))
    return Limit(name, soft, hard)


def _policy() -> int:
    """Return this process's CPU scheduling policy."""
    with suppress(OSError):  # musl does not implement this call
        return os.sched_getscheduler(0) & ~os.SCHED_RESET_ON_FORK
    return os.SCHED_OTHER


def _io_priority() -> int:
    """Return this process's I/O priority, or 0 if it has none of its own."""
    with suppress(OSError):  # a sandbox may have no I/O priorities
        priority = system_call("ioprio_get", _IOPRIO_WHO_PROCESS, 0)
        return priority if priority >> 13 else 0  # older kernels report a level without a class, and refuse to set one
    return 0


def _privileges() -> tuple[Privilege, ...]:
    """Return what this process is privileged to change.

    Capabilities within a user namespace give no power over priorities, limits or the host's groups.
    """
    if os.geteuid() or _read("/proc/self/uid_map").split() not in ([], [b"0", b"0", b"4294967295"]):
        return ()
    capabilities = int(status_field("CapEff") or b"0", 16)
    return tuple(name for name, bit in _CAPABILITY_BITS.items() if capabilities >> bit & 1)


def _read(path: str) -> bytes:
    """Return a file's content, or nothing if it does not exist."""
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""
