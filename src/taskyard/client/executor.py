"""The names by which pickles stored with release 0.1.0 refer to the executor. The code is in `calls`."""

from taskyard.client.calls.executor import Executor

__all__ = ["Executor"]
