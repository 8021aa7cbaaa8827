"""`run` takes no more of its input than its task reads."""

import os
import random
import signal
import socket
import subprocess

import pytest

from taskyard.model.api import InputChunk
from taskyard.model.errors import BadInput
from tests.rig import kill, needs, until


def shell(rig, line, **options):
    done = subprocess.run(["bash", "-c", line], env=rig.env, cwd=rig.dir, capture_output=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_while_read_loop_runs_for_every_line(shared):
    loop = "while read x; do taskyard run -- echo $x; done"
    assert shell(shared, f"printf 'a\\nb\\n' | {loop}") == b"a\nb\n"
    assert shell(shared, f"printf 'a\\nb\\n' > list; {loop} < list") == b"a\nb\n"


ELSEWHERE = "unshare --map-current-user --net"  # from where no keeper can be reached directly


@pytest.mark.parametrize("place", ["", ELSEWHERE])
@pytest.mark.parametrize("source", ["cat data |", "exec < data;"])
def test_exactly_what_the_task_left_is_there_for_the_next_reader(shared, source, place):
    needs(subprocess.run(f"{place} true", shell=True).returncode == 0, "network namespaces")
    shared.cli("ls")  # or the server would start in there
    data = random.Random(1).randbytes(5_000_000)
    (shared.dir / "data").write_bytes(data)
    line = f"{source} ({place} taskyard run --shell 'head -c 3000001 > first'; cat)"
    assert shell(shared, line) == data[3_000_001:]
    assert (shared.dir / "first").read_bytes() == data[:3_000_001]


def flowing(rig, script):
    """Start `run` on a pipe, and return it once enough has passed for the keeper to have offered its shortcut."""
    run, received = rig.spawn("run", "--shell", script, stdin=subprocess.PIPE, bufsize=0), rig.dir / "received"
    for sent in range(60_000, 300_001, 60_000):
        run.stdin.write(bytes(60_000))
        until(lambda sent=sent: received.exists() and received.stat().st_size == sent)
    return run, received


def test_much_input_for_a_task_on_the_same_machine_passes_the_server_by(yard):
    run, received = flowing(yard, "cat > received")
    data, server = random.Random(2).randbytes(50_000), yard.server_pid
    os.kill(server, signal.SIGSTOP)
    try:
        run.stdin.write(data)
        until(lambda: received.read_bytes() == bytes(300_000) + data)
    finally:
        os.kill(server, signal.SIGCONT)
    run.stdin.close()
    assert run.wait(60) == 0


@pytest.mark.parametrize("size", [1000, 3_000_000])
def test_ctrl_c_on_a_pipeline_does_not_pass_for_the_end_of_the_input(shared, size):
    line = f"{{ head -c {size} /dev/zero; exec sleep 60; }} | taskyard run --shell 'cat > part && touch whole'"
    part = shared.dir / "part"
    with subprocess.Popen(["bash", "-c", line], env=shared.env, cwd=shared.dir, start_new_session=True) as pipeline:
        try:
            until(lambda: part.exists() and part.stat().st_size == size)
        finally:
            os.killpg(pipeline.pid, signal.SIGINT)
    assert shared.client.job("last").wait(60) == "cancelled"
    assert not (shared.dir / "whole").exists()


def test_a_socket_is_treated_like_a_pipe(shared):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"a\nb\nc\n")
        ours.shutdown(socket.SHUT_WR)
        line = "taskyard run --shell 'read x; echo first $x'; taskyard run -- cat"
        assert shell(shared, line, stdin=theirs) == b"first a\nb\nc\n"


@pytest.mark.parametrize("device", ["/dev/zero", "/dev/urandom"])
def test_an_endless_device_is_not_taken_for_an_empty_input(shared, device):
    assert len(shell(shared, f"taskyard run -- head -c 5 < {device}")) == 5


def test_a_task_is_retried_until_it_has_read_some_input(shared):
    script = "echo $TASKYARD_ATTEMPT >> tries; test $TASKYARD_ATTEMPT = 1 || cat; exit 3"
    assert shared.cli("run", "--retries", 5, "--shell", script, input="whole\n", status=3).stdout == "whole\n"
    assert shared.lines("tries") == ["1", "2"]


def test_input_that_cannot_be_read_is_an_error_and_not_an_empty_input(shared):
    with open(shared.dir / "write-only", "w") as file:
        run = shared.spawn("run", "--", "cat", stdin=file, stderr=subprocess.PIPE, text=True)
    assert "cannot read the standard input" in run.communicate()[1]
    assert run.returncode == 1


@pytest.mark.slow
def test_the_count_of_what_was_read_outlasts_the_server(yard):
    (yard.dir / "data").write_text("a\nb\n")
    task = "read x; touch up; until test -e go; do sleep 0.05; done; touch down"
    with open(yard.dir / "data") as file:
        run = yard.spawn("run", "--shell", task, stdin=file)
        until((yard.dir / "up").exists)
        kill(yard.server_pid)
        (yard.dir / "go").touch()
        assert run.wait() == 0
        assert file.read() == "b\n"


def test_input_is_left_alone_if_the_key_finds_a_job_that_takes_none(yard):
    command = "--key k --shell 'until [ -e go ]; do sleep 0.05; done; echo done'"
    job = yard.client.job(int(shell(yard, f"taskyard submit {command}")))
    line = f"printf 'a\\n' | (taskyard run {command} 2> said; cat) > printed"
    with subprocess.Popen(["bash", "-c", line], env=yard.env, cwd=yard.dir):
        until(lambda: "already has this key" in "".join(yard.lines("said")))
        try:
            with pytest.raises(BadInput, match="takes no input"):
                yard.client.send_input(job, InputChunk(offset=0, data=b"b"))
        finally:
            (yard.dir / "go").touch()
    assert (job.wait(), yard.lines("printed"), len(yard.lines("said"))) == ("succeeded", ["done", "a"], 1)
