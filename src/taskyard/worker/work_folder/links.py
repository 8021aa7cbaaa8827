"""Link what the real directory has besides the snapshot into a work folder, so that relative paths still find it."""

import heapq
import os
import stat
import time
from contextlib import suppress
from itertools import islice

from msgspec import msgpack

from taskyard.system import git, stamps
from taskyard.worker.work_folder import layout

_MOST_NEIGHBOURS = 1000  # a folder above the project with more entries than this gets no links
_MOST_SEARCHED = 10_000  # entries of ignored folders, for links that a task has moved there


class Links:
    """The links of one work folder. Several processes may refresh them at once."""

    def __init__(self, folder: str, root: bytes) -> None:
        self._folder, self._tree, self._root = folder, layout.tree_of(folder), root
        with open(f"{folder}/folders", "rb") as file:
            # For each folder, the time of the real one when it was last listed.
            self._listed: dict[bytes, int | None] = dict.fromkeys(msgpack.decode(file.read(), type=list[bytes]))

    def refresh(self) -> None:
        """Link the entries that the real folders have gained, and unlink those that they have lost."""
        now, new = time.time_ns(), []
        for folder, listed in self._listed.items():
            try:
                if (changed := os.stat(folder + b"/").st_mtime_ns) != listed:
                    new += self._compare(folder)
                    self._listed[folder] = changed if stamps.is_settled(changed, now) else None
            except OSError:  # it is gone or closed, in the real directory or in the tree
                continue
        if new := self._without_later_modules(new):
            _record(self._folder, new)
        for path in new:
            with suppress(FileExistsError, FileNotFoundError):
                os.symlink(path, self._tree + path)

    def _compare(self, folder: bytes) -> list[bytes]:
        """Remove a folder's links that lead nowhere, and return the real entries that it lacks."""
        own, real = set(os.listdir(self._tree + folder)), set(os.listdir(folder + b"/"))
        if len(folder) < len(self._root) and len(real) > _MOST_NEIGHBOURS:
            return []
        for path in (folder + b"/" + name for name in own - real):
            with suppress(OSError):
                if os.readlink(self._tree + path) == path:
                    os.unlink(self._tree + path)
        return [folder + b"/" + name for name in real - own - {b"__pycache__"}]

    def _without_later_modules(self, paths: list[bytes]) -> list[bytes]:
        """Leave out Python files and packages that were added to the project after the snapshot was taken.

        Python would import them unasked. Other new files may be what an earlier job has written for this one.
        """
        prefix = self._root + b"/"
        inside = (path for path in paths if path.startswith(prefix))
        modules = {path: path if path.endswith(b".py") else path + b"/__init__.py" for path in inside}
        if not (modules := {path: file[len(prefix) :] for path, file in modules.items() if os.path.isfile(file)}):
            return paths
        try:
            ignored = git.ignored(self._root, list(modules.values()))
        except git.GitFailed:
            return paths
        return [path for path in paths if path not in modules or modules[path] in ignored]


def relink(folder: str, path: bytes, target: bytes) -> None:
    """Point a link in a work folder's tree to another real path, with no moment in which it is missing."""
    _record(folder, [target])
    os.symlink(target, new := f"{folder}/link-{os.urandom(8).hex()}")
    os.replace(new, layout.tree_of(folder) + path)


def _record(folder: str, paths: list[bytes]) -> None:
    with open(f"{folder}/links", "ab", buffering=0) as record:
        record.write(b"".join(path + b"\0" for path in paths))


def ever_linked(folder: str) -> set[bytes]:
    """Return the paths that a work folder has had links for."""
    with suppress(FileNotFoundError), open(f"{folder}/links", "rb") as record:
        return set(record.read().split(b"\0"))
    return set()


def moved_out(folder: str, linked: set[bytes]) -> dict[bytes, list[bytes]]:
    """Find the links that tasks have moved or copied into the project's ignored folders, by the paths they point to.

    Those folders are real, and may be huge, so the search is bounded and begins with the ones that changed last.
    """
    with open(f"{folder}/site/root", "rb") as file:
        prefix, began_ns = file.read() + b"/", os.fstat(file.fileno()).st_mtime_ns
    found: dict[bytes, list[bytes]] = {}
    waiting: list[tuple[int, bytes]] = []

    def add(path: bytes) -> None:
        with suppress(OSError):
            if stat.S_ISDIR((status := os.stat(path)).st_mode):
                heapq.heappush(waiting, (-status.st_mtime_ns, path))

    for path in linked:
        if path.startswith(prefix) and os.path.basename(path) != b".git":
            add(path)
    left = _MOST_SEARCHED
    while waiting and left:
        with suppress(OSError), os.scandir(heapq.heappop(waiting)[1]) as entries:
            for entry in islice(entries, left):
                left -= 1
                if entry.is_dir(follow_symlinks=False):
                    add(entry.path)
                elif entry.is_symlink() and entry.stat(follow_symlinks=False).st_ctime_ns >= began_ns:
                    found.setdefault(os.readlink(entry.path), []).append(entry.path)
    return found
