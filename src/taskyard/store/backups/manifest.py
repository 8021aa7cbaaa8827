"""The manifest of a backup, which lists each file with its size and checksum.

It is written last, so a folder without one is an unfinished backup. Apart from the manifest and the server's options,
a backup is laid out like a store's folder.
"""

import ctypes
import hashlib
import os
import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.text import printable, quoted
from taskyard.store.backends.ownership import FILE_FOLDERS
from taskyard.store.backends.sqlite import DATABASE_NAME
from taskyard.system.home import private

MANIFEST_NAME, OPTIONS_NAME = "manifest.json", "server.json"
FORMAT = 1
_PIECE_BYTES = 1024 * 1024
_FILE_NAME = rf"(?:{'|'.join(FILE_FOLDERS)})(?:/[0-9a-f][0-9a-f.]*){{1,2}}"


class Entry(NamedTuple):
    """What one file of a backup must hold."""

    size: int
    sha256: str


class Manifest(msgspec.Struct, kw_only=True):
    """The description of a backup."""

    format: int
    version: str  # the release that made it
    host: str  # on which it was made
    made_at: float  # in Unix seconds
    files: dict[str, Entry]  # by their paths within the backup


def damaged(folder: Path, cause: str) -> BadInput:
    """Return the error that refuses a backup."""
    return BadInput(f"the backup {folder} is damaged or incomplete: {cause}.\nNothing was changed. Use another backup.")


def read(folder: Path) -> Manifest:
    """Read a backup's manifest, or raise BadInput."""
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder. Name one that `taskyard server backup DIR` wrote.")
    try:
        manifest = msgspec.json.decode((folder / MANIFEST_NAME).read_bytes(), type=Manifest)
    except FileNotFoundError:
        raise BadInput(
            f"{folder} has no {MANIFEST_NAME}, so it is not a whole backup. Nothing was changed.\n"
            "Name a folder that `taskyard server backup DIR` has finished."
        ) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise damaged(folder, f"{MANIFEST_NAME} cannot be read") from None
    if manifest.format > FORMAT:
        version = printable(manifest.version[:40])
        raise BadInput(f"the backup {folder} was made by Taskyard {version}. Upgrade to restore it.")
    required = {DATABASE_NAME, OPTIONS_NAME}
    # The form of the other names also keeps every path inside the folder.
    unknown = {name for name in manifest.files.keys() - required if not re.fullmatch(_FILE_NAME, name)}
    if wrong := unknown | (required - manifest.files.keys()):
        raise damaged(folder, f"{MANIFEST_NAME} is wrong about {quoted(min(wrong))}")
    return manifest


def measure(source: BinaryIO, copy: BinaryIO | None = None, most_bytes: int = 2**62) -> Entry:
    """Read a file up to a limit, write what was read to `copy`, and return its size and checksum."""
    checksum, size = hashlib.sha256(), 0
    while piece := source.read(min(_PIECE_BYTES, most_bytes - size)):
        checksum.update(piece)
        size += len(piece)
        if copy:
            copy.write(piece)
    return Entry(size, checksum.hexdigest())


def create_file(path: Path) -> BinaryIO:
    """Open a new file that only its owner can read, in folders that only the owner can enter."""
    if not path.parent.is_dir():
        for folder in reversed([each for each in path.parents if not each.exists()]):
            folder.mkdir(mode=0o700)
    return open(path, "xb", opener=private)


def sync_all(folder: Path) -> None:
    """Flush the folder's whole file system to disk, which is far quicker than flushing many small files one by one."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(number := ctypes.get_errno(), os.strerror(number), str(folder))
    finally:
        os.close(descriptor)
