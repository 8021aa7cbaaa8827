"""Make a runner import a program's own modules as they were when its job was opened.

The modules keep their real paths, so that `__file__` still leads to the data beside them. Only their text comes from
the worker's stored copy.
"""

import marshal
import os
import struct
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, decode_source, spec_from_file_location
from types import ModuleType
from typing import Any

_TAKEN_AT = struct.Struct("<d")
_CHECKSUMS = struct.Struct("<II")  # of a module's path, and of its text
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def checksums(taken_at: float, sources: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Condense modules, given by path and text, into what `Stored.is_outdated` compares."""
    pairs = (_CHECKSUMS.pack(zlib.crc32(path), zlib.crc32(text)) for path, text in sources)
    return _TAKEN_AT.pack(taken_at) + b"".join(pairs)


class Stored:
    """The stored text of a program's modules, by their real paths on its machine."""

    def __init__(self, folder: str, taken_at: float, tree: str, *, has_real_files: bool) -> None:
        """Read the index in `folder`. `tree` is the prefix of the paths in the job's work folder, if it has one."""
        with open(f"{folder}/index", "rb") as file:
            self._index: dict[str, tuple[int, int]] = marshal.load(file)  # the offset and size of each text
        self._path, self._taken_at, self._tree = f"{folder}/sources", taken_at, tree and os.path.realpath(tree)
        self._has_real_files = has_real_files  # whether this machine has the submitter's files
        self._loaded: dict[int, int] = {}  # the checksums of the modules that have been imported
        self.folders = {""}  # all that hold a module, however deep
        for path in self._index:
            while (path := path.rpartition("/")[0]) not in self.folders:
                self.folders.add(path)

    def original(self, folder: str) -> str:
        """Return the submitter's real path for a folder of this process."""
        return os.path.realpath(folder).removeprefix(self._tree)

    def spec(self, name: str, location: str, original: str) -> ModuleSpec | None:
        """Return the spec of a module at `location`, if the file that this stands for is stored."""
        if original not in self._index:
            return None
        return spec_from_file_location(name, location, loader=_Loader(name, location, self, original))

    def text(self, original: str) -> bytes:
        """Return a module's stored text, and note that it has been imported."""
        text = self._read(original)
        self._loaded[zlib.crc32(os.fsencode(original))] = zlib.crc32(text)
        return text

    def _read(self, original: str) -> bytes:
        offset, size = self._index[original]
        with open(self._path, "rb") as file:
            return os.pread(file.fileno(), size, offset)

    def is_outdated(self, others: bytes) -> bool:
        """Return whether a later job's `checksums` show a change that this process cannot take over."""
        if not others or _TAKEN_AT.unpack_from(others)[0] <= self._taken_at:
            return False
        paths = {zlib.crc32(os.fsencode(path)): path for path in self._index}
        for path, text in _CHECKSUMS.iter_unpack(others[_TAKEN_AT.size :]):
            if path not in paths:
                if not self._has_real_files:
                    return True
            elif text != self._loaded.get(path, zlib.crc32(self._read(paths[path]))):
                if path in self._loaded or not self._has_real_files or self._tree:
                    return True
                del self._index[paths[path]]  # so the real file is imported, which spares loading a context again
        return False


class _Loader(SourceFileLoader):
    """Loads a module from its stored text. It uses Python's cache of bytecode only while the real file is the same."""

    def __init__(self, name: str, path: str, stored: Stored, original: str) -> None:
        super().__init__(name, path)
        self._stored, self._original = stored, original

    def get_data(self, path: str) -> bytes:
        if path == self.path:
            return self._stored.text(self._original)
        if path == cache_from_source(self.path) and os.stat(path).st_mtime_ns <= os.stat(self.path).st_ctime_ns:
            raise OSError("the bytecode may be from before an edit within the same second")
        return super().get_data(path)

    def path_stats(self, path: str) -> Mapping[str, Any]:
        text = self.get_data(self.path)
        with suppress(OSError):
            stats = super().path_stats(path)
            if super().get_data(path) == text:
                return stats
        import linecache

        # With no time, tracebacks keep these lines, and do not show those of the edited file.
        linecache.cache[path] = len(text), None, decode_source(text).splitlines(keepends=True), path
        raise OSError("the file has been edited")


class _FolderFinder(FileFinder):
    """Finds the stored modules of one folder, whether or not they still exist, and whatever else the folder has."""

    def __init__(self, path: str, stored: Stored, original: str) -> None:
        super().__init__(path, *_LOADERS)
        self._stored, self._original = stored, original

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        stored, tail = self._stored, fullname.rpartition(".")[2]
        location, original = os.path.join(os.path.abspath(self.path), tail), f"{self._original}/{tail}"
        if package := stored.spec(fullname, f"{location}/__init__.py", f"{original}/__init__.py"):
            return package
        found = super().find_spec(fullname, target)
        if found and isinstance(found.loader, machinery.ExtensionFileLoader):
            return found
        found = stored.spec(fullname, f"{location}.py", f"{original}.py") or found
        if found is None and original in stored.folders:
            found = ModuleSpec(fullname, None)
            found.submodule_search_locations = [location]
        return found


class _InstallersFinder:
    """Asks the finders that editable installs have added, and gives their modules the stored text."""

    def __init__(self, stored: Stored, finders: Sequence[Any]) -> None:
        self._stored, self._finders = stored, finders

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        for finder in self._finders:
            if (found := finder.find_spec(name, path, target)) and found.has_location:
                folder, base = os.path.split(found.origin)
                return self._stored.spec(name, found.origin, f"{self._stored.original(folder)}/{base}")
        return None


installed: tuple[str, list[str]] | None = None  # without the real files: the name of the stored modules, and their path


def install(setting: str, work_folder: str) -> Stored:
    """Have all later imports use the stored modules. The arguments are the values of the runner's two variables."""
    global installed
    folder, taken_at, *path = setting.split("\n")
    tree = work_folder and f"{work_folder}/tree"
    stored = Stored(folder, float(taken_at), tree, has_real_files=not path)
    installed = (os.path.basename(folder), path) if path else None

    def finder_for(entry: str) -> FileFinder:
        if (original := stored.original(entry)) not in stored.folders:
            raise ImportError("no module of this folder is stored")
        return _FolderFinder(entry, stored, original)

    sys.path[:0] = [tree + each for each in path if each in stored.folders and tree + each not in sys.path]
    sys.path_hooks.insert(0, finder_for)
    for entry in [each for each in sys.path_importer_cache if stored.original(each) in stored.folders]:
        del sys.path_importer_cache[entry]
    after = sys.meta_path.index(PathFinder) + 1
    if later := sys.meta_path[after:]:
        sys.meta_path.insert(after, _InstallersFinder(stored, later))
    return stored
