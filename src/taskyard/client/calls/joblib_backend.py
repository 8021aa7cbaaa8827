"""The joblib backend `taskyard`, with which scikit-learn's `n_jobs` runs on the cluster."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from taskyard.client.calls.executor import Executor, cluster_slots
from taskyard.client.calls.executor_state import CallStyle
from taskyard.client.client import Client
from taskyard.internals.joblib import AutoBatchingMixin, ParallelBackendBase, SequentialBackend, drop_unsent_batches
from taskyard.pickling import Purpose
from taskyard.pickling.memmaps import reduce_writable_memmap


class _JoblibExecutor(Executor):
    """Treats calls as joblib's default backend does.

    Each batch has its own copy of the script's globals, writable memory maps are shared, and runners are kept from one
    `Parallel` to the next.
    """

    _style = CallStyle(Purpose.COPY, reduce_writable_memmap, starts_afresh=False)


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's batches through an `Executor`.

    Other arguments of `joblib.parallel_config` are the options of an `Executor`.
    """

    supports_retrieve_callback = True
    supports_timeout = True
    default_n_jobs = -1

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        self._options: dict[str, Any] = {"name": "joblib"} | options
        self._executor: Executor | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Return how many batches to run at once. A negative `n_jobs` counts back from the cluster's size."""
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 has no meaning. Give -1 for the whole cluster.")
        if n_jobs and n_jobs > 0:
            return n_jobs
        slots = cluster_slots(self._options.get("client") or Client(), self._options.get("cpus"))
        # With 1, joblib would run everything in this process.
        return max(slots + 1 + (n_jobs or -1), 2)

    def configure(self, n_jobs: int | None = -1, parallel: Any = None, **ignored: object) -> int:
        """Create the executor for one `Parallel`, and return how many batches to run at once."""
        self.parallel, count = parallel, self.effective_n_jobs(n_jobs)
        self._executor = _JoblibExecutor(None if n_jobs in (None, -1) else count, **self._options)
        return count

    def submit(
        self, func: Callable[[], object], callback: Callable[[Future[object]], None] | None = None
    ) -> Future[object]:
        assert self._executor is not None
        future = self._executor.submit(func)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, out: Future[object]) -> object:
        return out.result()

    def get_nested_backend(self) -> tuple[object, None]:
        """Run a nested `Parallel` sequentially, since a call has only the CPUs that it asked for."""
        return SequentialBackend(nesting_level=(self.nesting_level or 0) + 1), None

    def terminate(self) -> None:
        """Shut the executor down without waiting, at the end of a `Parallel`."""
        if self._executor:
            self._executor.shutdown(wait=False)
        self._executor = None
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Cancel the batches that have not started. With `ensure_ready`, create a new executor."""
        if self._executor:
            self._executor.shutdown(wait=False, cancel_futures=True)
        drop_unsent_batches(self.parallel)
        if ensure_ready:
            self.configure(self.parallel.n_jobs, self.parallel)
