"""The names by which pickles stored with release 0.1.0 refer to a failed call. The code is in `calls`."""

from taskyard.client.calls.packing import CallFailed

__all__ = ["CallFailed"]
