"""The joblib backend `taskyard`, with which scikit-learn's `n_jobs` runs on the cluster."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import Queue
from typing import Any

from joblib._parallel_backends import AutoBatchingMixin, ParallelBackendBase, SequentialBackend

from taskyard.client.client import Client
from taskyard.client.executor import Executor


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Other arguments of `joblib.parallel_config` are the options of an `Executor`."""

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
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 has no meaning. Give -1 for the whole cluster.")
        if n_jobs and n_jobs > 0:
            return n_jobs
        cpus = sum(worker.cpus for worker in (self._options.get("client") or Client()).workers())
        # With 1, joblib would run everything in this process.
        return max(int(cpus / (self._options.get("cpus") or 1)) + 1 + (n_jobs or -1), 2)

    def configure(self, n_jobs: int | None = -1, parallel: Any = None, **ignored: object) -> int:
        self.parallel, count = parallel, self.effective_n_jobs(n_jobs)
        self._executor = Executor(None if n_jobs in (None, -1) else count, **self._options)
        return count

    def submit(
        self, func: Callable[[], object], callback: Callable[[Future[object]], None] | None = None
    ) -> Future[object]:
        assert self._executor is not None
        future = self._executor.submit(func)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[object]) -> object:
        return out.result()

    def get_nested_backend(self) -> tuple[object, None]:
        """A call has the CPUs that it asked for, and no more."""
        return SequentialBackend(nesting_level=(self.nesting_level or 0) + 1), None

    def terminate(self) -> None:
        if self._executor:
            self._executor.shutdown(wait=False)
        self._executor = None
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._executor:
            self._executor.shutdown(wait=False, cancel_futures=True)
        # joblib keeps the batches that it had cut but not sent, and would mix their results into its next run.
        with self.parallel._lock:
            self.parallel._ready_batches = Queue()
        if ensure_ready:
            self.configure(self.parallel.n_jobs, self.parallel)
