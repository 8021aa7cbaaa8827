"""A future as an argument of another call."""

import copy
import gc
import os
import pickle
import sqlite3
from concurrent.futures import CancelledError, wait
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

import taskyard
from taskyard.model.blob_names import is_segment
from tests.calls import work
from tests.calls.bench import failure, reasons, result
from tests.calls.graph_work import LARGE, add, made_and_read_where, made_where, make, noted, same, spoil, total_length
from tests.rig import kill, until


def large_files(bench):
    """Return the stored values of `make`. The variables of this process's modules are a blob too, of another size."""
    sizes = {}
    for path in Path(bench.rig.home.path).glob("store/blobs/*"):
        with suppress(FileNotFoundError):
            sizes[path] = path.stat().st_size
    return [path for path, size in sizes.items() if size >= LARGE and is_segment(path.name)]


def graph_rows(bench):
    copy = bench.dir / os.urandom(4).hex()
    bench.client.backup(copy)
    with closing(sqlite3.connect(copy)) as db:
        tables = "call_links", "passed_values", "blob_holders"
        return [db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables]


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize("size", [3, 20_000, LARGE])
def test_a_future_stands_for_its_result_wherever_it_is(shared, size, is_done):
    pool = shared.executor()
    value = b"x" * size
    first = pool.submit(work.wait_for_go, value)
    if is_done:
        shared.go()
        wait([first])
    later = [
        pool.submit(same, first),
        pool.submit(same, value=first),
        pool.submit(same, [1, {"key": (first, first)}]),
        pool.submit(partial(same, first)),
        pool.options(time="1h").submit(same, first),
        shared.executor().submit(same, first),
    ]
    mapped = pool.map(same, [1, first, 2])
    shared.go()
    assert [result(each) for each in later] == [value, value, [1, {"key": (value, value)}], value, value, value]
    assert list(mapped) == [1, value, 2]


def test_each_call_gets_a_private_copy_of_the_value_as_it_was_returned(shared):
    pool = shared.executor(1)
    first = pool.submit(list, range(5))
    result(first).append(5)
    assert [result(pool.submit(spoil, first)) for _ in range(3)] == [5, 5, 5]


def test_a_tree_is_summed_and_leaves_nothing_in_the_store(own):
    with own.executor() as pool:
        pools = [pool, pool.options(priority=1)]
        level = [pool.submit(add, number) for number in range(512)]
        while len(level) > 1:
            level = [pools[at % 3 == 0].submit(add, *level[at : at + 2]) for at in range(0, len(level), 2)]
    assert result(level[0]) == sum(range(512))
    until(lambda: graph_rows(own) == [0, 0, 0])


def test_a_waiting_call_takes_no_slot_and_why_names_what_it_waits_for(shared):
    pool = shared.executor(2)
    first = pool.submit(work.wait_for_go, 1)
    second = pool.submit(add, first, 1)
    assert result(pool.submit(add, 2, 2)) == 4
    (reason,) = second.why().reasons
    assert (reason.code, reason.message) == (
        "dependency",
        f"waiting for the result of call {first.task}, which is an argument",
    )
    shared.client.hold(second.task)
    shared.go()
    until(lambda: reasons(second) == ["held"])
    shared.client.release(second.task)
    assert result(second) == 2


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize("place", ["here", "x" * 200_000], ids=["small", "large"])
def test_a_failure_reaches_all_that_follow_and_none_of_them_runs(shared, is_done, place):
    pool = shared.executor()
    gate = pool.submit(work.wait_for_go, 7)
    chain = [pool.submit(work.fail, work.TwoArguments, gate, place)]
    if is_done:
        shared.go()
        wait(chain)
    for step in range(30):
        chain.append(pool.submit(noted, step, [chain[-1]], gate))
    shared.go()
    error = failure(chain[-1])
    assert (type(error), error.code, str(error)) == (work.TwoArguments, 7, f"code 7 at {place}")
    assert "in fail" in str(error.__cause__)
    assert not shared.rig.lines("ran")


def test_a_call_waits_through_the_retries_of_its_argument(shared):
    pool = shared.executor(retries=1)
    assert result(pool.submit(same, pool.submit(work.fail_at_first))) == "2"


def test_a_crash_is_named_by_the_calls_that_needed_the_result(shared):
    pool = shared.executor()
    first = pool.submit(os._exit, 3)
    error = failure(pool.submit(same, pool.submit(same, first)))
    assert isinstance(error, taskyard.CallFailed)
    assert f"it needs call {first.task} (failed): it ended its Python process with status 3" in str(error)


def test_show_says_why_a_call_did_not_run(shared):
    pool = shared.executor()
    first = pool.submit(int, "x")
    second = pool.submit(same, first)
    assert isinstance(failure(second), ValueError)
    pool.shutdown()
    cause = f"{second.task} did not run, because it needs call {first.task} (failed): ValueError: invalid literal"
    assert cause in shared.rig.cli("show", second.task).stdout


def test_cancelling_reaches_the_calls_that_follow_but_not_those_before(shared):
    pool = shared.executor()
    first = pool.submit(work.wait_for_go, 1)
    second = pool.submit(add, first)
    third, other = pool.submit(add, second), pool.submit(add, first, 1)
    assert third.task and second.cancel()
    late = pool.submit(add, second)
    for each in (third, late):
        with pytest.raises(CancelledError):
            result(each)
    shared.go()
    assert result(other) == 2


def test_a_future_that_cannot_be_passed_gets_a_clear_error(shared, yard):
    pool = shared.executor()
    unsendable = pool.submit(same, (each for each in ()))
    assert failure(pool.submit(same, unsendable)) is unsendable.exception()
    first = pool.submit(add, 1)
    with taskyard.Executor(client=yard.client) as elsewhere:
        assert "another server" in str(failure(elsewhere.submit(same, first)))
    for copier in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="Pass it to a call"):
            copier(first)


def test_a_call_fails_if_the_job_of_its_argument_is_refused(shared):
    pool = shared.executor()
    refused = pool.options(queue="missing").submit(add, 1)
    assert "missing" in str(failure(pool.submit(same, refused)))


@pytest.mark.parametrize("is_done", [False, True])
def test_one_call_takes_more_small_results_than_fit_in_a_message(shared, is_done):
    pool = shared.executor()
    gate = pool.submit(work.wait_for_go, 1800)
    parts = [pool.submit(make, gate) for _ in range(5000)]
    if is_done:
        shared.go()
        wait(parts)
    total = pool.submit(total_length, parts)
    assert total.task
    shared.go()
    assert result(total) == 1800 * 5000


def test_a_large_value_stays_out_of_the_client_and_is_there_after_shutdown(own):
    peak, length = own.run(
        """
        import resource, taskyard

        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

        with taskyard.Executor() as pool:
            pool.submit(int).result()
            before = peak()
            made = [pool.submit(bytes, 30 * 2**20) for _ in range(2)]
            copies = [pool.submit(bytearray, each) for each in made]
            assert [pool.submit(len, each).result() for each in copies] == [30 * 2**20] * 2
        print(peak() - before)
        with taskyard.Executor() as pool:
            assert pool.submit(len, made[0]).result() == 30 * 2**20
        print(len(copies[1].result()))
        """
    )
    assert int(peak) < 15 and int(length) == 30 * 2**20
    until(lambda: not large_files(own))


def test_a_value_is_freed_when_no_future_or_waiting_call_needs_it(own):
    pool = own.executor()
    first, gate = pool.submit(make), pool.submit(work.wait_for_go, b"")
    kept, fetched = pool.submit(make, fill=b"k"), pool.submit(make, fill=b"f")
    wait([first, kept, fetched])
    last = pool.submit(total_length, [first, gate])
    dropped = pool.submit(make, fill=b"d")
    wait([dropped])
    assert last.task
    del first, dropped
    gc.collect()
    until(lambda: len(large_files(own)) == 3)
    own.go()
    assert result(last) == LARGE
    until(lambda: len(large_files(own)) == 2)
    assert result(fetched) == b"f" * LARGE
    pool.shutdown()
    until(lambda: len(large_files(own)) == 1)
    assert result(own.executor().submit(len, fetched)) == LARGE
    assert result(kept) == b"k" * LARGE
    until(lambda: not large_files(own))


@pytest.mark.slow
def test_the_values_of_a_client_that_is_killed_are_freed(own):
    program = own.start(
        f"""
        import time, taskyard
        with taskyard.Executor() as pool:
            future = pool.submit(bytes, {LARGE})
        print("done")
        time.sleep(600)
        """
    )
    assert program.stdout.readline() == "done\n" and large_files(own)
    program.kill()
    until(lambda: not large_files(own))


def test_a_value_that_was_pruned_gives_a_clear_error(own):
    with own.executor() as pool:
        first = pool.submit(make)
        job = first.task.partition(".")[0]
    until(lambda: own.client.prune_jobs(job).jobs)
    assert "no longer kept" in str(failure(own.executor().submit(len, first)))
    with pytest.raises(taskyard.CallFailed, match="pruned"):
        result(first)
    assert isinstance(first.exception(), taskyard.CallFailed)


def test_a_result_may_be_of_a_class_that_the_next_runner_has_not_met(shared):
    assert shared.run(
        """
        import dataclasses, taskyard

        @dataclasses.dataclass
        class Point:
            x: int

        def double(number):
            return 2 * number

        def make():
            return Point(4), double

        with taskyard.Executor(max_tasks_per_child=1) as pool:
            print(pool.submit(lambda pair: pair[1](pair[0].x), pool.submit(make)).result())
        """
    ) == ["8"]


def test_waiting_calls_and_their_values_survive_a_kill_of_the_server(own):
    pool = own.executor()
    small, large, gate = pool.submit(make, 3), pool.submit(make), pool.submit(work.wait_for_go, b"go")
    last = pool.submit(total_length, [small, large, pool.submit(same, gate)])
    wait([small, large])
    assert last.task and own.started()
    kill(own.rig.server_pid)
    own.rig.start()
    own.go()
    assert result(last) == 3 + LARGE + 2 and len(result(large)) == LARGE


def test_a_call_prefers_the_worker_that_made_its_large_argument(bare):
    for name in ("a", "b", "c"):
        bare.rig.add_worker(name, "--cpus", "1", "--host", name)
    pool = bare.executor()
    for name in "cbacb":
        made = pool.options(on=name).submit(made_where)
        assert result(pool.submit(made_and_read_where, made)) == (name, name)
    blocker = pool.options(on="b").submit(work.wait_for_go)
    bare.started()
    assert result(pool.submit(made_and_read_where, made)) in [("b", "a"), ("b", "c")]
    assert not blocker.done()


def test_prune_counts_the_results_that_are_kept_for_futures(own):
    with own.executor() as pool:
        future = pool.submit(make, LARGE)
        wait([future])
    until(lambda: own.client.prune_jobs(older_than="0s", dry_run=True).jobs, "the job to close")
    assert large_files(own)
    assert own.client.prune_jobs(older_than="0s").freed_bytes >= LARGE
