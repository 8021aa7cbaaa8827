"""One bad worker must not fail a job that the others can run."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

import taskyard
from tests.rig import is_alive, needs, until
from tests.worker.scenes import OWN_MOUNTS, UNTIL_GO, attempts

FAILS_ON_BAD = 'test "$TASKYARD_WORKER" != bad || exit 2; sleep 0.1'


@pytest.fixture
def pair(server):
    """`bad` comes first wherever the two are equal."""
    server.add_worker("bad", "--cpus", 2)
    server.add_worker("good", "--cpus", 2)
    return server


def workers_of(job):
    return [attempt.worker for task in job.show().tasks for attempt in task.attempts]


def test_a_job_that_keeps_failing_on_one_worker_is_finished_by_the_other(pair):
    job = pair.submit(shell=FAILS_ON_BAD, array="1-12", retries=2)
    assert job.wait() == "succeeded"
    assert workers_of(job).count("bad") <= 6


def test_without_retries_the_bad_worker_fails_only_a_few_tasks(pair):
    job = pair.submit(shell=FAILS_ON_BAD, array="1-30")
    job.wait()
    assert job.show().counts["failed"] <= 6


def test_the_retry_of_a_single_task_goes_to_another_worker(pair):
    job = pair.submit(shell=FAILS_ON_BAD, retries=1)
    assert (job.wait(), workers_of(job)) == ("succeeded", ["bad", "good"])


@pytest.fixture
def data(server):
    """A directory that the worker `good` has and the worker `bad` lacks."""
    hide = [*OWN_MOUNTS, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', server.dir / "disk"]
    (folder := server.dir / "disk" / "data").mkdir(parents=True)
    needs(subprocess.run([*hide, "true"], capture_output=True).returncode == 0, "a mount namespace")
    server.add_worker("bad", "--cpus", 1, prefix=hide)
    server.add_worker("good", "--cpus", 1)
    return folder


def test_a_task_that_one_worker_cannot_launch_goes_to_the_other_and_uses_no_retry(server, data):
    job = server.submit(["true"], cwd=data)
    assert job.wait() == "succeeded"
    assert [(each.worker, each.cause) for each in attempts(job)] == [("bad", "launch-failed"), ("good", "exited")]
    assert server.cli("run", "--cwd", data, "--", "cat", input="piped\n").stdout == "piped\n"
    assert server.submit(["true"], cwd=data, array="1-20").wait() == "succeeded"


def test_it_waits_for_the_other_worker_if_that_is_busy_and_why_says_so(server, data):
    server.submit(shell=UNTIL_GO, on="good")
    job = server.submit(["true"], cwd=data)
    until(lambda: job.state == "failed" or "bad could not launch it" in server.cli("why", job.id).stdout)
    (server.dir / "go").touch()
    assert job.wait() == "succeeded"


def test_a_task_that_no_worker_can_launch_fails_after_one_try_on_each(pair):
    job = pair.submit(["mistyped"])
    assert (job.wait(), workers_of(job)) == ("failed", ["bad", "good"])


def test_a_python_call_that_one_worker_cannot_launch_goes_to_the_other(server, data):
    with taskyard.Executor(client=server.client, cwd=data) as executor:
        assert executor.submit(os.getenv, "TASKYARD_WORKER").result(60) == "good"


def test_tasks_run_again_when_the_host_has_another_name_after_every_process_died(rig):
    def start_as(host):
        rename = f"import os, socket, sys; socket.sethostname({host!r}); os.execv(sys.argv[1], sys.argv[1:])"
        assert rig.spawn("server", "start", prefix=[*own_name, sys.executable, "-c", rename]).wait() == 0

    own_name = [*OWN_MOUNTS, "--uts"]
    needs(subprocess.run([*own_name, "true"], capture_output=True).returncode == 0, "a UTS namespace")
    start_as("before")
    rig.client.config(max_memory_percent=100, unreachable_after="5s", lost_after="10s")
    job = rig.submit(shell=f"echo $TASKYARD_WORKER >> ran; {UNTIL_GO}")
    rig.wait_for(job, "running")
    for stop in (psutil.Process.suspend, psutil.Process.kill):  # so that none of them sees the others die
        for process in (everyone := rig.processes()):
            with suppress(psutil.NoSuchProcess):
                stop(process)
    until(lambda: not any(is_alive(process.pid) for process in everyone))

    (rig.dir / "go").touch()
    start_as("after")
    assert job.wait() == "succeeded"
    assert [line.rpartition("@")[2] for line in rig.lines("ran")] == ["before", "after"]
    assert [worker.host for worker in rig.client.workers()] == ["after"]
