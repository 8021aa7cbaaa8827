"""Record the state of the git work tree that a job is submitted from."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from taskyard.client.code import changes
from taskyard.client.code.snapshots import Listing, Snapshot
from taskyard.model import limits
from taskyard.model.errors import TooLarge
from taskyard.model.text import from_bytes, printable
from taskyard.model.units import format_size
from taskyard.system import git
from taskyard.system.home import Home
from taskyard.system.stamps import Watch

_LISTING_SECONDS = 5.0  # for git to find the untracked files, which is slow in a home folder or among much data
_SMALL_BYTES, _SMALL_FILES = 16 * 1024 * 1024, 5000  # up to this, a snapshot is stored even while nobody needs it
_REMEMBERED = 4


class ProjectState:
    """A work tree at one moment: its commit, its changes, and the files that a snapshot would hold."""

    def __init__(self, root: bytes, home: Home, *, insist: bool) -> None:
        """Read the tree. Unless `insist` is set, its untracked files are left out if git is slow to find them."""
        self._home, self._began_ns = home, time.time_ns()
        listing, seconds = Listing(root), None if insist else _LISTING_SECONDS

        def list_tracked(tree: git.WorkTree) -> None:
            if len(tree.tracked) <= limits.MAX_SNAPSHOT_FILES:
                listing.add(tree.tracked)

        try:
            self.tree = git.read_work_tree(root, untracked=True, seconds=seconds, meanwhile=list_tracked)
            self.is_complete = True  # whether its untracked files are known
        except git.GitIsSlow:
            self.tree, self.is_complete = git.read_work_tree(root, untracked=False), False
        tree = self.tree
        if (own := os.path.realpath(os.fsencode(home.path)) + b"/").startswith(root + b"/"):  # it has tokens and keys
            tree.untracked = [path for path in tree.untracked if not (root + b"/" + path).startswith(own)]
        self.sources = changes.untracked_sources(tree)
        self.paths = [*tree.tracked, *tree.untracked]
        with ExitStack() as stack:
            diff = stack.enter_context(changes.start_diff(tree)) if tree.has_changes and tree.commit else None
            self.version = git.version_of(tree, self.sources)
            is_listed = self.is_complete and len(self.paths) <= limits.MAX_SNAPSHOT_FILES
            self._listing = listing.add(self.paths) if is_listed else None
            tracked_changes = diff.output(most_bytes=changes.MAX_DIFF_BYTES) if diff else b""
        self.is_dirty = tree.has_changes or bool(tree.untracked)
        self.patch = changes.patch_of(tree, tracked_changes, self.sources) if self.is_dirty else b""
        self._snapshot: Snapshot | None = None
        self._watch: Watch | None = None

    @property
    def is_small(self) -> bool:
        """Whether its snapshot costs so little that every job stores one, in case a worker comes to need it."""
        listing = self._listing
        return bool(listing and listing.size_bytes <= _SMALL_BYTES and len(listing.files) <= _SMALL_FILES)

    def snapshot(self, remedy: str) -> Snapshot:
        """Return the snapshot of all that git does not ignore. If it is past a limit, say so with this remedy."""
        if self._snapshot is None:
            listing = self._listing
            if listing is None:
                raise TooLarge(f"{self._too_many()}. Add to .gitignore what jobs do not need, {remedy}.")
            if listing.size_bytes > limits.MAX_SNAPSHOT_BYTES:
                raise TooLarge(
                    f"the snapshot would be {format_size(listing.size_bytes)}, which is past the limit of"
                    f" {format_size(limits.MAX_SNAPSHOT_BYTES)}. The largest files are {listing.largest()}.\n"
                    f"Have git ignore them, {remedy}."
                )
            self._snapshot = Snapshot(listing, self._home, self.tree.root)
        return self._snapshot

    def _too_many(self) -> str:
        """Say that there are too many files for a snapshot, and where most of them are."""
        if not self.is_complete:
            return f"git takes over {_LISTING_SECONDS:g} seconds to list the files for a snapshot"
        fullest = Counter(path.partition(b"/")[0] for path in self.paths).most_common(3)
        places = ", ".join(f"{printable(from_bytes(name))} ({count:,})" for name, count in fullest)
        return (
            f"the snapshot would have {len(self.paths):,} files, which is past the limit of"
            f" {limits.MAX_SNAPSHOT_FILES:,}. Most are in {places}"
        )

    def is_current(self) -> bool:
        """Return whether nothing has changed since it was read. This is quicker than reading it again."""
        if self._watch is None:
            root = self.tree.root
            if self._listing is None or not (of_git := _paths_of_git(root)):
                return False
            folders = {b"", b".git"}
            for path in self.paths:
                while (path := path.rpartition(b"/")[0]) not in folders:
                    folders.add(path)
            watched = [root + b"/" + path for path in [*self.paths, *folders]] + of_git
            if not Watch(watched, self._began_ns).unchanged():  # which spares asking git for the other folders
                return False
            try:
                self._watch = Watch({*watched, *self._all_folders()}, self._began_ns)
            except git.GitFailed:
                return False
        return self._watch.unchanged()

    def _all_folders(self) -> Iterator[bytes]:
        """Yield the full path of each folder that git does not ignore. Git lists none that has no files yet."""
        root = self.tree.root
        skipped = {root + b"/" + path for path in git.ignored_folders(root, _LISTING_SECONDS)}
        skipped |= {root + b"/.git", os.path.realpath(os.fsencode(self._home.path))}
        for folder, inner, files in os.walk(root):
            yield folder
            if folder != root and b".git" in (*inner, *files):  # another repository, with ignore patterns of its own
                inner.clear()
            inner[:] = [name for name in inner if folder + b"/" + name not in skipped]


def _paths_of_git(root: bytes) -> list[bytes]:
    """Return the paths that change with a work tree's commit, index or settings, or none if they cannot be found.

    In a linked work tree or a submodule, `.git` is a file that names the tree's own folder. That of a linked work tree
    in turn names the folder that it shares with the others.
    """
    own = shared = root + b"/.git"
    if not os.path.isdir(own):
        try:
            with open(own, "rb") as file:
                own = shared = os.path.join(root, file.read().removeprefix(b"gitdir: ").rstrip(b"\r\n"))
            with suppress(FileNotFoundError), open(own + b"/commondir", "rb") as file:
                shared = os.path.join(own, file.read().rstrip(b"\r\n"))
        except OSError:
            return []
    return [own, own + b"/logs/HEAD", shared, shared + b"/info/exclude"] if os.path.isdir(own) else []


_recent: dict[bytes, ProjectState] = {}  # by root, the least recently used first


def state_of(root: bytes, home: Home, *, insist: bool = False) -> ProjectState:
    """Return the present state of a work tree. Raises GitFailed.

    A program that submits many jobs gets the same object for as long as nothing has changed.
    """
    state = _recent.pop(root, None)
    _recent[root] = state = state if state and state.is_current() else ProjectState(root, home, insist=insist)
    for old in list(_recent)[:-_REMEMBERED]:
        _recent.pop(old, None)
    return state


def forget() -> None:
    """Have every work tree read again, since one has turned out to differ from its state."""
    _recent.clear()
