"""A network with no way in or out, for engines that listen on all addresses or call home."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.rig import needs

_CLONE_NEWNET = 0x40000000
_OURS = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def own_network():
    """Move this thread into a new network namespace with only loopback up, and back afterwards.

    Processes and threads that it starts meanwhile stay there. Every port is free, whatever other tests are running.
    """
    needs(shutil.which("ip"), "iproute2")
    with open(_OURS) as before:
        needs(_libc.unshare(_CLONE_NEWNET) == 0, "root, to make a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert _libc.setns(before.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
