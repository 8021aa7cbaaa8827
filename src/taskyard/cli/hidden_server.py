"""Tell the owner of a running local server when a saved login sends their commands to another server.

That happens unnoticed where machines share a home folder, since a login on one of them then applies to all.
"""

import os
import zlib
from contextlib import suppress

from taskyard.cli.terminal import notify
from taskyard.client import Client, TaskyardError
from taskyard.model.messages.endpoint import Endpoint
from taskyard.system.home import Home, lock_holder, login_path, read_login, replace_file

_TOLD_FILE = "login-told"  # in the home: a checksum of the login that its owner has been told of


def overriding_login() -> Endpoint | None:
    """Return the saved login, if commands use it although the local server is running."""
    if os.environ.get("TASKYARD_SERVER"):
        return None
    with suppress(TaskyardError, OSError):
        login, home = read_login(login_path()), Home()
        if login and login.socket != home.socket and lock_holder(home.server_lock):
            return login
    return None


def leads_elsewhere(login: Endpoint) -> bool:
    """Return whether a login is for another server than the local one."""
    with suppress(TaskyardError):
        if (home := Home()).options().listen:
            return set(login.addresses).isdisjoint(Client(f"unix:{home.socket}").identity().addresses)
    return True


def cause(login: Endpoint) -> str:
    return f"your saved login to {login} comes before the server that you run on this machine"


def remedy() -> str:
    return f"To use that one as its owner, run `taskyard logout`, or set TASKYARD_SERVER=unix:{Home().socket}."


def mention_after_refusal() -> None:
    """Say that the login came first, after a request failed that the local server might have carried out."""
    if login := overriding_login():
        notify(f"{cause(login)}. {remedy()}")


def mention(*, only_once: bool) -> None:
    """Say that the login leads away from the local server. With `only_once`, say it once for each login."""
    if (login := overriding_login()) is None:
        return
    path, checksum = Home().file(_TOLD_FILE), b"%08x" % zlib.crc32(os.fsencode(str(login)))
    with suppress(OSError), open(path, "rb") as file:
        if only_once and file.read() == checksum:
            return
    if leads_elsewhere(login):
        notify(f"{cause(login)}. {remedy()}" + " (Said only once.)" * only_once)
    with suppress(OSError):
        replace_file(path, checksum)
