"""The bodies that change or prune jobs."""

from typing import Literal

import msgspec

from taskyard.model.api.base import Request
from taskyard.model.api.jobs import JobSummary, Pending, Progress
from taskyard.model.code.record import JobCode
from taskyard.model.command.spec import Ask, check_count, task_config_of
from taskyard.model.errors import BadInput
from taskyard.model.signals import Whom

Releasable = Literal["held", "paused"]


class Cancel(Request):
    """A request to cancel tasks."""

    waiting: bool = False  # only those that have not started


class Release(Request):
    """A request to release tasks."""

    only: Releasable | None = None  # by default, both kinds are released


class SendSignal(Request):
    """A request to send a signal to running tasks."""

    signal: str
    to: Whom = "all"  # which of each task's processes get it


class Requeue(Request):
    """A request to put tasks back in the queue, stopping those that run."""

    hold: bool = False  # leave them held


class Update(Ask, kw_only=True):
    """A request to change what tasks ask for. Running tasks take only a new time limit or queue."""

    max_running: int | None = None
    begin: str | None = None  # no more tasks start before this time: now, 2h, or a time that is in UTC by default

    def check(self) -> None:
        """Raise BadInput if the request is invalid whichever job it is applied to."""
        if self == Update():
            raise BadInput("nothing to change was given. Add an option such as --priority high.")
        task_config_of(self)
        check_count(self.max_running, "--max-running", 1)


class Retry(Update, kw_only=True):
    """A request to run finished tasks again, optionally with the changes that an update can make."""

    force: bool = False  # even if a silent worker may still be running them
    code: list[JobCode] = msgspec.field(default_factory=list)  # new code for some of the jobs; the others keep theirs

    def check(self) -> None:
        """Raise BadInput if one of the changes is invalid whichever job it is applied to."""
        task_config_of(self)
        check_count(self.max_running, "--max-running", 1)


class ControlReply(Progress, kw_only=True):
    """The result of a request that manages jobs, such as cancel, hold, release, requeue, retry or update."""

    changed: int  # how many tasks the request changed, not counting those whose worker has not answered
    changed_jobs: int = 0  # in how many jobs it changed anything, which includes the settings of a whole job
    pending: list[Pending] = msgspec.field(default_factory=list)  # what workers have yet to carry out
    # What the request could not do. The command line then exits with 1.
    problems: list[str] = msgspec.field(default_factory=list)
    notices: list[str]  # warnings to show to the caller


class Prune(Request):
    """A request to delete the tasks and output of finished jobs."""

    older_than: str  # a duration such as 7d, counted from each job's end
    dry_run: bool = False  # only say what would be deleted


class PruneJobs(Request):
    """A request to delete the tasks and output of the selected jobs."""

    older_than: str | None = None  # only of those that ended longer ago than this
    dry_run: bool = False  # only say what would be deleted


class Pruned(msgspec.Struct, omit_defaults=True):
    """The result of pruning."""

    jobs: int  # how many were pruned
    problems: list[str] = []  # why some of the jobs that were named are kept
    freed_bytes: int = 0  # the size of their output, commands, values, code and files, without what other jobs share
    would_prune: list[JobSummary] = []  # in a dry run: the first 1000 of the jobs
