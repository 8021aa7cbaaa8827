"""Pack the running release with its dependencies, for machines that reach no package index."""

import hashlib
import os
import tempfile
import threading
import zipfile
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from typing import IO

from taskyard.pools.wheel import own_wheel
from taskyard.system import installation


class Bundle:
    """A ZIP archive that is made when it is first needed.

    It has Taskyard's wheel in wheel/, and the installed files of its dependencies in site/ and bin/.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder  # for the archive, which has no name there
        self._wheel_name, self._wheel = own_wheel()
        self._dependencies = installation.dependencies()
        self.platform = EXTENSION_SUFFIXES[0]  # the compiled dependencies need the same
        versions = sorted(f"{each.name} {each.version}" for each in self._dependencies)
        # Equal for equal content, so a machine that has this release installs nothing.
        self.release = hashlib.sha256(f"{self._wheel_name}{versions}".encode()).hexdigest()[:12]
        self._archive: IO[bytes] | None = None
        self._packing = threading.Lock()

    def descriptor(self) -> int:
        """Return a descriptor of the archive, to be read with `os.pread`. The first call takes a few seconds."""
        with self._packing:
            self._archive = self._archive or self._pack()
            return self._archive.fileno()

    def _pack(self) -> IO[bytes]:
        """Write the archive into a temporary file."""
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - it is kept for the next machine
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            archive.writestr(f"wheel/{self._wheel_name}", self._wheel)
            for each in self._dependencies:
                for name in each.files or []:
                    path, is_program = str(name.locate()), name.parts[0] in ("..", "bin")
                    is_wanted = name.name == "uv" if is_program else name.suffix != ".pyc"
                    if is_wanted and os.path.isfile(path):
                        archive.write(path, "bin/uv" if is_program else f"site/{name}")
        file.flush()
        return file


_bundle_in, _making = cache(Bundle), threading.Lock()


def own_bundle(folder: str) -> Bundle:
    """Return this process's bundle. It is made once, so an upgrade on disk does not change it."""
    with _making:  # machines that are added together ask at the same moment
        return _bundle_in(folder)
