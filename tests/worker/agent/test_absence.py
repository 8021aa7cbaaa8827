"""A worker that falls silent, and one whose server goes away or is replaced."""

import os
import random
import shutil
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import taskyard
from tests.rig import kill, until
from tests.worker.scenes import UNTIL_GO, WITH_DAEMON, attempts, output_of, pids_of, survivors


def test_a_silent_workers_task_runs_elsewhere_only_under_always_and_the_old_copy_is_killed_on_its_return(server):
    worker = server.add_worker("w", "--cpus", 3)
    script = f"[ $TASKYARD_ATTEMPT = 2 ] || {{ {WITH_DAEMON}; }}"
    always = server.submit(shell=script, rerun="always")
    pids = pids_of(server)
    others = [server.submit(shell=UNTIL_GO, rerun=rerun) for rerun in ("never", "if-dead")]
    for job in others:
        server.wait_for(job, "running")
    os.kill(agent := server.agent_pid(worker.pid), signal.SIGSTOP)
    server.client.config(lost_after="500ms")
    assert [job.wait() for job in others] == ["lost", "lost"]
    server.client.config(lost_after=None)
    server.add_worker("spare")
    assert always.wait() == "succeeded"
    assert survivors(pids) == pids

    (server.dir / "go").touch()
    os.kill(agent, signal.SIGCONT)
    until(lambda: not survivors(pids), "the old copy to be killed")
    for job in others:
        server.wait_for(job, "succeeded")
        assert len(attempts(job)) == 1
    assert always.state == "succeeded"


def test_a_worker_that_leaves_while_the_server_is_down_brings_its_result_when_it_returns(server):
    worker = server.add_worker("w")
    job = server.submit(shell=f"echo $$ >> pids; {UNTIL_GO}; echo result")
    pids_of(server)
    kill(server.server_pid)
    worker.send_signal(signal.SIGUSR1)
    (server.dir / "go").touch()
    assert worker.wait() == 0
    server.start(worker=False)
    server.add_worker("w")
    assert (job.wait(), job.logs(), len(attempts(job))) == ("succeeded", b"result\n", 1)


def test_results_for_an_old_store_never_reach_the_jobs_of_a_new_one(yard):
    yard.submit(shell=f"echo old; {WITH_DAEMON}")
    pids = pids_of(yard)
    kill(yard.server_pid)
    shutil.rmtree(yard.home.store)
    yard.start(worker=False, max_memory_percent=100)
    assert output_of(yard, ["echo", "new"]) == b"new\n"
    assert survivors(pids) == []


def test_after_an_upgrade_a_worker_finishes_its_task_and_comes_back_as_the_new_release(rig):
    release = shutil.copytree(Path(taskyard.__file__).parent, rig.dir / "site" / "taskyard")
    rig.env["PYTHONPATH"] = str(release.parent)
    rig.start(worker=False, max_memory_percent=100)
    worker = rig.add_worker("w")
    job = rig.submit(shell=f"echo $$ >> pids; {UNTIL_GO}; echo result", rerun="never")
    pids_of(rig)
    with open(release / "model" / "protocol.py", "a") as source:
        source.write("PROTOCOL += 1\n")
    rig.cli("server", "restart")
    (rig.dir / "go").touch()
    rig.cli("wait", job)
    assert rig.cli("logs", job).stdout == "result\n"
    until(lambda: [(each["pid"], each["state"]) for each in rig.json("workers")] == [(worker.pid, "ready")])


@pytest.mark.slow
def test_no_task_runs_twice_or_loses_output_while_keepers_and_agents_are_killed_at_random(yard):
    supervisor, chance = psutil.Process(yard.worker().pid), random.Random(0)
    job = yard.submit(shell="echo {} >> began; echo {}", array="1-2000", rerun="never")
    for progress in range(100, 1600, 150):
        until(lambda progress=progress: len(yard.lines("began")) >= progress or job.state == "lost")
        with suppress(psutil.NoSuchProcess, IndexError):
            chance.choice(supervisor.children()).kill()
    job.wait()
    states = {task.index: task.state for task in job.show(tasks=None).tasks}
    succeeded = {index for index, state in states.items() if state == "succeeded"}
    began = Counter(map(int, yard.lines("began")))
    assert set(began.values()) == {1}
    assert succeeded <= began.keys() & set(map(int, job.logs().split()))
    assert set(states.values()) == {"succeeded", "lost"}
    assert len(succeeded) >= 2000 - 10 * 2  # each kill costs at most what was running
