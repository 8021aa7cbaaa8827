"""Interactive jobs that outlive their terminal."""

from contextlib import closing

import pytest

from taskyard.client.daemon import local
from tests.rig import kill, until
from tests.terminal import Terminal

SHELL = "--env PS1=inner'> ' -- bash --norc"


def ask(terminal, line, answer):
    terminal.type(line + "\r")
    terminal.read_until(answer)


@pytest.mark.slow
def test_a_session_outlives_its_terminal_and_the_server_and_moves_between_terminals(yard, terminal):
    with closing(Terminal(yard)) as first:
        first.begin(f"taskyard run --pty --detachable {SHELL}")
        first.read_until("inner> ")
        ask(first, "kept=$((6 * 7)); echo set to $kept", "set to 42")
    kill(yard.server_pid)
    yard.start(worker=False)

    terminal.begin("taskyard attach 1")
    terminal.read_until("set to 42")  # the latest output is shown again
    ask(terminal, "echo still $kept", "still 42")
    ask(terminal, "~~x 2>&1 | cut -d: -f2-", " ~x: command not found")
    terminal.type("left=yes\r~d")
    assert "job 1 goes on; `taskyard attach 1`" in " ".join(terminal.finish())
    assert terminal.run("echo $?") == ["0"]

    terminal.begin("taskyard attach last")
    ask(terminal, "echo left $left", "left yes")
    with closing(Terminal(yard)) as other:
        other.begin("taskyard attach 1")
        other.read_until("left yes")
        ask(other, "echo moved $kept", "moved 42")
        terminal.type("x")
        assert "goes on in another terminal" in " ".join(terminal.finish())
        other.begin("exit 5")
        other.finish()
        assert other.run("echo $?") == ["5"]
    assert "has ended as failed" in " ".join(terminal.run("taskyard attach 1"))


IMPATIENT = """
import runpy, taskyard.server.streams.keystrokes as keystrokes
keystrokes.SENDER_GONE_SECONDS = 0.5
runpy.run_module("taskyard", run_name="__main__")
"""


@pytest.mark.slow
def test_a_submitted_session_waits_for_a_terminal_and_an_ordinary_one_does_not(rig, terminal):
    rig.spawn(prefix=["sh", "-c", 'exec python -c "$0" server run --no-worker 2> ../server.log', IMPATIENT])
    until(lambda: local.status(rig.home).running, "the server")
    rig.client.config(max_memory_percent=100)
    rig.add_worker("w", "--cpus", 2, "--gpus", "none")
    assert terminal.run(f"taskyard submit --pty {SHELL}") == ["1"]
    ordinary = rig.submit(["sleep", "999"], pty={"rows": 24, "columns": 80}, stdin=True)
    assert (ordinary.wait(60), rig.client.job(1).state) == ("cancelled", "running")

    batch = rig.submit(["true"], hold=True)
    assert "taskyard exec --pty" in " ".join(terminal.run(f"taskyard attach {batch}"))
    terminal.begin("taskyard attach 1")
    terminal.read_until("inner> ")
    ask(terminal, "stty size; exit", "24 80")
    assert rig.client.job(1).wait(60) == "succeeded"
