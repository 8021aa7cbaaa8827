"""Look at a job's project just before each attempt: which version of the source it starts on, or what is new in it."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from taskyard.model.code.record import Project, Source
from taskyard.model.command.recipe import Recipe
from taskyard.system import git
from taskyard.system.stamps import Watch
from taskyard.worker.work_folder.layout import WORK_FOLDERS
from taskyard.worker.work_folder.links import Links

_PAUSE_FACTOR = 50  # an answer is reused for this many times as long as it took, so very short tasks hardly pay for it
_MOST_PAUSE_SECONDS = 10.0
_SAMPLES = 8
_GIT_SECONDS = 10.0


class _Pace:
    """Spaces out a check, so that it takes a small share of the time.

    It goes by the quickest of the last few checks, since a busy machine can hold up any one of them.
    """

    def __init__(self) -> None:
        self._seconds = deque([0.0], maxlen=_SAMPLES)
        self._due_at = 0.0  # by the monotonic clock

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Time one check, and set when the next is due."""
        began = time.monotonic()
        yield
        self._seconds.append((now := time.monotonic()) - began)
        self._due_at = now + min(min(self._seconds) * _PAUSE_FACTOR, _MOST_PAUSE_SECONDS)


class InPlace:
    """Tells the version of the source for a job that runs in the submitter's own directory."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._source: Source | None = None  # None if git could not say
        self._watch: Watch | None = None  # over the files from which that was worked out
        self._pace = _Pace()

    def before(self, assignment: int) -> Source | None:
        """Return the version that an attempt is about to start on."""
        if self._pace.is_due():
            with self._pace.checking():
                if not (self._watch and self._watch.unchanged()):
                    self._ask_git()
        return self._source

    def _ask_git(self) -> None:
        root, sources, began_ns = self._project.root, self._project.untracked_sources, time.time_ns()
        try:
            tree = git.read_work_tree(root, untracked=False, seconds=_GIT_SECONDS)
        except git.GitFailed:
            self._source = self._watch = None
            return
        self._source = git.version_of(tree, sources), False
        self._watch = Watch((root + b"/" + path for path in [*tree.tracked, *sources, b".git/index"]), began_ns)


class InWorkFolder:
    """Keeps a work folder's links up to date, for a job that runs a snapshot beside the submitter's directory."""

    def __init__(self, recipe: Recipe, project: Project, *, shared_files: bool) -> None:
        self._source, self._follows_tasks = (project.version, True), recipe.follows_tasks
        self._links = Links(WORK_FOLDERS.path(recipe.work_folder), project.root) if shared_files else None
        self._assignment = 0  # for which the links were last refreshed
        self._pace = _Pace()

    def before(self, assignment: int) -> Source:
        """Link what is new. Under --after-each that is never put off, though once for an assignment is enough."""
        if self._links and (self._pace.is_due() or (self._follows_tasks and assignment != self._assignment)):
            self._assignment = assignment
            with self._pace.checking():
                self._links.refresh()
        return self._source


def watch(recipe: Recipe, project: Project, *, shared_files: bool) -> InPlace | InWorkFolder | None:
    """Return what looks at a job's project on this worker. None if its tasks do not run in any copy of that."""
    if recipe.work_folder:
        return InWorkFolder(recipe, project, shared_files=shared_files)
    return InPlace(project) if shared_files else None
