"""Look at a job's project just before each attempt: which version of the source it starts on, or what is new in it."""

import time
from math import inf

from taskyard.model.code.record import Project, Source
from taskyard.model.command.recipe import Recipe
from taskyard.system import git
from taskyard.system.stamps import Watch
from taskyard.worker.work_folder.layout import WORK_FOLDERS
from taskyard.worker.work_folder.links import Links

_PAUSE_FACTOR = 50  # an answer is reused for this many times as long as it took, so very short tasks hardly pay for it
_MOST_PAUSE_SECONDS = 10.0
_MOST_CHANGES = 20  # in a row, after which the time that git takes counts too
_GIT_SECONDS = 10.0


class InPlace:
    """Tells the version of the source for a job that runs in the submitter's own directory."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._source: Source | None = None  # None if git could not say
        self._watch: Watch | None = None  # over the files from which that was worked out
        self._changes = 0  # how many checks in a row have had to ask git
        self._valid_until = -inf  # by the monotonic clock

    def before(self, assignment: int) -> Source | None:
        """Return the version that an attempt is about to start on."""
        if (began := time.monotonic()) >= self._valid_until:
            if self._watch and self._watch.unchanged():
                self._changes, seconds = 0, time.monotonic() - began
            else:
                self._ask_git()
                self._changes += 1
                seconds = time.monotonic() - began if self._changes > _MOST_CHANGES or not self._watch else 0.0
            self._valid_until = time.monotonic() + min(seconds * _PAUSE_FACTOR, _MOST_PAUSE_SECONDS)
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

    def __init__(self, project: Project, key: str, *, shared_files: bool) -> None:
        self._source = project.version, True
        self._links = Links(WORK_FOLDERS.path(key), project.root) if shared_files else None
        self._assignment = 0  # for which the links were last refreshed

    def before(self, assignment: int) -> Source:
        """Link what is new, once for each assignment: what its tasks depend on had finished before it was sent."""
        if self._links and assignment != self._assignment:
            self._assignment = assignment
            self._links.refresh()
        return self._source


def watch(recipe: Recipe, project: Project, *, shared_files: bool) -> InPlace | InWorkFolder | None:
    """Return what looks at a job's project on this worker. None if its tasks do not run in any copy of that."""
    if recipe.work_folder:
        return InWorkFolder(project, recipe.work_folder, shared_files=shared_files)
    return InPlace(project) if shared_files else None
