"""Done-callbacks, and what is left of an executor after them."""

import gc
import sys
import time
import weakref

import pytest

import taskyard
from tests.calls import work
from tests.calls.bench import result
from tests.rig import until


@pytest.mark.parametrize("same", [True, False], ids=["its own executor", "another"])
def test_a_callback_may_wait_for_a_call_and_shutdown_waits_for_the_callback(shared, same):
    pool, seen, begun = shared.executor(), [], []

    def callback(_):
        future = (pool if same else shared.executor()).submit(time.sleep, 0.2)
        future.add_done_callback(id)
        begun.append(True)
        seen.append(result(future))

    pool.submit(work.wait_for_go).add_done_callback(callback)
    shared.go()
    until(lambda: begun)
    pool.shutdown()
    assert seen == [None]


def test_a_callback_that_waits_for_its_own_executor_is_refused(shared):
    pool, errors = shared.executor(), []

    def callback(_):
        try:
            pool.shutdown()
        except RuntimeError as error:
            errors.append(str(error))

    pool.submit(work.wait_for_go).add_done_callback(callback)
    shared.go()
    assert "wait=False" in until(lambda: errors)[0]
    assert result(shared.executor().submit(abs, -1)) == 1


def test_each_callback_runs_once_even_after_one_that_exits(shared):
    seen = []
    with shared.executor() as pool:
        pool.submit(work.wait_for_go).add_done_callback(sys.exit)
        shared.go()
        for number in range(2000):
            pool.submit(abs, number).add_done_callback(lambda future: seen.append(future.result()))
    assert sorted(seen) == list(range(2000))


@pytest.mark.parametrize("calls", [0, 1])
def test_an_executor_that_was_shut_down_without_waiting_is_freed(shared, calls):
    executor = taskyard.Executor(client=shared.client)
    for _ in range(calls):
        executor.submit(work.wait_for_go).add_done_callback(id)
    pool = weakref.ref(executor._state())
    executor.shutdown(wait=False)
    del executor
    shared.go()
    until(lambda: gc.collect() >= 0 and pool() is None, "the pool to be freed")
