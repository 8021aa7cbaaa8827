"""Piped input on its way through the server."""

import random
import subprocess
from pathlib import Path

import pytest

from taskyard.client.submission.specs import job_spec
from taskyard.model.api import InputChunk
from taskyard.model.errors import BadInput, TaskyardError
from tests.rig import kill, until


def submit_reader(rig, script, **options):
    return rig.client.submit_spec(job_spec(None, {"shell": script, "cwd": rig.dir, "stdin": True} | options))


def test_piped_input_arrives_whole_across_kills_of_the_server(yard):
    data, received = random.Random(1).randbytes(9_000_000), yard.dir / "received"
    run = yard.spawn("run", "--shell", "cat > received", stdin=subprocess.PIPE)
    for start in range(0, len(data), 3_000_000):
        run.stdin.write(data[start : start + 3_000_000])
        run.stdin.flush()
        until(lambda start=start: received.exists() and received.stat().st_size > start, "input to flow")
        kill(yard.server_pid)
        yard.start(worker=False)
    run.stdin.close()
    assert run.wait(60) == 0
    assert received.read_bytes() == data
    until(lambda: not list(Path(yard.home.store, "input").iterdir()), "the input to be deleted")


def test_a_piece_that_is_repeated_or_comes_after_the_end_adds_nothing(yard):
    job = submit_reader(yard, "cat", hold=True)
    pieces = [(0, b"one ", False), (0, b"one ", False), (4, b"two", True), (4, b"two", True)]
    receipts = [yard.client.send_input(job, InputChunk(offset=at, data=data, end=end)) for at, data, end in pieces]
    assert [receipt.offset for receipt in receipts] == [4, 4, 7, 7]
    with pytest.raises(BadInput, match="ended after 7 bytes"):
        yard.client.send_input(job, InputChunk(offset=7, data=b"late"))
    job.release()
    assert job.wait(60) == "succeeded"
    assert job.logs() == b"one two"


def test_a_task_that_was_sent_input_never_runs_again(yard):
    job = submit_reader(yard, "cat; false")
    yard.client.send_input(job, InputChunk(offset=0, data=b"x", end=True))
    assert job.wait(60) == "failed"
    with pytest.raises(TaskyardError, match="was sent input"):
        job.retry()


@pytest.mark.slow
def test_input_whose_sender_went_away_is_never_taken_for_whole_and_a_silent_sender_has_not_gone(yard):
    silent = yard.spawn("run", "--cpus", 0.1, "--", "cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    silent.stdin.write(b"before\n")
    assert silent.stdout.readline() == b"before\n"
    script = "cat > much; touch took-it-for-whole"
    direct = yard.spawn("run", "--cpus", 0.1, "--shell", script, stdin=subprocess.PIPE)
    direct.stdin.write(bytes(3_000_000))  # enough for the shortcut to its keeper
    direct.stdin.flush()
    direct_job = yard.client.job("last")
    kill(direct.pid)
    direct.stdin.close()
    job = submit_reader(yard, "cat; touch took-it-for-whole", cpus=0.1)
    yard.client.send_input(job, InputChunk(offset=0, data=b"half"))
    for each in (job, direct_job):
        assert each.wait(120) == "failed"
        assert each.show().tasks[0].attempts[0].cause == "input-cut"
    assert not (yard.dir / "took-it-for-whole").exists()
    assert (silent.communicate(b"after\n")[0], silent.returncode) == (b"after\n", 0)
