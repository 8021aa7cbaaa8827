"""Clocks that jump, and machines that sleep."""

import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from taskyard.client.daemon import local
from taskyard.server.commit.clock import UptimeClock
from tests.rig import kill, needs, until
from tests.server.scripts import GATED


def test_a_long_gap_between_two_readings_counts_as_a_short_one():
    clock = UptimeClock(iter([100, 100.5, 3700.5, 3701]).__next__)
    assert [clock.now() for _ in range(3)] == [0.5, 2.0, 2.5]


def outlast(rig, seconds):
    """Let that much of the server's and the worker's own time pass, with the worker's other CPU."""
    assert rig.submit(["sleep", seconds]).wait(60) == "succeeded"


@pytest.mark.parametrize("jump", [3600, -3600])
def test_a_jump_of_the_wall_clock_fires_no_time_limit_and_loses_no_worker(rig, tmp_path, jump):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    needs(library, "the Debian package libfaketime")
    offset = tmp_path / "offset"
    offset.write_text("+0")
    rig.env |= {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        "NO_FAKE_STAT": "1",
    }
    # In the foreground: under this library `time.sleep`, with which `server start` waits, fails.
    rig.spawn("server", "run", "--no-worker")
    until(lambda: local.status(rig.home).running, "the server")
    rig.client.config(max_memory_percent=100)
    rig.add_worker("w", "--cpus", 3, "--gpus", "none")
    patient = rig.submit(shell=GATED, time="30m", rerun="never")
    overdue = rig.submit(["sleep", "999"], time="2s")
    rig.wait_for(patient, "running")

    (tmp_path / "next").write_text(f"{jump:+}")
    (tmp_path / "next").replace(offset)
    outlast(rig, 1.5)
    assert rig.client.jobs()[-1].submitted_at == pytest.approx(time.time() + jump, abs=600)
    assert overdue.wait(60) == "timed-out"
    assert (patient.state, rig.worker().state) == ("running", "ready")
    (rig.dir / "go").touch()
    assert patient.wait(60) == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["sleeps", "is down"])
def test_the_time_in_which_the_server_does_not_run_is_no_workers_silence(yard, outage):
    job = yard.submit(shell=GATED, rerun="never")
    yard.wait_for(job, "running")
    yard.client.config(unreachable_after="5s", lost_after="5s")
    frozen = yard.processes()
    for process in frozen:
        with suppress(psutil.NoSuchProcess):  # the task's `sleep` comes and goes
            process.suspend()
    if outage == "is down":
        kill(server := yard.server_pid)
        frozen = [process for process in frozen if process.pid != server]
    time.sleep(6)  # the outage itself, which must be longer than `lost_after`
    if outage == "is down":
        yard.start(worker=False)
    else:
        next(process for process in frozen if process.pid == yard.server_pid).resume()
    yard.client.config(kill_grace="9s")  # a whole turn of the server, before the worker can say anything
    assert job.state == "running"
    yard.client.config(unreachable_after=None, lost_after=None)  # the worker may be slow to come back
    for process in frozen:
        with suppress(psutil.NoSuchProcess):
            process.resume()
    (yard.dir / "go").touch()
    assert job.wait(60) == "succeeded"
