"""The tasks of many jobs at once, as `GET /tasks` lists them."""

from typing import Annotated

import msgspec

from taskyard.model.api import AttemptView, Count, JobSummary, PageSize, Request, TermsView
from taskyard.model.states import State


class ListingQuery(Request):
    jobs: Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,18}(,[0-9]{1,18}){0,999})?$")] = ""  # only these ids
    index: Count | None = None  # only the task with this index
    user: str | None = None
    mine: bool = False
    name: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    since: float | None = None  # also finished tasks, of the jobs that had not ended by then
    job: Count = 0  # where to begin
    position: Count = 0
    limit: PageSize = 2000


class TaskGroup(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One task with its latest attempt, or neighbouring tasks that stand alike and have none to show."""

    indexes: list[tuple[int, int, int]]  # first, last and step
    state: State
    attempts: int = 0
    stopping: bool = False
    attempt: AttemptView | None = None
    host: str = ""
    asks: TermsView | None = None  # where they differ from the job's


class JobTasks(JobSummary, kw_only=True):
    asks: TermsView
    max_running: int | None
    nodes: int | None
    indexed: bool  # it is an array or a list, even if of one task
    last_index: int | None
    cwd: str | None  # for its owner
    groups: list[TaskGroup]  # none for Python calls


class ListingPage(msgspec.Struct):
    jobs: list[JobTasks]  # the last may go on in the next page
    next: tuple[int, int] | None  # pass as `job` and `position`
