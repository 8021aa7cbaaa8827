"""Taskyard queues commands and Python calls, and runs them on the machines that you have."""

from importlib import import_module
from typing import TYPE_CHECKING

from taskyard.hooks import joblib_hook

__version__ = "0.2.0"
__all__ = [
    "BadInput",
    "CallFailed",
    "Client",
    "Executor",
    "Forbidden",
    "Job",
    "JobFilter",
    "NotFound",
    "TaskyardError",
    "Unauthorized",
    "Unavailable",
    "context",
]
_MODULES = {
    "CallFailed": "client.calls.packing",
    "Executor": "client.calls.executor",
    "context": "client.calls.contexts",
}

if TYPE_CHECKING:
    from taskyard.client import (
        BadInput,
        Client,
        Forbidden,
        Job,
        JobFilter,
        NotFound,
        TaskyardError,
        Unauthorized,
        Unavailable,
    )
    from taskyard.client.calls.contexts import context
    from taskyard.client.calls.executor import Executor
    from taskyard.client.calls.packing import CallFailed
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, so that the worker's small processes do not carry the client.
        if name not in __all__:
            raise AttributeError(f"module 'taskyard' has no attribute {name!r}")
        return getattr(import_module(f"taskyard.{_MODULES.get(name, 'client')}"), name)


joblib_hook.install()
