"""A job's stored script, as a file for the length of one attempt."""

import os


class ScriptFile:
    """In a folder of its own, since Python imports from wherever its script lies."""

    def __init__(self) -> None:
        self._folder: bytes | None = None

    def command(self, text: bytes) -> list[bytes]:
        """The #! line is read here and not by the kernel, which would refuse on a file system mounted noexec."""
        import tempfile

        self._folder = tempfile.mkdtemp(prefix=b"taskyard-")
        path = os.path.join(self._folder, b"script")
        with open(path, "xb") as file:
            file.write(text)
        os.chmod(path, 0o700)
        named = text.partition(b"\n")[0][2:].strip().split(None, 1) if text.startswith(b"#!") else []
        return [*(named or [b"/bin/sh"]), path]

    def delete(self) -> None:
        if self._folder is not None:
            import shutil

            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None
