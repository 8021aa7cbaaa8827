"""A direct link for piped input, between `taskyard run` and a keeper of the same account on the same machine.

The keeper sends the offset up to which its task has read. The sender answers with the size of the next piece and a
descriptor that holds it, so that the kernel moves the bytes without a copy. An answer without a descriptor is the end.
"""

import os
import socket
from contextlib import suppress
from typing import NamedTuple

from taskyard.system.unix_sockets import peer_uid

_PREFIX = "\0taskyard-input-"
_NUMBER_BYTES = 8


class Piece(NamedTuple):
    """Some input that can be spliced from a descriptor. Whoever holds the piece must close the descriptor."""

    descriptor: int
    size: int


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _is_ours(link: socket.socket) -> bool:
    """Return whether the other end belongs to this account. Anyone can reach or take an abstract address."""
    return peer_uid(link) == os.geteuid()


def listen() -> tuple[socket.socket, str]:
    """Listen at a new address, and return the socket with the name that the sender needs."""
    listener, name = _new_socket(), os.urandom(16).hex()
    listener.bind(_PREFIX + name)
    listener.listen()
    return listener, name


def accept(listener: socket.socket) -> socket.socket | None:
    """Return the next connection, or None if it is another account's."""
    link, _ = listener.accept()
    if _is_ours(link):
        return link
    link.close()
    return None


def connect(name: str) -> socket.socket | None:
    """Connect to a keeper. Return None if it is on another machine or under another account."""
    link = _new_socket()
    with suppress(OSError):
        link.connect(_PREFIX + name)
        if _is_ours(link):
            link.setblocking(True)
            return link
    link.close()
    return None


def ask(link: socket.socket, offset: int) -> None:
    """Ask for the piece at this offset. If the sender has gone, `receive` says so."""
    with suppress(ConnectionError):
        link.send(offset.to_bytes(_NUMBER_BYTES))


def await_request(link: socket.socket) -> int | None:
    """Wait until the keeper asks for a piece, and return its offset, or None if the keeper has hung up."""
    with suppress(ConnectionError):
        if offset := link.recv(_NUMBER_BYTES):
            return int.from_bytes(offset)
    return None


def answer(link: socket.socket, piece: Piece | None) -> None:
    """Hand a piece over, or with None end the input. If the keeper has gone, `await_request` says so."""
    try:
        with suppress(ConnectionError):
            socket.send_fds(link, [(piece.size if piece else 0).to_bytes(_NUMBER_BYTES)], piece[:1] if piece else [])
    finally:
        if piece:
            os.close(piece.descriptor)


def receive(link: socket.socket) -> Piece | None:
    """Return the piece that has come, or None at the end of the input. Raise ConnectionError if the link is broken."""
    message, descriptors, _, _ = socket.recv_fds(link, _NUMBER_BYTES, 1)
    size = int.from_bytes(message)
    if not message or (size and not descriptors):  # a descriptor is dropped if this process may open no more
        raise ConnectionError
    return Piece(descriptors[0], size) if size else None
