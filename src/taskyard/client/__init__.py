"""Talk to a server, and start the local one when that is needed."""

from taskyard.client.client import Client, Job
from taskyard.model.errors import BadInput, NotFound, TaskyardError, Unavailable

__all__ = ["BadInput", "Client", "Job", "NotFound", "TaskyardError", "Unavailable"]
