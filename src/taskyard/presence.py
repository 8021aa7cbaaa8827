"""A client process's name, from which a worker on the same machine can tell that the process has ended."""

import os
from pathlib import Path


def _scope() -> str:
    """Within which a process id means one process."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}.{os.stat('/proc/self/ns/pid').st_ino}"


def new_name() -> str:
    return f"{_scope()}/{os.getpid()}/{os.urandom(8).hex()}"


def local_pid(name: str) -> int | None:
    """None for a client whose process cannot be seen from here."""
    scope, _, rest = name.partition("/")
    pid = rest.partition("/")[0]
    return int(pid) if scope == _scope() and pid.isdecimal() and len(pid) < 10 else None
