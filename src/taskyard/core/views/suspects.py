"""Tell which job one of the core's objects belongs to, so that a traceback can name the suspects for a bug."""

from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.workers import Allocation, Assignment
from taskyard.core.views.jobs import JobInfo
from taskyard.core.views.workers import AttemptInfo
from taskyard.model.records import AllocationRecord, Attempt, JobChange, JobRecord, Outcome


def job_of(value: object) -> int | None:
    """Return the id of the job that a local variable in a traceback belongs to, or None if it belongs to none."""
    match value:
        case Job() | JobChange() | JobInfo():
            return value.id
        case TaskGroup() | Allocation():
            return value.job.id
        case Assignment():
            return value.allocation.job.id
        case JobRecord():
            return value.config.id
        case Attempt() | AttemptInfo() | Outcome() | AllocationRecord():
            return value.job
    return None
