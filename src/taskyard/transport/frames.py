"""The WebSocket frames that carry nearly all messages: those that hold one whole binary message.

`websockets` takes several times as long for each, and a server with 10,000 workers has thousands in every second.
All other frames, and so all that break the protocol, are left to it.
"""

import os
from struct import Struct

from taskyard.internals.websockets import apply_mask

_WHOLE_BINARY = 0x82  # the first byte of such a frame
_MASKED = 0x80  # in the second byte, beside the length
_MASK_BYTES = 4
_TWO_BYTES_FOLLOW, _EIGHT_BYTES_FOLLOW = 126, 127  # in place of a length that is too large for the second byte
_SHORT_HEAD, _MEDIUM_HEAD, _LONG_HEAD = Struct("!BB"), Struct("!BBH"), Struct("!BBQ")


def encode(message: bytes, *, masked: bool) -> bytes:
    """Return the frame for a message. Those from a client are masked."""
    size, flag = len(message), _MASKED if masked else 0
    if size < _TWO_BYTES_FOLLOW:
        head = _SHORT_HEAD.pack(_WHOLE_BINARY, flag | size)
    elif size < 2**16:
        head = _MEDIUM_HEAD.pack(_WHOLE_BINARY, flag | _TWO_BYTES_FOLLOW, size)
    else:
        head = _LONG_HEAD.pack(_WHOLE_BINARY, flag | _EIGHT_BYTES_FOLLOW, size)
    if not masked:
        return head + message
    mask = os.urandom(_MASK_BYTES)
    return head + mask + apply_mask(message, mask)


def payload_span(data: bytes, at: int) -> tuple[int, int] | None:
    """Return where the payload of any frame at this offset starts and stops, or None if its length has yet to come."""
    if len(data) - at < _SHORT_HEAD.size:
        return None
    size, mask_bytes = data[at + 1] & ~_MASKED, _MASK_BYTES if data[at + 1] & _MASKED else 0
    head = _SHORT_HEAD
    if size >= _TWO_BYTES_FOLLOW:
        head = _MEDIUM_HEAD if size == _TWO_BYTES_FOLLOW else _LONG_HEAD
        if len(data) - at < head.size:
            return None
        size = head.unpack_from(data, at)[2]
    start = at + head.size + mask_bytes
    return start, start + size


def decode(data: bytes, at: int, start: int, stop: int, *, masked: bool) -> bytes | None:
    """Return the message in the frame at this offset, or None if it is of another kind or has not arrived whole."""
    if data[at] != _WHOLE_BINARY or (data[at + 1] >= _MASKED) != masked or stop > len(data):
        return None
    return apply_mask(data[start:stop], data[start - _MASK_BYTES : start]) if masked else data[start:stop]
