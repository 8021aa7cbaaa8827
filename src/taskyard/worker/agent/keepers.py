"""The agent's end of its keepers. The supervisor forks them, and says when one that died has left nothing behind."""

import asyncio
import errno
import select
import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import lru_cache
from itertools import count

from msgspec import msgpack

from taskyard.model.command.recipe import Recipe
from taskyard.model.process_state import ProcessState
from taskyard.model.wire import Key
from taskyard.worker.host.accounts import Account
from taskyard.worker.keeper.messages import (
    Declined,
    Finished,
    FromKeeper,
    Launch,
    Retire,
    ToKeeper,
    frame,
    take_frames,
)

_IDLE_SECONDS = 10.0
_RETRY_SECONDS = 0.02
_DESCRIPTORS_OF_A_RUNNER = 3  # the agent's links to it and to its keeper, and its file of results
_decode = msgpack.Decoder(FromKeeper).decode

_Kind = tuple[Account | None, ProcessState | None]  # what a keeper has taken on for good


@lru_cache(maxsize=8)
def _process_of(recipe: bytes) -> ProcessState | None:
    return msgpack.decode(recipe, type=Recipe).process


def has_hung_up(link: asyncio.BaseTransport | None) -> bool:
    """The event loop may hear of that only after it has handed the dead process a task, which would be blamed."""
    if link is None or link.is_closing():
        return link is not None
    poller = select.poll()
    poller.register(link.get_extra_info("socket"), select.POLLHUP)
    return bool(poller.poll(0))


class KeeperLink(asyncio.Protocol):
    def __init__(self, keepers: "Keepers", serial: int, kind: _Kind) -> None:
        self._keepers, self.serial, self.kind = keepers, serial, kind
        self.has_runner = False
        self.transport: asyncio.WriteTransport | None = None
        self._unsent: list[bytes] = []
        self._received = bytearray()
        self.key: Key | None = None
        self.successor: Key | None = None
        self.recipe = b""
        self.idle_since = 0.0
        self.closed = self.swept = False
        self.fork_errno = 0  # why it never lived, if it did not
        self.connecting: asyncio.Task[object] | None = None

    def send(self, message: ToKeeper) -> None:
        if self.transport is None:
            self._unsent.append(frame(message))
        elif not self.transport.is_closing():
            self.transport.write(frame(message))

    def connection_made(self, transport: asyncio.WriteTransport) -> None:  # type: ignore[override]
        self.transport = transport
        transport.write(b"".join(self._unsent))
        self._unsent.clear()

    def data_received(self, data: bytes) -> None:
        self._received += data
        for body in take_frames(self._received):
            self._keepers.hear(self, _decode(body))

    def connection_lost(self, error: Exception | None) -> None:
        self.closed = True
        self._keepers.unlink(self)


class Keepers:
    def __init__(
        self,
        supervisor: socket.socket,
        on_message: Callable[[Key, FromKeeper], None],
        on_death: Callable[[Key, int], None],
        *,
        descriptors: int,
        inherits: bool,
    ) -> None:
        """The agent has `descriptors` for keepers and runners. With `inherits`, tasks get their submitter's state."""
        self._supervisor, self._on_message, self._on_death = supervisor, on_message, on_death
        self._descriptors, self._inherits = descriptors, inherits
        self._loop = asyncio.get_running_loop()
        self.supervised = True  # once false, nobody ends what a dead keeper leaves before `on_death` is called
        self._serials = count(1)
        self._idle: defaultdict[_Kind, dict[int, KeeperLink]] = defaultdict(dict)  # longest idle first
        self._busy: dict[Key, KeeperLink] = {}
        self._unrequested: deque[KeeperLink] = deque()  # those that the supervisor has yet to be asked to fork
        self._linked: set[KeeperLink] = set()  # those for which the agent holds a descriptor
        supervisor.setblocking(False)

    def launch(self, launch: Launch) -> None:
        process = _process_of(launch.recipe) if self._inherits else None
        keeper = self._take_idle((launch.account, process))
        if keeper is None:
            keeper, launch.process = KeeperLink(self, next(self._serials), (launch.account, process)), process
            self._unrequested.append(keeper)
        if launch.recipe == keeper.recipe:
            launch.recipe = b""
        else:
            keeper.recipe = launch.recipe
        keeper.key, keeper.has_runner, self._busy[launch.key] = launch.key, launch.is_runner, keeper
        keeper.send(launch)
        if len(self._unrequested) == 1:  # any more are already waiting for the supervisor or for a descriptor
            self._request_forks()

    def line_up(self, launch: Launch, after: Key) -> None:
        """As the successor of a running attempt with the same recipe and account."""
        keeper = self._busy[launch.key] = self._busy[after]
        keeper.successor, launch.recipe, launch.is_successor = launch.key, b"", True
        keeper.send(launch)

    def _take_idle(self, kind: _Kind) -> KeeperLink | None:
        while idle := self._idle[kind]:
            if not has_hung_up((keeper := idle.popitem()[1]).transport):
                return keeper
        return None

    def spare_runners(self) -> int:
        """Return how many more runners the agent has descriptors for."""
        return max(self._descriptors - _descriptors_in_use(self._busy.values()), 0) // _DESCRIPTORS_OF_A_RUNNER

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
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            socket.send_fds(self._supervisor, [b"%d" % keeper.serial], [theirs.fileno()])
            on_failure.pop_all()
        self._linked.add(keeper)
        keeper.connecting = self._loop.create_task(self._loop.create_unix_connection(lambda: keeper, sock=ours))

    def _never_forked(self, keeper: KeeperLink, reason: int) -> None:
        keeper.closed, keeper.swept, keeper.fork_errno = True, True, reason
        self.mourn(keeper)

    def unlink(self, keeper: KeeperLink) -> None:
        """Note that a keeper's link has closed."""
        self._linked.discard(keeper)
        self.mourn(keeper)
        if self._unrequested:
            self._loop.call_soon(self._request_forks)

    def send(self, key: Key, message: ToKeeper) -> None:
        if self.can_reach(key):
            self._busy[key].send(message)

    def can_reach(self, key: Key) -> bool:
        """A write to a dead keeper would close its link with its last words unread."""
        return key in self._busy and not has_hung_up(self._busy[key].transport)

    def hear(self, keeper: KeeperLink, message: FromKeeper) -> None:
        if (key := keeper.key) is None:
            return
        if isinstance(message, Declined) and keeper.successor:
            del self._busy[keeper.successor]
            keeper.successor = None
        elif isinstance(message, Finished):
            del self._busy[key]
            keeper.key, keeper.successor, keeper.idle_since = keeper.successor, None, time.monotonic()
            keeper.has_runner = False
            if not (keeper.key or keeper.swept):
                self._idle[keeper.kind][keeper.serial] = keeper
        self._on_message(key, message)

    def swept(self, serial: int, fork_errno: int = 0) -> None:
        for keeper in [*self._busy.values(), *self._all_idle()]:
            if keeper.serial == serial:
                keeper.swept, keeper.fork_errno = True, fork_errno
                self.mourn(keeper)

    def lose_supervisor(self) -> None:
        self.supervised = False
        for keeper in list(self._busy.values()):
            self.mourn(keeper)

    def mourn(self, keeper: KeeperLink) -> None:
        """An attempt is dead once its keeper's last word has been read, and its processes have been ended."""
        self._idle[keeper.kind].pop(keeper.serial, None)
        if keeper.key is not None and keeper.closed and (keeper.swept or not self.supervised):
            if keeper.successor:  # a keeper reports one attempt's end before it begins the next
                self.hear(keeper, Declined())
            key, keeper.key = keeper.key, None
            del self._busy[key]
            self._on_death(key, keeper.fork_errno)

    def _all_idle(self) -> list[KeeperLink]:
        return [keeper for idle in self._idle.values() for keeper in idle.values()]

    def retire_idle(self, *, everyone: bool = False) -> None:
        for keeper in self._all_idle():
            if everyone or time.monotonic() - keeper.idle_since > _IDLE_SECONDS:
                del self._idle[keeper.kind][keeper.serial]
                keeper.send(Retire())
        for kind in [kind for kind, idle in self._idle.items() if not idle]:
            del self._idle[kind]


def _descriptors_in_use(keepers: Iterable[KeeperLink]) -> int:
    return sum(_DESCRIPTORS_OF_A_RUNNER if keeper.has_runner else 1 for keeper in keepers)
