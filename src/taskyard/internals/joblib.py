"""The private parts of joblib that a backend needs."""

from queue import Queue
from typing import Any

from joblib._parallel_backends import AutoBatchingMixin, ParallelBackendBase, SequentialBackend

__all__ = ["AutoBatchingMixin", "ParallelBackendBase", "SequentialBackend", "drop_unsent_batches"]


def drop_unsent_batches(parallel: Any) -> None:
    """Discard the batches that a `Parallel` has cut but not sent. It would mix their results into its next run."""
    with parallel._lock:
        parallel._ready_batches = Queue()
