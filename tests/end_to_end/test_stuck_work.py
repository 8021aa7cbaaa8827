"""Ordinary uses of nested calls, retries and reservations that must not leave work stuck, on a real server."""

import subprocess
import sys
from textwrap import dedent

import pytest

from tests.rig import until

pytestmark = pytest.mark.slow


def script(rig, source):
    """The command that runs this source, which may use `taskyard` and `wait_for`."""
    preamble = """
        import os, time, taskyard
        def wait_for(name):
            while not os.path.exists(name):
                time.sleep(0.02)
    """
    (rig.dir / "main.py").write_text(dedent(preamble) + dedent(source))
    return [sys.executable, "main.py"]


def attempts_of(job):
    return len(job.show().tasks[0].attempts)


@pytest.mark.parametrize("named", ["", "queue='default'"])
def test_a_task_of_a_second_queue_uses_an_executor_under_strict_sharing(yard, named):
    yard.client.config({"sharing": "strict", "queues.team.weight": 9})
    source = f"with taskyard.Executor({named}) as pool: print(sum(pool.map(abs, range(5))))"
    job = yard.submit(script(yard, source), cpus=2, queue="team")
    yard.wait_for(job, "succeeded")
    assert job.logs() == b"10\n"


def test_a_command_that_waits_for_the_cpus_of_its_own_task_says_so(yard):
    job = yard.submit(["taskyard", "run", "--", "true"], cpus=2)
    until(lambda: b"Run the inner command directly" in job.logs("stderr"), "the warning")
    assert b"This command runs inside job 1, which keeps its resources" in job.logs("stderr")
    assert "runs inside" not in yard.cli("why", 2).stdout


def test_nested_calls_inherit_the_queue_and_never_evict_a_preemptible_ancestor(yard):
    yard.client.config({"queues.team.weight": 1})
    source = """
        def down(depth):
            with taskyard.Executor() as pool:
                return pool.submit(down, depth - 1).result() + 1 if depth else 0
        print(down(2))
    """
    job = yard.submit(script(yard, source), cpus=2, queue="team", preemptible=True)
    until(lambda: job.state == "succeeded" or attempts_of(job) > 1, "the job to end")
    assert (attempts_of(job), job.logs()) == (1, b"2\n")
    assert [each.queue for each in yard.client.jobs()] == ["team"] * 3


def test_a_command_never_evicts_the_task_that_submitted_it(yard):
    job = yard.submit(
        shell="taskyard submit -- true; touch submitted; until [ -e go ]; do sleep 0.02; done", cpus=2, preemptible=True
    )
    until(lambda: (yard.dir / "submitted").exists() or attempts_of(job) > 1, "the submission")
    (yard.dir / "go").touch()
    yard.wait_for(job, "succeeded")
    yard.wait_for(yard.client.job(job.id + 1), "succeeded")
    assert attempts_of(job) == 1


def test_a_skipped_call_whose_client_has_gone_stays_skipped(yard):
    first = yard.submit(["test", "-e", "mended"])
    yard.wait_for(first, "failed")
    source = f"with taskyard.Executor(after={first.id}) as pool: assert pool.submit(abs, 1).exception()"
    subprocess.run(script(yard, source), env=yard.env, cwd=yard.dir, check=True)
    call = yard.client.job(first.id + 1)
    (yard.dir / "mended").touch()
    first.retry()
    yard.wait_for(first, "succeeded")
    assert call.state == "skipped"


def test_tasks_that_pause_before_a_retry_start_although_their_neighbour_was_retried(yard):
    def is_pausing(task, tries):
        return len(yard.lines(f"tries{task}")) >= tries and job.task(task).state == "waiting"

    job = yard.submit(shell="test -e go && exit; echo >> tries$TASKYARD_INDEX; exit 1", array="0-1", retries=9)
    until(lambda: is_pausing(0, 3) and is_pausing(1, 3), "three failures of each")
    yard.cli("server", "restart", "--no-worker")
    job.task(0).cancel()
    job.task(0).retry()
    until(lambda: is_pausing(0, 4), "the first to fail again")
    (yard.dir / "go").touch()
    yard.wait_for(job, "succeeded")


def test_a_task_passes_a_reservation_that_waits_for_a_task_with_no_time_limit(yard):
    endless, wide = yard.submit(["sleep", "infinity"]), yard.submit(["true"], cpus=2)
    yard.wait_for(yard.submit(["true"]), "succeeded")
    endless.cancel()
    yard.wait_for(wide, "succeeded")


def test_a_detached_call_that_is_larger_than_its_task_and_outlives_it_is_allocated_in_full(rig):
    rig.start(worker=False, max_memory_percent=100)
    rig.add_worker("w", "--cpus", 8, "--gpus", "none")
    source = """
        def work():
            open("begun", "w").close()
            wait_for("go")
        pool = taskyard.Executor(cpus=8, detach=True)
        pool.submit(work)
        pool.shutdown(wait=False)
        wait_for("begun")
    """
    rig.wait_for(rig.submit(script(rig, source)), "succeeded")
    other = rig.submit(["true"], cpus=8)
    assert (rig.worker().cpus_used, [reason.code for reason in other.why().reasons]) == (8, ["busy"])
    (rig.dir / "go").touch()
    rig.wait_for(other, "succeeded")


def test_a_call_that_needs_what_its_waiting_task_holds_fails_with_the_cause(rig):
    rig.start(worker=False, max_memory_percent=100)
    rig.add_worker("w", "--cpus", 2, "--gpus", "none", "--resource", "licence=1")
    source = "with taskyard.Executor(resources={'licence': 1}) as pool: print(pool.submit(abs, 1).exception())"
    job = rig.submit(script(rig, source), resources={"licence": 1})
    rig.wait_for(job, "succeeded")
    assert f"held by task {job.id}.0, which submitted it" in job.logs().decode()
