"""The client's side of stored values: put large arguments into segments, send those, and fetch results from them."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

from taskyard.model import blob_names
from taskyard.model.messages.endpoint import Endpoint
from taskyard.pickling import LARGE_BYTES, recycling, results, stored
from taskyard.pickling.stored import ALONE_BYTES, SEGMENT_BYTES, Part, Pickled, Reference
from taskyard.transport import blob_folder, blobs

SHARED_BYTES = 16 * 1024  # from this size on, a value that comes again is not stored again
_LOCAL_ALONE_BYTES = 1024 * 1024  # below this size, a file of its own costs an argument more than a second copy
_MOST_REMEMBERED = 4096  # checksums, of values that may come again
_MOST_OPEN_FILES = 128  # beyond that, as while the server is down, unsent values wait in memory
_MAPPED_BYTES = 24 * 1024  # results wait in their futures, and new memory for that costs more than a mapping
_LEAST_WEIGHT_BYTES = 128 * 1024
_open_files: set[int] = set()


def _close(descriptor: int, recycled_path: str) -> None:
    _unlink(recycled_path)
    _open_files.discard(descriptor)
    os.close(descriptor)


def _unlink(recycled_path: str) -> None:
    """Delete the name under which a recycled file was taken, if there is one."""
    if recycled_path:
        with suppress(OSError):
            os.unlink(recycled_path)


class Segment:
    """A segment of arguments that the server may not have yet.

    It is a file on the server's disk if that is in reach, and otherwise it is in memory. A new file has no name, and
    the server soon deletes that of a recycled one. It lasts as long as a call that the server has not acknowledged
    refers to it.
    """

    def __init__(
        self, name: str, descriptor: int | None, recycled_path: str = "", *, may_be_there: bool = False
    ) -> None:
        self.name = name
        self._descriptor = descriptor  # of its file
        self._recycled_path = recycled_path  # of that file, if it is a recycled one that has yet to be sent
        self._pieces: list[bytes] = []  # its content, if it has no file
        self._size = 0
        self._lock = threading.RLock()
        self._is_open = True  # it takes more records
        self._may_be_there = may_be_there  # the server may have it already
        if descriptor is not None:
            _open_files.add(descriptor)
            weakref.finalize(self, _close, descriptor, recycled_path).atexit = False

    @classmethod
    def stored_already(cls, name: str, descriptor: int, size: int) -> "Segment":
        """Return the segment for one of the server's files. It can be sent again if the server deletes that."""
        segment = cls(name, descriptor, may_be_there=True)
        segment._size, segment._is_open = size, False
        return segment

    def __len__(self) -> int:
        """Return how many bytes it counts for, among the calls that are sent together. A file is cheap to send."""
        return max(self._size if self._descriptor is None else self._size // 8, _LEAST_WEIGHT_BYTES)

    def append(self, parts: list[Part], size: int, *, is_last: bool = False) -> int | None:
        """Add a record and return its offset. Return None if the segment takes no more, or its disk refuses."""
        with self._lock:
            if not self._is_open:
                return None
            self._is_open = False  # it stays closed if an interrupt leaves the content and the size out of step
            offset = stored.aligned(self._size)
            if self._descriptor is None:
                self._pieces.append(b"".join([bytes(offset - self._size), *parts]))
            else:
                try:
                    stored.append(self._descriptor, parts, self._size)
                except OSError:  # an upload meets the same trouble, and the server then explains it
                    return None
            self._size = offset + size
            self._is_open = self._size < SEGMENT_BYTES and not is_last
        return offset

    def send(self, server: Endpoint, *, was_sent: bool) -> None:
        """Make sure that the server has the segment, which from now on takes no more records.

        After a broken link, as `was_sent` says, it goes through the server, which then knows whose it is.
        """
        with self._lock:
            self._is_open = False
        if self._recycled_path and self._descriptor is not None:
            os.ftruncate(self._descriptor, self._size)  # what follows is old content
        if was_sent or not self._link(server):
            if self._descriptor is None:
                body = blobs.Body.of_pieces([b"".join(self._pieces)])
            else:
                body = blobs.Body.of_file(self._descriptor)
            blobs.put(server, self.name, body, may_be_there=self._may_be_there)
        _unlink(self._recycled_path)
        self._may_be_there, self._recycled_path = True, ""

    def _link(self, server: Endpoint) -> bool:
        """Put the segment into the server's folder, and return whether that was possible."""
        if (folder := blob_folder.find(server)) is None:
            return False
        if self._descriptor is not None:
            return blob_folder.add(folder, self.name, self._descriptor)
        if self._may_be_there or (descriptor := blob_folder.new_file(server, self._size)) is None:
            return False
        try:
            stored.write(descriptor, self._pieces)
            return blob_folder.add(folder, self.name, descriptor)
        except OSError:
            return False
        finally:
            os.close(descriptor)


class ArgumentWriter:
    """Puts the large arguments of one executor's calls into segments.

    Small ones share a segment until that is sent. A large one, or one that comes again, has a segment that is named
    after its content, so that all calls with that argument share it.
    """

    def __init__(self, client: str, server: Callable[[], Endpoint], secret: Callable[[], str], *, sync: bool) -> None:
        """Make a writer for the session named `client`. Equal values share a segment while `secret()` is the same."""
        self._prefix = blob_names.arguments_prefix(client, is_synced=sync)
        self._server, self._secret = server, secret
        # From this size on, a value goes into a segment. Across a network, that costs a round trip more.
        self.apart_bytes = stored.APART_BYTES if server().socket else LARGE_BYTES
        self._alone_bytes = _LOCAL_ALONE_BYTES if server().socket else ALONE_BYTES  # for a segment of its own
        self._packing: Callable[[], Segment | None] = lambda: None  # a weak reference to the segment for small values
        self._alone: weakref.WeakValueDictionary[str, Segment] = weakref.WeakValueDictionary()  # by name
        self._packed_bytes = 0  # the size of the latest such segment, which the next one will probably have too
        self._recycled = recycling.RecycledFiles(blob_folder.recycled_folder(server()))
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # the checksums of the latest values

    def store(self, pickled: Pickled) -> tuple[Segment, bytes]:
        """Copy a pickled value into a segment, and return that with the encoded reference."""
        parts, size = pickled.record()
        checksum = stored.checksum_of(parts)
        is_repeat = size >= SHARED_BYTES and self._is_repeat(checksum)
        if is_repeat or size >= self._alone_bytes:
            segment, offset = self._alone_with(parts, size, checksum, is_repeat), 0
        else:
            segment, offset = self._packed_with(parts, size)
        return segment, Reference(segment.name, offset, size, checksum).encode()

    def _is_repeat(self, checksum: bytes) -> bool:
        """Return whether a value with this checksum was stored lately, and remember this one."""
        if checksum in self._seen:
            return True
        self._seen[checksum] = None
        if len(self._seen) > _MOST_REMEMBERED:
            with suppress(KeyError):
                self._seen.popitem(last=False)
        return False

    def _alone_with(self, parts: list[Part], size: int, checksum: bytes, is_repeat: bool) -> Segment:
        """Return the segment that holds just this record."""
        name = blob_names.arguments_segment(self._prefix, self._secret() + checksum.hex())
        if (segment := self._alone.get(name)) is None:
            may_open = is_repeat and len(_open_files) < _MOST_OPEN_FILES
            if may_open and (descriptor := blob_folder.open_blob(self._server(), name)) is not None:
                segment = Segment.stored_already(name, descriptor, size)
            else:
                segment = self._begin(name, parts, size, is_last=True, is_repeat=is_repeat)
            self._alone[name] = segment
        return segment

    def _packed_with(self, parts: list[Part], size: int) -> tuple[Segment, int]:
        """Add a record to the segment for small values, and return that with the record's offset."""
        if (segment := self._packing()) is not None and (offset := segment.append(parts, size)) is not None:
            self._packed_bytes = offset + size
            return segment, offset
        segment = self._begin(blob_names.arguments_segment(self._prefix, os.urandom(16).hex()), parts, size)
        self._packing, self._packed_bytes = weakref.ref(segment), size
        return segment, 0

    def _begin(
        self, name: str, parts: list[Part], size: int, is_last: bool = False, is_repeat: bool = False
    ) -> Segment:
        """Return a new segment that begins with this record."""
        descriptor, path = None, ""
        if len(_open_files) < _MOST_OPEN_FILES:
            if taken := self._recycled.take(size if is_last else max(size, self._packed_bytes)):
                descriptor, path = taken
            else:
                descriptor = blob_folder.new_file(self._server(), max(size, SEGMENT_BYTES))
        segment = Segment(name, descriptor, path, may_be_there=is_repeat)
        if segment.append(parts, size, is_last=is_last) is None:
            recycling.delete_all(self._recycled.folder)  # they may have used up a quota
            segment = Segment(name, None, may_be_there=is_repeat)
            segment.append(parts, size, is_last=is_last)
        return segment


class Fetched(bytes):
    """An encoded result whose record this process holds, so that the server may delete its segment."""

    record: memoryview


def fetch(values: list[bytes], server: Endpoint) -> None:
    """Replace each encoded result that is in a segment by a `Fetched`. Raises NotFound if one is gone or damaged."""
    wanted: dict[str, list[tuple[int, Reference]]] = {}
    for at, value in enumerate(values):
        if value[:1] == results.STORED and type(value) is not Fetched:
            reference = Reference.decode(value, 1)
            wanted.setdefault(reference.segment, []).append((at, reference))
    for name, places in wanted.items():
        records = _records(server, name, [reference for _, reference in places])
        for (at, _), record in zip(places, records, strict=True):
            values[at] = fetched = Fetched(values[at])
            fetched.record = record


def _records(server: Endpoint, name: str, references: list[Reference]) -> list[memoryview]:
    """Return these records of one segment, from the server's disk or by downloading."""
    if (descriptor := blob_folder.open_blob(server, name)) is not None:
        try:
            return stored.read(descriptor, references, map_from=_MAPPED_BYTES)
        finally:
            os.close(descriptor)
    content = memoryview(blobs.download_segment(server, name))
    records = [content[each.offset : each.offset + each.size] for each in references]
    if references[0].size < _MAPPED_BYTES:  # a small value must not keep a whole segment in memory
        records = [memoryview(bytearray(record)) for record in records]
    return list(map(stored.checked, records, references))
