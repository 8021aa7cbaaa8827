"""What a work folder holds.

    tree/    the project, below its full path on the submitter's machine, as in tree/home/ada/project
    site/    a module that makes Python import the project from there
    code     the job's `Code`, for the jobs that its tasks submit
    ledger   the files in the tree, as they were when they were last delivered
    folders  the folders of the tree in which the real directory's other entries are linked
    links    the paths that have been linked

Every path in those files is a full path on the submitter's machine, and so also a path below tree/.
"""

import os
from contextlib import suppress

import msgspec
from msgspec import msgpack

from taskyard.worker.preparation.cache import Cache, receipt, size_of

WORK_FOLDERS = Cache("work", max_bytes=2 * 1024**3, max_entries=20)
Mark = tuple[int, int, int]  # size, modification time and inode. Making a hard link changes none of them.


class Known(msgspec.Struct, array_like=True, gc=False):
    """What the ledger has of one file in the tree."""

    mark: Mark | None  # None if it may have changed within the same tick of the clock, so it must be looked at again
    checksum: int | None = None  # the CRC-32 of a file that is still the snapshot's
    copy: tuple[bytes, Mark] | None = None  # where it was delivered to in the real directory, and that file's mark
    digest: str | None = None  # of the content that was sent to the server


class Ledger(msgspec.Struct):
    """The state of a work folder's tree when its changes were last delivered."""

    id: str  # tells this work folder from the job's others
    files: dict[bytes, Known]
    folders: set[bytes]
    made: set[bytes] = set()  # the folders that were created in the real directory


def mark_of(status: os.stat_result) -> Mark:
    return status.st_size, status.st_mtime_ns, status.st_ino


def tree_of(folder: str) -> bytes:
    """Return the path that goes before a submitter's path, to give the same place in a work folder."""
    return os.fsencode(folder) + b"/tree"


def read_ledger(folder: str) -> Ledger:
    with open(f"{folder}/ledger", "rb") as file:
        return msgpack.decode(file.read(), type=Ledger)


def write(folder: str, name: str, value: object) -> None:
    """Replace one of a work folder's own files."""
    with open(f"{folder}/{name}.new", "wb") as file:
        file.write(msgpack.encode(value))
    os.replace(f"{folder}/{name}.new", f"{folder}/{name}")


def measure_again(folder: str, held: int) -> None:
    """Tell the cache how large a work folder has grown. `held` is the descriptor from `Cache.hold`."""
    content = msgspec.json.encode(msgspec.structs.replace(receipt(held), size_bytes=size_of(folder)))
    with suppress(OSError), open(folder + ".ready", "r+b") as file:
        file.write(content.ljust(os.fstat(held).st_size))
