"""The agent's side of its keepers. The supervisor forks them, and says when a dead one's processes are all gone."""

import asyncio
import errno
import os
import select
import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import count

from msgspec import msgpack

from taskyard.model.command.recipe import Recipe
from taskyard.model.messages.wire import Key
from taskyard.model.process_state import ProcessState
from taskyard.worker.host.accounts import Account
from taskyard.worker.keeper.messages import (
    Declined,
    Finished,
    FromKeeper,
    Launch,
    Retire,
    ToKeeper,
    Withdraw,
    frame,
    take_frames,
)

_IDLE_SECONDS = 10.0
_RETRY_SECONDS = 0.02
_READ_BYTES = 64 * 1024
_DESCRIPTORS_OF_A_RUNNER = 3  # the agent's links to it and to its keeper, and its file of results
_decode = msgpack.Decoder(FromKeeper).decode

_Kind = tuple[Account | None, ProcessState | None]  # the account and state that a keeper has permanently


@lru_cache(maxsize=8)
def _process_of(recipe: bytes) -> ProcessState | None:
    """Return the submitter's priorities, limits and groups from an encoded recipe."""
    return msgpack.decode(recipe, type=Recipe).process


def has_hung_up(link: asyncio.BaseTransport | None) -> bool:
    """Ask the kernel whether the process at the other end of a link has gone.

    The event loop may hear of that only after it has handed the dead process a task, which would then be blamed.
    """
    if link is None or link.is_closing():
        return link is not None
    poller = select.poll()
    poller.register(link.get_extra_info("socket"), select.POLLHUP)
    return bool(poller.poll(0))


class KeeperLink(asyncio.Protocol):
    """The agent's connection to one keeper, and what it knows of that keeper."""

    def __init__(self, keepers: "Keepers", serial: int, kind: _Kind) -> None:
        self._keepers, self.serial, self.kind = keepers, serial, kind
        self.has_runner = False  # whether what it runs is a runner
        self.transport: asyncio.Transport | None = None  # None until it is connected
        self._unsent: list[bytes] = []  # messages from before it was connected
        self._received = bytearray()  # the start of a message that has not arrived whole
        self.key: Key | None = None  # the attempt that it runs; None while it is idle
        self.successors: deque[Key] = deque()  # the attempts that it was sent to run next, in order
        self.has_declined = False  # it takes no successors until its next launch
        self.unread_seconds = 0.0  # for how long its messages were left to gather, before those now being handled
        self.recipe = b""  # the last one that it was sent, which need not be sent again
        self.idle_since = 0.0  # by the monotonic clock
        self.closed = False  # its link has closed, so all of its messages have been read
        self.swept = False  # it has died, and the supervisor has killed its processes
        self.fork_errno = 0  # why it could not be forked, or 0
        self.connecting: asyncio.Task[object] | None = None  # kept, since the event loop holds tasks only weakly

    def send(self, *messages: ToKeeper) -> None:
        """Send the keeper some messages, or queue them until the connection is made."""
        if self.transport is None:
            self._unsent += map(frame, messages)
        elif not self.transport.is_closing():
            self.transport.write(b"".join(map(frame, messages)))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport
        transport.write(b"".join(self._unsent))
        self._unsent.clear()

    def data_received(self, data: bytes) -> None:
        self._received += data
        for body in take_frames(self._received):
            self._keepers.hear(self, _decode(body))
        self.unread_seconds = 0.0
        self._keepers.on_heard_all()

    def let_messages_gather(self, seconds: float) -> None:
        """Leave the keeper's messages unread for this long, so that the agent wakes once for several."""
        if self.transport and self.transport.is_reading():
            self.unread_seconds = seconds
            self.transport.pause_reading()
            asyncio.get_running_loop().call_later(seconds, self.transport.resume_reading)

    def connection_lost(self, error: Exception | None) -> None:
        if error and self.transport:  # a write to a dead keeper has failed, and its last messages may be unread
            with suppress(OSError):
                while data := os.read(self.transport.get_extra_info("socket").fileno(), _READ_BYTES):
                    self.data_received(data)
        self.closed = True
        self._keepers.unlink(self)


class Keepers:
    """The agent's pool of keepers: it reuses idle ones, has new ones forked, and reports their messages and deaths."""

    def __init__(
        self,
        supervisor: socket.socket,
        on_message: Callable[[Key, FromKeeper], None],
        on_heard_all: Callable[[], None],
        on_death: Callable[[Key, int], None],
        *,
        descriptors: int,
        inherits: bool,
    ) -> None:
        """Use at most `descriptors` for keepers and runners. With `inherits`, tasks get their submitter's state."""
        self._supervisor, self._on_message, self._on_death = supervisor, on_message, on_death
        self.on_heard_all = on_heard_all  # is called after the messages that one keeper has sent together
        self._descriptors, self._inherits = descriptors, inherits
        self._loop = asyncio.get_running_loop()
        self.supervised = True  # once false, nobody ends what a dead keeper leaves before `on_death` is called
        self._serials = count(1)
        self._idle: defaultdict[_Kind, dict[int, KeeperLink]] = defaultdict(dict)  # longest idle first
        self._busy: dict[Key, KeeperLink] = {}  # by attempt, successors included
        self._unrequested: deque[KeeperLink] = deque()  # those that the supervisor has yet to be asked to fork
        self._linked: set[KeeperLink] = set()  # those for which the agent holds a descriptor
        supervisor.setblocking(False)

    def launch(self, launch: Launch) -> None:
        """Give an attempt to an idle keeper with the right account and state, or else to a new one."""
        process = _process_of(launch.recipe) if self._inherits else None
        keeper = self._take_idle((launch.account, process))
        if keeper is None:
            keeper = KeeperLink(self, next(self._serials), (launch.account, process))
            launch.process = process
            self._unrequested.append(keeper)
        if launch.recipe == keeper.recipe:
            launch.recipe = b""
        else:
            keeper.recipe = launch.recipe
        keeper.key, keeper.has_declined = launch.key, False
        keeper.has_runner = launch.is_runner
        self._busy[launch.key] = keeper
        keeper.send(launch)
        if len(self._unrequested) == 1:  # any more are already waiting for the supervisor or for a descriptor
            self._request_forks()

    def open_to_successors(self, key: Key) -> KeeperLink | None:
        """Return the keeper of this attempt, if it is alive and takes successors."""
        return self._busy[key] if self.can_reach(key) and not self._busy[key].has_declined else None

    def line_up(self, keeper: KeeperLink, launches: list[Launch]) -> None:
        """Send a busy keeper more successors. They have the same recipe and account as its attempt."""
        for launch in launches:
            self._busy[launch.key] = keeper
            keeper.successors.append(launch.key)
            launch.recipe, launch.is_successor = b"", True
        keeper.send(*launches)

    def unread_seconds(self, key: Key) -> float:
        """Return for how long the latest messages of this attempt's keeper were left unread."""
        return self._busy[key].unread_seconds

    def withdraw(self, successors: list[Key]) -> None:
        """Ask the keepers of these successors to decline them."""
        for key in {self._busy.get(key): key for key in successors}.values():
            self.send(key, Withdraw())

    def _take_idle(self, kind: _Kind) -> KeeperLink | None:
        """Take the live keeper of this kind that was used last, if one is idle."""
        while idle := self._idle[kind]:
            _, keeper = idle.popitem()
            if not has_hung_up(keeper.transport):
                return keeper
        return None

    def spare_runners(self) -> int:
        """Return how many more runners the agent has descriptors for."""
        in_use = _descriptors_in_use(set(self._busy.values()))
        return max(self._descriptors - in_use, 0) // _DESCRIPTORS_OF_A_RUNNER

    def _request_forks(self) -> None:
        """Ask the supervisor for the keepers that are wanted. Its socket holds only a few hundred requests."""
        self._loop.remove_writer(self._supervisor)
        while self._unrequested and not self._is_freeing_descriptors():
            try:
                self._request_fork(self._unrequested[0])
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS):
                    self._retry_forks(error.errno)
                    return
                # Without a supervisor, it is a keeper that died at once.
                reason = 0 if isinstance(error, ConnectionError) else error.errno or 0
                self._loop.call_soon(self._never_forked, self._unrequested[0], reason)
            self._unrequested.popleft()

    def _retry_forks(self, reason: int | None) -> None:
        """Arrange to ask for keepers again, once the supervisor's socket may take the request."""
        if reason == errno.EAGAIN:
            self._loop.add_writer(self._supervisor, self._request_forks)
        else:  # too many of this account's descriptors are in transit, and no event says when that is over
            self._loop.call_later(_RETRY_SECONDS, self._request_forks)

    def _is_freeing_descriptors(self) -> bool:
        """Retire the idle keepers if their descriptors are needed. Return whether to wait for those to close."""
        if len(self._linked) * _DESCRIPTORS_OF_A_RUNNER < self._descriptors:
            return False
        if _descriptors_in_use(self._linked) < self._descriptors:
            return False
        self.retire_idle(everyone=True)
        return any(keeper.key is None for keeper in self._linked)

    def _request_fork(self, keeper: KeeperLink) -> None:
        """Send the supervisor one end of a new socket pair to fork a keeper with, and connect to the other end."""
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            socket.send_fds(self._supervisor, [b"%d" % keeper.serial], [theirs.fileno()])
            on_failure.pop_all()
        self._linked.add(keeper)
        keeper.connecting = self._loop.create_task(self._loop.create_unix_connection(lambda: keeper, sock=ours))

    def _never_forked(self, keeper: KeeperLink, reason: int) -> None:
        """Treat a keeper that could not be requested as one that has died. `reason` is an errno, or 0."""
        keeper.closed, keeper.swept, keeper.fork_errno = True, True, reason
        self.handle_death(keeper)

    def unlink(self, keeper: KeeperLink) -> None:
        """Note that a keeper's link has closed."""
        self._linked.discard(keeper)
        self.handle_death(keeper)
        if self._unrequested:
            self._loop.call_soon(self._request_forks)

    def send(self, key: Key, message: ToKeeper) -> None:
        """Send a message to the keeper of this attempt, if it is alive."""
        if self.can_reach(key):
            self._busy[key].send(message)

    def can_reach(self, key: Key) -> bool:
        """Return whether this attempt has a live keeper."""
        return key in self._busy and not has_hung_up(self._busy[key].transport)

    def hear(self, keeper: KeeperLink, message: FromKeeper) -> None:
        """Update a keeper's state from one of its messages, and pass that message on."""
        if (key := keeper.key) is None:
            return
        if isinstance(message, Declined):
            keeper.has_declined = True
            while keeper.successors:
                del self._busy[keeper.successors.pop()]
        elif isinstance(message, Finished):
            del self._busy[key]
            keeper.key = keeper.successors.popleft() if keeper.successors else None
            keeper.idle_since = time.monotonic()
            keeper.has_runner = False
            if not (keeper.key or keeper.swept):
                self._idle[keeper.kind][keeper.serial] = keeper
        self._on_message(key, message)

    def swept(self, serial: int, fork_errno: int = 0) -> None:
        """Note the supervisor's word that a keeper has died or was never forked, and has left no process."""
        for keeper in [*self._busy.values(), *self._all_idle()]:
            if keeper.serial == serial:
                keeper.swept, keeper.fork_errno = True, fork_errno
                self.handle_death(keeper)

    def lose_supervisor(self) -> None:
        """Note that the supervisor has died, and stop waiting for it to clean up after dead keepers."""
        self.supervised = False
        for keeper in list(self._busy.values()):
            self.handle_death(keeper)

    def handle_death(self, keeper: KeeperLink) -> None:
        """Drop a dead keeper, and report its attempt as dead once its link has closed and its processes are gone."""
        self._idle[keeper.kind].pop(keeper.serial, None)
        if keeper.key is not None and keeper.closed and (keeper.swept or not self.supervised):
            if keeper.successors:  # a keeper reports one attempt's end before it begins the next
                self.hear(keeper, Declined())
            key, keeper.key = keeper.key, None
            del self._busy[key]
            self._on_death(key, keeper.fork_errno)

    def _all_idle(self) -> list[KeeperLink]:
        return [keeper for idle in self._idle.values() for keeper in idle.values()]

    def retire_idle(self, *, everyone: bool = False) -> None:
        """Tell the keepers that have been idle for a while to exit, or with `everyone` all idle ones."""
        for keeper in self._all_idle():
            if everyone or time.monotonic() - keeper.idle_since > _IDLE_SECONDS:
                del self._idle[keeper.kind][keeper.serial]
                keeper.send(Retire())
        for kind in [kind for kind, idle in self._idle.items() if not idle]:
            del self._idle[kind]


def _descriptors_in_use(keepers: Iterable[KeeperLink]) -> int:
    """Count the agent's descriptors that these keepers and their runners take."""
    return sum(_DESCRIPTORS_OF_A_RUNNER if keeper.has_runner else 1 for keeper in keepers)
