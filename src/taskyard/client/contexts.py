"""The names by which pickles stored with release 0.1.0 refer to contexts. The code is in `calls`."""

from taskyard.client.calls.contexts import Context, context
from taskyard.client.calls.packing import ReplicaOptions as _Size

__all__ = ["Context", "_Size", "context"]
