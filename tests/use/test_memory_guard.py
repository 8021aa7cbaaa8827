"""A worker whose machine is running out of memory. Only /proc/meminfo is faked; `tests/vm` really runs out."""

import shutil
from pathlib import Path

import psutil
import pytest

from tests.rig import needs, until
from tests.worker.scenes import OWN_MOUNTS, UNTIL_GO, last_attempt, python

FAKE_MEMORY = [*OWN_MOUNTS, "sh", "-c", 'mount --bind meminfo /proc/meminfo && exec "$@"', "sh"]


def set_available(rig, mib):
    """Give the machine 1G. The file is written in place, with no moment in which it is empty."""
    sizes = {"MemTotal": 1024, "MemFree": mib, "MemAvailable": mib} | dict.fromkeys(
        ["Buffers", "Cached", "Shmem", "Active", "Inactive", "SReclaimable", "SwapFree"], 0
    )
    with open(rig.dir / "meminfo", "r+") as file:
        file.write("".join(f"{name}: {size * 1024:12} kB\n" for name, size in sizes.items()))


@pytest.fixture
def small_machine(server):
    needs(shutil.which("unshare"), "unshare")
    (server.dir / "meminfo").touch()
    set_available(server, 900)
    server.add_worker("w", "--cpus", 4, "--gpus", "none", prefix=FAKE_MEMORY)
    return server


def holding(rig, mib, **options):
    code = f"import os, time; data = b'x' * ({mib} << 20); print(os.getpid(), flush=True); time.sleep(999)"
    job = rig.submit(python(code), **options)
    return job, int(until(job.logs))


def oom_score(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


@pytest.mark.slow
def test_the_task_furthest_past_its_request_is_stopped_and_no_other(small_machine):
    rig = small_machine
    small = rig.submit(shell=UNTIL_GO)
    within, within_pid = holding(rig, 250, mem="300M")
    hog, hog_pid = holding(rig, 150)
    set_available(rig, 200)
    until(lambda: min(oom_score(hog_pid), oom_score(within_pid)) > oom_score(rig.worker("w").pid))
    assert hog.state == "running"

    set_available(rig, 50)
    assert hog.wait() == "failed"
    attempt = last_attempt(hog)
    assert attempt.cause == "out-of-memory" and "furthest past its request" in attempt.detail
    # The shortage goes on, but stopping what is left could not end it.
    assert rig.submit(["sleep", "0.5"]).wait() == "succeeded"
    (rig.dir / "go").touch()
    assert small.wait() == "succeeded" and within.state == "running"


@pytest.mark.slow
def test_a_worker_leaves_the_shortage_to_a_neighbour_with_a_larger_task(small_machine):
    rig = small_machine
    rig.add_worker("x", "--cpus", 4, "--gpus", "none", prefix=FAKE_MEMORY)
    (smaller, _), (larger, larger_pid) = holding(rig, 120, on="w"), holding(rig, 200, on="x")
    until(lambda: all(each.usage and (each.usage.mem_bytes or 0) > 2**26 for each in rig.client.workers()))
    keeper = psutil.Process(larger_pid).parent()
    keeper.suspend()  # as if the larger task were slow to die
    set_available(rig, 50)
    assert rig.submit(["sleep", "2"], on="w").wait() == "succeeded"
    set_available(rig, 900)
    keeper.resume()
    assert larger.wait() == "failed" and smaller.state == "running"


@pytest.mark.slow
def test_a_task_that_forks_during_a_shortage_is_not_charged_again_for_its_shared_pages(small_machine):
    rig = small_machine
    code = """
import os, time
data = b'x' * (150 << 20)
print(flush=True)
while not os.path.exists('go'): time.sleep(0.02)
for _ in range(4):
    if not os.fork(): time.sleep(2); os._exit(0)
for _ in range(4): os.wait()
"""
    job = rig.submit(python(code), mem="250M")
    until(job.logs)
    set_available(rig, 50)
    (rig.dir / "go").touch()
    assert job.wait() == "succeeded"
