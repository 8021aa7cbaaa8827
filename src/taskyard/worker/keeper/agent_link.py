"""A keeper's end of its socket to the agent."""

import socket
from contextlib import suppress

from msgspec import msgpack

from taskyard.worker.keeper.messages import Declined, FromKeeper, Launch, ToKeeper, frame, take_frames

_READ_BYTES = 64 * 1024


class AgentLink:
    """Sends messages to the agent, and holds those from it that the keeper has yet to act on."""

    def __init__(self, link: socket.socket) -> None:
        self.socket = link
        self.is_closed = False  # the agent has gone
        self.pending: list[ToKeeper] = []  # received and not yet handled, oldest first
        self.next_launch: Launch | None = None  # what to run next; while an attempt runs, this is its successor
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
        with suppress(ConnectionError):
            self.socket.sendall(frame(message))

    def try_send(self, message: FromKeeper) -> bool:
        """Send a message only if that needs no waiting. Return whether it was sent."""
        with suppress(ConnectionError, BlockingIOError):
            return self.socket.send(frame(message), socket.MSG_DONTWAIT) > 0
        return False

    def decline_successor(self) -> None:
        """Hand back the attempt that was to follow the running one, if there is one."""
        if self.next_launch:
            self.next_launch = None
            self.send(Declined())
