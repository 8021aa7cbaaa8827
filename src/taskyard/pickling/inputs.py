"""How the results of other calls reach a call that takes their futures.

In a call's pickle, a future is a call of `input_value` with a key. The encoded results stand before the call, by those
keys, in one or two headers: the client adds one for the small results that it already has, and the server one for the
rest. Results that would make a message too large go into blobs, which the header names.
"""

import marshal
import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from taskyard import pickling
from taskyard.pickling import script
from taskyard.pickling.results import load_result

INPUTS = b"a"  # a header with results, followed by a call of any kind
_ALWAYS_INLINE_BYTES = 4096  # of the results for one call
_MESSAGE_BYTES = 8 * 1024 * 1024  # of results in the headers of one message, beyond those
_BLOB_BYTES = 16 * 1024 * 1024

provided: dict[int, bytes] = {}  # in a runner: the encoded results for the call that is being unpickled, by key
_definitions: list[str] = []  # and the blob with the script's classes and functions, if the call names one


class Headers:
    """Makes the headers for the calls of one message, and keeps their total size within bounds."""

    def __init__(self) -> None:
        self._bytes_left = _MESSAGE_BYTES

    def make(self, results: Iterable[tuple[int, bytes]], store: Callable[[bytes], str], definitions: str = "") -> bytes:
        """Return the header for one call's results, which come with their keys. `store` makes a blob, and names it."""
        inline: dict[int, bytes] = {}
        blobs: list[str] = []
        size = 0
        for key, result in results:
            inline[key] = result
            size += len(result) + 16
            if size >= _BLOB_BYTES:
                blobs.append(store(pickle.dumps(inline)))
                inline, size = {}, 0
        if size > max(self._bytes_left, _ALWAYS_INLINE_BYTES):
            blobs.append(store(pickle.dumps(inline)))
            inline, size = {}, 0
        self._bytes_left -= size
        header = marshal.dumps((inline, blobs, definitions), 4)  # every Python that runs calls reads that version
        return INPUTS + len(header).to_bytes(4) + header


def take_headers(item: bytes) -> bytes:
    """In a runner, take in the results that stand before a call, and return the call that follows them."""
    _definitions.clear()
    while item[:1] == INPUTS:
        end = 5 + int.from_bytes(item[1:5])
        inline, blobs, definitions = marshal.loads(item[5:end])
        provided.update(inline)
        for name in blobs:
            provided.update(pickling.load_blob(name))
        if definitions:
            _definitions.append(definitions)
        item = item[end:]
    return item


def input_value(key: int) -> Any:
    """Return a private copy of the result of a future. The future unpickles as a call of this.

    A result refers to the script's classes and functions by name alone, and this runner may not have met them yet.
    """
    if key not in provided:
        raise RuntimeError("a future has a value only in the call that it is passed to; pass it to that call")
    try:
        return load_result(provided[key])
    except (pickle.UnpicklingError, AttributeError):
        if not _definitions:
            raise
    with script.only_adding():
        for content in pickling.load_blob(_definitions.pop()):
            with suppress(Exception):  # if the result needs this one, loading the result says so
                pickle.loads(content)
    return load_result(provided[key])
