"""Take a snapshot of a program's own Python modules, which its calls then import on every worker."""

import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from msgspec import msgpack

from taskyard.client.code import projects
from taskyard.client.code.projects import ProjectState
from taskyard.client.code.snapshots import Listing, Snapshot
from taskyard.model.code import packs
from taskyard.model.code.record import MOST_MODULE_FOLDERS, WORK_FOLDER_VARIABLE
from taskyard.pickling.basics import is_installed, own_modules
from taskyard.system import git
from taskyard.system.git_root import find_root
from taskyard.system.home import Home
from taskyard.system.stamps import Watch, stamp_of

_MOST_BYTES, _MOST_FILES = 32 * 1024 * 1024, 10_000  # past these, only the modules that are imported are stored
_TASKYARD = os.path.realpath(os.fsencode(__file__) + b"/../../..") + b"/"  # the folder of its package


class Modules:
    """The modules that a program may import, other than installed ones, at one moment."""

    def __init__(self, path: list[bytes], imported: set[bytes], project: ProjectState | None, home: Home) -> None:
        """Find the modules and packages in the folders of `path`, those that are `imported`, and those of a project."""
        began_ns = time.time_ns()
        self.path = path  # the folders that they are imported from
        self._project, folders = project, list(path)
        found = imported | {file for folder in path for file in _modules_in(folder, folders)}
        if project:
            root = os.path.realpath(project.tree.root)
            found |= {root + b"/" + file for file in project.paths if file.endswith(b".py")}
        self._found, listing = found, _listing(found)
        self._left_out = b""  # stands for the modules that are too many to store
        self._imported = None  # the only ones that are stored, in that case
        if len(listing.files) > _MOST_FILES or listing.size_bytes > _MOST_BYTES:
            self._left_out = msgpack.encode({path: stamp_of(status) for path, status in listing.files.items()})
            listing, self._imported = _listing(imported), imported
        self.snapshot = Snapshot(listing, home, b"\0".join(path)) if listing.files else None
        self._watch = Watch([*self._found, *folders], began_ns)

    @cached_property
    def digest(self) -> str:
        """Identifies the paths and content of all the modules, apart from the running script."""
        digest = hashlib.sha256(self._left_out)
        if folder := os.environb.get(WORK_FOLDER_VARIABLE.encode()):  # whose name differs for each run of a snapshot
            folder = os.path.realpath(folder)
            digest.update(msgpack.encode(sorted((path.removeprefix(folder), text) for path, text in self.sources())))
        elif self.snapshot:
            digest.update(self.snapshot.name.encode())
        return digest.hexdigest()

    def is_current(self, path: list[bytes], imported: set[bytes], project: ProjectState | None) -> bool:
        """Return whether taking the modules again would give the same."""
        is_covered = imported <= (self._found if self._imported is None else self._imported)
        return path == self.path and project is self._project and is_covered and self._watch.unchanged()

    def sources(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield the full path and the content of each module. Raises FilesChanged."""
        if self.snapshot:
            for name in packs.packs_in(self.snapshot.piece(self.snapshot.name)):
                for file in packs.files_in(self.snapshot.piece(name)):
                    yield b"/" + file.path, file.content


def _listing(files: Iterable[bytes]) -> Listing:
    """List these files, without Taskyard's own and the running script, whose functions travel with each call."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    script = os.fsencode(os.path.realpath(script)) if isinstance(script, str) else None
    kept = (file for file in files if file != script and not file.startswith(_TASKYARD) and os.access(file, os.R_OK))
    return Listing(b"", follow_links=True).add(file[1:] for file in kept)


def _modules_in(folder: bytes, searched: list[bytes]) -> Iterator[bytes]:
    """Yield the Python files of a folder and of the packages in it. Each such package is added to `searched`.

    A package that is a link is searched at its real path, from which its submodules are imported.
    """
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return
    for entry in entries:
        if entry.name.endswith(b".py"):
            yield entry.path
        elif entry.is_symlink() and _is_own_package((real := os.path.realpath(entry.path)) + b"/"):
            if not is_installed(os.fsdecode(real) + "/"):
                yield entry.path + b"/__init__.py"
                if real not in searched:
                    searched.append(real)
                    yield from _modules_in(real, searched)
        elif entry.is_dir(follow_symlinks=False) and _is_own_package(entry.path + b"/"):
            searched.append(entry.path)
            yield from _modules_in(entry.path, searched)


def _is_own_package(folder: bytes) -> bool:
    return folder != _TASKYARD and os.path.exists(folder + b"__init__.py")


_latest: Modules | None = None


def _program() -> tuple[list[bytes], set[bytes]]:
    """Return the folders from which this program imports its own modules, and the files that it has imported.

    An editable install may find a package without its folder being in `sys.path`, so those folders come too.
    """
    folders = [os.path.abspath(folder) for folder in sys.path]
    imported = []
    for name, file in own_modules().items():
        if file.endswith(".py") and name not in ("__main__", "__mp_main__") and name.partition(".")[0] != "taskyard":
            folder, base = os.path.split(os.path.abspath(file))
            imported.append((folder, base))
            if "." not in name:
                folders.append(os.path.dirname(folder) if base == "__init__.py" else folder)
    real = {folder: os.path.realpath(os.fsencode(folder)) for folder in {*folders, *(each[0] for each in imported)}}
    path = dict.fromkeys(real[folder] for folder in folders if not is_installed(folder + "/") and real[folder] != b"/")
    return list(path)[:MOST_MODULE_FOLDERS], {real[folder] + b"/" + os.fsencode(base) for folder, base in imported}


def of_program(project: ProjectState | None, home: Home) -> Modules:
    """Return this program's modules as they are now. It is the same object for as long as none has changed."""
    global _latest
    path, imported = _program()
    if _latest is None or not _latest.is_current(path, imported, project):
        _latest = Modules(path, imported, project, home)
    return _latest


def capture() -> Modules:
    """Return this program's modules, with those of the git work tree that it runs in."""
    home, project = Home(), None
    with suppress(git.GitFailed):
        if root := find_root(os.getcwdb()):
            project = projects.state_of(root, home)
    return of_program(project, home)


def forget() -> None:
    """Have the modules read again, since they have turned out to differ from their snapshot."""
    global _latest
    _latest = None
