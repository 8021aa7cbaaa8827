"""Connect this terminal to a task, for `run --pty`. The task ends when the terminal closes."""

import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable
from contextlib import ExitStack, suppress

from taskyard.cli.commands.code import fetch_after_run
from taskyard.cli.describing import describe_cancel
from taskyard.cli.foreground.following import status_of_task
from taskyard.cli.foreground.forwarding import STILL_HERE_SECONDS
from taskyard.cli.foreground.progress import Display
from taskyard.cli.terminal import notify
from taskyard.client import BadInput, Job, TaskyardError
from taskyard.model.api import InputChunk, OutputQuery
from taskyard.model.command.recipe import Window
from taskyard.model.command.spec import JobSpec
from taskyard.model.states import State

_CTRL_C = b"\x03"
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGTERM, signal.SIGINT)


def window() -> Window:
    """Return the size of the terminal on stdin. Raise `BadInput` if it is not a terminal."""
    if not os.isatty(0):
        raise BadInput("--pty needs a terminal, and the standard input is not one. Drop --pty to pipe input in.")
    size = os.get_terminal_size(0)
    return Window(size.lines, size.columns)


def submit_and_attach(spec: JobSpec, submit: Callable[[JobSpec], Job]) -> int:
    """Submit a job, connect this terminal to it until either ends, and return the exit status."""
    endings: list[int] = []
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda caught, _: endings.append(caught))
    job = submit(spec)
    keyboard = _Keyboard(job, endings)
    signal.signal(signal.SIGWINCH, lambda *_: keyboard.wake())
    threading.Thread(target=keyboard.forward, daemon=True).start()
    try:
        _show(job, keyboard, endings)
    except (OSError, termios.error):  # the terminal has gone
        endings.append(signal.SIGHUP)
    if not endings:
        if job.client.wait(job, timeout=0.001).with_files:
            fetch_after_run(job)
        return 0 if job.state is State.SUCCEEDED else status_of_task(job)
    result = job.cancel()
    with suppress(OSError):  # the terminal has gone
        notify(describe_cancel(job.id, result))
    return 128 + endings[0]


def _show(job: Job, keyboard: "_Keyboard", endings: list[int]) -> None:
    """Print the task's output until it ends or a signal arrives in `endings`.

    The terminal goes into raw mode only once the task starts, so that Ctrl-C can still end the wait.
    """
    display = Display(job.client, bar=False)
    with ExitStack() as restoring:
        for page in job.client.output(job, OutputQuery(order="written", wait=0.1), follow=True):
            if not keyboard.is_live and (page.pieces or State.RUNNING in page.progress.counts):
                restoring.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
                tty.setraw(0, termios.TCSADRAIN)
                keyboard.is_live = True
                keyboard.wake()
            # As on any terminal, Ctrl-C drops what has yet to be shown. A flood would otherwise scroll on for minutes.
            if not page.more:
                keyboard.has_interrupted = False
            display.write([] if keyboard.has_interrupted else page.pieces)
            if not keyboard.is_live:
                display.update(page.progress)
            if endings:
                if endings[0] == signal.SIGINT and not keyboard.is_live:
                    display.pass_echo()
                return


class _Keyboard:
    """Forwards key presses and the window's size to the task."""

    def __init__(self, job: Job, endings: list[int]) -> None:
        self._job, self._endings = job, endings
        self._woken, self._waking = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.is_live = False  # the task has started, and the terminal is in raw mode
        self.has_interrupted = False  # Ctrl-C was typed since the output last caught up

    def wake(self) -> None:
        """Make `forward` send the window's size now, and notice a change of `is_live`."""
        with suppress(BlockingIOError):
            os.write(self._waking, b".")

    def forward(self) -> None:
        """Send input to the task until it wants no more or the terminal closes. This runs in its own thread."""
        offset, data = 0, b""
        try:
            while True:
                data = data or self._read()
                receipt = self._job.client.send_input(self._job, InputChunk(offset=offset, data=data, window=window()))
                if not receipt.wanted:
                    return
                offset, data = receipt.offset, data[receipt.offset - offset :]
        except (OSError, EOFError, BadInput):
            self._endings.append(signal.SIGHUP)
        except TaskyardError:  # the main thread meets the same error, and reports it
            return

    def _read(self) -> bytes:
        """Wait for typed bytes. Return none when only the window's size or a heartbeat is due."""
        ready = select.select([self._woken, *[0] * self.is_live], [], [], STILL_HERE_SECONDS)[0]
        if self._woken in ready:
            os.read(self._woken, 4096)
        if 0 not in ready:
            return b""
        if data := os.read(0, 4096):
            self.has_interrupted |= _CTRL_C in data
            return data
        raise EOFError
