"""`taskyard exec`, on a real worker."""

import os
import signal
import subprocess
import termios

import pytest

from tests.rig import TASKYARD, is_alive, until

NOTE_AND_SLEEP = "echo $$ > pid; exec sleep 999"


@pytest.fixture
def job(yard):
    (yard.dir / "sub").mkdir()
    made = yard.submit(shell="until [ -e ../go ]; do sleep 0.05; done", cwd=yard.dir / "sub", env={"K": "the task's"})
    yard.wait_for(made, "running")
    return made


def guest_pid(rig):
    return int(until(lambda: rig.lines("sub/pid"), "the command to start")[0])


def test_a_command_has_the_tasks_surroundings_and_its_own_streams_and_status(yard, job):
    script = 'echo "$K $TASKYARD_JOB_ID $TASKYARD_CPUS" "$(pwd)"; printf "\\377" >&2; exit 7'
    done = yard.cli("exec", job, "--", "sh", "-c", script, env={"K": "the caller's"}, status=7, text=False)
    assert (done.stdout, done.stderr) == (f"the task's 1 1 {yard.dir}/sub\n".encode(), b"\xff")
    data = os.urandom(3_000_000)
    assert yard.cli("exec", "last", "--", "cat", input=data, text=False).stdout == data
    assert "cannot run no-such: No such file" in yard.cli("exec", job, "--", "no-such", status=127).stderr

    loop = f'while read x; do "$@" exec {job} -- echo $x; done'
    read = subprocess.run(["sh", "-c", loop, "sh", *TASKYARD], input=b"a\nb\n", env=yard.env, capture_output=True)
    assert read.stdout == b"a\nb\n"  # it takes no input that its command has not read
    assert (job.logs(), job.state) == (b"", "running")


def test_a_command_ends_with_its_client_and_with_its_task(yard, job):
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        client = yard.spawn("exec", job, "--", "sh", "-c", NOTE_AND_SLEEP)
        pid = guest_pid(yard)
        client.send_signal(number)
        assert client.wait(60) == status
        until(lambda pid=pid: not is_alive(pid), "the command to end")
        (yard.dir / "sub/pid").unlink()

    client = yard.spawn("exec", job, "--", "sh", "-c", NOTE_AND_SLEEP)
    pid = guest_pid(yard)
    (yard.dir / "go").touch()
    assert (job.wait(60), client.wait(60), is_alive(pid)) == ("succeeded", 128 + signal.SIGTERM, False)
    assert job.show().tasks[0].attempts[0].detail == ""  # the task itself left nothing running
    assert "is not running" in yard.cli("exec", job, "--", "true", status=1).stderr


def test_a_command_counts_against_the_memory_of_the_task_that_is_named(yard):
    array = yard.submit(["sleep", "999"], array="4-5", mem="100M")
    until(lambda: array.show().counts == {"running": 2}, "both tasks")
    assert "Name one" in yard.cli("exec", array, "--", "true", status=2).stderr
    yard.cli("exec", array.task(5), "--", "python", "-c", "x = b'x' * 2**28; import time; time.sleep(99)", status=None)
    assert array.task(5).wait(60) == "failed"
    assert (array.task(5).show().tasks[0].attempts[0].cause, array.task(4).state) == ("memory-limit", "running")


def test_a_shell_gets_a_terminal(yard, job, terminal):
    terminal.run("stty -g > modes")
    terminal.begin(f"taskyard exec {job} --pty -- env PS1=inner'> ' bash --norc")
    terminal.read_until("inner> ")
    termios.tcsetwinsize(terminal.keyboard, (40, 132))
    terminal.begin('until [ "$(stty size)" = "40 132" ]; do sleep 0.02; done; echo $TERM $((6 * 7)); sleep 999')
    terminal.read_until("xterm 42")
    terminal.type("\x03")
    terminal.read_until("inner> ")
    terminal.begin("exit 3")
    terminal.finish()
    assert terminal.run('echo $?; test "$(stty -g)" = "$(cat modes)" && echo restored') == ["3", "restored"]


def test_only_its_owner_enters_a_job_and_only_with_the_rights_that_submitted_it(site):
    alice, bob = site.user("alice"), site.user("bob")
    alice.add_worker("hers", "--cpus", 2, "--gpus", "none")
    alice.wait_for(job := alice.submit(["sleep", "999"]), "running")
    assert alice.cli("exec", job, "--", "echo", "in").stdout == "in\n"
    assert "belongs to alice" in bob.cli("exec", job, "--", "true", status=1).stderr

    as_admin = {"TASKYARD_SERVER": site.token("alice-admin", "admin", "alice")}
    mighty = alice.client.job(alice.cli("submit", "--", "sleep", "999", env=as_admin).stdout.strip())
    alice.wait_for(mighty, "running")
    assert "an admin's rights" in alice.cli("exec", mighty, "--", "true", status=1).stderr
    alice.cli("exec", mighty, "--", "true", env=as_admin)
