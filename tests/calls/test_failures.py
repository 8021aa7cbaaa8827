import sys
import threading
import traceback
from concurrent.futures import wait

import pytest

import taskyard
from taskyard.client.calls.packing import CallFailed
from tests.calls import work
from tests.calls.bench import failure, result
from tests.rig import PATIENCE_SECONDS, is_alive, until

CALLS, SPECIAL = 1500, 1000  # late enough that batches have grown


def test_an_exception_with_its_own_constructor_keeps_type_message_and_traceback(shared):
    future = shared.executor().submit(work.fail, work.TwoArguments, 7, "home")
    error = failure(future)
    assert (type(error), str(error), error.code) == (work.TwoArguments, "code 7 at home", 7)
    assert "raise kind(*arguments)" in str(error.__cause__)
    assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"
    assert b"TwoArguments: code 7 at home" in shared.client.job(future.task).logs("stderr")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        ((threading.Lock,), TypeError, "cannot pickle '_thread.lock'"),
        ((work.fail_holding_a_lock,), ValueError, "held"),
        ((sys.exit, 3), SystemExit, "3"),
        ((work.fail, ValueError, "long " * 100_000), ValueError, "long " * 100_000),
    ],
    ids=["unpicklable result", "unpicklable exception", "sys.exit", "large exception"],
)
def test_only_that_call_fails_and_with_its_own_error(shared, call, kind, message):
    pool = shared.executor()
    before, failed, after = pool.submit(abs, -1), pool.submit(*call), pool.submit(abs, -2)
    error = failure(failed)
    assert type(error) is kind
    assert message in str(error)
    assert kind.__name__ in str(error.__cause__)
    assert (result(before), result(after)) == (1, 2)


def test_an_argument_that_cannot_be_pickled_fails_its_future(shared):
    assert "cannot pickle" in str(failure(shared.executor().submit(abs, threading.Lock())))


def test_a_map_raises_an_exception_that_counts_as_false(shared):
    with pytest.raises(work.Falsy):
        list(shared.executor().map(work.fail, [work.Falsy]))


def _assert_that_the_rest_ran_once(bench, futures):
    rest = [number for number in range(CALLS) if number != SPECIAL]
    assert [result(futures[number]) for number in rest] == [number**2 for number in rest]
    assert sorted(map(int, bench.rig.lines("ran"))) == list(range(CALLS))


@pytest.mark.parametrize(
    ("how", "said"), [(0, "status 0"), (75, "status 75"), ("segfault", "signal 11"), ("kill", "signal 9")]
)
def test_a_call_that_ends_its_process_fails_alone(shared, how, said):
    pool = shared.executor()
    futures = [pool.submit(work.square_or_end, number, SPECIAL, how) for number in range(CALLS)]
    error = failure(futures[SPECIAL])
    assert isinstance(error, CallFailed)
    assert said in str(error)
    _assert_that_the_rest_ran_once(shared, futures)


def test_an_endless_call_holds_up_none_of_its_batch_and_can_be_stopped(shared):
    pool = shared.executor()
    futures = [pool.submit(work.square_or_end, number, SPECIAL, "spin") for number in range(CALLS)]
    (runner,) = shared.started()
    _assert_that_the_rest_ran_once(shared, futures)
    assert futures[SPECIAL].cancel(force=True)
    until(lambda: not is_alive(runner))


def test_a_time_limit_holds_for_each_call(shared):
    pool = shared.executor(1, time="1s")
    endless = pool.submit(work.wait_for_go)
    brief = [pool.submit(work.overlap, 0.1) for _ in range(12)]
    assert "time limit of 1s" in str(failure(endless))
    assert shared.client.job(endless.task).state == "timed-out"
    assert [failure(future) for future in brief] == [None] * 12


def test_a_call_past_its_memory_limit_fails_alone(shared):
    pool = shared.executor(1, mem="100M")
    greedy, modest = pool.submit(work.hold_memory, 200, wait=True), pool.submit(abs, -1)
    assert "--mem limit" in str(failure(greedy))
    assert result(modest) == 1


def test_a_call_is_tried_again_as_often_as_retries_says(shared):
    pool = shared.executor(retries=1)
    second_time, never = pool.submit(work.fail_at_first), pool.submit(work.fail, KeyError, "k")
    assert (result(second_time), type(failure(never))) == ("2", KeyError)
    assert len(shared.client.job(never.task).show().tasks[0].attempts) == 2


def test_an_unflushed_line_reaches_the_logs_while_the_call_hangs_and_stays(shared):
    future = shared.executor().submit(work.say_and_wait)
    task = shared.client.job(future.task)
    until(lambda: task.logs() == b"so far so good\n")
    assert future.cancel(force=True)
    assert (task.wait(PATIENCE_SECONDS), task.logs()) == ("cancelled", b"so far so good\n")


def test_calls_fail_with_the_reason_where_their_runner_cannot_start(shared):
    pool = shared.executor(env={"PYTHONHASHSEED": "nonsense"})
    futures = [pool.submit(abs, number) for number in range(3)]
    assert not wait(futures, PATIENCE_SECONDS).not_done
    assert all("Python did not start on worker w" in str(future.exception()) for future in futures)


def test_a_call_that_cannot_be_pickled_has_a_future_like_any_other(shared):
    future = shared.executor().submit(abs, threading.Lock())
    assert (type(failure(future)), future.cancel(force=True), future.running()) == (TypeError, False, False)
    with pytest.raises(taskyard.NotFound, match="never became a task"):
        future.why()


def test_a_result_that_exits_as_it_is_unpickled_fails_only_its_call(shared):
    class Exits:
        def __reduce__(self):
            return sys.exit, (3,)

    pool = shared.executor()
    assert (type(failure(pool.submit(Exits))), result(pool.submit(abs, -1))) == (SystemExit, 1)


def test_a_result_too_large_for_the_client_fails_only_its_call(shared):
    printed = shared.run("""
        import psutil, resource, taskyard
        pool = taskyard.Executor()
        pool.submit(bytes, 100_000).result()
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 20 * 2**20, -1))
        print(pool.submit(bytes, 150 * 2**20).exception(), pool.submit(abs, -1).result())
    """)
    assert printed[0].endswith("its result does not fit in this process's memory 1")


def test_detached_calls_that_are_refused_do_not_vanish_in_silence(shared):
    printed = shared.run("""
        import sys, taskyard
        sys.stderr = sys.stdout
        pool = taskyard.Executor(detach=True, queue="typo")
        pool.submit(abs, 1)
        try:
            pool.jobs
        except taskyard.TaskyardError as error:
            print(error)
    """)
    assert "no queue named 'typo'" in printed[0]
    assert printed[-1] == f"taskyard: some detached calls were not submitted: {printed[0]}"


def test_a_refused_retry_does_not_end_a_job_again(shared):
    with taskyard.Executor(client=shared.client) as pool:
        job = shared.job_of(pool.submit(work.fail, KeyError, "k"))
    with pytest.raises(taskyard.TaskyardError, match="arguments are not kept"):
        job.retry()
    shared.client.submit(["true"]).wait()
    assert shared.rig.logs().count(f"job {job.id} ended") == 1
