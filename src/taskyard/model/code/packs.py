"""The format of a snapshot.

Everything is stored as pieces, each named by the SHA-256 of its content. A snapshot is a piece that lists packs, and a
pack is a piece that holds a few neighbouring files, or one part of a large file. Whether a file begins a new pack
depends on its own path and size, so an edit seldom changes more than one pack, and the others are shared.
"""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from enum import IntEnum

import msgspec
from msgspec import msgpack

from taskyard.model.code.record import is_inside
from taskyard.model.command.python_spec import BlobName
from taskyard.model.errors import BadInput

PART_BYTES = 4 * 1024 * 1024  # the most of one file that goes into a piece
_PACK_BYTES = 32 * 1024  # on average; a larger file is packed alone
_ENTRY_BYTES = 512  # counted for each file, so that a pack of tiny files has about 64


class Kind(IntEnum):
    """What a packed file is. As in git, no more is kept of its mode."""

    PLAIN, EXECUTABLE, LINK = 0, 1, 2


class PackedFile(msgspec.Struct, array_like=True, gc=False):
    """A file in a pack. If the one before it has the same path, it is that file's next part."""

    path: bytes  # relative to the snapshot's root
    kind: Kind
    content: bytes  # for a link, its target


def name_of(piece: bytes) -> str:
    """Return the name under which a piece is stored."""
    return hashlib.sha256(piece).hexdigest()


def grouped(sizes: Iterable[tuple[bytes, int]]) -> Iterator[list[bytes]]:
    """Divide sorted paths, each given with its size, into the groups that are packed together."""
    group: list[bytes] = []
    total = 0
    for path, size in sizes:
        begins = zlib.crc32(path) % _PACK_BYTES < size + _ENTRY_BYTES
        if group and (begins or total >= PART_BYTES):
            yield group
            group, total = [], 0
        group.append(path)
        total += size if size < _PACK_BYTES else PART_BYTES
    if group:
        yield group


def encode(files: list[PackedFile]) -> list[bytes]:
    """Return the packs for one group of files. Only a very large file needs more than one."""
    if len(files) != 1 or len(files[0].content) <= PART_BYTES:
        return [msgpack.encode(files)]
    path, kind, content = files[0].path, files[0].kind, files[0].content
    parts = (content[at : at + PART_BYTES] for at in range(0, len(content), PART_BYTES))
    return [msgpack.encode([PackedFile(path, kind, part)]) for part in parts]


def files_in(pack: bytes) -> list[PackedFile]:
    """Decode a pack. Raise BadInput if it is none, or if a path in it leads out of the snapshot."""
    try:
        files = msgpack.decode(pack, type=list[PackedFile])
    except msgspec.DecodeError:
        raise BadInput("the snapshot lists a piece that is no pack of files. Submit the job again.") from None
    if not all(is_inside(file.path) for file in files):
        raise BadInput("the snapshot has a path that leads out of it. Submit the job again.")
    return files


def snapshot_of(packs: list[str]) -> bytes:
    """Return the piece that stands for the snapshot with these packs."""
    return msgpack.encode(packs)


def packs_in(snapshot: bytes) -> list[str]:
    """Return the names of a snapshot's packs, in order. Raise BadInput if the piece is no snapshot."""
    try:
        return msgpack.decode(snapshot, type=list[BlobName])
    except msgspec.DecodeError:
        raise BadInput("the job's code names a piece that is no snapshot. Submit it with Taskyard's client.") from None
