"""`pause` and `release` with real process trees."""

import os
import subprocess
import time

import psutil
import pytest

import taskyard
from tests.rig import until

# The shell has a child in a session of its own, an orphan, and a loop that forks all the time.
TREE = """
trap 'echo cleaned > cleaned; exit' TERM
setsid sleep 1000 &
(sleep 1000 &)
echo $$ > pid
while :; do sleep 0.01; done
"""


def frozen(processes):
    return [each.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE) for each in processes]


def test_a_whole_tree_stays_frozen_through_a_restart_and_wakes_to_be_cancelled(rig):
    rig.start(kill_grace="60s")
    job = rig.submit(shell=TREE)
    until(lambda: rig.lines("pid"), "the task")
    shell = psutil.Process(int(rig.lines("pid")[0]))
    keeper = shell.parent()

    def is_frozen():
        try:
            states = frozen(keeper.children(recursive=True))
        except psutil.NoSuchProcess:
            return False
        return len(states) >= 3 and all(states)

    assert "paused 1 task (job 1: 1 paused)" in rig.cli("pause", job.id).stderr
    until(is_frozen, "every process to stop")
    job.signal("CONT")
    rig.cli("server", "restart")
    until(lambda: rig.worker().state == "ready", "the worker")
    assert "paused" in rig.cli("ls").stdout
    assert "`taskyard release 1`" in rig.cli("why", job.id).stdout
    with rig.spawn("drain", rig.worker().name, "--wait", stderr=subprocess.PIPE, text=True) as drain:
        assert any("paused tasks do not finish by themselves (job 1)" in line for line in drain.stderr)
        rig.client.resume_machine(rig.worker().host)
        drain.communicate()
    assert rig.cli("exec", job.id, "--", "echo", "inside").stdout == "inside\n"
    assert [task.paused for task in rig.client.running().tasks] == [True]
    assert job.show().tasks[0].attempts[0].state == "paused"
    assert is_frozen()

    assert job.release().counts == {"running": 1}
    until(lambda: shell.status() != psutil.STATUS_STOPPED, "the shell to go on")
    job.pause()
    until(is_frozen, "every process to stop again")
    job.cancel()
    assert (job.wait(30), rig.lines("cleaned")) == ("cancelled", ["cleaned"])

    limited = rig.submit(["sleep", "1000"], time="1h")
    rig.wait_for(limited, "running")
    limited.pause()
    limited.update(time="1s")
    assert limited.wait(30) == "timed-out"
    assert limited.pause().changed == 0


def wait_for_a_file(folder):
    with open(f"{folder}/runner", "w") as file:
        file.write(f"{os.getpid()}\n")
    while not os.path.exists(f"{folder}/go"):
        time.sleep(0.01)
    return os.getpid()


def test_a_call_is_frozen_with_its_runner_which_then_takes_more(rig, monkeypatch):
    monkeypatch.setenv("TASKYARD_HOME", rig.start().home.path)
    with taskyard.Executor(max_workers=1) as executor:
        future = executor.submit(wait_for_a_file, str(rig.dir))
        try:
            until(lambda: rig.lines("runner") and future.running(), "the call")
            runner = psutil.Process(int(rig.lines("runner")[0]))
            assert rig.client.pause("last").counts == {"paused": 1}
            until(lambda: frozen([runner]) == [True], "the runner to stop")
            (rig.dir / "go").touch()
            with pytest.raises(TimeoutError):
                future.result(0.1)
            assert future.running()
        finally:
            (rig.dir / "go").touch()
            rig.client.release("last")
        assert future.result(30) == executor.submit(wait_for_a_file, str(rig.dir)).result(30) == runner.pid
