import os
import signal
import subprocess
from subprocess import PIPE

import pytest

from tests.rig import until

GATE = "until test -e go; do sleep 0.05; done"


def test_run_passes_on_both_streams_and_the_exit_status(yard):
    done = yard.cli("run", "--shell", r"printf '\200\0out'; printf err >&2; exit 7", status=7, text=False)
    assert (done.stdout, done.stderr) == (b"\x80\0out", b"err")


def test_run_says_why_a_task_ended_when_the_task_could_not(yard):
    for arguments, status, told in [
        (["--shell", "kill -USR1 $$"], 128 + signal.SIGUSR1, "SIGUSR1"),
        (["--", "no-such-program"], 127, "no-such-program"),
        (["--", "echo hi"], 127, "use --shell"),
        (["--time", "200ms", "--", "sleep", 999], 128 + signal.SIGTERM, "--time limit"),
        (["--after", "last", "--", "true"], 1, "skipped"),
    ]:
        assert told in yard.cli("run", *arguments, status=status).stderr


def test_arguments_reach_the_program_unchanged(yard):
    done = yard.cli("run", "--", "printf", "[%s]", "a 'b'", "", "$HOME", "*", "{}", "--help", b"\xff", text=False)
    assert done.stdout == b"[a 'b'][][$HOME][*][{}][--help][\xff]"


@pytest.mark.parametrize("command", [["--", "printf", "[%s]", "{}"], ["--shell", "printf '[%s]' {}"]])
def test_a_line_that_looks_like_code_stays_text(yard, command):
    assert yard.cli("run", "--each", "-", *command, input="$(touch x); y\n").stdout == "[$(touch x); y]"
    assert not (yard.dir / "x").exists()


def test_piped_input_reaches_a_single_task_whole(yard):
    data = os.urandom(3_000_000)
    assert yard.cli("run", "--", "cat", input=data, text=False).stdout == data
    assert yard.cli("run", "--", "cat", input="").stdout == ""
    assert yard.cli("run", "--array", "1-2", "--", "cat", input="for nobody").stdout == ""


def test_input_and_output_flow_while_the_task_runs(yard):
    run = yard.spawn("run", "--", "cat", stdin=PIPE, stdout=PIPE, bufsize=0)
    for line in (b"one\n", b"two\n"):
        run.stdin.write(line)
        assert run.stdout.readline() == line
    run.stdin.close()
    assert run.wait() == 0


def test_run_ends_with_its_task_though_the_input_stays_open(yard):
    assert yard.spawn("run", "--", "true", stdin=PIPE).wait() == 0


@pytest.mark.parametrize(("options", "printed"), [([], "2a 2b 1a 1b"), (["--keep-order"], "1a 1b 2a 2b")])
def test_each_tasks_output_comes_in_one_piece(yard, options, printed):
    script = f"echo {{}}a; if test {{}} = 1; then {GATE}; fi; echo {{}}b"
    run = yard.spawn("run", "--array", "1-2", *options, "--shell", script, stdout=PIPE, text=True)
    until(lambda: any("succeeded" in job.counts for job in yard.client.jobs()))
    (yard.dir / "go").touch()
    assert run.communicate()[0].split() == printed.split()


def test_failures_among_many_tasks_give_status_1_and_are_named(yard):
    done = yard.cli("run", "--each", "-", "--shell", "test {} = good || exit 9", input="good\nbad\n", status=1)
    assert "1.1 (bad) failed: exit status 9" in done.stderr
    assert "taskyard retry 1" in done.stderr


def test_run_says_why_nothing_starts(yard):
    run = yard.spawn("run", "--hold", "--", "true", stderr=PIPE, text=True)
    assert "Job 1 has waited" in run.stderr.readline()
    assert "held" in run.stderr.readline()
    yard.cli("release", 1)
    assert run.wait() == 0


@pytest.mark.parametrize("presses", [1, 2])
def test_an_interrupt_cancels_the_job_even_when_repeated_at_once(yard, presses):
    yard.client.config(kill_grace="1s")
    run = yard.spawn("run", "--shell", "trap '' TERM; echo up; sleep 999", stdout=PIPE)
    run.stdout.readline()
    for _ in range(presses):
        run.send_signal(signal.SIGINT)
        until(lambda: run.poll() is not None or not has_pending_signal(run.pid))
    assert run.wait() == 130
    assert yard.client.job(1).wait() == "cancelled"


def has_pending_signal(pid):
    with open(f"/proc/{pid}/status") as status:
        return any(line.startswith("ShdPnd") and int(line.split()[1], 16) for line in status)


def test_a_reader_that_leaves_ends_run_and_logs_quietly(yard):
    for arguments, told in [
        (["run", "--shell", "while seq 50000; do sleep 0.1; done"], "cancelled job 1"),
        (["logs", 1], ""),
        (["submit", "--dry-run", "--array", "1-1000000", "--", "echo", "{}"], ""),
    ]:
        process = yard.spawn(*arguments, stdout=PIPE, stderr=PIPE, text=True)
        assert process.stdout.readline().endswith("1\n")
        until(lambda: len(yard.client.job(1).logs()) > 200_000, "more output than a pipe holds")
        process.stdout.close()
        assert process.wait() == 128 + signal.SIGPIPE
        complaint = process.stderr.read()
        assert told in complaint
        assert len(complaint.splitlines()) == bool(told)
    assert yard.client.job(1).wait() == "cancelled"


@pytest.mark.parametrize("closing", ["<&-", ">&-", "2>&-"])
def test_a_closed_standard_stream_does_no_harm(yard, closing):
    line = f"taskyard run --shell 'cat; echo out; echo err >&2; exit 5' {closing}"
    done = subprocess.run(line, shell=True, env=yard.env, cwd=yard.dir, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 5
    assert b"Traceback" not in done.stderr


def test_output_is_whole_through_a_pipe_that_does_not_block(yard):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    run = yard.spawn("run", "--", "head", "-c", 3_000_000, "/dev/zero", stdout=writing, env={"PYTHONUNBUFFERED": "1"})
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert (len(pipe.read()), run.wait()) == (3_000_000, 0)


def test_output_that_cannot_be_written_is_an_error_and_is_kept(yard):
    with open("/dev/full", "wb") as full:
        run = yard.spawn("run", "--", "echo", "kept", stdout=full, stderr=PIPE, text=True)
    assert "taskyard logs 1" in run.communicate()[1]
    assert (run.returncode, yard.client.job(1).logs()) == (1, b"kept\n")


@pytest.mark.parametrize("tasks", ["--each one", "--table table", "--array 1"])
def test_a_list_of_one_task_leaves_the_callers_input_alone(yard, tasks):
    (yard.dir / "one").write_text("a\n")
    (yard.dir / "table").write_text("column\na\n")
    line = f"taskyard run {tasks} --shell 'wc -c'; cat"
    done = subprocess.run(line, shell=True, env=yard.env, cwd=yard.dir, input=b"mine\n", capture_output=True)
    assert done.stdout.split() == [b"0", b"mine"]


def test_an_interrupt_during_the_imports_prints_nothing(rig):
    (rig.dir / "click.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    run = rig.spawn("ls", env={"PYTHONPATH": str(rig.dir)}, prefix=["env", "--default-signal"], stderr=PIPE)
    assert (run.communicate()[1], run.returncode) == (b"", -signal.SIGINT)


def test_a_task_that_is_skipped_after_a_retry_is_not_given_its_earlier_status(yard):
    job = yard.submit(shell=f"{GATE}; exit 9", array="1-2", max_fails=1)
    until(lambda: job.show().counts == {"running": 2})
    (yard.dir / "go").touch()
    job.wait()
    yard.cli("drain", "w")
    yard.add_worker("narrow", "--cpus", 1)
    told = yard.cli("retry", job, "--wait", status=1).stderr
    assert "1.1 failed: exit status 9\n  1.2 skipped\n" in told
    assert [task.exit_code for task in job.show().tasks] == [9, None]
