"""Which Unix account a root worker runs a task as, and how a keeper becomes it."""

import os
import pwd
import time

import msgspec

from taskyard.model.messages.wire import Owner
from taskyard.model.text import quoted
from taskyard.worker.host import tree

_REMEMBER_SECONDS = 5.0  # the answers may come from a directory on the network


class Account(msgspec.Struct, frozen=True, array_like=True):
    """A Unix account, as the password and group databases describe it."""

    name: str
    uid: int
    gid: int  # its primary group
    groups: tuple[int, ...]  # all of its groups
    home: bytes  # its home directory


class NoAccount(Exception):
    """A user's tasks cannot run on this worker. The message says why."""


class Accounts:
    """Finds the Unix account for a job's owner, with a short-lived cache."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, Account | None]] = {}  # by name: when it was looked up, and the answer

    def of(self, owner: Owner | None) -> Account | None:
        """Return the account to run this owner's tasks as, or None for the worker's own. Raises NoAccount."""
        if owner is None:
            return None
        account = self._named(owner.user)
        if account and account.uid != 0:
            return account
        if owner.owns_worker or (account and owner.is_admin):
            return None
        if account:
            raise NoAccount(f"the account {quoted(owner.user)} is root, and only what an admin submits runs as root")
        raise NoAccount(
            f"there is no Unix account named {quoted(owner.user)}; have one made, or use a worker with --shared"
        )

    def _named(self, name: str) -> Account | None:
        """Return the account with this name, from the cache if that is recent."""
        now = time.monotonic()
        if name not in self._known or now > self._known[name][0] + _REMEMBER_SECONDS:
            self._known[name] = now, _look_up(name)
        return self._known[name][1]


def _look_up(name: str) -> Account | None:
    """Ask the system for the account with this name. Return None if there is none."""
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        return None
    groups = tuple(sorted(os.getgrouplist(entry.pw_name, entry.pw_gid)))
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, os.fsencode(entry.pw_dir))


def become(account: Account) -> None:
    """Switch this process to the account permanently.

    The account's other processes can then signal this one, but cannot read its memory or use its descriptors.
    """
    os.setgroups(account.groups)
    os.setresgid(account.gid, account.gid, account.gid)
    os.setresuid(account.uid, account.uid, account.uid)
    tree.refuse_tracing()
