"""A job's stored script, as a file for the length of one attempt.

It does without `tempfile` and `shutil`: every keeper would carry them, since one that has switched accounts may no
longer be able to import anything.
"""

import os
from contextlib import suppress

PREFIX = b"/tmp/taskyard-"


class ScriptFile:
    """A temporary copy of a script. It has a folder of its own, since Python imports from wherever its script lies."""

    def __init__(self) -> None:
        self.path = self._folder = b""

    def write(self, text: bytes) -> None:
        """Write the script, and set `path`."""
        self.path = self._add(b"script", text)

    def add_programs(self, files: dict[str, bytes]) -> bytes:
        """Write these executables beside the script, and return their folder."""
        paths = [self._add(b"bin/" + name.encode(), text) for name, text in files.items()]
        return os.path.dirname(paths[0])

    def _add(self, name: bytes, text: bytes) -> bytes:
        """Write one executable file, creating the temporary folder if need be, and return its path."""
        if not self._folder:
            os.mkdir(folder := PREFIX + os.urandom(8).hex().encode(), 0o700)
            self._folder = folder
        os.makedirs(os.path.dirname(path := self._folder + b"/" + name), 0o700, exist_ok=True)
        with open(path, "xb", opener=lambda path, flags: os.open(path, flags, 0o700)) as file:
            file.write(text)
        return path

    def command(self, text: bytes, shell: bytes = b"/bin/sh") -> list[bytes]:
        """Return the command that runs the script: its interpreter, or `shell` if it names none.

        The #! line is read here and not by the kernel, which would refuse on a file system mounted noexec.
        """
        named = text.partition(b"\n")[0][2:].strip().split(None, 1) if text.startswith(b"#!") else []
        return [*(named or [shell]), self.path]

    def delete(self) -> None:
        """Delete the script's folder, with whatever the task has put there."""
        if not self._folder:
            return
        folder, self._folder, self.path = self._folder, b"", b""
        with suppress(OSError):
            for _, folders, files, descriptor in os.fwalk(folder, topdown=False):
                for name in [*files, *folders]:
                    try:
                        os.unlink(name, dir_fd=descriptor)
                    except IsADirectoryError:
                        os.rmdir(name, dir_fd=descriptor)
            os.rmdir(folder)
