"""How long runners live."""

import os

import taskyard
from taskyard.worker.agent.runner_pool import _IDLE_SECONDS
from tests.calls import work
from tests.calls.bench import result
from tests.rig import PATIENCE_SECONDS, is_alive, kill, until
from tests.worker.scenes import agent_behind

SOONER_THAN_ANY_IDLE_RUNNER = _IDLE_SECONDS - 5


def test_a_runner_is_kept_between_calls_and_replaced_if_it_dies_idle(own):
    pool = own.executor(1)
    (runner,) = {result(pool.submit(os.getpid)), *pool.map(lambda _: os.getpid(), range(20))}
    with agent_behind(own.rig):
        kill(runner)
        future = pool.submit(os.getpid)
        assert future.task  # it has been placed
    assert result(future) != runner


def test_an_idle_runner_ends_before_a_task_that_needs_its_memory_starts(bare):
    bare.rig.add_worker("w", "--cpus", 2, "--gpus", "none", "--mem", "500M")
    runner = result(bare.executor().submit(work.hold_memory, 300))
    assert is_alive(runner)
    job = bare.rig.submit(shell=f"test ! -e /proc/{runner}", mem="400M")
    assert job.wait(SOONER_THAN_ANY_IDLE_RUNNER) == "succeeded"


def test_the_runners_of_a_client_end_with_it(shared):
    (runner,) = shared.run("import os, taskyard; print(taskyard.Executor().submit(os.getpid).result())")
    until(lambda: not is_alive(int(runner)), seconds=SOONER_THAN_ANY_IDLE_RUNNER)


def test_idle_runners_do_not_pile_up(own):
    pool = own.executor()
    runners = [result(pool.options(env={"COLOUR": str(number)}).submit(os.getpid)) for number in range(7)]
    until(lambda: sum(map(is_alive, runners)) <= 4, seconds=SOONER_THAN_ANY_IDLE_RUNNER)
    assert is_alive(runners[-1])


def test_a_worker_that_exits_leaves_no_runner_and_none_of_their_files(bare):
    worker = bare.rig.add_worker("w", "--cpus", 2, "--gpus", "none")
    assert result(bare.executor().submit(len, bytes(2**20)))
    assert bare.worker_files("spool")
    assert bare.worker_files("blobs")
    worker.terminate()
    worker.wait(PATIENCE_SECONDS)
    assert bare.worker_files("spool") == bare.worker_files("blobs") == []
    assert [process.pid for process in bare.rig.processes()] == [bare.rig.server_pid]


def test_server_stop_leaves_no_idle_runner(rig, monkeypatch):
    monkeypatch.setenv("TASKYARD_HOME", rig.home.path)
    with taskyard.Executor(client=rig.start(max_memory_percent=100).client) as pool:
        assert is_alive(result(pool.submit(os.getpid)))
    rig.cli("server", "stop")
    assert rig.processes() == []
