"""A worker that stops answering, and may yet be running its tasks."""

import pytest

from taskyard.model.errors import TaskyardError
from tests.rig import is_alive, kill, until
from tests.server.scripts import GATED


def fall_silent(rig, proxy, job, **limits):
    """Returns the process of the task that the worker is left with."""
    rig.wait_for(job, "running")
    (pid,) = until(lambda: rig.lines("started"))
    proxy.stall()
    rig.client.config(limits or {"unreachable_after": "500ms", "lost_after": "1s"})
    until(lambda: rig.worker("far").state == "unreachable", "the worker to be unreachable")
    return int(pid)


def be_patient_again(rig):
    rig.client.config(unreachable_after=None, lost_after=None)


def test_an_unreachable_worker_keeps_its_task_and_gets_no_other(far, proxy):
    job = far.submit(shell=GATED, cpus=0.5)
    fall_silent(far, proxy, job, unreachable_after="500ms")
    other = far.submit(["true"], cpus=0.5)
    assert (job.state, other.state) == ("running", "waiting")
    assert other.why().reasons
    assert far.worker().cpus_used == 0.5
    be_patient_again(far)
    proxy.mend()
    assert other.wait(60) == "succeeded"


def test_a_lost_task_keeps_its_room_and_its_late_success_restores_what_was_skipped(far, proxy):
    job = far.submit(shell=GATED)
    child = far.submit(["true"], after=job)
    fall_silent(far, proxy, job)
    assert (job.wait(60), child.wait(60)) == ("lost", "skipped")
    with pytest.raises(TaskyardError, match="--force"):
        job.retry()
    assert far.client.prune("0s") == 0
    be_patient_again(far)
    kill(far.server_pid)
    far.start(worker=False)
    assert far.worker().cpus_used == 1

    (far.dir / "go").touch()
    proxy.mend()
    far.wait_for(child, "succeeded")
    assert [attempt.state for attempt in job.show().tasks[0].attempts] == ["succeeded"]
    assert job.logs() == b"done\n"
    assert len(far.lines("started")) == 1


@pytest.mark.parametrize(("rerun", "state", "runs"), [("never", "lost", 1), ("if-dead", "succeeded", 2)])
def test_forgetting_a_worker_declares_its_attempts_dead(far, proxy, rerun, state, runs):
    job = far.submit(shell=GATED, rerun=rerun)
    with pytest.raises(TaskyardError, match="alive"):
        far.client.forget("far")
    fall_silent(far, proxy, job)
    far.wait_for(job, "lost")
    be_patient_again(far)
    far.client.forget("far")
    assert far.client.workers() == []
    (far.dir / "go").touch()
    far.add_worker("near", "--cpus", 1, "--gpus", "none")
    assert job.wait(60) == state
    assert len(far.lines("started")) == runs


@pytest.mark.parametrize("asked_by", ["--rerun always", "retry --force"])
def test_the_old_copy_of_a_task_that_runs_again_is_killed_when_its_worker_returns(far, proxy, asked_by):
    job = far.submit(shell=GATED, rerun="always" if asked_by == "--rerun always" else "if-dead")
    old = fall_silent(far, proxy, job)
    until(lambda: job.state != "running", "the attempt to be written off")
    be_patient_again(far)
    if asked_by == "retry --force":
        job.retry(force=True)
    far.add_worker("near", "--cpus", 1, "--gpus", "none")
    until(lambda: len(far.lines("started")) == 2, "the second copy")
    assert is_alive(old)

    proxy.mend()
    until(lambda: far.worker("far").cpus_used == 0, "the old copy's room to be free")
    assert not is_alive(old)
    (far.dir / "go").touch()
    assert job.wait(60) == "succeeded"
    assert job.logs() == b"done\n"
    assert [attempt.worker for attempt in job.show().tasks[0].attempts] == ["far", "near"]
