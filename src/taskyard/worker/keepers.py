"""The agent's end of its keepers. The supervisor forks them, and says when one that died has left nothing behind."""

import asyncio
import select
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from msgspec import msgpack

from taskyard.model.wire import Key
from taskyard.worker.accounts import Account
from taskyard.worker.keeper_wire import Declined, Finished, FromKeeper, Launch, Retire, ToKeeper, frame, take_frames

_IDLE_SECONDS = 10.0
_decode = msgpack.Decoder(FromKeeper).decode


def has_hung_up(link: asyncio.BaseTransport | None) -> bool:
    """The event loop may hear of that only after it has handed the dead process a task, which would be blamed."""
    if link is None or link.is_closing():
        return link is not None
    poller = select.poll()
    poller.register(link.get_extra_info("socket"), select.POLLHUP)
    return bool(poller.poll(0))


class KeeperLink(asyncio.Protocol):
    def __init__(self, keepers: "Keepers", serial: int, account: Account | None) -> None:
        self._keepers, self.serial, self.account = keepers, serial, account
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
        self._keepers.mourn(self)


class Keepers:
    def __init__(
        self,
        supervisor: socket.socket,
        on_message: Callable[[Key, FromKeeper], None],
        on_death: Callable[[Key, int], None],
    ) -> None:
        self._supervisor, self._on_message, self._on_death = supervisor, on_message, on_death
        self.supervised = True  # once false, nobody ends what a dead keeper leaves before `on_death` is called
        self._serials = count(1)
        self._idle: defaultdict[Account | None, dict[int, KeeperLink]] = defaultdict(dict)  # longest idle first
        self._busy: dict[Key, KeeperLink] = {}

    def launch(self, launch: Launch) -> None:
        keeper = self._idle_or_new(launch.account)
        if launch.recipe == keeper.recipe:
            launch.recipe = b""
        else:
            keeper.recipe = launch.recipe
        keeper.key, self._busy[launch.key] = launch.key, keeper
        keeper.send(launch)

    def line_up(self, launch: Launch, after: Key) -> None:
        """As the successor of a running attempt with the same recipe and account."""
        keeper = self._busy[launch.key] = self._busy[after]
        keeper.successor, launch.recipe, launch.is_successor = launch.key, b"", True
        keeper.send(launch)

    def _idle_or_new(self, account: Account | None) -> KeeperLink:
        while idle := self._idle[account]:
            if not has_hung_up((keeper := idle.popitem()[1]).transport):
                return keeper
        keeper = KeeperLink(self, next(self._serials), account)
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # without a supervisor, it is a keeper that died at once
            socket.send_fds(self._supervisor, [b"%d" % keeper.serial], [theirs.fileno()])
        loop = asyncio.get_running_loop()
        keeper.connecting = loop.create_task(loop.create_unix_connection(lambda: keeper, sock=ours))
        return keeper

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
            if not (keeper.key or keeper.swept):
                self._idle[keeper.account][keeper.serial] = keeper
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
        self._idle[keeper.account].pop(keeper.serial, None)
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
                del self._idle[keeper.account][keeper.serial]
                keeper.send(Retire())
