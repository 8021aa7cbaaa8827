"""Where keepers and runners leave files for the agent: the worker's own folder, or one for each other account.

Another account reaches its locker only through a descriptor that its keeper opened as root. It can put anything into
`spool` and `results` there, links and pipes included, so the agent takes nothing but plain files that the account owns.
Those it links into its own folder, where no name can be changed under it.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from taskyard.model import blob_names
from taskyard.model.wire import STDERR, STDOUT, Key
from taskyard.worker.disk.spool import path_of
from taskyard.worker.options import WorkerOptions

RUNNERS_SOCKET = "runners.sock"


class AccountDir:
    def __init__(self, options: WorkerOptions, uid: int | None) -> None:
        """`uid` is None for the worker's own account, whose files need no collecting."""
        self._options, self.uid = options, uid
        self.folder = options.file() if uid is None else options.file("accounts", str(uid))
        self.spool, self.blobs = f"{self.folder}/spool", f"{self.folder}/blobs"
        self.workers_spool = options.spool

    def make(self, uid: int, gid: int) -> None:
        for folder in (self.folder, self.blobs):
            os.makedirs(folder, exist_ok=True)
            os.chmod(folder, 0o711)
        for folder in (self.spool, f"{self.folder}/results"):
            os.makedirs(folder, 0o700, exist_ok=True)
            os.chown(folder, uid, gid)
        door = f"{self.folder}/{RUNNERS_SOCKET}"
        with suppress(FileNotFoundError):
            os.unlink(door)
        os.link(self._options.file(RUNNERS_SOCKET), door)
        os.chmod(door, 0o666)

    @contextmanager
    def opened(self, path: str, flags: int) -> Iterator[int]:
        descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or self.uid not in (None, status.st_uid):
                raise PermissionError(f"{path} is not a file of its account")
            yield descriptor
        finally:
            os.close(descriptor)

    def link(self, path: str, target: str) -> None:
        """The very file that was checked, whatever has its name by now."""
        with suppress(FileExistsError), self.opened(path, os.O_PATH) as descriptor:
            os.link(f"/proc/self/fd/{descriptor}", target, src_dir_fd=descriptor, follow_symlinks=True)

    def _move(self, path: str, target: str) -> None:
        with suppress(OSError):
            self.link(path, target)
            os.unlink(path)

    def collect_output(self, key: Key) -> None:
        """Into the worker's spool. Whoever has the files open writes on."""
        for stream in () if self.uid is None else (STDOUT, STDERR):
            self._move(path_of(self.spool, key, stream), path_of(self.workers_spool, key, stream))

    def collect_value(self, name: str) -> str:
        """Returns its name on the server, which no account can choose to be that of another's value."""
        if self.uid is None:
            return name
        own_name = blob_names.name_for_account(name, self.uid)
        self._move(f"{self.folder}/results/{name}", self._options.file("results", own_name))
        return own_name


class AccountDirs(dict[int | None, AccountDir]):
    """By user id."""

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._made: set[int] = set()

    def __missing__(self, uid: int | None) -> AccountDir:
        return self.setdefault(uid, AccountDir(self._options, uid))

    def provide(self, uid: int, gid: int) -> None:
        if uid not in self._made:
            self[uid].make(uid, gid)
            self._made.add(uid)

    def remove(self) -> None:
        """Those of the other accounts, none of which may have anything running."""
        self._made.clear()
        with suppress(RecursionError):  # an account can nest folders as deep as it likes
            shutil.rmtree(self._options.file("accounts"), ignore_errors=True)
