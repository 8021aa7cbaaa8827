"""A job that writes more than the server's disk can hold fails alone. The worker's disk is large.

The executors store no code, since the modules of this whole project would be too much for the small disk.
"""

import os
import resource
import signal
from pathlib import Path

import pytest

import taskyard
from taskyard.model.messages import wire
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.model.protocol import WORKER_PATH
from taskyard.model.states import Cause
from tests.access.peers import hello, orders_until, send, websocket
from tests.rig import kill, until
from tests.server.commit.test_full_disk import disk  # noqa: F401
from tests.server.scripts import await_file

pytestmark = pytest.mark.slow
on_a_small_disk = pytest.mark.usefixtures("disk")
FLOOD = "yes | head -c 60000000"
PATIENCE_SECONDS = 30


def failure(job):
    assert job.wait(PATIENCE_SECONDS) == "failed"
    attempt = job.show().tasks[0].attempts[-1]
    assert attempt.cause == "disk-full"
    return attempt.detail


@on_a_small_disk
def test_a_task_that_floods_the_disk_fails_and_other_jobs_cancel_and_prune_go_on(rig):
    neighbour = rig.submit(shell=f"seq 100000; {await_file('go')}; seq 100000")
    rig.wait_for(neighbour, "running")
    flood = rig.submit(shell=f"{FLOOD}; sleep 900")
    assert "about to fill the server's disk" in failure(flood)
    assert len(kept := flood.logs()) > 1_000_000 and (b"y\n" * 30_000_000).startswith(kept)

    (rig.dir / "go").touch()
    assert neighbour.wait(PATIENCE_SECONDS) == "succeeded"
    assert neighbour.logs().split() == [b"%d" % n for n in range(1, 100_001)] * 2
    held = rig.submit(["true"], hold=True)
    held.cancel()
    assert rig.client.prune("0s") == 3
    assert rig.client.status().problem is None


@on_a_small_disk
def test_floods_that_have_exited_0_fail_one_after_another_and_never_stop_the_server(rig):
    for number in range(6):
        job = rig.submit(shell=f"{await_file(f'go{number}')}; {FLOOD}; touch ended{number}")
        rig.wait_for(job, "running")
        os.kill(rig.server_pid, signal.SIGSTOP)
        (rig.dir / f"go{number}").touch()
        until((rig.dir / f"ended{number}").exists)
        os.kill(rig.server_pid, signal.SIGCONT)
        assert "the rest was not kept" in failure(job)
    small = rig.submit(["echo", "still here"])
    assert (small.wait(PATIENCE_SECONDS), small.logs()) == ("succeeded", b"still here\n")


@on_a_small_disk
def test_many_tasks_with_modest_output_count_together(rig):
    job = rig.submit(shell="head -c 500000 /dev/zero", array="1-100")
    assert job.wait(2 * PATIENCE_SECONDS) == "failed"
    assert job.show().counts["succeeded"] > 10
    assert rig.submit(["seq", "100000"]).wait(PATIENCE_SECONDS) == "succeeded"


def test_a_cut_outlasts_a_restart_and_a_worker_that_missed_the_recall(rig, request):
    small = request.getfixturevalue("disk")
    rig.client.drain("w")
    (small.path / "filler").write_bytes(bytes(25_000_000))
    job = rig.submit(["true"])
    with websocket(parse_endpoint(f"unix:{rig.home.socket}"), WORKER_PATH) as link:
        send(link, hello("deaf"))
        key = orders_until(link, wire.Assign)[-1].id, 0
        output = [wire.Output(key, wire.STDOUT, 0, b"kept"), wire.Output(key, wire.STDOUT, 4, bytes(4_000_000))]
        send(link, wire.Report(1, started=[wire.Started(key, 1.0)], output=output))
        assert orders_until(link, wire.Recall)[-1].cause == "disk-full"
        kill(rig.server_pid)
    (small.path / "filler").unlink()
    small.start_server()
    with websocket(parse_endpoint(f"unix:{rig.home.socket}"), WORKER_PATH) as link:
        send(link, hello("deaf", ended=[key]))
        end = wire.Ended(key, Cause.EXITED, 1.0, 2.0, 0, output_bytes=(4_000_008, 0))
        send(link, wire.Report(1, output=[wire.Output(key, wire.STDOUT, 4_000_004, b"more")], ended=[end]))
        assert "the rest was not kept" in failure(job)
    assert job.logs() == b"kept"


def test_a_limit_that_the_free_space_does_not_show_fails_only_the_job_that_reaches_it(yard):
    resource.prlimit(yard.server_pid, resource.RLIMIT_FSIZE, (20_000_000, 20_000_000))
    assert "File too large" in failure(yard.submit(shell=FLOOD))
    assert yard.submit(["seq", "100000"]).wait(PATIENCE_SECONDS) == "succeeded"


@on_a_small_disk
def test_large_values_that_do_not_fit_fail_their_calls_with_the_cause(rig, monkeypatch):
    monkeypatch.setenv("TASKYARD_HOME", rig.home.path)
    for function, argument in ((bytes, 60_000_000), (len, bytes(60_000_000))):
        executor = taskyard.Executor(client=rig.client, snapshot=False)
        assert "about to fill the server's disk" in str(executor.submit(function, argument).exception(PATIENCE_SECONDS))
        executor.shutdown()
    with taskyard.Executor(client=rig.client, snapshot=False) as executor:
        assert executor.submit(bytes, 1_000_000).result(PATIENCE_SECONDS) == bytes(1_000_000)


@on_a_small_disk
def test_the_small_results_of_detached_calls_cannot_fill_the_disk(rig, monkeypatch):
    monkeypatch.setenv("TASKYARD_HOME", rig.home.path)
    with taskyard.Executor(client=rig.client, snapshot=False, detach=True) as executor:
        futures = [executor.submit(bytes, 50_000) for _ in range(800)]
        errors = [future.exception(PATIENCE_SECONDS) for future in futures]
    # Which calls fail depends on the order in which they end, and on when the database gives space back.
    assert 0 < errors.count(None) < len(errors)
    assert all("about to fill the server's disk" in str(error) for error in errors if error)
    assert rig.submit(["seq", "1000"]).wait(PATIENCE_SECONDS) == "succeeded"


@on_a_small_disk
def test_piped_input_that_nobody_reads_yet_does_not_fill_the_disk(rig):
    Path(rig.dir, "input").write_bytes(bytes(40_000_000))
    with open(rig.dir / "input", "rb") as source, open(rig.dir / "count", "wb") as count:
        run = rig.spawn("run", "--shell", f"touch began; {await_file('go')}; wc -c", stdin=source, stdout=count)
    until((rig.dir / "began").exists)
    assert rig.submit(["seq", "1000000"]).wait(PATIENCE_SECONDS) == "succeeded"
    (rig.dir / "go").touch()
    assert (run.wait(2 * PATIENCE_SECONDS), rig.lines("count")) == (0, ["40000000"])
