"""`run` takes no more of its input than its task reads."""

import random
import socket
import subprocess

import pytest

from tests.rig import kill, until


def shell(rig, line, **options):
    done = subprocess.run(["bash", "-c", line], env=rig.env, cwd=rig.dir, capture_output=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_while_read_loop_runs_for_every_line(shared):
    loop = "while read x; do taskyard run -- echo $x; done"
    assert shell(shared, f"printf 'a\\nb\\n' | {loop}") == b"a\nb\n"
    assert shell(shared, f"printf 'a\\nb\\n' > list; {loop} < list") == b"a\nb\n"


@pytest.mark.parametrize("source", ["cat data |", "exec < data;"])
def test_exactly_what_the_task_left_is_there_for_the_next_reader(shared, source):
    data = random.Random(1).randbytes(5_000_000)
    (shared.dir / "data").write_bytes(data)
    line = f"{source} (taskyard run --shell 'head -c 3000001 > first'; cat)"
    assert shell(shared, line) == data[3_000_001:]
    assert (shared.dir / "first").read_bytes() == data[:3_000_001]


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
