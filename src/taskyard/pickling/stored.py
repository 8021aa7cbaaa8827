"""Values that are stored apart from the messages about them, so that they never pass through a commit.

A value is pickled with its large buffers out of band, and laid out as a record: the lengths of its parts, the pickle,
and each buffer. A segment is a blob that holds records one after another. A message carries only a `Reference`.
"""

import copyreg
import functools
import os
import pickle
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from taskyard import pickling
from taskyard.model.errors import NotFound
from taskyard.pickling import SCALARS, Purpose, StandIn, mappings, recycling

APART_BYTES = 2048  # from this size on, a value is cheaper in a segment than in the database
ALONE_BYTES = 256 * 1024  # from this size on, a value is mapped, and a result has a segment of its own
SEGMENT_BYTES = 4 * 1024 * 1024  # a segment takes no more values once it has this size
_ALIGNMENT = 64
_PADDING = bytes(_ALIGNMENT)
_MOST_PARTS = 1024  # in one system call
_REFERENCE = struct.Struct("<64sQQ16s")
REFERENCE_BYTES = _REFERENCE.size

Part = bytes | bytearray | memoryview


class ValueLost(NotFound):
    """A stored value is missing, or is not what was written."""


class Reference(NamedTuple):
    """Where a record is, and how to tell that it is whole."""

    segment: str  # the blob's name
    offset: int  # of the record in the segment
    size: int  # of the record, in bytes
    checksum: bytes  # its XXH3-128

    def encode(self) -> bytes:
        """Return the reference as `REFERENCE_BYTES` bytes, which begin with the segment's name."""
        return _REFERENCE.pack(self.segment.encode(), self.offset, self.size, self.checksum)

    @classmethod
    def decode(cls, content: bytes, at: int = 0) -> "Reference":
        """Read an encoded reference that begins at this index."""
        segment, offset, size, checksum = _REFERENCE.unpack_from(content, at)
        return cls(segment.decode("latin-1"), offset, size, checksum)


class Pickled:
    """A pickle in pieces, and its out-of-band buffers. These are views of the value's memory, and not copies."""

    __slots__ = ("_apart_bytes", "_buffers", "_pieces", "size")

    def __init__(self, value: object, purpose: Purpose, apart_bytes: int, *, is_plain: bool = False) -> None:
        """Pickle a value, with buffers from `apart_bytes` on out of band. `is_plain` selects the standard pickler."""
        self._pieces: list[Part] = []
        self._buffers: list[memoryview] = []
        self._apart_bytes = apart_bytes
        self.size = 0  # of the pickle and the buffers together
        if is_plain:
            pickler = pickle.Pickler(self, pickle.HIGHEST_PROTOCOL, buffer_callback=self._is_in_band)
            if numpy := sys.modules.get("numpy"):
                pickler.dispatch_table = {**copyreg.dispatch_table, numpy.ndarray: _reduce_array}
            pickler.dump(value)
        else:
            pickling.pickler_class()(self, purpose, buffer_callback=self._is_in_band).dump(value)

    def write(self, piece: bytes | pickle.PickleBuffer) -> None:
        """Take a piece of the pickle. The pickler passes a large `bytes` as it is."""
        part = piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece
        self._pieces.append(part)
        self.size += len(part)

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if len(view := buffer.raw()) < self._apart_bytes:
            return True
        self._buffers.append(view)
        self.size += len(view)
        return False

    def whole(self) -> bytes:
        """Return the ordinary pickle of a value whose `size` is under `apart_bytes`."""
        return b"".join(self._pieces)

    def record(self) -> tuple[list[Part], int]:
        """Return the parts of the value's record, and their total size. Each buffer is aligned within the record."""
        lengths = list(map(len, self._buffers))
        pickle_bytes = self.size - sum(lengths)
        header = struct.pack(f"<{len(lengths) + 2}Q", len(lengths), pickle_bytes, *lengths)
        parts, size = [header, *self._pieces], len(header) + pickle_bytes
        for buffer in self._buffers:
            gap = aligned(size) - size
            parts += _PADDING[:gap], buffer
            size += gap + len(buffer)
        return parts, size


def aligned(offset: int) -> int:
    """Return the first offset from this one on at which a record or a buffer may begin."""
    return offset + -offset % _ALIGNMENT


def is_plain(value: object) -> bool:
    """Return whether the standard pickler is enough for a value, as for a scalar or a writable array of numbers."""
    if (kind := type(value)) in SCALARS:
        return True
    if issubclass(kind, StandIn):
        return cast(StandIn, value).is_plain()
    array: Any = value
    return (
        kind is getattr(sys.modules.get("numpy"), "ndarray", None)
        and array.dtype.kind in "biufc"
        and array.flags.writeable
    )


def _reduce_array(array: Any) -> Any:
    """Reduce a writable array of numbers. This names its dtype, which is much quicker than pickling that."""
    if array.flags.c_contiguous and array.dtype.metadata is None and array.nbytes >= APART_BYTES:
        return type(array), (array.shape, array.dtype.str, pickle.PickleBuffer(array))
    return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


@functools.cache
def _hasher() -> Any:
    import xxhash  # a runner of tiny calls never needs it

    return xxhash.xxh3_128


def checksum_of(parts: Sequence[Part]) -> bytes:
    """Return the checksum of a record."""
    hasher = _hasher()()
    for part in parts:
        hasher.update(part)
    digest: bytes = hasher.digest()
    return digest


def write(descriptor: int, parts: Sequence[Part], offset: int = 0) -> None:
    """Write all of these parts to a file, beginning at `offset`."""
    for first in range(0, len(parts), _MOST_PARTS):
        some = parts[first : first + _MOST_PARTS]
        written = os.pwritev(descriptor, some, offset)
        if written == (size := sum(map(len, some))):
            offset += size
            continue
        for part in some:  # the disk is full, which the next write raises, or there was more than one write takes
            done = min(written, len(part))
            written -= done
            while done < len(part):
                done += os.pwrite(descriptor, memoryview(part)[done:], offset + done)
            offset += len(part)


def append(descriptor: int, parts: Sequence[Part], end: int) -> None:
    """Write a record at `aligned(end)`. The gap is written too, since a recycled file has old content there."""
    write(descriptor, [_PADDING[: aligned(end) - end], *parts], end)


def read(descriptor: int, references: Sequence[Reference], map_from: int = ALONE_BYTES) -> list[memoryview]:
    """Return private, writable and checked views of records in an open segment.

    Those of at least `map_from` bytes share a mapping, which keeps the segment's disk space in use. Others are copied.
    """
    file_bytes, mapped, records = os.fstat(descriptor).st_size, None, []
    for reference in references:
        _, offset, size, _ = reference
        if offset + size > file_bytes:
            raise _damaged(reference)
        if size >= map_from:
            mapped = mapped or mappings.private_view(descriptor, file_bytes)
            record = mapped[offset : offset + size]
        else:
            os.preadv(descriptor, [record := memoryview(bytearray(size))], offset)
        records.append(checked(record, reference))
    return records


def checked(record: memoryview, reference: Reference) -> memoryview:
    """Return the record, or raise ValueLost if it is not the one that was written."""
    if _hasher()(record).digest() != reference.checksum:
        raise _damaged(reference)
    return record


def _damaged(reference: Reference) -> ValueLost:
    return ValueLost(
        f"the value in the server's file blobs/{reference.segment} is damaged: it does not match its checksum.\n"
        "Run the call again. Unless a machine has just lost power, check the disks of the server and the worker."
    )


def loads(record: memoryview) -> Any:
    """Unpickle a record. Its arrays use the record's memory."""
    count = int.from_bytes(record[:8], "little")
    pickle_bytes, *lengths = struct.unpack_from(f"<{count + 1}Q", record, 8)
    start = 8 * (count + 2)
    end = start + pickle_bytes
    content, buffers = record[start:end], []
    for length in lengths:
        start = aligned(end)
        end = start + length
        buffers.append(record[start:end])
    return pickle.loads(content, buffers=buffers)


def load(encoded: bytes) -> Any:
    """Load the value of an encoded reference, in a runner. Stored pickles name this function."""
    reference = Reference.decode(encoded)
    path = f"{pickling.blob_folder}/{reference.segment}"
    # A copy is checked after it is made, so only a mapping could change later.
    descriptor = recycling.open_segment(path) if reference.size >= ALONE_BYTES else os.open(path, os.O_RDONLY)
    try:
        (record,) = read(descriptor, [reference])
    finally:
        os.close(descriptor)
    return loads(record)
