"""Connect this terminal to a task, for `run --pty` and `attach`. Only a detachable task outlives the terminal."""

import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import inf

from taskyard.cli.commands.code import fetch_after_run
from taskyard.cli.describing import describe_cancel
from taskyard.cli.foreground.following import status_of_task
from taskyard.cli.foreground.pacing import Pacer
from taskyard.cli.foreground.progress import Display
from taskyard.cli.terminal import notify
from taskyard.client import BadInput, Job, TaskyardError
from taskyard.model.api import InputChunk, InputReceipt, OutputQuery
from taskyard.model.command.recipe import Window
from taskyard.model.command.spec import JobSpec
from taskyard.model.states import STARTED, State

_CTRL_C = b"\x03"
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGTERM, signal.SIGINT)
_DETACHED = 0  # stands among the signals that end a session when the user has left it, or taken it elsewhere
_REPLAYED_LINES, _REPLAYED_BYTES = 200, 64 * 1024  # of earlier output, on returning to a task
_POLL_SECONDS = 0.05
_STILL_HERE_SECONDS = 5.0  # between requests with no keys, or the server would take the sender for gone
# Undoes what a full-screen program may have set: its own screen, a hidden cursor, the mouse, pasting and colours.
_PLAIN_MODES = b"\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[m\r\n"


class _Endings(list[int]):
    """The signals that end the session, as they have come."""

    def __init__(self) -> None:
        """Catch those signals from now on."""
        self.pacer = Pacer()  # woken by each
        for number in _ENDING_SIGNALS:
            signal.signal(number, lambda caught, _: self.append(caught))

    def append(self, number: int) -> None:
        super().append(number)
        self.pacer.wake()


def window() -> Window:
    """Return the size of the terminal on stdin. Raise `BadInput` if it is not a terminal."""
    if not os.isatty(0):
        raise BadInput("--pty needs a terminal, and the standard input is not one. Drop --pty to pipe input in.")
    size = os.get_terminal_size(0)
    return Window(size.lines, size.columns)


@contextmanager
def raw_terminal() -> Iterator[None]:
    """Have the terminal on stdin pass on every key as it is typed, and restore it afterwards."""
    modes = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # it has closed
            termios.tcsetattr(0, termios.TCSADRAIN, modes)


def submit_and_attach(spec: JobSpec, submit: Callable[[JobSpec], Job]) -> int:
    """Submit a job, connect this terminal to it until either ends, and return the exit status."""
    endings = _Endings()
    return _connect(submit(spec), endings, is_detachable=spec.detachable, is_new=True)


def attach(job: Job) -> int:
    """Connect this terminal to a detachable job, beginning with its latest output, and return the exit status."""
    endings = _Endings()
    if job.state in STARTED:
        job.signal("WINCH")  # a full-screen program draws itself again
    return _connect(job, endings, is_detachable=True, is_new=False)


def _connect(job: Job, endings: _Endings, *, is_detachable: bool, is_new: bool) -> int:
    """Relay keys and output until the task or the session ends, and return the exit status."""
    keyboard = _Keyboard(job, endings, is_detachable=is_detachable)
    query = OutputQuery(order="written", wait=0.1, tail=None if is_new else _REPLAYED_LINES, tail_bytes=_REPLAYED_BYTES)
    query.seen, query.pages = "", 1
    signal.signal(signal.SIGWINCH, lambda *_: keyboard.wake())
    threading.Thread(target=keyboard.forward, daemon=True).start()
    try:
        _show(job, query, keyboard, endings)
    except (OSError, termios.error):  # the terminal has gone
        endings.append(signal.SIGHUP)
    if not endings:
        if job.client.wait(job, timeout=1).with_files:
            fetch_after_run(job)
        return 0 if job.state is State.SUCCEEDED else status_of_task(job)
    gives_up = is_new and endings[0] == signal.SIGINT and not keyboard.is_live
    result = job.cancel() if gives_up or not is_detachable else None
    with suppress(OSError):  # the terminal has gone
        if result:
            notify(describe_cancel(job.id, result))
        else:
            os.write(1, _PLAIN_MODES * (keyboard.is_live and os.isatty(1)))
            where = " in another terminal" if keyboard.is_replaced else ""
            notify(f"job {job.id} goes on{where}; `taskyard attach {job.id}` returns to it")
    return 0 if endings[0] == _DETACHED else 128 + endings[0]


def _show(job: Job, query: OutputQuery, keyboard: "_Keyboard", endings: _Endings) -> None:
    """Print the task's output until it ends or a signal arrives in `endings`.

    The terminal goes into raw mode only once the task starts, so that Ctrl-C can still end the wait.
    """
    display = Display(job.client, bar=False)
    with ExitStack() as restoring:
        pages = job.client.output(job, query, follow=True)
        for page in endings.pacer.follow(pages, lambda: inf if keyboard.is_live else display.due_at()):
            if not keyboard.is_live and (page.pieces or State.RUNNING in page.progress.counts):
                if keyboard.escape:
                    notify(f"attached to job {job.id}; to leave it running, press Enter and type ~d")
                restoring.enter_context(raw_terminal())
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


class _Escape:
    """Finds the keys that detach a terminal: ~d at the start of a line. As in ssh, ~~ there stands for one ~."""

    def __init__(self) -> None:
        self.is_found = False
        self._is_at_start = True  # of a line
        self._has_tilde = False  # one was typed there, and is held back

    def filtered(self, keys: bytes) -> bytes:
        """Return those of these keys that are meant for the task."""
        passed = b""
        for key in (keys[at : at + 1] for at in range(len(keys))):
            if self._has_tilde and key == b"d":
                self.is_found = True
                break
            is_held = self._is_at_start and key == b"~"
            if not is_held:
                passed += b"~" + key if self._has_tilde and key != b"~" else key
            self._has_tilde, self._is_at_start = is_held, key in b"\r\n"
        return passed


class _Keyboard:
    """Forwards key presses and the window's size to the task."""

    def __init__(self, job: Job, endings: _Endings, *, is_detachable: bool) -> None:
        self._job, self._endings = job, endings
        self._name = os.urandom(8).hex() if is_detachable else ""  # by which the server tells it from other terminals
        self.escape = _Escape() if is_detachable else None
        self.is_replaced = False  # another terminal has attached
        self._woken, self._waking = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.is_live = False  # the task has started, and the terminal is in raw mode
        self.has_interrupted = False  # Ctrl-C was typed since the output last caught up

    def wake(self) -> None:
        """Make `forward` send the window's size now, and notice a change of `is_live`."""
        with suppress(BlockingIOError):
            os.write(self._waking, b".")

    def forward(self) -> None:
        """Send input to the task until it wants no more or the terminal closes. This runs in its own thread."""
        try:
            receipt, data = self._take_over() if self.escape else InputReceipt(0, wanted=True), b""
            while receipt.wanted and (data or not (self.escape and self.escape.is_found)):
                offset, data = receipt.offset, data or self._read()
                receipt = self._send(offset, data)
                data = data[receipt.offset - offset :]
            self.is_replaced = receipt.replaced
            if receipt.wanted or receipt.replaced:
                self._endings.append(_DETACHED)
        except (OSError, EOFError, BadInput):
            self._endings.append(signal.SIGHUP)
        except TaskyardError:  # the main thread meets the same error, and reports it
            return

    def _take_over(self) -> InputReceipt:
        """Replace any other terminal, and wait until the task listens. The receipt says where its input goes on."""
        receipt = self._send(0, b"", takes_over=True)
        while receipt.wanted and not receipt.listening:
            if select.select([self._woken], [], [], _POLL_SECONDS if self.is_live else _STILL_HERE_SECONDS)[0]:
                os.read(self._woken, 4096)
            receipt = self._send(0, b"")
        return receipt

    def _send(self, offset: int, data: bytes, *, takes_over: bool = False) -> InputReceipt:
        """Send keys, if there are any, with the window's size."""
        chunk = InputChunk(offset=offset, data=data, window=window(), sender=self._name, takes_over=takes_over)
        return self._job.client.send_input(self._job, chunk)

    def _read(self) -> bytes:
        """Wait for typed bytes. Return none when only the window's size or a heartbeat is due."""
        ready = select.select([self._woken, *[0] * self.is_live], [], [], _STILL_HERE_SECONDS)[0]
        if self._woken in ready:
            os.read(self._woken, 4096)
        if 0 not in ready:
            return b""
        if data := os.read(0, 4096):
            self.has_interrupted |= _CTRL_C in data
            return self.escape.filtered(data) if self.escape else data
        raise EOFError
