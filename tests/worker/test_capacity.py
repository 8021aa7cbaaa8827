"""Real workers under limits that they inherit, and beside one another."""

import os
import resource

import pytest

from tests.rig import until
from tests.worker.scenes import UNTIL_GO, after, attempts, reasons

ONE_CORE = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]


def test_workers_confined_to_one_core_share_one_cpu(server):
    for name in "ab":
        server.add_worker(name, prefix=ONE_CORE)
    assert [worker.cpus for worker in server.client.workers()] == [1, 1]
    first = server.submit(shell=UNTIL_GO, on="a")
    server.wait_for(first, "running")
    second = server.submit(["test", "-e", "go"], on="b")
    assert "busy" in reasons(second)
    (server.dir / "go").touch()
    assert second.wait() == "succeeded"


def test_a_default_name_that_is_taken_is_numbered_and_a_chosen_one_is_refused(server):
    for count in (1, 2):
        server.spawn("worker")
        until(lambda count=count: len(server.client.workers()) == count)
    first, second = sorted(worker.name for worker in server.client.workers())
    assert second == f"{first}-2"
    assert "already running" in server.cli("worker", "--name", first, status=1).stderr


@pytest.mark.slow
def test_5000_tasks_succeed_on_a_worker_of_200_cpus_that_may_open_256_files(server):
    server.add_worker("w", "--cpus", 200, prefix=after("ulimit -n 256"))
    os.mkfifo(server.dir / "gate")
    with open(server.dir / "gate", "r+b", buffering=0) as gate:
        job = server.submit(shell="[ {} -gt 200 ] || read line < gate; echo {}", array="1-5000", rerun="never")
        until(lambda: job.show(tasks=0).counts.get("running") == 200, "every CPU to be in use")
        gate.write(b"\n" * 200)
        assert job.wait() == "succeeded"
    assert job.logs().split() == [b"%d" % index for index in range(1, 5001)]


def test_tasks_have_their_submitters_limit_on_open_files_and_not_the_workers(server):
    server.add_worker("w", prefix=after("ulimit -S -n 300"))
    job = server.submit(shell="ulimit -n")
    job.wait()
    assert int(job.logs()) == resource.getrlimit(resource.RLIMIT_NOFILE)[0] != 300


def test_a_worker_that_cannot_launch_what_another_can_is_quarantined(server):
    server.add_worker("good", "--cpus", 1)
    server.add_worker("bad", "--cpus", 1, prefix=after("ulimit -s 1024"))  # arguments may fill a quarter of the stack
    job = server.submit(["sh", "-c", UNTIL_GO, *["x" * 100_000] * 3], array="1-1000")
    until(lambda: server.worker("bad").state == "quarantined")
    assert server.worker("good").state == "ready"
    assert f"job {job}" in server.cli("workers").stdout


@pytest.mark.parametrize("program", ["false", "mistyped"])
def test_a_job_that_fails_everywhere_quarantines_nobody(yard, program):
    yard.add_worker("other", "--cpus", 2)
    job = yard.submit([program], array="1-100")
    job.wait()
    view = job.show()
    assert view.counts == {"failed": 100}
    assert {attempt.worker for task in view.tasks for attempt in task.attempts} == {"w", "other"}
    assert [worker.state for worker in yard.client.workers()] == ["ready", "ready"]


def test_a_worker_that_can_start_no_process_says_so_and_recovers(server):
    # No limit on processes binds root, so the kernel's refusal is made up.
    (server.dir / "sitecustomize.py").write_text(f"""
import errno, os
def fork(real=os.fork):
    if not os.path.exists({str(server.dir / "go")!r}):
        raise OSError(errno.EAGAIN, "")
    return real()
os.fork = fork
""")
    server.add_worker("w", env={"PYTHONPATH": str(server.dir)})
    job = server.submit(["true"])
    assert job.wait() == "failed"
    (attempt,) = attempts(job)
    assert attempt.detail == "cannot start a process: Resource temporarily unavailable (on worker w)"
    (server.dir / "go").touch()
    job.retry()
    assert job.wait() == "succeeded"
