"""The results of calls: how a runner encodes and stores them, and how an encoded one is loaded as an argument.

An encoded result is a kind, followed by a pickle, by the name of a blob that holds one, or by a `Reference`.
"""

import os
import pickle
import sys
from contextlib import suppress
from typing import Any

from taskyard import pickling
from taskyard.pickling import NAME_BYTES, RAISED_BLOB, RETURNED, RETURNED_BLOB, SCALARS, Purpose, recycling, stored
from taskyard.pickling.stored import ALONE_BYTES, APART_BYTES, SEGMENT_BYTES, Pickled, Reference

STORED = b"p"  # the kind of a result that was returned, and is in a segment
_END = b"."  # follows the reference as it ends a pickle, so that log records can be told from its last byte
STORED_RESULT_BYTES = len(STORED) + stored.REFERENCE_BYTES + len(_END)
_RESULT = Purpose.RESULT  # looking up a member of an enum takes as long as pickling a number


def blob_of(result: bytes) -> str | None:
    """Return the name of the blob that an encoded result needs, or None if it is complete."""
    if result[:1] == STORED:
        return result[1 : 1 + NAME_BYTES].decode("latin-1")
    return result[-NAME_BYTES:].decode("latin-1") if result[:1] in (RETURNED_BLOB, RAISED_BLOB) else None


def stored_bytes(result: bytes) -> int:
    """Return the size of an encoded result's record, or 0 if it is not in a segment."""
    return Reference.decode(result, 1).size if result[:1] == STORED and len(result) >= STORED_RESULT_BYTES else 0


def load_result(result: bytes) -> Any:
    """Return a private copy of the value that a call returned, in a runner whose worker has its blob."""
    if result[:1] == STORED:
        return stored.load(result[1:])
    if result[:1] == RETURNED_BLOB:
        return pickling.load_blob(result[-NAME_BYTES:].decode())
    return pickle.loads(memoryview(result)[1:])


def segment_path(folder: str, runner: str, name: str) -> str:
    """Return where the runner of this name writes a segment, within its account's folder."""
    return f"{folder}/results/{runner}.{name}"


class ResultWriter:
    """Encodes a runner's results. Those of consecutive calls share a segment, unless they are large."""

    def __init__(self, folder: str, runner: str) -> None:
        self._folder, self._runner = folder, runner
        self.apart_bytes = APART_BYTES  # from this size on, a result goes into a segment
        self._descriptor: int | None = None  # of the segment that takes more results
        self._name = ""  # of that segment, until the agent gives it its lasting one
        self._size = 0  # of that segment
        self._recycled = recycling.RecycledFiles(f"{folder}/{recycling.FOLDER}")

    def encode(self, value: Any) -> bytes:
        """Return the encoded result of a call that returned this value."""
        if type(value) in SCALARS and sys.getsizeof(value) < APART_BYTES:
            return RETURNED + pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        pickled = Pickled(value, _RESULT, self.apart_bytes, is_plain=stored.is_plain(value))
        if pickled.size < self.apart_bytes:
            return RETURNED + pickled.whole()
        parts, size = pickled.record()
        try:
            reference = self._store(parts, size)
        except OSError:
            if not recycling.delete_all(self._recycled.folder):  # they may have used up a quota
                raise
            reference = self._store(parts, size)
        return STORED + reference.encode() + _END

    def _store(self, parts: list[stored.Part], size: int) -> Reference:
        """Add a record to a segment. If that fails, none of it stays on the disk."""
        if size >= ALONE_BYTES or self._size >= SEGMENT_BYTES:
            self.close_segment()
        if self._descriptor is None:
            self._name = os.urandom(NAME_BYTES // 2).hex()
            self._descriptor = self._open(size)
        reference = Reference(self._name, self._size, size, stored.checksum_of(parts))
        try:
            stored.write(self._descriptor, parts, self._size)
            if size >= ALONE_BYTES:
                os.ftruncate(self._descriptor, size)  # a recycled file may have been longer
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
                if not self._size:
                    os.unlink(self._path())
            self.close_segment()
            raise OSError(error.errno, f"cannot store the call's result on its worker: {error.strerror}") from None
        self._size = stored.aligned(self._size + size)
        if size >= ALONE_BYTES:
            self.close_segment()
        return reference

    def _open(self, size: int) -> int:
        """Open the file of a new segment, whose first record has this size.

        A shared segment is never a recycled file, since the agent may send it while old content follows its records.
        """
        if size >= ALONE_BYTES and (taken := self._recycled.take(size, self._path())):
            return taken.descriptor
        mode = recycling.MODE if size >= ALONE_BYTES else 0o600
        return os.open(self._path(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def _path(self) -> str:
        return segment_path(self._folder, self._runner, self._name)

    def close_segment(self) -> None:
        """Make the next result begin a new segment."""
        if self._descriptor is not None:
            descriptor, self._descriptor, self._size = self._descriptor, None, 0
            os.close(descriptor)
