"""Run the command of `taskyard exec` inside an attempt.

The keeper forks a child, which connects to the agent, starts the command and relays its streams. Both are part of the
attempt's process tree, so they have its account and limits, and they end with it.
"""

import errno
import gc
import math
import os
import select
import signal
import socket
import subprocess
import termios
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from msgspec import DecodeError, msgpack

from taskyard.model.messages import guests
from taskyard.model.messages.wire import STDERR, STDOUT
from taskyard.model.signals import exit_status
from taskyard.system import process_state
from taskyard.system.unix_sockets import peer_uid
from taskyard.worker.keeper.launcher import Launcher, LaunchError
from taskyard.worker.keeper.messages import StartGuest
from taskyard.worker.keeper.signals import SignalWatch
from taskyard.worker.keeper.stdin_feeder import StdinFeeder
from taskyard.worker.keeper.terminal import open_terminal

_HANG_UP_SECONDS = 2.0  # between HUP and KILL, once the client has gone
_MOST_DRAINING_READS = 64  # a process in the background may hold the pipe too, and write for ever


def fork(order: StartGuest, launcher: Launcher, enter_limits: Callable[[], None]) -> int:
    """Fork the process that serves one guest, and return its pid. `enter_limits` is called in that process."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        gc.disable()  # an object of the keeper's must not close a descriptor whose number is used again
        enter_limits()
        signal.set_wakeup_fd(-1)
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link, suppress(ConnectionError):
            link.connect(order.address)
            if peer_uid(link) in (0, os.geteuid()):  # anyone could have taken the address after the agent gave it up
                _Relay(link, order).run(launcher)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


class _Relay:
    """Connects one command to the agent's socket, on which each packet is one message."""

    def __init__(self, link: socket.socket, order: StartGuest) -> None:
        self._link, self._order = link, order
        self._signals = SignalWatch()  # it outlasts the TERM that stops the attempt, to report the command's end
        self._poller = select.poll()
        self._streams: dict[int, int] = {}  # STDOUT or STDERR, by the descriptor to read it from
        self._terminal: int | None = None  # our side of it, if the command has one

    def run(self, launcher: Launcher) -> None:
        """Start the command, relay until it exits, and report its status. End it if the client goes first."""
        try:
            process, feed = self._start(launcher)
        except LaunchError as error:
            self._send(guests.Exited(error.exit_code, error=error.detail))
            return
        try:
            typed = self._terminal is not None
            feeder = StdinFeeder(
                feed, self._order.key, self._poller, lambda _: self._send(guests.Hungry()), typed=typed
            )
            code = self._relay(process, feeder)
            for descriptor in self._streams:
                for _ in range(_MOST_DRAINING_READS):
                    if not self._pass_output(descriptor):
                        break
            self._send(guests.Exited(exit_status(code), feeder.read_bytes))
        finally:
            _hang_up(process)

    def _start(self, launcher: Launcher) -> tuple["subprocess.Popen[bytes]", int]:
        """Start the command in a session of its own, and return it with the descriptor that feeds its input.

        Our copies of its ends of the pipes stay open, so that only data makes those readable.
        """
        target, environment = self._order.target, launcher.environment | self._order.target.env
        try:
            if target.window:
                self._terminal, stdin = open_terminal(target.window)
                stdout, stderr, feed = stdin, stdin, os.dup(self._terminal)
                self._streams = {self._terminal: STDOUT}
                environment = environment | ({b"TERM": target.term} if target.term else {})
            else:
                (stdin, feed), (our_stdout, stdout), (our_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
                self._streams = {our_stdout: STDOUT, our_stderr: STDERR}

            def prepare_child() -> None:
                os.umask(launcher.recipe.umask)
                if target.window:
                    os.login_tty(0)
                else:
                    os.setsid()
                for limit in launcher.limits:
                    process_state.set_limit(limit)

            process = subprocess.Popen(
                target.command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=launcher.recipe.cwd,
                env=environment,
                preexec_fn=prepare_child,
            )
        except OSError as error:
            is_directory = error.filename is not None and os.fsencode(error.filename) == launcher.recipe.cwd
            problem = (
                ("cannot enter the directory", launcher.recipe.cwd)
                if is_directory
                else ("cannot run", target.command[0])
            )
            raise LaunchError(*problem, error.errno) from None
        except (ValueError, IndexError):
            raise LaunchError("cannot run", b"the command", errno.EINVAL) from None
        return process, feed

    def _relay(self, process: "subprocess.Popen[bytes]", feeder: StdinFeeder) -> int:
        """Pass input and output on until the command exits, and return its code. Raise ConnectionError on a loss."""
        for descriptor in (*self._streams, self._link.fileno(), self._signals.descriptor):
            self._poller.register(descriptor, select.POLLIN)
        for descriptor in self._streams:
            os.set_blocking(descriptor, False)
        while (code := process.poll()) is None:
            wait_seconds = max(feeder.check_at - time.monotonic(), 0)
            for descriptor, _ in self._poller.poll(None if wait_seconds == math.inf else wait_seconds * 1000):
                if descriptor in self._streams:
                    self._pass_output(descriptor)
                elif descriptor == self._signals.descriptor:
                    os.read(descriptor, 4096)
                elif descriptor == self._link.fileno():
                    self._obey(process, feeder)
                else:
                    feeder.handle(descriptor)
            if (now := time.monotonic()) >= feeder.check_at:
                feeder.check(now)
        return code

    def _obey(self, process: "subprocess.Popen[bytes]", feeder: StdinFeeder) -> None:
        """Carry out one message from the client."""
        try:
            message = msgpack.decode(self._link.recv(guests.MAX_MESSAGE_BYTES), type=guests.ToGuest)
        except DecodeError:  # which includes the empty packet at the end
            raise ConnectionResetError from None
        if isinstance(message, guests.Interrupt):
            _signal_group(process, signal.SIGINT)
        elif isinstance(message, guests.Feed):
            feeder.take(message.data)
        elif isinstance(message, guests.Resize) and self._terminal is not None:
            termios.tcsetwinsize(self._terminal, (message.window.rows, message.window.columns))

    def _pass_output(self, descriptor: int) -> bool:
        """Send what the command has written to one stream. Return False if there was nothing."""
        try:
            data = os.read(descriptor, guests.PIECE_BYTES)
        except OSError:  # it would block, or the terminal was hung up as its session ended
            return False
        if data:
            self._send(guests.Printed(self._streams[descriptor], data))
        return bool(data)

    def _send(self, message: guests.FromGuest) -> None:
        self._link.send(msgpack.encode(message))


def _hang_up(process: "subprocess.Popen[bytes]") -> None:
    """End a command that is still running, as the closing of a terminal would, and kill it if that is not enough."""
    _signal_group(process, signal.SIGHUP)
    _signal_group(process, signal.SIGCONT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_HANG_UP_SECONDS)
    _signal_group(process, signal.SIGKILL)
    process.wait()


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    """Signal the command's process group, unless the command has been reaped, after which the id may be another's."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
