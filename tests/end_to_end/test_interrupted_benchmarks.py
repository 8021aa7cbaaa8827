"""However the benchmarks end, they leave no process and no temporary file behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig import is_alive, until

# This leaves a daemon in a session of its own, with a frozen child. Both ignore every signal that can be ignored.
PROGRAM = """
import os, signal, sys, tempfile
from pathlib import Path
from benchmarks.cleanup import run_and_clean_up

def work(folder):
    (folder / "state").touch()
    if os.fork() == 0:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if os.fork() == 0:
            if os.fork() == 0:
                print(tempfile.mkdtemp(), os.getppid(), os.getpid(), flush=True)
                os.kill(os.getpid(), signal.SIGSTOP)
            signal.pause()
        os._exit(0)
    return int(input())

sys.exit(run_and_clean_up(work, Path(sys.argv[1])))
"""


@pytest.mark.parametrize(
    ("ending", "status"), [("Ctrl-C", 130), ("TERM", 143), ("closed terminal", None), ("error", 1), ("result", 3)]
)
def test_nothing_is_left(ending, status, tmp_path):
    keyboard, terminal = os.openpty()
    command = ["env", "--default-signal", "setsid", "--ctty", sys.executable, "-c", PROGRAM, tmp_path]
    with (
        subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as bench,
        open(keyboard, "wb", buffering=0) as keys,
    ):
        os.close(terminal)
        temporary, *daemons = bench.stdout.readline().split()
        assert [is_alive(int(pid)) for pid in daemons] == [True, True]
        if ending == "TERM":
            bench.send_signal(signal.SIGTERM)
        elif ending == "closed terminal":  # it races with the end of the input, so either may give the status
            keys.close()
        else:
            keys.write({"Ctrl-C": b"\x03", "error": b"no number\n", "result": b"3\n"}[ending])
        until(lambda: bench.poll() is not None, "the benchmarks to end")

    assert bench.returncode in ([status] if status else [1, 129])
    assert [is_alive(int(pid)) for pid in daemons] == [False, False]
    assert not os.path.exists(temporary)
    assert not list(tmp_path.iterdir())
