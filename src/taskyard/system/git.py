"""Ask git about a work tree, and identify the version of the source in it. Nothing here writes to the repository."""

import hashlib
import os
import select
import signal
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from taskyard.model.errors import TaskyardError
from taskyard.model.text import from_bytes, printable
from taskyard.system import memory_files

_MOST_HASHED_BYTES = 16 * 1024 * 1024  # a larger edited file is known by its size and time
_SUBMODULE = b"160000"
# Git sets these for its hooks. They would point each command at another repository than the one asked about.
_LOCATIONS = (b"GIT_DIR", b"GIT_WORK_TREE", b"GIT_INDEX_FILE", b"GIT_COMMON_DIR", b"GIT_OBJECT_DIRECTORY")


class GitFailed(TaskyardError):
    """Git is not installed, or has refused a command."""


class GitIsSlow(GitFailed):
    """Git has not answered in the time that it was given."""


class Git:
    """A git command, which starts at once so that several can run side by side. Use it in a `with` statement.

    It does without `subprocess`, whose import would take longer than the command.
    """

    def __init__(self, root: bytes, *arguments: bytes | str) -> None:
        environment = {name: value for name, value in os.environb.items() if name not in _LOCATIONS}
        command = ["git", "--no-optional-locks", "-C", root, *arguments]
        self._output, writing = os.pipe()
        self._errors = memory_files.create()
        streams = [(os.POSIX_SPAWN_DUP2, writing, 1), (os.POSIX_SPAWN_DUP2, self._errors, 2)]
        self._pid: int | None = None  # None once it has been reaped
        try:
            self._pid = os.posix_spawnp("git", command, environment, file_actions=streams)
        except OSError as error:
            self.__exit__()
            raise GitFailed(f"cannot run git: {error.strerror}") from None
        finally:
            os.close(writing)

    def __enter__(self) -> "Git":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._wait()
        os.close(self._output)
        os.close(self._errors)

    def _wait(self) -> int:
        """Reap the process, and return its status. That counts as 0 in a program that ignores its children."""
        pid, self._pid = self._pid, None
        with suppress(ChildProcessError):
            return os.waitpid(pid, 0)[1] if pid else 0
        return 0

    def output(self, *, most_bytes: float = inf, seconds: float | None = None) -> bytes:
        """Return what the command prints, or just over `most_bytes` of it. Raises GitFailed."""
        deadline, poller = seconds and time.monotonic() + seconds, select.poll()
        poller.register(self._output, select.POLLIN)
        output = bytearray()
        while len(output) <= most_bytes:
            if deadline and not poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise GitIsSlow(f"git did not list the files within {seconds:g} seconds")
            if not (more := os.read(self._output, 256 * 1024)):
                if self._wait():
                    said = from_bytes(os.pread(self._errors, 1000, 0)).strip().partition("\n")[0]
                    raise GitFailed(f"git says: {printable(said)}")
                break
            output += more
        return bytes(output)


@dataclass(slots=True)
class WorkTree:
    """What git knows of a work tree, and of the repositories inside it. Paths are relative to `root`."""

    root: bytes
    commit: str | None = None  # None before the first commit
    tracked: dict[bytes, bytes] = field(default_factory=dict)  # each file's object id in the index
    edited: list[bytes] = field(default_factory=list)  # the tracked files that differ from the index
    untracked: list[bytes] = field(default_factory=list)  # the other files that git does not ignore
    has_changes: bool = False  # some tracked file differs from the commit


def read_work_tree(
    root: bytes, *, untracked: bool, seconds: float | None = None, meanwhile: Callable[[WorkTree], None] | None = None
) -> WorkTree:
    """List a work tree's files, with or without the untracked ones. Raises GitFailed, also after `seconds`.

    `meanwhile` is called once the tracked files are known, while git is still looking for changes.
    """
    options = "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames", "--ignore-submodules=dirty"
    tree, inner = WorkTree(root), []
    with Git(root, "status", *options, "-uall" if untracked else "-uno") as status, Git(root, "ls-files", "-sz") as ls:
        for line in ls.output().split(b"\0")[:-1]:
            head, _, path = line.partition(b"\t")
            if head.startswith(_SUBMODULE):
                inner.append(path)
            else:
                tree.tracked[path] = head[7:-2]
        if meanwhile:
            meanwhile(tree)
        for line in status.output(seconds=seconds).split(b"\0")[:-1]:
            if line.startswith(b"# branch.oid ") and not line.endswith(b"(initial)"):
                tree.commit = line.split()[2].decode()
            elif line.startswith(b"? "):
                (inner if line.endswith(b"/") else tree.untracked).append(line[2:].rstrip(b"/"))
            elif line.startswith((b"1 ", b"u ")):
                tree.has_changes = True
                if line[3:4] != b".":
                    tree.edited.append(line.split(b" ", 8 if line.startswith(b"1") else 10)[-1])
    for folder in inner:
        _add_inner(tree, folder, untracked=untracked, seconds=seconds)
    return tree


def _add_inner(tree: WorkTree, folder: bytes, *, untracked: bool, seconds: float | None) -> None:
    """Add the files of a submodule, or of another repository inside the tree, if it is checked out."""
    if not os.path.exists(tree.root + b"/" + folder + b"/.git"):
        return
    inner, prefix = read_work_tree(tree.root + b"/" + folder, untracked=untracked, seconds=seconds), folder + b"/"
    tree.has_changes |= inner.has_changes
    tree.untracked += [prefix + path for path in inner.untracked]
    with Git(tree.root, "--literal-pathspecs", "ls-files", "-z", "--", folder) as listing:
        is_submodule = bool(listing.output())
    if is_submodule:
        tree.tracked |= {prefix + path: object_id for path, object_id in inner.tracked.items()}
        tree.edited += [prefix + path for path in inner.edited]
    else:
        tree.untracked += [prefix + path for path in inner.tracked]


def version_of(tree: WorkTree, untracked_sources: Iterable[bytes]) -> str:
    """Identify the present content of the tracked files and of these others.

    Committing or touching files does not change the answer. Only the files that git has not hashed are read.
    """
    object_ids = dict(tree.tracked)
    algorithm = "sha256" if len(next(iter(object_ids.values()), b"")) == 64 else "sha1"
    for path in [*tree.edited, *(path for path in untracked_sources if path not in tree.tracked)]:
        try:
            object_ids[path] = _object_id(tree.root + b"/" + path, algorithm)
        except OSError:
            object_ids.pop(path, None)
    return hashlib.sha256(b"\0".join(map(b"\0".join, sorted(object_ids.items())))).hexdigest()[:16]


def _object_id(path: bytes, algorithm: str) -> bytes:
    """Return the id that git would give to a file's content."""
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        content = os.readlink(path)
    elif not stat.S_ISREG(status.st_mode):
        raise IsADirectoryError(path)
    elif status.st_size > _MOST_HASHED_BYTES:
        return b"%d %d" % (status.st_size, status.st_mtime_ns)
    else:
        with open(path, "rb") as file:
            content = file.read()
    return hashlib.new(algorithm, b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest().encode()


def ignored_folders(root: bytes, seconds: float) -> set[bytes]:
    """Return the folders that an ignore pattern matches. Raises GitFailed, also after `seconds`."""
    options = "--porcelain", "-z", "--ignored=matching", "-unormal", "--no-renames", "--ignore-submodules=all"
    with Git(root, "status", *options) as status:
        lines = status.output(seconds=seconds).split(b"\0")
    return {line[3:-1] for line in lines if line.startswith(b"!! ") and line.endswith(b"/")}


def ignored(root: bytes, paths: list[bytes]) -> set[bytes]:
    """Return those of these untracked files that git ignores. Raises GitFailed."""
    listing = "ls-files", "-z", "--others", "--ignored", "--exclude-standard"
    with Git(root, "--literal-pathspecs", *listing, "--", *paths) as git:
        return set(git.output().split(b"\0")[:-1])
