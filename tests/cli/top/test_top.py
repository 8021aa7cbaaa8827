"""`taskyard top` on a pseudo-terminal, whose screen an emulator reads."""

import os
import select
import signal
import termios
from contextlib import closing

import pyte
import pytest

from taskyard.cli.top.app import share_lines
from taskyard.model.messages.wire_use import Figures
from tests.access.site import Site
from tests.rig import kill, until
from tests.web.puppets import GIB, Theatre

UP, DOWN = "\x1b[A", "\x1b[B"


class Top:
    def __init__(self, rig, columns, *arguments):
        self._keyboard, terminal = os.openpty()
        termios.tcsetwinsize(terminal, (24, columns))
        self._screen = pyte.Screen(columns, 24)
        self._stream = pyte.ByteStream(self._screen)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        env = {"TERM": "xterm", "LC_ALL": "C.UTF-8", "COLUMNS": "", "LINES": ""}
        self.process = rig.spawn("top", *arguments, env=env, **streams)
        self._terminal = terminal

    def line_with(self, *words):
        """Wait for a line on the screen that has all these words."""

        def found():
            while select.select([self._keyboard], [], [], 0)[0]:
                self._stream.feed(os.read(self._keyboard, 65536))
            return next((line for line in self._screen.display if all(word in line for word in words)), None)

        try:
            return until(found, f"{words} on the screen")
        finally:
            print("\n".join(self._screen.display))

    def press(self, keys):
        os.write(self._keyboard, keys.encode())

    def resize(self, columns):
        termios.tcsetwinsize(self._terminal, (24, columns))
        self._screen.resize(24, columns)
        self.process.send_signal(signal.SIGWINCH)

    def close(self):
        self.process.kill()
        os.close(self._keyboard)
        os.close(self._terminal)


def test_lines_go_to_the_tables_that_want_them():
    assert share_lines([3, 0, 100, 50], 22) == [3, 0, 10, 9]
    assert share_lines([3, 4, 5, 1], 22) == [3, 4, 5, 1]


@pytest.mark.slow
def test_output_and_reasons_are_read_and_a_task_is_cancelled(yard):
    running = yard.submit(
        shell="printf '1%%\\r[red]task %s\\n' $TASKYARD_INDEX; sleep 600", array="1-2", name="[b]sweep"
    )
    until(lambda: running.logs().count(b"task") == 2)
    waiting = yard.submit(["true"], cpus=9, name="wide")
    with closing(Top(yard, 80)) as top:
        top.line_with(f"{running}.2", "[b]sweep")
        top.press(f"{DOWN}l")
        assert top.line_with("task 2").strip() == "[red]task 2"
        top.press("q")
        top.line_with("Waiting")
        top.press("c")
        top.line_with(f"Cancel task {running}.2")
        top.press("n")
        top.line_with(f"{running}.2", "[b]sweep", "/1")
        assert running.show().counts == {"running": 2}
        top.press(f"{UP}c")
        top.line_with(f"Cancel task {running}.1")
        top.press("y")
        until(lambda: [task.state for task in running.show().tasks] == ["cancelled", "running"])
        top.line_with(f"{running}.1: cancel")
        top.press("\tw")
        top.line_with(waiting.why().reasons[0].message)
        kill(yard.server_pid)
        top.line_with("no server answers")
        top.press("q")
        top.line_with("Waiting")
        top.press("q")
        assert top.process.wait() == 0
    assert yard.server_pid is None


@pytest.mark.slow
def test_use_holders_and_idle_gpus_are_shown_at_any_width_and_printed_once(rig):
    with closing(Site(rig).start(unreachable_after="1h", lost_after="2h")) as site:
        theatre = Theatre(site)
        box = theatre.attach("box", gpus=2)
        job = theatre.submit({"running": 1}, gpus=1, cpus=4, mem="8G", name="a-long-name-" * 5)
        theatre.submit({"waiting": 1}, gpus=2, name="blocked")
        box.measure(Figures(1.5, 2 * GIB, 0, GIB), {"0": 720})
        until(lambda: site.client.running().tasks[0].usage)
        printed = rig.cli("top", "--once").stdout
        assert printed.startswith("1 running, 1 waiting, 4/8 CPUs held, 1/2 GPUs held, 1 free\n")
        assert all(words in printed for words in ("1.5/4", "2G/8G", f"idle for 12m: job {job}", "workers are busy"))
        assert rig.json("top", "--user", "someone-else")["waiting"] == {"jobs": [], "total": 0}
        with closing(Top(rig, 160)) as top:
            box.measure(Figures(1.5, 2 * GIB, 0, GIB), {"0": 720})
            top.line_with("a-long-name-" * 5, "default", "1.5/4", "2G/8G", "idle", "1G/16G")
            top.resize(80)
            top.line_with("…", "1.5/4", "2G/8G", "idle")
            top.line_with("blocked", "the workers are busy")
        theatre.clear()
