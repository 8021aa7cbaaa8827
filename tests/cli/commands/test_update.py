"""`update` of tasks that are running."""

import subprocess
import sys

import psutil
import pytest

import taskyard
from tests.rig import until


def running(rig, **options):
    job = rig.submit(["sleep", 999], **options)
    rig.wait_for(job, "running")
    return job


@pytest.mark.slow
def test_a_running_task_outlives_its_old_time_limit(yard):
    job = running(yard, time="5s")
    witness = yard.submit(["sleep", 999], time="6s")
    job.update(time="2h")
    assert (witness.wait(), job.state, job.show().asks.time) == ("timed-out", "running", 7200)


def test_a_shorter_limit_stops_only_the_task_that_was_named(yard):
    job = yard.submit(["sleep", 999], array="1-2")
    until(lambda: job.show().counts == {"running": 2})
    assert "already passed" in yard.cli("update", f"{job}.2", "--time", "1ms").stderr
    assert (job.task(2).wait(30), job.task(1).state) == ("timed-out", "running")


@pytest.mark.slow
def test_a_limit_or_signal_that_a_frozen_worker_has_not_confirmed_is_not_reported_as_done(yard):
    yard.client.config({"unreachable_after": "5m"})
    job = running(yard, time="1h")
    agent = psutil.Process(yard.agent_pid(yard.worker().pid))
    agent.suspend()
    for command in (["signal", job, "CONT"], ["update", job, "--time", "1s"]):
        assert "worker w has not confirmed" in yard.cli(*command, status=1).stderr
    agent.resume()
    assert job.wait(30) == "timed-out"


@pytest.mark.slow
def test_a_limit_reaches_a_worker_that_was_away_while_the_server_restarted(yard):
    job = running(yard, time="1h")
    agent = psutil.Process(yard.agent_pid(yard.worker().pid))
    agent.suspend()
    yard.cli("server", "restart")
    assert "pending" in yard.cli("update", job, "--time", "1s").stderr
    yard.cli("server", "restart")
    agent.resume()
    assert job.wait(30) == "timed-out"


def test_a_running_call_gets_the_new_limit(yard):
    script = "import taskyard, time; taskyard.Executor(detach=True).submit(time.sleep, 999)"
    subprocess.run([sys.executable, "-c", script], env=yard.env, check=True)
    yard.wait_for(job := yard.client.job(1), "running")
    job.update(time="1s")
    assert job.wait(30) == "timed-out"


def test_the_limit_stays_within_the_rules_of_the_queue(yard):
    yard.client.config({"queues.short.max_time": "1h", "queues.instant.max_time": "1ms"})
    job = running(yard)
    with pytest.raises(taskyard.TaskyardError, match="already run for longer than the max_time"):
        job.update(queue="instant")
    assert "now limits 1 task" in job.update(queue="short").notices[0]
    assert "max_time" in yard.cli("update", job, "--time", "2h", status=2).stderr
    view = job.show()
    assert (view.state, view.queue, view.asks.time, view.tasks[0].asks) == ("running", "short", 3600, None)


def test_an_update_that_changes_nothing_fails(yard):
    job = running(yard, time="1h")
    assert "only --time and --queue" in yard.cli("update", job, "--mem", "1G", status=1).stderr
    assert "already has these values" in yard.cli("update", job, "--time", "60m", status=1).stderr
    assert "updated 1 task" in yard.cli("update", job, "--time", "2h", "--mem", "1G", status=1).stderr
    assert (job.show().asks.mem, job.show().asks.time) == (None, 7200)


def test_an_open_executor_takes_an_update_and_is_not_ended_by_a_cancel(yard):
    script = "import taskyard; pool = taskyard.Executor(); print(pool.submit(abs, 1).result(), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=yard.env, **pipes) as program:
        program.stdout.readline()
        assert "updated 1 job" in yard.cli("update", 1, "--time", "1h").stderr
        assert "job 1 stays open" in yard.cli("cancel", 1).stderr
        program.communicate(b"\n")
    assert yard.client.job(1).show().asks.time == 3600
