"""What a job's attempts used, and its history, in each kind of store."""

from taskyard.model.messages.wire import Ended
from taskyard.model.records import Attempt, Changes, Charge
from taskyard.model.reporting.advice import JobUse
from taskyard.model.reporting.use import Use
from taskyard.model.states import Cause, State
from taskyard.store import pruning, saving
from taskyard.store.accounting import usage, use_histories
from taskyard.store.views.job_use import job_use
from tests.store.history import add_jobs

CHARGE = Charge("ann", "gpu", cpus=4000, mem_bytes=0, gpus=2000, time_limit_seconds=None)


def attempt(position, seconds, exit_code, **measured):
    end = Ended((1, position), Cause.EXITED, 100.0, 100.0 + seconds, exit_code, seconds=seconds, **measured)
    return Attempt(1, end.key, 1, "w", 4000, ("0", "1"), 100.0, end, CHARGE)


def test_means_are_weighted_by_time_and_leave_out_failures_and_what_was_not_measured(store):
    add_jobs(store, [1, 2], [State.SUCCEEDED] * 5)
    attempts = [
        attempt(0, 10, 0, cpu_seconds=30, peak_mem_bytes=5, gpu_percent=100, peak_gpu_mem_bytes=2**40),
        attempt(1, 30, 0, cpu_seconds=30, peak_mem_bytes=9, gpu_percent=0),
        attempt(2, 20, 0),
        attempt(3, 0, 0, cpu_seconds=1),
        attempt(4, 99, 1, cpu_seconds=900, peak_mem_bytes=900),
    ]
    saving.commit(store, saving.Batch(Changes(attempts=attempts)), 1000)
    with store.reading() as db:
        assert job_use(db, 1) == JobUse(Use(1.5, 9, 25, 2**40), 3, 20, 30, is_whole=True)
        assert job_use(db, 2) is None
        sums = usage.since(db, 0)["ann", "gpu"]
    assert (sums.gpu_asked, sums.gpu_used) == (80, 20)


def test_a_history_is_replaced_and_goes_with_its_job_for_good(store):
    def save_and_load(series):
        saving.commit(store, saving.Batch(use_histories={1: series}), 0)
        with store.reading() as db:
            return use_histories.load(db, [1, 2])

    add_jobs(store, [1], [State.SUCCEEDED])
    assert [save_and_load(b"\0first"), save_and_load(b"second")] == [{1: b"\0first"}, {1: b"second"}]
    pruning.mark(store, 10)
    while pruning.sweep(store):
        pass
    assert save_and_load(b"late") == {}
