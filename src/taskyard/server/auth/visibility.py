"""What is a user's own. Everyone sees a job's name, size and state; only its owner and admins see or do more."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from taskyard.core.scheduler import Scheduler
from taskyard.model import api
from taskyard.model.access import Caller
from taskyard.model.errors import Forbidden
from taskyard.model.reasons import Reason
from taskyard.model.reporting.listing import JobTasks
from taskyard.store.database import Connection


def check_jobs(db: Connection, caller: Caller, jobs: Collection[int]) -> None:
    """Raise Forbidden unless the caller owns all these jobs or is an admin."""
    if caller.is_admin:
        return
    for job in jobs:
        (user,) = db.execute("SELECT user FROM jobs WHERE id = ?", (job,)).fetchone()
        if not caller.owns(user):
            raise not_yours(job, user)


def not_yours(job: int, user: str) -> Forbidden:
    """Return the refusal for a job that belongs to another user."""
    return Forbidden(f"job {job} belongs to {user}. Ask them, or an admin.")


def check_worker(scheduler: Scheduler, caller: Caller, name: str) -> None:
    """Raise Forbidden unless the caller may manage this worker. A shared or pool worker needs an admin."""
    ownership = scheduler.workers[name].ownership
    if (ownership.serves_all or ownership.pool) and not caller.is_admin:
        raise Forbidden(f"worker {name} is {'everyone' if ownership.serves_all else 'a pool'}'s. Ask an admin.")
    if not caller.owns(ownership.user):
        raise Forbidden(f"worker {name} belongs to {ownership.user}. Ask them, or an admin.")


def mark_workers(caller: Caller, workers: Iterable[api.WorkerView]) -> None:
    """Note in each view whether the caller may resume or forget that worker, which decides what they are advised."""
    for worker in workers:
        worker.may_manage = caller.is_admin or (worker.manager == caller.user and caller.job is None)


def advised(caller: Caller, user: str, reasons: list[Reason]) -> list[Reason]:
    """Return why a job of this user waits. The remedies are for its owner, so other users are not given them."""
    return reasons if caller.owns(user) else [replace(reason, remedy="") for reason in reasons]


def hide_in_listing(caller: Caller, job: JobTasks) -> None:
    """Remove the directory, the submission and the attempts' details from another user's job in a listing of tasks."""
    if not caller.owns(job.user):
        job.cwd = None
        if job.details:
            job.details.submission = None
        for attempt in filter(None, (group.attempt for group in job.groups)):
            attempt.detail = ""


def hide_in_job(caller: Caller, view: api.JobView) -> api.JobView:
    """Remove the spec, code, environment and the tasks' private parts from another user's job, and return it."""
    if not caller.owns(view.user):
        view.spec = view.env = view.code = view.task_command = None
        view.notifications = []
    hide_in_tasks(caller, view.user, view.tasks)
    return view


def hide_in_tasks(caller: Caller, user: str, tasks: list[api.TaskView]) -> None:
    """Remove the items from another user's tasks, and all details, which quote paths and exceptions."""
    if caller.owns(user):
        return
    for task in tasks:
        task.item = task.parameters = None
        task.detail = ""
        for attempt in task.attempts:
            attempt.detail = ""
