"""Talk to a server, and start the local one when that is needed."""

from taskyard.client.client import Client, Job
from taskyard.client.job_filter import JobFilter
from taskyard.model.errors import BadInput, Forbidden, NotFound, TaskyardError, Unauthorized, Unavailable

__all__ = [
    "BadInput",
    "Client",
    "Forbidden",
    "Job",
    "JobFilter",
    "NotFound",
    "TaskyardError",
    "Unauthorized",
    "Unavailable",
]
