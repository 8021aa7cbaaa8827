import asyncio
import itertools
import operator
import os
from concurrent.futures import CancelledError, wait

import pytest

import taskyard
from taskyard.client.calls.session import session_of
from taskyard.model.errors import BadInput
from tests.calls import work
from tests.calls.bench import failure, reasons, result
from tests.rig import PATIENCE_SECONDS, is_alive, until


def test_the_calls_of_an_executor_are_one_job_and_so_are_those_of_a_map(shared):
    with shared.executor(name="singles") as pool:
        futures = [pool.submit(pow, number, exp=2) for number in range(300)]
        products = pool.options(name="mapped").map(operator.mul, range(3000), itertools.repeat(3))
        assert list(products) == list(range(0, 9000, 3))
        assert [result(future) for future in futures] == [number**2 for number in range(300)]
    listed = [(job["name"], job["counts"]) for job in shared.rig.json("ls") if job["name"] in ("singles", "mapped")]
    assert sorted(listed) == [("mapped", {"succeeded": 3000}), ("singles", {"succeeded": 300})]


def test_a_map_of_nothing_yields_nothing(shared):
    assert list(shared.executor().map(abs, [])) == []


@pytest.mark.parametrize("buffersize", [1, 7])
def test_a_map_with_a_buffer_reads_an_endless_input_only_so_far_ahead(shared, buffersize):
    numbers = itertools.count()
    results = shared.executor().map(operator.neg, numbers, buffersize=buffersize)
    assert list(itertools.islice(results, 30)) == [-number for number in range(30)]
    results.close()
    assert next(numbers) <= 30 + buffersize


def test_a_map_that_times_out_cancels_what_has_not_started(shared):
    with shared.executor(1) as pool:
        results = pool.map(work.wait_for_go, range(5), timeout=0.01)
        (job,) = pool.jobs
        shared.started()
        with pytest.raises(TimeoutError):
            next(results)
        shared.go()
    assert shared.client.wait(job).counts == {"succeeded": 1, "cancelled": 4}


def test_a_map_that_is_given_up_cancels_what_has_not_started(shared):
    with shared.executor(1) as pool:
        results = pool.map(work.square_or_wait, range(500), itertools.repeat(1))
        (job,) = pool.jobs
        assert next(results) == 0
        shared.started()
        del results
        shared.go()
    assert shared.client.wait(job).counts == {"succeeded": 2, "cancelled": 498}
    assert shared.rig.lines("ran") == ["0", "1"]


@pytest.mark.parametrize(("buffersize", "cancelled"), [(None, 4), (3, 2)])
def test_a_map_that_is_closed_before_its_first_result_cancels_what_has_not_started(shared, buffersize, cancelled):
    with shared.executor(1) as pool:
        results = pool.map(work.wait_for_go, range(5), buffersize=buffersize)
        (job,) = pool.jobs
        shared.started()
        results.close()
        shared.go()
        assert list(results) == []
    assert shared.client.wait(job).counts == {"succeeded": 1, "cancelled": cancelled}


@pytest.mark.parametrize(("buffersize", "sent"), [(None, 5), (3, 3)])
def test_a_map_that_is_never_read_runs_the_calls_that_it_has_sent(shared, buffersize, sent):
    with shared.executor(1) as pool:
        pool.map(work.wait_for_go, range(5), buffersize=buffersize)
        (job,) = pool.jobs
        shared.go()
    assert shared.client.wait(job).counts == {"succeeded": sent}


def test_a_map_that_the_collector_closes_amid_a_submission_blocks_nothing(shared, monkeypatch):
    monkeypatch.setattr("taskyard.client.calls.mapping._GIVE_UP_SECONDS", 0.01)
    with shared.executor(1) as pool:
        results = pool.map(work.square_or_wait, range(5), itertools.repeat(1))
        (job,) = pool.jobs
        next(results)
        with session_of(shared.client).changed:
            results.close()
        until(lambda: "cancelled" in shared.client.wait(job, 0).counts)
        shared.go()


def test_max_workers_counts_all_the_jobs_of_an_executor(shared):
    pool = shared.executor(1)
    futures = [each.submit(work.overlap, 0.1) for each in (pool, pool.options(name="other")) for _ in range(3)]
    times = sorted([*pool.map(work.overlap, [0.1] * 3), *map(result, futures)])
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(times))


def test_options_hold_only_for_the_calls_that_go_through_them(shared):
    pool = shared.executor(env={"COLOUR": "red"})
    assert result(pool.options(cpus=2).submit(os.getenv, "TASKYARD_CPUS")) == "2"
    assert result(pool.options(cpus=2).submit(os.getenv, "COLOUR")) == "red"
    assert result(pool.submit(os.getenv, "TASKYARD_CPUS")) == "1"


@pytest.mark.parametrize(
    ("options", "named"), [({"cpu": 1}, "cpu"), ({"mem": "lots"}, "lots"), ({"max_workers": 0}, "0")]
)
def test_a_bad_option_is_refused_at_once(shared, options, named):
    with pytest.raises(BadInput, match=named):
        shared.executor(**options)


def test_a_job_that_the_server_refuses_fails_its_calls_with_the_reason(shared):
    error = failure(shared.executor(after=987654).submit(abs, 1))
    assert isinstance(error, taskyard.TaskyardError)
    assert "987654" in str(error)


def test_only_a_call_that_has_not_started_can_be_cancelled(shared):
    pool = shared.executor(1)
    running, waiting, last = pool.submit(work.wait_for_go, 1), pool.submit(work.square, 2), pool.submit(work.square, 3)
    until(running.running)
    assert not running.cancel()
    assert not waiting.running()
    assert waiting.cancel()
    assert wait([waiting], PATIENCE_SECONDS).done == {waiting}
    shared.go()
    assert (result(running), result(last), shared.rig.lines("ran")) == (1, 9, ["3"])


def test_cancel_tells_the_truth_however_it_races_with_the_start(shared):
    pool, kept = shared.executor(), []
    for number in range(120):
        future = pool.submit(work.square, number)
        wait([future], number % 12 * 0.0004)
        if not future.cancel():
            assert result(future) == number**2
            kept.append(str(number))
    pool.shutdown()
    assert shared.rig.lines("ran") == kept


def test_a_call_that_is_cancelled_from_outside_cancels_its_future(shared):
    future = shared.executor().submit(work.wait_for_go)
    (runner,) = shared.started()
    shared.rig.cli("cancel", shared.job_of(future))
    with pytest.raises(CancelledError):
        result(future)
    assert not is_alive(runner)


def test_shutdown_with_cancel_futures_spares_what_runs(shared):
    pool = shared.executor(1)
    running, *waiting = [pool.submit(work.wait_for_go, number) for number in range(20)]
    until(running.running)
    pool.shutdown(wait=False, cancel_futures=True)
    shared.go()
    pool.shutdown()
    assert running.result(0) == 0
    assert all(future.cancelled() for future in waiting)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_shutdown_with_cancel_futures_spares_the_calls_that_could_start_at_once(shared):
    pool = shared.executor(2)
    futures = [pool.submit(work.wait_for_go) for _ in range(20)]
    pool.shutdown(wait=False, cancel_futures=True)
    shared.go()
    pool.shutdown()
    assert [future.cancelled() for future in futures] == [False] * 2 + [True] * 18


def test_futures_can_be_awaited(shared):
    pool = shared.executor()

    async def both():
        in_executor = asyncio.get_running_loop().run_in_executor(pool, abs, -2)
        return await asyncio.gather(asyncio.wrap_future(pool.submit(abs, -1)), in_executor)

    assert asyncio.run(both()) == [1, 2]


def test_a_callback_may_submit_and_cancel(shared):
    pool, verdicts = shared.executor(), []
    first = pool.submit(work.wait_for_go)
    first.add_done_callback(lambda _: verdicts.append(pool.options(cpus=99).submit(abs, 1).cancel()))
    shared.go()
    assert until(lambda: verdicts) == [True]


def test_why_says_what_a_call_waits_for(shared):
    assert reasons(shared.executor(cpus=99).submit(abs, 1)) == ["too-big"]


def test_a_call_of_high_priority_goes_first(shared):
    pool = shared.executor(cpus=2)
    pool.submit(work.wait_for_go)
    shared.started()
    futures = [pool.options(priority=name).submit(work.square, n) for n, name in enumerate(("low", "high"))]
    assert [reasons(future) for future in futures] == [["busy"], ["busy"]]
    shared.go()
    wait(futures, PATIENCE_SECONDS)
    assert shared.rig.lines("ran") == ["1", "0"]


def test_calls_obey_the_cap_of_their_queue(own):
    own.client.config({"queues.small.max_cpus": 1})
    pool = own.executor(queue="small")
    pool.submit(work.wait_for_go)
    own.started()
    capped = pool.submit(abs, -1)
    assert reasons(capped) == ["quota"]
    assert result(own.executor().submit(abs, -2)) == 2
    assert not capped.done()


def test_a_wait_for_the_job_lasts_while_more_calls_may_come(shared):
    with shared.executor() as pool:
        future = pool.submit(abs, -1)
        result(future)
        job = shared.job_of(future)
        assert job.task(0).wait(0) == "succeeded"
        with pytest.raises(TimeoutError):
            job.wait(0.1)
    assert job.wait(PATIENCE_SECONDS) == "succeeded"


def test_what_calls_print_is_in_the_logs_of_each(shared):
    with shared.executor() as pool:
        futures = [pool.submit(work.say, number) for number in range(200)]
    job = shared.job_of(futures[0])
    assert job.logs().decode().splitlines() == [f"out {number}" for number in range(200)]
    assert (job.task(77).logs(), job.task(77).logs("stderr")) == (b"out 77\n", b"err 77\n")
