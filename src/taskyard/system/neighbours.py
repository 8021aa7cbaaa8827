"""Tell the other accounts on this machine that a shared server, or a worker of one, runs here.

Such a process listens on a socket in Linux's abstract namespace, which every account can list and which disappears with
the process. Anyone can make such a socket, so all that is taken from one is the account that the kernel says owns it.
It carries no address, and its name is random, so that nobody can take the name first.
"""

import os
import pwd
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from taskyard.model.text import printable
from taskyard.system.unix_sockets import peer_uid

STANDALONE_VARIABLE = "TASKYARD_STANDALONE"  # if set, a process neither announces itself nor looks for others
Kind = Literal["server", "worker"]
_PREFIX = "taskyard-shared"
_LISTED = rf"@({_PREFIX}/(server|worker)/([0-9]{{1,10}})/[0-9a-f]{{16}})$".encode()
_MOST_TRIED = 50


class Neighbour(NamedTuple):
    """Another account that runs part of a shared cluster on this machine."""

    account: str
    kind: Kind

    def __str__(self) -> str:
        what = "a shared Taskyard server" if self.kind == "server" else "a worker of a shared Taskyard server"
        return f"{self.account} runs {what} on this machine"

    def how_to_join(self) -> str:
        """Return the sentence that tells a user how to use that cluster."""
        whom = self.account if self.kind == "server" else "its admin"
        return f"To use it, ask {whom} for a join string, and run `taskyard login --worker`."


@contextmanager
def announced(kind: Kind, *, is_shared: bool) -> Iterator[None]:
    """Let other accounts find this process while the block runs, if it is part of a shared cluster."""
    with socket.socket(socket.AF_UNIX) as listener:
        if is_shared and not os.environ.get(STANDALONE_VARIABLE):
            with suppress(OSError):  # a sandbox may forbid it, which must not stop the server
                listener.bind(f"\0{_PREFIX}/{kind}/{os.geteuid()}/{os.urandom(8).hex()}")
                listener.listen()
                threading.Thread(target=_hang_up_on_callers, args=[listener], name="announce", daemon=True).start()
        try:
            yield
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # which ends the thread


def _hang_up_on_callers(listener: socket.socket) -> None:
    """Close each connection, so that the queue never fills. A caller learns all that it may by connecting."""
    with suppress(OSError):
        while True:
            listener.accept()[0].close()


def find() -> Neighbour | None:
    """Return another account that runs a shared server on this machine, or else one that runs a worker of one."""
    if os.environ.get(STANDALONE_VARIABLE):
        return None
    try:
        with open("/proc/net/unix", "rb") as file:
            listed = re.findall(_LISTED, file.read(), re.MULTILINE)
    except OSError:
        return None
    others = sorted({(kind, int(uid), name) for name, kind, uid in listed if int(uid) != os.geteuid()})
    for kind, uid, name in others[:_MOST_TRIED]:
        if _owner_of(name) == uid:
            return Neighbour(_account_of(uid), "server" if kind == b"server" else "worker")
    return None


def _owner_of(name: bytes) -> int | None:
    """Return the user id of whoever listens on this abstract socket, without ever waiting for them."""
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as link:
        link.connect(b"\0" + name)
        return peer_uid(link)
    return None


def _account_of(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return f"the account {uid}"
