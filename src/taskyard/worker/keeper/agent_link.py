"""A keeper's end of its socket to the agent."""

import socket
from collections import deque
from contextlib import suppress

from msgspec import msgpack

from taskyard.model.messages.wire import Key
from taskyard.worker.keeper.messages import Declined, FromKeeper, Launch, ToKeeper, frame, take_frames

_READ_BYTES = 64 * 1024


class AgentLink:
    """Sends messages to the agent, and holds those from it that the keeper has yet to act on."""

    def __init__(self, link: socket.socket) -> None:
        self.socket = link
        self.is_closed = False  # the agent has gone
        self.pending: list[ToKeeper] = []  # received and not yet handled, oldest first
        self.launches: deque[Launch] = deque()  # what to run next; while an attempt runs, these are its successors
        self._has_declined = False  # so the agent has taken back the successors that are still on their way
        self._received = bytearray()  # the start of a message that has not arrived whole
        self._decode = msgpack.Decoder(ToKeeper).decode

    def receive(self) -> None:
        """Read from the socket once, waiting if need be, and add the complete messages to `pending`."""
        data = b""
        with suppress(ConnectionError):
            data = self.socket.recv(_READ_BYTES)
        self.is_closed = not data
        self._received += data
        self.pending += map(self._decode, take_frames(self._received))

    def send(self, message: FromKeeper) -> None:
        """Send a message, waiting if the socket is full. If the agent has gone, the message is dropped."""
        try:  # noqa: SIM105 - this runs for every task, and `suppress` is slower
            self.socket.sendall(frame(message))
        except ConnectionError:
            pass

    def try_send(self, message: FromKeeper) -> bool:
        """Send a message only if that needs no waiting. Return whether it was sent."""
        with suppress(ConnectionError, BlockingIOError):
            return self.socket.send(frame(message), socket.MSG_DONTWAIT) > 0
        return False

    def accept(self, launch: Launch) -> None:
        """Put an attempt in line, unless it is a successor that has been declined."""
        self._has_declined &= launch.is_successor
        if not self._has_declined:
            self.launches.append(launch)

    def successor(self, key: Key) -> Launch | None:
        """Return the successor with this key, if it is in line."""
        return next((launch for launch in self.launches if launch.key == key), None)

    def decline_successors(self, *, even_if_none: bool = False) -> None:
        """Hand back the attempts that were to follow the running one. `even_if_none` is for those on their way."""
        if self.launches or even_if_none:
            self.launches.clear()
            self._has_declined = True
            self.send(Declined())
