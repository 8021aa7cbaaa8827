"""Taskyard queues commands and runs them on the machines that you have."""

from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["BadInput", "Client", "Job", "NotFound", "TaskyardError", "Unavailable"]

if TYPE_CHECKING:
    from taskyard.client import BadInput, Client, Job, NotFound, TaskyardError, Unavailable
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, so that the worker's small processes do not carry the client.
        if name not in __all__:
            raise AttributeError(f"module 'taskyard' has no attribute {name!r}")
        from taskyard import client

        return getattr(client, name)
