"""The old home of a constant that a test still imports."""

from taskyard.worker.agent.runner_pool import _IDLE_SECONDS

__all__ = ["_IDLE_SECONDS"]
