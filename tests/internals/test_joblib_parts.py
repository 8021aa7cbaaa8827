"""A failure here means that joblib has changed a private part on which `taskyard/internals` relies."""

import joblib

from taskyard.client.calls.joblib_backend import Backend
from taskyard.internals.joblib import ParallelBackendBase, drop_unsent_batches


def test_the_backend_has_every_method_that_joblib_requires():
    assert issubclass(Backend, joblib.parallel.ParallelBackendBase) and not Backend.__abstractmethods__
    assert hasattr(ParallelBackendBase, "submit") or hasattr(ParallelBackendBase, "apply_async")
    assert Backend(nesting_level=0).compute_batch_size.__qualname__.startswith("AutoBatchingMixin")


def test_parallel_keeps_its_unsent_batches_in_one_queue():
    parallel = joblib.Parallel(n_jobs=2, backend="threading")
    assert parallel(joblib.delayed(abs)(-number) for number in range(3)) == [0, 1, 2]
    parallel._ready_batches.put("a batch")
    drop_unsent_batches(parallel)
    assert parallel._ready_batches.empty()
