"""The server's folder of blobs, as a process of the same account on the same machine reaches it.

Such a process adds blobs and takes them by hard links, so that their content is written only once. Every function here
may decline, and the caller then uses `blobs.py`.
"""

import os
from contextlib import suppress

from taskyard.model.blob_names import must_sync
from taskyard.model.messages.endpoint import Endpoint
from taskyard.pickling import recycling

_SUFFIX = ".blobs"  # the server keeps a symbolic link to the folder beside its socket
_SPARE_BYTES = 64 * 1024 * 1024


def announce(socket: str, folder: str) -> None:
    """Point the link beside the server's socket at its folder of blobs."""
    point(socket + _SUFFIX, folder)


def point(link: str, folder: str) -> None:
    """Make `link` a symbolic link to a folder, if that is possible."""
    with suppress(OSError):
        if os.readlink(link) == folder:
            return
    with suppress(FileNotFoundError):
        os.unlink(link)
    with suppress(OSError):  # on a full disk, for example
        os.symlink(folder, link)


def find(server: Endpoint) -> str | None:
    """Return the path of the server's folder of blobs, or None if it is not this process's to use."""
    with suppress(OSError):
        if server.socket and os.stat(folder := server.socket + _SUFFIX).st_uid == os.geteuid():
            return folder
    return None


def recycled_folder(server: Endpoint) -> str:
    """Return an absolute path to the server's recycled files. It leads nowhere while they are out of reach."""
    return f"{os.path.abspath(server.socket)}{_SUFFIX}/../{recycling.FOLDER}" if server.socket else os.devnull


def has_space(folder: str, size: int, unwritten: int) -> bool:
    """Return whether the disk certainly has space for a blob, of which `unwritten` bytes are not on it yet.

    Otherwise the blob must be uploaded, so that the server can decide.
    """
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize - unwritten - _SPARE_BYTES > size


def new_file(server: Endpoint, size: int) -> int | None:
    """Open a file with no name in the folder, for a blob of this size. It vanishes unless `add` is called."""
    with suppress(OSError):  # some file systems, such as NFS, have no such files
        if (folder := find(server)) and has_space(folder, size, size):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, recycling.MODE)
    return None


def add(folder: str, name: str, descriptor: int) -> bool:
    """Make an open file the blob of this name, and sync it if the name asks for that. Return whether it worked."""
    try:
        if must_sync(name):
            os.fsync(descriptor)
        with suppress(FileExistsError):
            os.link(f"/proc/self/fd/{descriptor}", f"{folder}/{name}", src_dir_fd=descriptor, follow_symlinks=True)
        if must_sync(name):
            directory = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)
    except OSError:  # the file is on another file system, or was a blob that has been deleted
        return False
    return True


def open_blob(server: Endpoint, name: str) -> int | None:
    """Open one of the server's blobs for reading, or return None."""
    with suppress(OSError):
        if server.socket:
            return recycling.open_segment(f"{server.socket}{_SUFFIX}/{name}")
    return None
