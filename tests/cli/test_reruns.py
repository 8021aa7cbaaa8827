"""What `run` and `logs -f` leave in stdout is what `logs` prints, also when tasks run again. Otherwise they fail."""

import signal
from subprocess import PIPE, STDOUT

import psutil
import pytest

from taskyard import TaskyardError
from taskyard.model.api import OutputQuery
from tests.rig import until

FIRST = "test $TASKYARD_ATTEMPT = 1"
PAUSE = f"if {FIRST}; then echo $PPID > keeper; exec sleep 999; fi"
DIFFERS = f"echo attempt $TASKYARD_ATTEMPT; {PAUSE}; echo end"
FAILS_ONCE = f"echo {{}} try $TASKYARD_ATTEMPT; ! {FIRST}"


def kill_attempt(rig):
    """Kill the keeper of the attempt that has paused, so that the task runs again."""
    (pid,) = until(lambda: rig.lines("keeper"), "the first attempt")
    (rig.dir / "keeper").unlink()
    psutil.Process(int(pid)).send_signal(signal.SIGKILL)


def run_into_file(rig, arguments, *, before="", meanwhile="", **options):
    path = rig.dir / "file"
    path.write_text(before)
    with open(path, "a" if before else "w") as file:
        process = rig.spawn(*arguments, stdout=file, **{"stderr": PIPE} | options)
        until(lambda: "attempt 1" in path.read_text(), "the first attempt's output")
        file.write(meanwhile)
    kill_attempt(rig)
    process.communicate()
    return process.returncode, path.read_text()


def test_a_file_has_only_the_attempt_that_counts(shared):
    assert run_into_file(shared, ["run", "--shell", DIFFERS]) == (0, "attempt 2\nend\n")
    assert shared.cli("logs", "last").stdout == "attempt 2\nend\n"


def test_what_was_in_the_file_before_stays(shared):
    arguments = ["run", "--shell", f"echo error >&2; {DIFFERS}"]
    status, text = run_into_file(shared, arguments, before="kept\n", stderr=STDOUT)
    assert (status, text[:5], sorted(text.splitlines())) == (0, "kept\n", ["attempt 2", "end", "error", "kept"])


def test_a_silent_last_attempt_leaves_the_file_empty(shared):
    assert run_into_file(shared, ["run", "--shell", f"{FIRST} && echo attempt 1; {PAUSE}"]) == (0, "")


def test_what_others_wrote_to_the_file_is_never_cut(shared):
    status, text = run_into_file(shared, ["run", "--shell", DIFFERS], before="kept\n", meanwhile="other\n")
    assert (status, text) == (1, "kept\nattempt 1\nother\nattempt 2\nend\n")


def test_logs_follows_in_the_same_way(shared):
    job = shared.submit(shell=DIFFERS)
    assert run_into_file(shared, ["logs", "-f", job]) == (0, "attempt 2\nend\n")


@pytest.mark.parametrize(
    ("script", "status", "rest"), [(f"echo same; {PAUSE}; echo end", 0, "end\n"), (DIFFERS, 1, "attempt 2\nend\n")]
)
def test_a_pipe_goes_on_if_the_new_attempt_repeats_the_old_and_else_fails(shared, script, status, rest):
    run = shared.spawn("run", "--shell", script, stdout=PIPE, stderr=PIPE, text=True)
    run.stdout.readline()
    kill_attempt(shared)
    printed, told = run.communicate()
    assert (run.returncode, printed) == (status, rest)
    assert ("could not be taken back" in told) == bool(status)


@pytest.mark.parametrize("tasks", [["--array", "1-2"], ["--array", "1-2", "--keep-order"], ["--array", "1"]])
def test_attempts_that_are_retried_are_left_out(shared, tasks):
    printed = shared.cli("run", *tasks, "--retries", 1, "--shell", FAILS_ONCE).stdout
    assert sorted(printed.splitlines()) == shared.cli("logs", "last").stdout.splitlines()
    assert printed.count("try 2") == printed.count("\n") > 0


def test_a_task_that_is_cancelled_before_its_retry_has_its_output_printed(yard):
    script = "echo {}; until test -e go; do sleep 0.05; done; false"
    run = yard.spawn("run", "--array", "1-2", "--retries", 1, "--shell", script, stdout=PIPE, text=True)
    until(lambda: [job.counts for job in yard.client.jobs()] == [{"running": 2}])
    yard.client.drain("w")
    (yard.dir / "go").touch()
    until(lambda: yard.client.job(1).show().counts == {"waiting": 2})
    yard.client.cancel(1)
    assert (run.communicate()[0], run.returncode) == ("1\n2\n", 1)


def test_a_task_that_is_retried_by_hand_replaces_its_output_in_a_file(yard):
    script = f"test {{}} = 1 || until test -e go; do sleep 0.05; done; {FAILS_ONCE} || test {{}} = 2"
    with open(yard.dir / "file", "w") as file:
        run = yard.spawn("run", "--array", "1-2", "--keep-order", "--shell", script, stdout=file)
    until(lambda: yard.lines("file") == ["1 try 1"])
    yard.client.retry("1.1")
    (yard.dir / "go").touch()
    assert (run.wait(), yard.lines("file")) == (0, ["1 try 2", "2 try 1"])


def test_a_follower_in_python_is_told(shared):
    job = shared.submit(shell=DIFFERS)
    pages = shared.client.output(job, OutputQuery(), follow=True)
    next(page for page in pages if page.pieces)
    kill_attempt(shared)
    with pytest.raises(TaskyardError, match="ran again"):
        list(pages)


def test_keep_order_shows_a_terminal_the_running_task(yard, terminal):
    script = "echo begun{}; until test -e go; do sleep 0.05; done; echo ended{}"
    terminal.begin(f"taskyard run --array 1-2 --keep-order --shell '{script}'")
    terminal.read_until("begun1")
    (yard.dir / "go").touch()
    assert [line for line in terminal.finish() if line.startswith(("begun", "ended"))] == ["ended1", "begun2", "ended2"]
