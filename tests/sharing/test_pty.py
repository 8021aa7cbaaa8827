"""`run --pty`, typed at in a terminal."""

import hashlib
import os
import signal
import termios
import threading
from pathlib import Path

import psutil
import pytest

from tests.rig import is_alive, kill, until
from tests.sharing.team import running, waits_for

INNER = "inner> "


@pytest.fixture
def gpu_team(team):
    team.rig.add_worker("a", "--cpus", 2, "--gpus", "GPU-aa")
    return team


@pytest.fixture
def shell(gpu_team, terminal):
    """The terminal, at the prompt of a bash that is job 1 and holds the only GPU."""
    terminal.run("stty -g > modes")
    terminal.begin("taskyard run --pty --gpus 1 --env PS1=inner'> ' -- bash --norc")
    terminal.read_until(INNER)
    return terminal


def answer(terminal, line):
    terminal.begin(line)
    return terminal.read_until(INNER).removesuffix("\x1b[?2004h").removeprefix("\x1b[?2004l\r").strip()


def run_pid(terminal):
    (run,) = psutil.Process(terminal.shell.pid).children()
    return run.pid


def assert_back_outside(terminal, status):
    lines = terminal.finish()
    assert terminal.run('echo $?; test "$(stty -g)" = "$(cat modes)" && echo restored') == [str(status), "restored"]
    return lines


def test_a_shell_holds_its_gpu_until_it_exits(gpu_team, shell):
    assert answer(shell, "echo $CUDA_VISIBLE_DEVICES; test -t 0 -a -t 1 -a -t 2 && echo tty") == "GPU-aa\r\ntty"
    other = gpu_team.submit("--gpus 1", "true")
    waits_for(other, "busy")
    shell.begin("exit 7")
    assert_back_outside(shell, 7)
    assert other.wait(60) == "succeeded"


def test_the_window_has_its_size_at_the_start_and_after_a_resize(shell):
    assert answer(shell, "stty size") == "24 80"
    termios.tcsetwinsize(shell.keyboard, (40, 132))
    until(lambda: answer(shell, "stty size") == "40 132", "the new size")


def test_ctrl_z_fg_and_ctrl_c_reach_the_program_in_the_foreground(rig, shell):
    program = psutil.Process(int(answer(shell, "echo $$")))
    shell.begin("sh -c 'echo up; exec sleep 999'")
    shell.read_until("up\r\n")
    (sleeper,) = program.children()
    shell.type("\x1a")
    assert "Stopped" in shell.read_until(INNER)
    assert sleeper.status() == psutil.STATUS_STOPPED
    shell.begin("fg")
    until(lambda: sleeper.status() == psutil.STATUS_SLEEPING, "the program to go on")
    shell.type("\x03")
    shell.read_until(INNER)
    assert (answer(shell, "echo $?"), rig.client.job(1).state) == ("130", "running")
    shell.type("\x04")
    assert_back_outside(shell, 0)


def test_ctrl_c_skips_a_flood_that_the_terminal_has_yet_to_show(rig, shell):
    flood_bytes, job = 20_000_000, rig.client.job(1)
    shell.begin(f"sh -c 'echo $$ > pid; head -c {flood_bytes} /dev/zero; echo $((6 * 7)); exec sleep 999'")
    until(lambda: job.logs().endswith(b"42\r\n"), "the flood to reach the server")
    shell.type("\x03")
    until(lambda: not is_alive(int(rig.lines("pid")[0])), "the program to end")
    assert shell.read_until(INNER).count("\0") < flood_bytes / 2
    assert job.logs().count(b"\0") == flood_bytes
    assert answer(shell, "echo $?") == "130"


def test_each_key_is_echoed_before_the_next_is_typed(shell):
    for key in "echo abc":
        shell.type(key)
        shell.read_until(key)
    assert answer(shell, "") == "abc"


def test_backspace_erases_a_whole_character(rig, shell):
    shell.begin("echo up; head -n 1 > typed")
    shell.read_until("up\r\n")
    shell.type("aé\x7fb\n")
    shell.read_until(INNER)
    assert (rig.dir / "typed").read_bytes() == b"ab\n"


def test_a_password_is_written_nowhere(rig, shell):
    shell.begin("read -s -p word: word; echo ${#word}")
    shell.read_until("word:")
    shell.type("correct-horse-battery\n")
    assert "21" in shell.read_until(INNER)
    saved = b"".join(path.read_bytes() for path in Path(rig.home.path).rglob("*") if path.is_file())
    assert b"word:" in saved
    assert b"horse" not in saved


@pytest.mark.parametrize("crash", [False, True], ids=["calmly", "across a crash of the server"])
def test_a_large_paste_arrives_whole(rig, shell, crash):
    text = "".join(f"line {number} of the paste\n" for number in range(20_000))
    shell.begin(f"stty -echo; echo up; head -c {len(text)} > pasted; sha256sum pasted")
    shell.read_until("up\r\n")
    pasting = threading.Thread(target=shell.type, args=[text], daemon=True)
    pasting.start()
    if crash:
        until(lambda: rig.lines("pasted"), "the paste to begin")
        kill(rig.server_pid)
    assert hashlib.sha256(text.encode()).hexdigest() in shell.read_until(INNER)
    pasting.join()


@pytest.mark.parametrize("crash", [False, True], ids=["restart", "crash"])
def test_the_shell_outlasts_the_server(gpu_team, shell, crash):
    answer(shell, "kept=yes")
    gpu_team.crash_server() if crash else gpu_team.do("server restart")
    termios.tcsetwinsize(shell.keyboard, (30, 100))
    shell.type("echo $kept-$kept\n")
    shell.read_until("yes-yes")
    shell.read_until(INNER)
    until(lambda: answer(shell, "stty size") == "30 100", "the new size")
    shell.begin("exit")
    assert_back_outside(shell, 0)


def test_ctrl_c_gives_up_the_wait(gpu_team, terminal):
    running(gpu_team.submit("--gpus 1"), 1)
    terminal.run("stty -g > modes")
    terminal.begin("taskyard run --pty --gpus 1 -- bash")
    terminal.read_until("Job 2 has waited")
    terminal.type("\x03")
    assert "taskyard: cancelled job 2" in assert_back_outside(terminal, 130)
    assert gpu_team.rig.client.job(2).state == "cancelled"


def test_what_is_typed_during_the_wait_reaches_the_task(gpu_team, terminal):
    first = gpu_team.submit("--gpus 1")
    running(first, 1)
    terminal.begin("taskyard run --pty --gpus 1 --shell 'read word; echo got-$word'")
    terminal.read_until("Job 2 has waited")
    terminal.type("early\n")
    gpu_team.finish(first)
    assert "got-early" in terminal.finish()


@pytest.mark.parametrize("ending", ["hang-up", "TERM", pytest.param("KILL", marks=pytest.mark.slow)])
def test_the_task_ends_with_its_terminal(rig, shell, ending):
    answer(shell, "sleep 999 &")
    pids = [run_pid(shell), *map(int, answer(shell, "echo $$ $!").split())]
    shell.close() if ending == "hang-up" else os.kill(pids[0], signal.Signals[f"SIG{ending}"])
    assert rig.client.job(1).wait(90) == "cancelled"
    until(lambda: not any(map(is_alive, pids)), "the shell, its child and `run` to end")
    if ending == "TERM":
        assert_back_outside(shell, 143)


def test_a_cancel_from_elsewhere_gives_the_terminal_back(gpu_team, shell):
    gpu_team.do("cancel 1")
    assert any("job 1 cancelled" in line for line in assert_back_outside(shell, 129))


@pytest.mark.parametrize(
    ("arguments", "status", "told"),
    [
        ("-- no-such-program", 127, "not on the task's PATH"),
        ("--time 200ms -- sleep 999", 143, "--time limit"),
        ("--array 1-2 -- bash", 2, "to one task"),
        ("--nodes 2 -- bash", 2, "to one task"),
        ("--retries 1 -- bash", 2, "Drop --output, --retries and --preemptible"),
    ],
)
def test_what_goes_wrong_is_told_on_a_terminal_that_works(gpu_team, terminal, arguments, status, told):
    terminal.run("stty -g > modes")
    terminal.begin(f"taskyard run --pty {arguments}")
    assert told in " ".join(" ".join(assert_back_outside(terminal, status)).split())
