"""Learn from the kernel's inotify which paths of a tree have been touched, so that the rest need not be looked at."""

import ctypes
import os
import struct
from contextlib import suppress

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x8, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _DONT_FOLLOW, _IS_FOLDER = 0x4000, 0x8000, 0x2000000, 0x40000000
_WANTED = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _DONT_FOLLOW
_EVENT = struct.Struct("iIII")  # the watch, what happened, a cookie, and the length of the name that follows
_libc = ctypes.CDLL(None)


class Events:
    """The watches on one tree. An account may have only so many, and without them every path counts as touched."""

    def __init__(self, tree: bytes) -> None:
        self._tree = tree
        self._descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)  # negative once it has given up
        self._folders: dict[int, bytes] = {}  # by watch

    def watch(self, folder: bytes) -> None:
        """Begin to watch a folder's entries. Call it before listing them."""
        if self._descriptor < 0:
            return
        if (watch := _libc.inotify_add_watch(self._descriptor, self._tree + folder, _WANTED)) >= 0:
            self._folders[watch] = folder
        elif os.path.isdir(self._tree + folder):
            os.close(self._descriptor)
            self._descriptor = -1

    def touched(self) -> set[bytes] | None:
        """Return the paths that have been touched since the last call, or None if any may have been."""
        paths, is_complete = set(), self._descriptor >= 0 and bool(self._folders)
        with suppress(BlockingIOError):
            while self._descriptor >= 0:
                events, at = os.read(self._descriptor, 256 * 1024), 0
                while at < len(events):
                    watch, what, _, length = _EVENT.unpack_from(events, at)
                    at += _EVENT.size + length
                    if what & _OVERFLOW:
                        is_complete = False
                    elif what & _IGNORED:
                        self._folders.pop(watch, None)
                    elif length and watch in self._folders and what != _IS_FOLDER | _ATTRIB:
                        paths.add(self._folders[watch] + b"/" + events[at - length : at].rstrip(b"\0"))
        return paths if is_complete else None
