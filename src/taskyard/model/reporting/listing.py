"""The tasks of many jobs at once, as `GET /tasks` lists them."""

from typing import Annotated

import msgspec

from taskyard.model.addressing.serials import Serials
from taskyard.model.api import AttemptView, Count, DependencyView, JobSummary, PageSize, Request, TermsView
from taskyard.model.states import State


class ListingQuery(Request):
    """The filters for a listing of tasks, and the page to begin at."""

    jobs: Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,18}(,[0-9]{1,18}){0,999})?$")] = ""  # only these ids
    index: Count | None = None  # only the task with this index
    serial: Count | None = None  # in place of `jobs`: only the job that has a task with this serial number
    user: str | None = None
    mine: bool = False  # only the caller's jobs
    name: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    since: float | None = None  # Unix seconds: also list finished tasks, of the jobs that had not ended by then
    forecast: bool = False  # also give each job's forecast, waiting for it as `why` does
    details: bool = False  # also give each job's `details`
    job: Count = 0  # begin at this job id
    position: Count = 0  # and at this task of that job
    limit: PageSize = 2000  # the most groups on a page


class TaskGroup(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One task with its latest attempt, or consecutive tasks with the same status and no attempt to show."""

    indexes: list[tuple[int, int, int]]  # ranges, each as first, last and step
    state: State
    attempts: int = 0  # how many have begun
    stopping: bool = False  # it is running, and is being cancelled or requeued
    attempt: AttemptView | None = None  # the latest
    host: str = ""  # on which that attempt ran
    asks: TermsView | None = None  # set only if the tasks' request differs from their job's


class Submission(msgspec.Struct, kw_only=True):
    """Some of a job's specification, as it was submitted."""

    command: str  # for a script, its arguments
    has_script: bool
    reruns: bool  # it may run again after its worker is lost
    labels: dict[str, str]
    task_env: dict[str, str]
    output: str | None
    error: str | None


class JobDetails(msgspec.Struct, kw_only=True):
    """What a listing says of a job only on request."""

    submission: Submission | None  # shown only to its owner
    dependencies: list[DependencyView]
    eligible_at: float | None  # when its --begin and its dependencies let it start; None while it awaits another job


class JobTasks(JobSummary, kw_only=True):
    """A job with those of its tasks that match a listing's filters."""

    asks: TermsView
    max_running: int | None
    nodes: int | None
    indexed: bool  # it is an array or a list, even if of one task
    last_index: int | None
    serials: Serials | None = None  # set if it uses {serial}
    cwd: str | None  # shown only to its owner
    groups: list[TaskGroup]  # empty for a job of Python calls
    details: JobDetails | None = None


class ListingPage(msgspec.Struct):
    """One page of a listing of tasks."""

    jobs: list[JobTasks]  # the last may go on in the next page
    next: tuple[int, int] | None  # pass it as `job` and `position` to get the next page
