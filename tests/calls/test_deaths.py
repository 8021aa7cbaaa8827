"""Calls amid the death of the server, of a part of the worker, or of their client."""

import itertools
import os
import signal
from collections import Counter

import psutil
import pytest

from taskyard.client.calls.packing import CallFailed
from tests.calls import work
from tests.calls.bench import failure, result
from tests.rig import PATIENCE_SECONDS, is_alive, kill, until


def _runs(bench):
    return Counter(map(int, bench.rig.lines("ran")))


@pytest.mark.slow
def test_a_map_of_100_000_calls_survives_five_kills_of_the_server(own):
    results, arrived = own.executor().map(work.square, range(100_000), timeout=150), []
    for count in (1, 10_000, 20_000, 20_000, 20_000):
        arrived += itertools.islice(results, count)
        kill(own.rig.server_pid)
        own.rig.start(worker=False)
    assert [*arrived, *results] == [number**2 for number in range(100_000)]
    assert _runs(own) == Counter(range(100_000))


def test_calls_that_are_made_or_that_end_while_the_server_is_dead_resolve(own):
    pool = own.executor()
    running = pool.submit(work.wait_for_go, b"x" * 2**20)
    own.started()
    kill(own.rig.server_pid)
    own.go()
    later = pool.submit(len, b"y" * 2**20)
    own.rig.start(worker=False)
    assert (result(running), result(later), len(own.started())) == (b"x" * 2**20, 2**20, 1)


def test_a_stopped_worker_gives_back_all_but_the_running_call(own):
    pool = own.executor(1)
    futures = [pool.submit(work.square_or_wait, number, 500) for number in range(1000)]
    own.started()
    os.kill(supervisor := own.rig.worker().pid, signal.SIGTERM)
    until(lambda: not is_alive(supervisor))
    own.go()
    own.rig.add_worker("next", "--cpus", 2, "--gpus", "none")
    assert [result(future) for future in futures] == [number**2 for number in range(1000)]
    assert _runs(own) == Counter([*range(1000), 500])


def _victim(bench, part, runner):
    if part == "agent":
        return bench.rig.agent_pid(bench.rig.worker().pid)
    return psutil.Process(runner).ppid() if part == "keeper" else runner


@pytest.mark.parametrize("part", ["agent", "keeper", "runner"])
def test_only_the_running_call_suffers_when_part_of_the_worker_dies(own, part):
    pool, special = own.executor(1), 1000
    futures = [pool.submit(work.square_or_wait, number, special) for number in range(2000)]
    (runner,) = own.started()
    kill(_victim(own, part, runner))
    until(lambda: not is_alive(runner))
    own.go()
    failed = [number for number, future in enumerate(futures) if failure(future)]
    assert failed == ([special] if part == "runner" else [])
    assert _runs(own) == Counter([*range(2000), *([] if failed else [special])])


@pytest.mark.slow
@pytest.mark.parametrize("part", ["agent", "keeper", "runner"])
def test_each_death_amid_batches_of_tiny_calls_costs_at_most_one_call(own, part):
    pool, futures, kills = own.executor(1), [], 3
    for _ in range(kills):
        runner = result(pool.submit(os.getpid))
        victim, first = _victim(own, part, runner), len(futures)
        futures += [pool.submit(work.square, number) for number in range(first, first + 8000)]
        result(futures[first + 1000])
        kill(victim)
        until(lambda runner=runner: not is_alive(runner))  # or, if all had ended, it could take the next round's call
        errors = [error for error in map(failure, futures) if error]
    runs = _runs(own)
    assert all(isinstance(error, CallFailed) for error in errors)
    assert len(errors) + runs.total() - len(runs) <= kills
    assert all(runs[n] and future.result() == n**2 for n, future in enumerate(futures) if not future.exception())


@pytest.mark.slow
def test_the_calls_of_a_killed_client_are_cancelled_though_its_forked_child_lives(own):
    program = own.start("""
        import os, time, taskyard
        def hang():
            with open("pids", "a") as file: print(os.getpid(), file=file)
            time.sleep(999)
        pool = taskyard.Executor()
        futures = [pool.submit(hang) for _ in range(10)]
        print(*pool.jobs)
        os.fork()
        time.sleep(999)
    """)
    job, runners = int(program.stdout.readline()), own.started(2)
    until(psutil.Process(program.pid).children)
    kill(program.pid)
    assert own.client.wait(job, PATIENCE_SECONDS).counts == {"cancelled": 10}
    assert not any(map(is_alive, runners))
    until(lambda: own.stored() == (0, 0, 0), "their values to be freed")  # files go only after the commit


def test_a_forked_child_that_submits_and_exits_leaves_the_parents_calls_alone(shared):
    assert shared.run("""
        import os, sys, time, taskyard
        def wait_for_go():
            while not os.path.exists("go"): time.sleep(0.01)
            return "parent"
        with taskyard.Executor() as pool:
            running = pool.submit(wait_for_go)
            while not running.running(): time.sleep(0.01)
            if not os.fork():
                print(pool.submit(str, "child").result())
                sys.exit()
            print(os.wait()[1])
            open("go", "w").close()
            print(running.result(), pool.submit(str, "still").result())
    """) == ["child", "0", "parent still"]


def test_a_program_waits_for_its_calls_before_it_exits(shared):
    shared.run("import os, taskyard; taskyard.Executor().submit(os.mkdir, 'made')")
    assert (shared.dir / "made").exists()
