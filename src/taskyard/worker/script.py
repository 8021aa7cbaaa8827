"""A job's stored script, as a file for the length of one attempt.

It does without `tempfile` and `shutil`: every keeper would carry them, since one that has switched accounts may no
longer be able to import anything.
"""

import os
from contextlib import suppress


class ScriptFile:
    """In a folder of its own, since Python imports from wherever its script lies."""

    def __init__(self) -> None:
        self.path = b""

    def write(self, text: bytes) -> None:
        folder = b"/tmp/taskyard-" + os.urandom(8).hex().encode()
        os.mkdir(folder, 0o700)
        self.path = folder + b"/script"
        with open(self.path, "xb", opener=lambda path, flags: os.open(path, flags, 0o700)) as file:
            file.write(text)

    def command(self, text: bytes) -> list[bytes]:
        """The #! line is read here and not by the kernel, which would refuse on a file system mounted noexec."""
        named = text.partition(b"\n")[0][2:].strip().split(None, 1) if text.startswith(b"#!") else []
        return [*(named or [b"/bin/sh"]), self.path]

    def delete(self) -> None:
        """With whatever the task has put beside it."""
        if not self.path:
            return
        folder, self.path = os.path.dirname(self.path), b""
        with suppress(OSError):
            for _, folders, files, descriptor in os.fwalk(folder, topdown=False):
                for name in [*files, *folders]:
                    try:
                        os.unlink(name, dir_fd=descriptor)
                    except IsADirectoryError:
                        os.rmdir(name, dir_fd=descriptor)
            os.rmdir(folder)
