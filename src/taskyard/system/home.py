"""The folder that holds all local state, and the locks and the socket in it."""

import fcntl
import os
import pwd
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.messages.endpoint import Endpoint, parse_endpoint

SERVERS_FILE = "servers"  # beside the socket of a server that has a standby or is one: a join string for them all
TASK_HOME_VARIABLE = "TASKYARD_TASK_HOME"  # in a task: the home for which its TASKYARD_SERVER stands; empty by default
_TASK_CREDENTIAL = r"[#/][0-9]+\.[0-9]+\.[0-9a-f]+(@|\Z)"
_FLOCK_LAYOUT = "hhqqi"  # struct flock: type, whence, start, length, pid


class ServerOptions(msgspec.Struct, frozen=True):
    """The options that the server is started with, which are remembered from one start to the next."""

    worker: bool = True  # whether the server starts the automatic worker
    systemd: bool = False  # user units run the server and the worker
    listen: str | None = None  # HOST:PORT
    advertise: tuple[str, ...] = ()  # what join strings say, where that is not what it listens on
    tls_cert: str | None = None  # a path, or "none" for a self-made one. None: whichever the store has
    tls_key: str | None = None  # the path of the key for `tls_cert`
    store: str | None = None  # a PostgreSQL URL, which may hold a password
    files: str | None = None  # the folder for output and large values, if it is not in the home


class Home:
    """The paths in Taskyard's state folder, which is TASKYARD_HOME or a default for this host."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = os.path.abspath(os.path.expanduser(path or os.environ.get("TASKYARD_HOME") or default_home()))
        self.socket = self.file("server.sock")  # where the server listens
        self.server_lock = self.file("server.lock")  # held by the running server
        self.server_log = self.file("server.log")
        self.automatic_worker_lock = self.file("worker.lock")  # held by the worker that the server starts
        self.automatic_worker_log = self.file("worker.log")
        self.kept_worker_lock = self.file("login-worker.lock")  # held by the worker of `login --worker`
        self.kept_worker_log = self.file("login-worker.log")
        self.start_lock = self.file("start.lock")  # held by whoever is starting the server
        self.stop_lock = self.file("stop.lock")  # held by `server stop`, so that the worker is not started again
        self.stopped_marker = self.file("stopped")  # exists after `server stop`
        self.store = self.file("store")  # the folder of the database and of output

    def file(self, *names: str) -> str:
        """Return the path of a file in the home."""
        return os.path.join(self.path, *names)

    def create(self) -> None:
        """Make the folder, for its owner alone."""
        try:
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            status, names = os.stat(self.path), os.listdir(self.path)
        except OSError as error:
            raise BadInput(f"cannot use {self.path}: {error.strerror}. Set TASKYARD_HOME to another folder.") from None
        # A folder that holds other things, such as /tmp, is not ours to close.
        ours = not names or "server.lock" in names or "login" in names
        if status.st_uid != os.geteuid() or (not ours and status.st_mode & 0o022):
            raise BadInput(f"other users can write to {self.path}. Set TASKYARD_HOME to a folder of your own.")
        if ours:
            os.chmod(self.path, 0o700)

    def options(self) -> ServerOptions:
        """Read the server's remembered options, or return the defaults if there are none."""
        path = self.file("server.json")
        try:
            with open(path, "rb") as file:
                return msgspec.json.decode(file.read(), type=ServerOptions)
        except (FileNotFoundError, NotADirectoryError):
            return ServerOptions()
        except msgspec.DecodeError as error:
            raise BadInput(f"cannot read {path}: {error}. Delete it to start with the default options.") from None

    def remember(self, options: ServerOptions) -> None:
        """Save the options for the server's next start."""
        if options != self.options():
            replace_file(self.file("server.json"), msgspec.json.encode(options))


def default_home() -> str:
    """Return the home to use without TASKYARD_HOME. It names the host, since hosts may share a file system."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "taskyard", socket.gethostname())


def account_name() -> str:
    """Return the name of this process's Unix account, or its user id if it has no name."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # containers often run under an id that has no name
        return str(os.geteuid())


def private(path: str, flags: int) -> int:
    """Open a file, creating it so that only its owner may read it. It can be the `opener` of `open`."""
    return os.open(path, flags, 0o600)


def replace_file(path: str, content: bytes) -> None:
    """Write a file atomically, so that after a crash it has either the old content or the new."""
    with open(path + ".new", "wb", opener=private) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(path + ".new", path)


def replace_unsynced(path: str, content: bytes, mode: int = 0o600) -> None:
    """Replace a file that other processes may be reading or replacing too. A power cut may lose its content."""
    new = f"{path}.{os.urandom(4).hex()}"
    descriptor = os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(new, path)
    except OSError:
        os.unlink(new)
        raise


def take_lock(path: str, *, wait: bool = False) -> int | None:
    """Lock `path` and return the descriptor, or None if another process holds the lock.

    The lock lasts until the descriptor closes or this process ends. Children do not inherit it.
    """
    descriptor = private(path, os.O_RDWR | os.O_CREAT)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return None
    return descriptor


def is_still_at(descriptor: int, path: str) -> bool:
    """Return whether `path` still names this open file, which it does not after a move or a deletion."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return False


def lock_holder(path: str) -> int | None:
    """Return the id of the process that has locked `path`, or None if none has.

    The kernel answers, so the id is never stale. The holder itself must not ask, since closing the file would drop its
    lock.
    """
    try:
        with open(path, "rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(_FLOCK_LAYOUT, fcntl.F_WRLCK, 0, 0, 0, 0))
    except (FileNotFoundError, NotADirectoryError):
        return None
    kind, _, _, _, pid = struct.unpack(_FLOCK_LAYOUT, answer)
    return None if kind == fcntl.F_UNLCK else int(pid)


@contextmanager
def short_address(path: str) -> Iterator[str]:
    """Yield a name for the socket at `path` that fits the 107 bytes of a socket address, however long the path is."""
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


@contextmanager
def listen(path: str) -> Iterator[socket.socket]:
    """Listen on a Unix socket that only its owner can open, in place of any that is left at `path`."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    with socket.socket(socket.AF_UNIX) as listener:
        with short_address(path) as address:
            listener.bind(address)
        os.chmod(path, 0o600)
        listener.listen(4096)
        yield listener


def connect(path: str) -> socket.socket:
    """Connect to the Unix socket at `path`."""
    link = socket.socket(socket.AF_UNIX)
    try:
        with short_address(path) as address:
            link.connect(address)
    except OSError:
        link.close()
        raise
    return link


def login_path(home: str | os.PathLike[str] | None = None) -> str:
    """Return the file in which `taskyard login` saves its join string.

    It is in the config folder, and so applies to all hosts, unless a home was chosen.
    """
    if home or os.environ.get("TASKYARD_HOME"):
        return Home(home).file("login")
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "taskyard", "login")


def acts_as_task(home: str | os.PathLike[str] | None = None) -> bool:
    """Whether this process is part of a task, and talks to the server that runs that task.

    A task that chooses another home or another server acts as it would when run by hand.
    """
    chose_server = bool(os.environ.get("TASKYARD_SERVER")) and not _has_task_credential()
    return "TASKYARD_JOB_ID" in os.environ and not chose_server and not _has_left_task_home(home)


def _has_task_credential() -> bool:
    """Return whether TASKYARD_SERVER holds the credential that a worker gives a task, and not a user's token."""
    return re.search(_TASK_CREDENTIAL, os.environ.get("TASKYARD_SERVER", "")) is not None


def _has_left_task_home(home: str | os.PathLike[str] | None) -> bool:
    """Return whether this process is in a task, and uses another home than the one that the task was given."""
    if (given := os.environ.get(TASK_HOME_VARIABLE)) is None:
        return False
    return os.path.realpath(Home(home).path) != os.path.realpath(given or default_home())


def configured_server(home: str | os.PathLike[str] | None = None) -> Endpoint | None:
    """Return the server that TASKYARD_SERVER names, or else the one of `login`. None means the local server."""
    if (text := os.environ.get("TASKYARD_SERVER")) and not (_has_task_credential() and _has_left_task_home(home)):
        try:
            return parse_endpoint(text)
        except BadInput as error:
            raise BadInput(f"TASKYARD_SERVER: {error}") from None
    return read_login(login_path(home))


def read_login(path: str) -> Endpoint | None:
    """Return the server that is saved in this login file, or None if there is no file to read."""
    try:
        with open(path, "rb") as file:
            return parse_endpoint(os.fsdecode(file.read()))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except BadInput:
        raise BadInput(f"{path} is damaged. Run `taskyard login` again, or `taskyard logout`.") from None
