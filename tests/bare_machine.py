"""Run under `unshare`: hide the real machine's folders, keep the code, and hold the namespaces until stdin ends.

Arguments: the host name, the lines of /etc/passwd and /etc/group, then any other folders to keep, which stay writable.
"""

import ctypes
import os
import socket
import subprocess
import sys
from pathlib import Path

_READ_ONLY, _REMOUNT, _BIND = 1, 32, 4096
_libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind=None, flags=0, options=None):
    if _libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


def code_folders():
    program = Path(sys.executable)
    found = {Path(__file__).parents[1], *map(Path, (sys.prefix, sys.base_prefix, *sys.path))}
    while program.is_symlink():
        program = program.parent / program.readlink()
        found.add(program.parent)
    found = {path for each in found if each.is_dir() for path in (Path(os.path.abspath(each)), each.resolve())}
    return [path for path in found if found.isdisjoint(path.parents)]


def main(host, passwd, group, *shared):
    os.umask(0o022)
    code = {folder: os.open(folder, os.O_PATH) for folder in (*code_folders(), *map(Path, shared))}
    closed = {above for folder in code for above in folder.parents if not above.stat().st_mode & 0o001}
    hidden = {*closed, *map(Path, ("/tmp", "/var/tmp", "/dev/shm", "/run", "/root", "/home"))}
    for folder in hidden:
        if hidden.isdisjoint(folder.parents):
            mount("none", folder, b"tmpfs", 0, b"mode=1777" if folder.name in ("tmp", "shm") else b"mode=755")
    for folder, descriptor in code.items():
        folder.mkdir(parents=True, exist_ok=True)
        mount(f"/proc/self/fd/{descriptor}", folder, flags=_BIND)
        if str(folder) not in shared:
            mount("none", folder, flags=_BIND | _REMOUNT | _READ_ONLY)
    hosts = f"::1 localhost\n127.0.0.1 localhost {host}\n"
    for name, text in (("passwd", passwd), ("group", group), ("hosts", hosts)):
        Path("/run", name).write_text(text)
        mount(f"/run/{name}", f"/etc/{name}", flags=_BIND)
    socket.sethostname(host)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
