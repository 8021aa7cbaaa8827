"""Where keepers and runners leave files for the agent: the worker's own folder, or one for each other account.

Another account reaches its folder only through a descriptor that its keeper opened as root. It can put anything into
`spool` and `results` there, links and pipes included, so the agent takes only plain files that the account owns. It
links those into its own folder, where the account cannot swap them.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from taskyard.model import blob_names
from taskyard.model.messages.wire import STDERR, STDOUT, Key
from taskyard.worker.disk.spool import path_of
from taskyard.worker.options import WorkerOptions

RUNNERS_SOCKET = "runners.sock"


class AccountDir:
    """The folder in which one Unix account's tasks leave output and results, and find blobs."""

    def __init__(self, options: WorkerOptions, uid: int | None) -> None:
        """`uid` is None for the worker's own account, whose files need no collecting."""
        self._options, self.uid = options, uid
        self.folder = options.file() if uid is None else options.file("accounts", str(uid))
        self.spool, self.blobs = f"{self.folder}/spool", f"{self.folder}/blobs"
        self.workers_spool = options.spool  # where collected output goes

    def make(self, uid: int, gid: int) -> None:
        """Create the folder for another account, with a link to the agent's socket for runners."""
        for folder in (self.folder, self.blobs):
            os.makedirs(folder, exist_ok=True)
            os.chmod(folder, 0o711)
        for folder in (self.spool, f"{self.folder}/results"):
            os.makedirs(folder, 0o700, exist_ok=True)
            os.chown(folder, uid, gid)
        socket_path = f"{self.folder}/{RUNNERS_SOCKET}"
        with suppress(FileNotFoundError):
            os.unlink(socket_path)
        os.link(self._options.file(RUNNERS_SOCKET), socket_path)
        os.chmod(socket_path, 0o666)

    @contextmanager
    def opened(self, path: str, flags: int) -> Iterator[int]:
        """Yield a descriptor of `path`. Raises OSError unless it is a plain file that belongs to the account."""
        descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or self.uid not in (None, status.st_uid):
                raise PermissionError(f"{path} is not a file of its account")
            yield descriptor
        finally:
            os.close(descriptor)

    def link(self, path: str, target: str) -> None:
        """Hard-link a file of the account to `target`.

        It links the file that was checked, even if its name is reused.
        """
        with suppress(FileExistsError), self.opened(path, os.O_PATH) as descriptor:
            os.link(f"/proc/self/fd/{descriptor}", target, src_dir_fd=descriptor, follow_symlinks=True)

    def _move(self, path: str, target: str) -> None:
        """Move a file of the account to `target`, and do nothing if it is missing or not to be trusted."""
        with suppress(OSError):
            self.link(path, target)
            os.unlink(path)

    def collect_output(self, key: Key) -> None:
        """Move an attempt's output files into the worker's spool. A process that has them open can go on writing."""
        if self.uid is None:
            return
        for stream in (STDOUT, STDERR):
            self._move(path_of(self.spool, key, stream), path_of(self.workers_spool, key, stream))

    def collect_value(self, name: str) -> str:
        """Move a large result into the worker's folder, and return the name that it will have on the server.

        That name depends on the account, so that no account can choose the name of another's value.
        """
        if self.uid is None:
            return name
        own_name = blob_names.name_for_account(name, self.uid)
        self._move(f"{self.folder}/results/{name}", self._options.file("results", own_name))
        return own_name

    def collect_segment(self, path: str, first: Key, *, sync: bool) -> str:
        """Link a runner's segment into the worker's folder, for the end of the calls from `first` on. Return its name.

        Each end has a name of its own, since the runner may yet add the result of a call that is reported later.
        """
        name = blob_names.results_segment(f"{self.uid} {path} {first}", is_synced=sync)
        with suppress(OSError):
            self.link(path, self._options.file("results", name))
        return name


class AccountDirs(dict[int | None, AccountDir]):
    """The folder of each account, by user id. None stands for the worker's own account."""

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._made: set[int] = set()  # the user ids whose folders exist on disk

    def __missing__(self, uid: int | None) -> AccountDir:
        return self.setdefault(uid, AccountDir(self._options, uid))

    def provide(self, uid: int, gid: int) -> None:
        """Create an account's folder on disk, unless that has been done."""
        if uid not in self._made:
            self[uid].make(uid, gid)
            self._made.add(uid)

    def remove(self) -> None:
        """Delete the folders of all other accounts. None of them may have anything running."""
        self._made.clear()
        with suppress(RecursionError):  # an account can nest folders as deep as it likes
            shutil.rmtree(self._options.file("accounts"), ignore_errors=True)
