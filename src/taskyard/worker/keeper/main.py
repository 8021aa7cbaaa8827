"""A keeper runs one attempt at a time, and answers for its whole process tree.

It is a subreaper, so the attempt has ended exactly when the keeper has no children. If its link to the agent closes, it
kills the tree, writes the end into the journal's annex, and exits. On a root worker it becomes the task's account
before it opens anything for the task, and stays that.
"""

import os
import signal
import socket
import time
from collections import deque
from contextlib import suppress

from msgspec import msgpack
from msgspec.structs import replace

from taskyard.model.process_state import ProcessState
from taskyard.model.states import Cause
from taskyard.model.wire import Ended
from taskyard.worker.disk.account_dirs import AccountDir
from taskyard.worker.disk.journal import Annex, End, Start
from taskyard.worker.host import accounts, tree
from taskyard.worker.host.accounts import Account
from taskyard.worker.keeper import inheriting
from taskyard.worker.keeper.attempt import Attempt
from taskyard.worker.keeper.keeper_wire import (
    Declined,
    Finished,
    FromKeeper,
    Launch,
    Retire,
    ToKeeper,
    frame,
    take_frames,
)
from taskyard.worker.keeper.launching import Launcher, LaunchError
from taskyard.worker.options import WorkerOptions

_READ_BYTES = 64 * 1024


class Keeper:
    def __init__(self, link: socket.socket, options: WorkerOptions) -> None:
        self.link, self.options = link, options
        self.orphaned = self.got_term = False
        self.launcher = Launcher(options)
        self.spool = options.spool
        self._annex = Annex(options.journal)
        self.nothing = os.open(os.devnull, os.O_RDONLY)
        self._decode = msgpack.Decoder(ToKeeper).decode
        self._received = bytearray()
        self.pending: list[ToKeeper] = []
        self.next_launch: Launch | None = None

        os.setsid()
        tree.become_subreaper()
        self.child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # Handled and not ignored, since a task would inherit that.
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "got_term", True))

    def run(self) -> None:
        ends: deque[Ended] = deque(maxlen=2)  # the agent may die before it has noted these
        while not self.orphaned:
            if launch := self.next_launch:
                self.next_launch, self.got_term = None, False
                end = self._attempt(launch) if self._is_in_the_journal(launch) else None
                ends += [end] if end else []
                self.send(Finished(end))
            elif not self.pending:
                self.receive()
            elif isinstance(message := self.pending.pop(0), Retire):
                return
            elif isinstance(message, Launch):
                self.next_launch = message
        self._annex.add(*map(End, ends))

    def _is_in_the_journal(self, launch: Launch) -> bool:
        uid = launch.account.uid if launch.account else None
        return not launch.is_successor or self._annex.add(Start(launch.key, time.time(), uid=uid))

    def decline_successor(self) -> None:
        if self.next_launch:
            self.next_launch = None
            self.send(Declined())

    def _attempt(self, launch: Launch) -> Ended:
        started_at = time.time()
        try:
            if launch.process:
                self.launcher.limits = inheriting.adopt(launch.process, switches_account=launch.account is not None)
            if launch.account and not self.launcher.account:
                self._become(_with_chosen_group(launch.account, launch.process))
            return Attempt(self, launch).run()
        except LaunchError as error:
            detail = f"{error.detail} (on worker {self.options.name})"
            return Ended(launch.key, Cause.LAUNCH_FAILED, started_at, time.time(), error.exit_code, None, detail)

    def _become(self, account: Account) -> None:
        """The worker's folder is closed to the account, so what the keeper needs of it is opened first."""
        import tempfile  # noqa: F401 - for scripts; this Python's own files may be closed to the account too

        try:
            account_dir = os.open(AccountDir(self.options, account.uid).folder, os.O_PATH | os.O_DIRECTORY)
            self._annex.open()
            accounts.become(account)
        except OSError as error:
            raise LaunchError(
                "cannot switch to the account", account.name.encode(), None, error.strerror or ""
            ) from None
        self.spool = f"/proc/self/fd/{account_dir}/spool"
        self.launcher.serve(account, account_dir)

    def receive(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data = self.link.recv(_READ_BYTES)
        self.orphaned = not data
        self._received += data
        self.pending += map(self._decode, take_frames(self._received))

    def send(self, message: FromKeeper) -> None:
        with suppress(ConnectionError):
            self.link.sendall(frame(message))

    def offer(self, message: FromKeeper) -> bool:
        """Send without ever waiting for the agent."""
        with suppress(ConnectionError, BlockingIOError):
            return self.link.send(frame(message), socket.MSG_DONTWAIT) > 0
        return False


def _with_chosen_group(account: Account, submitter: ProcessState | None) -> Account:
    """After `newgrp`, a submitter's primary group is another of their account's groups."""
    if submitter and submitter.uid == account.uid and submitter.gid in account.groups:
        return replace(account, gid=submitter.gid)
    return account
