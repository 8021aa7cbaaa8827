"""What is a user's own. Everyone sees a job's name, size and state; only its owner and admins see or do more."""

from collections.abc import Collection

from taskyard.core.scheduler import Scheduler
from taskyard.model import api
from taskyard.model.access import Caller
from taskyard.model.errors import Forbidden
from taskyard.model.reporting.listing import JobTasks
from taskyard.store.database import Connection


def check_jobs(db: Connection, caller: Caller, jobs: Collection[int]) -> None:
    for job in () if caller.is_admin else jobs:
        (user,) = db.execute("SELECT user FROM jobs WHERE id = ?", (job,)).fetchone()
        if not caller.owns(user):
            raise not_yours(job, user)


def not_yours(job: int, user: str) -> Forbidden:
    return Forbidden(f"job {job} belongs to {user}. Ask them, or an admin.")


def check_worker(scheduler: Scheduler, caller: Caller, name: str) -> None:
    ownership = scheduler.workers[name].ownership
    if (ownership.serves_all or ownership.pool) and not caller.is_admin:
        raise Forbidden(f"worker {name} is {'everyone' if ownership.serves_all else 'a pool'}'s. Ask an admin.")
    if not caller.owns(ownership.user):
        raise Forbidden(f"worker {name} belongs to {ownership.user}. Ask them, or an admin.")


def job_tasks(caller: Caller, job: JobTasks) -> None:
    if not caller.owns(job.user):
        job.cwd = None
        for attempt in filter(None, (group.attempt for group in job.groups)):
            attempt.detail = ""


def job_view(caller: Caller, view: api.JobView) -> api.JobView:
    if not caller.owns(view.user):
        view.spec = view.env = None
    hide_in_tasks(caller, view.user, view.tasks)
    return view


def hide_in_tasks(caller: Caller, user: str, tasks: list[api.TaskView]) -> None:
    """An attempt's detail goes too, since it quotes paths and exceptions."""
    for task in () if caller.owns(user) else tasks:
        task.item = None
        for attempt in task.attempts:
            attempt.detail = ""
