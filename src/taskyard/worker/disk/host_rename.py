"""Keep a worker's folder when the name of its host changes, as it does each time a container is made anew.

A worker that is given no name is named after its host, and its journal is in a folder of that name. Only that journal
can show the server that the tasks from before the change are dead.
"""

import errno
import fcntl
import os
from contextlib import ExitStack, suppress

from taskyard.system.home import private, take_lock
from taskyard.worker.host import tree
from taskyard.worker.options import WorkerOptions

_HOST_FILE = "host"  # in the folder of a worker that is named after its host: the boot id, a space, and the host's name


def take_over_folder(options: WorkerOptions, host: str) -> None:
    """Give this worker the folder that a dead one had under an earlier name of the host, unless it has its own."""
    workers = os.path.dirname(options.file())
    if os.path.exists(options.file()) or not os.path.isdir(workers):
        return
    for name in sorted(os.listdir(workers)):
        folder = os.path.join(workers, name)
        if _is_from_earlier_name(folder, host, is_local=not options.joined) and _move_if_unused(folder, options.file()):
            return


def record_host(options: WorkerOptions, host: str) -> None:
    """Record the host's name and boot in the folder of a worker that is named after its host."""
    # A full disk must not keep the worker from starting.
    with suppress(OSError), open(options.file(_HOST_FILE), "wb", opener=private) as file:
        file.write(os.fsencode(f"{tree.boot_id()} {host}"))


def _is_from_earlier_name(folder: str, host: str, *, is_local: bool) -> bool:
    """Return whether this folder belongs to a worker of this machine under an earlier host name.

    Workers that join a remote server may share one home between machines, so they need the same boot as proof.
    """
    try:
        with open(os.path.join(folder, _HOST_FILE), "rb") as file:
            boot_id, _, old_host = os.fsdecode(file.read()).partition(" ")
    except (FileNotFoundError, NotADirectoryError):
        return False
    return old_host not in ("", host) and (is_local or boot_id == tree.boot_id())


def _move_if_unused(folder: str, target: str) -> bool:
    """Rename the folder, unless a supervisor, an agent or a keeper still holds one of its locks."""
    with ExitStack() as locks:
        try:
            if (supervisor_lock := take_lock(os.path.join(folder, "supervisor.lock"))) is None:
                return False
            locks.callback(os.close, supervisor_lock)
            work_lock = locks.enter_context(open(os.path.join(folder, "work.lock"), "ab", opener=private))
            fcntl.flock(work_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.rename(folder, target)
        except OSError as error:
            # The lock is held, or another new worker was quicker to take this folder or this name.
            if error.errno not in (errno.EAGAIN, errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
    return True
