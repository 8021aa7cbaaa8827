"""One attempt inside its keeper: start it, catch its output, enforce its limits, and say how it ended."""

import math
import os
import resource
import select
import signal
import stat
import termios
import time
from contextlib import suppress
from functools import partial

from taskyard.model.code.record import Source
from taskyard.model.command.recipe import Window
from taskyard.model.messages.wire import STDERR, STDOUT, Ended, Input, SetPaused, SetTimeLimit, Signal
from taskyard.model.messages.wire_use import WarnTask
from taskyard.model.signals import MARK_VARIABLE, Whom, exit_status
from taskyard.model.states import Cause
from taskyard.model.text import from_bytes, printable
from taskyard.model.units import format_duration
from taskyard.system import pipes
from taskyard.worker.disk.brief_output import HoldingWriter
from taskyard.worker.host import tree
from taskyard.worker.keeper.agent_link import AgentLink
from taskyard.worker.keeper.confinement import Confinement
from taskyard.worker.keeper.launcher import Launcher, LaunchError
from taskyard.worker.keeper.messages import (
    GiveWay,
    Launch,
    Launched,
    Measure,
    Measured,
    Retire,
    SetCores,
    StartGuest,
    Stop,
    ToKeeper,
    Withdraw,
    Wrote,
)
from taskyard.worker.keeper.output_files import SharedFile
from taskyard.worker.keeper.signals import SignalWatch
from taskyard.worker.keeper.stdin_feeder import StdinFeeder
from taskyard.worker.keeper.terminal import open_terminal

_ANNOUNCE_SECONDS = 0.01
_NOTIFY_SECONDS = 0.02
_ECHO_SECONDS = 0.001
_LINGER_SECONDS = 0.5  # lets a `tee` or a `gzip` that the task left behind finish its output
# A TERM for every process may reach the task first. After all but a short task, the keeper waits a little for its own.
_SHORT_SECONDS, _TERM_WAIT_FRACTION, _MOST_TERM_WAIT_SECONDS = 0.5, 0.002, 0.05
_KILL_AGAIN_SECONDS = 0.05
_READ_BYTES = 256 * 1024
_FLOOD_BYTES = 8 * 1024 * 1024  # after this much output, its pipe is enlarged
_MOST_DRAINING_READS = 64  # a process outside the tree may hold the pipe too, and write for ever
_MOST_NAMES = 5  # of the leftover processes, in an attempt's detail
NEVER = math.inf


class Attempt:
    """Runs one attempt's process tree to its end, in a loop that polls its output, its signals and the agent."""

    def __init__(
        self,
        launch: Launch,
        agent: AgentLink,
        launcher: Launcher,
        confinement: Confinement,
        signals: SignalWatch,
        spool: str,
    ) -> None:
        self.launch = launch
        self.agent = agent
        self.launcher = launcher
        self.confinement = confinement
        self.signals = signals
        confinement.prepare(launch)
        self.started_at, self.began = time.time(), time.monotonic()  # in Unix seconds, and by the monotonic clock
        self.output = HoldingWriter(spool, launch.key, launch.min_free_disk_bytes)
        if launch.is_runner:
            self.output.flush()
        self.memory = confinement.memory
        self.poller = select.poll()
        self.streams: dict[int, int] = {}  # STDOUT or STDERR, by the reading end of each pipe
        self.caught_bytes = 0  # of output, since a pipe was last enlarged
        self.shared_files: dict[int, SharedFile] = {}  # by stream
        # To close at the end. Writing ends stay open too, so only data wakes the keeper.
        self.descriptors: list[int] = []
        self.pid = 0  # of the first process
        self.source: Source | None = None  # the version of its project that it started on
        self.is_paused = False  # its processes are frozen, apart from its guests
        self.guests: set[int] = set()  # the processes that serve `taskyard exec`
        self.status: int | None = None  # the first process's wait status, once it has ended
        self.cause, self.detail = Cause.EXITED, ""  # why it was stopped, or EXITED if it was not
        self.cpu_seconds, self.largest_bytes = 0.0, 0  # of the reaped processes: total time, and largest size
        self.terminal: int | None = None  # our side of the pseudo-terminal, under --pty
        self.notify_seconds = _NOTIFY_SECONDS  # how long output may wait before the agent is told
        self.feeder: StdinFeeder | None = None  # if the submitter sends input

        # The timers: when to do each of these next, by the monotonic clock.
        self.announce_at = self.began + _ANNOUNCE_SECONDS  # tell the agent that it has started
        self.sample_at = self.began + self.memory.first_sample_seconds  # measure its memory
        self.notify_at = NEVER  # tell the agent of new output
        self.linger_until = NEVER  # stop the processes that have outlived the first
        self.kill_at = NEVER  # send KILL; set once the task is being stopped
        self.limit_at = NEVER  # stop it for its time limit
        self.signal_at = NEVER  # send the early signal of --signal
        self.has_signalled = False  # whether the signal of --signal has been sent

    def run(self) -> Ended:
        """Start the task, supervise it until no process is left, and return its end. Raises LaunchError."""
        try:
            self._start()
            self._supervise()
            breach = self.confinement.release(self.launch, has_failed=bool(self.status))
            if breach and self.cause is Cause.EXITED:
                self.cause, self.detail = breach
            return self._end(self.status or 0)
        finally:
            if self.feeder:
                self.feeder.close()
            self.output.close()
            self.launcher.script.delete()
            self.launcher.port.release()
            for descriptor in self.descriptors:
                os.close(descriptor)

    def _start(self) -> None:
        """Open the task's streams, and start its first process."""
        launcher = self.launcher
        stdin = launcher.no_input
        try:
            launcher.prepare(self.launch)
            self.source = launcher.source_before(self.launch)
            stdout, stderr = self._open_terminal(launcher.recipe.pty) if launcher.recipe.pty else self._outputs()
            if launcher.recipe.stdin:
                stdin, feed = os.pipe() if self.terminal is None else (os.dup(stdout), os.dup(self.terminal))
                typed = self.terminal is not None
                key, send = self.launch.key, self.agent.send
                self.feeder = StdinFeeder(feed, key, self.poller, send, typed=typed, offers_shortcut=not typed)
            self.pid = launcher.spawn(self.launch, stdin, stdout, stderr)
            self.confinement.seal(self.launch)
            self._schedule_time_limit()
        except OSError as error:  # the machine is out of descriptors, terminals or memory
            raise LaunchError("cannot open the streams of", b"the task", error.errno) from None
        finally:
            if stdin != launcher.no_input:
                os.close(stdin)
            os.chdir("/")
            os.umask(0o077)

    def _schedule_time_limit(self) -> None:
        """Set when the time limit and its early signal are due. The signal is sent again only for a later limit."""
        limit = self.launch.time_limit_seconds
        self.limit_at = self.began + (limit or NEVER)
        self.signal_at = NEVER
        if limit and (early := self.launcher.recipe.early_signal):
            # Sent at the very start, it would kill a task that has yet to set its handler.
            due = self.limit_at - (early.seconds if early.seconds < limit else limit / 2)
            if not self.has_signalled or due > time.monotonic():
                self.signal_at = due

    def _change_time_limit(self, seconds: float | None) -> None:
        """Apply a new time limit, unless the task has exited or is already being stopped."""
        if seconds != self.launch.time_limit_seconds and self.status is None and self.kill_at == NEVER:
            self.launch.time_limit_seconds = seconds
            self._schedule_time_limit()

    def _outputs(self) -> tuple[int, int]:
        """Return the descriptors for the task's stdout and stderr, which are the same if both go to one file."""
        recipe = self.launcher.recipe
        stdout = self._output(recipe.output, STDOUT)
        return stdout, stdout if self._has_one_output_file() else self._output(recipe.error, STDERR)

    def _has_one_output_file(self) -> bool:
        """Return whether the task's stdout and stderr both go to the file of `--output`."""
        recipe = self.launcher.recipe
        return recipe.output is not None and recipe.error in (None, recipe.output)

    def _output(self, path: bytes | None, stream: int) -> int:
        """Return the descriptor for a stream of the task that goes to `path`, or to the spool if that is None."""
        if path is not None:
            file, shared = self.launcher.open_file(path, self.launch)
            if not stat.S_ISREG(os.fstat(file).st_mode):
                # A named pipe or a device, on which the task may block and the keeper must not.
                self.descriptors.append(file)
                os.set_blocking(file, True)
                return file
            self.output.divert(stream, file)
            if shared:
                self.shared_files[stream] = shared
        return self._catch(os.pipe(), stream)

    def _open_terminal(self, window: Window) -> tuple[int, int]:
        """Open a pseudo-terminal of this size, and return the task's side as both its stdout and its stderr."""
        self.terminal, theirs = open_terminal(window)
        self.notify_seconds = _ECHO_SECONDS
        return self._catch((self.terminal, theirs), STDOUT), theirs

    def _catch(self, ends: tuple[int, int], stream: int) -> int:
        """Watch the reading end of a pipe or terminal for output of this stream, and return the writing end."""
        reading, writing = ends
        self.descriptors += reading, writing
        self.streams[reading] = stream
        self.poller.register(reading, select.POLLIN)
        return writing

    def _supervise(self) -> None:
        """Handle output, input, orders and timers until every process of the task has ended."""
        self.poller.register(self.agent.socket, select.POLLIN)
        self.poller.register(self.signals.descriptor, select.POLLIN)
        self._obey_pending()
        has_children = True
        while has_children:
            due = min(self.announce_at, self.sample_at, self.limit_at, self.notify_at, self.linger_until, self.kill_at)
            due = min(due, self.signal_at, self.feeder.check_at if self.feeder else NEVER)
            for file in self.shared_files.values():
                due = min(due, file.release_at)
            for descriptor, _ in self.poller.poll(max(due - time.monotonic(), 0) * 1000):
                if descriptor == self.signals.descriptor:
                    os.read(descriptor, _READ_BYTES)
                    self._stop_if_terminated()
                    has_children = self._reap()
                elif descriptor in self.streams:
                    self._catch_output(descriptor)
                elif descriptor == self.agent.socket.fileno():
                    self._listen()
                elif self.feeder:
                    self.feeder.handle(descriptor)
            self._obey_pending()
            if has_children and (now := time.monotonic()) >= due:
                self._run_timers(now)
        self._drain()

    def _drain(self) -> None:
        """Write out what the task left in its pipes, once all its processes have ended."""
        for _ in range(_MOST_DRAINING_READS):
            if not (readable := [descriptor for descriptor, _ in self.poller.poll(0) if descriptor in self.streams]):
                break
            for descriptor in readable:
                self._catch_output(descriptor)
        for stream, file in self.shared_files.items():
            self._write(stream, file.rest())

    def _reap(self) -> bool:
        """Collect the status and usage of the children that have ended. Return whether any child is left."""
        try:
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = reaped
                self.guests.discard(pid)
                self.cpu_seconds += usage.ru_utime + usage.ru_stime
                self.largest_bytes = max(self.largest_bytes, usage.ru_maxrss * 1024)
                if pid == self.pid and self.status is None:
                    if (seconds := time.monotonic() - self.began) > _SHORT_SECONDS and self.cause is Cause.EXITED:
                        select.select([], [], [], min(seconds * _TERM_WAIT_FRACTION, _MOST_TERM_WAIT_SECONDS))
                    self._stop_if_terminated()
                    self.status = status
                    self.limit_at = NEVER
                    self.linger_until = time.monotonic() + _LINGER_SECONDS
        except ChildProcessError:
            return False
        return True

    def _stop_if_terminated(self) -> None:
        """Stop the attempt as dead if the keeper has received TERM.

        A shutdown or a logout sends TERM to every process. A task that exits with 0 on it has not succeeded.
        """
        if self.signals.got_term:
            self._stop(Cause.DIED, "its worker was stopped", self.launch.grace_seconds)

    def _listen(self) -> None:
        """Receive the agent's messages, and kill the task if the agent has died."""
        self.agent.receive()
        if self.agent.is_closed:
            self.poller.unregister(self.agent.socket)
            self._stop(Cause.DIED, "its worker's agent died", grace_seconds=0)

    def _obey_pending(self) -> None:
        """Carry out the messages that have arrived from the agent."""
        while self.agent.pending:
            self._obey(self.agent.pending.pop(0))

    def _obey(self, message: ToKeeper) -> None:
        """Carry out one message from the agent, which may concern this attempt or its successors."""
        agent = self.agent
        if isinstance(message, Launch):
            agent.accept(message)
            if self.announce_at == NEVER or self.kill_at != NEVER:
                agent.decline_successors()
        elif isinstance(message, Withdraw) or (isinstance(message, Stop) and agent.successor(message.key)):
            agent.decline_successors()
        elif isinstance(message, SetTimeLimit) and (successor := agent.successor(message.key)):
            successor.time_limit_seconds = message.seconds
        elif isinstance(message, SetCores) and (successor := agent.successor(message.key)):
            successor.cores = message.cores
        elif isinstance(message, Retire) or message.key != self.launch.key:
            return
        elif isinstance(message, Stop):
            self._stop(message.cause, message.detail, message.grace_seconds)
        elif isinstance(message, Signal):
            if not (self.is_paused and message.number == signal.SIGCONT):  # only a release ends a pause
                tree.send(self._recipients(message.to), message.number)
        elif isinstance(message, SetPaused):
            self._set_paused(message.paused)
        elif isinstance(message, SetTimeLimit):
            self._change_time_limit(message.seconds)
        elif isinstance(message, Measure):
            self.sample_at = min(self.sample_at, self.memory.earliest)
        elif isinstance(message, SetCores):
            self.confinement.set_cores(message.cores)
        elif isinstance(message, GiveWay):
            self.confinement.give_way(self.launch)
        elif isinstance(message, WarnTask):
            self._warn(message.text)
        elif isinstance(message, StartGuest):
            self._start_guest(message)
        elif isinstance(message, Input):
            self._take_input(message)
        elif self.terminal is not None:
            termios.tcsetwinsize(self.terminal, (message.rows, message.columns))

    def _set_paused(self, paused: bool) -> None:
        """Freeze the task's processes, or let them go on. One that is ending or being stopped is not frozen.

        Children go on before their parents, so that a shell never finds its command stopped.
        """
        if paused and self.status is None and self.kill_at == NEVER:
            self.is_paused = True
            tree.freeze(self._own_processes)
        elif not paused and self.is_paused:
            self.is_paused = False
            tree.send(reversed(self._own_processes()), signal.SIGCONT)

    def _own_processes(self) -> list[int]:
        """Return the task's processes, parents first, without the commands of `taskyard exec`."""
        guests = set(tree.with_descendants(self.guests))
        return [pid for pid in _processes() if pid not in guests]

    def _warn(self, text: str) -> None:
        """Add a line to the task's stderr, unless that goes to a device or a named pipe."""
        is_together = self.terminal is not None or self._has_one_output_file()
        stream, ending = STDOUT if is_together else STDERR, "\n" if self.terminal is None else "\r\n"
        if stream in self.streams.values():
            self._write(stream, f"taskyard: {text}{ending}".encode())

    def _start_guest(self, order: StartGuest) -> None:
        """Run a command beside the task, unless that has ended. The agent tells the client if none starts."""
        from taskyard.worker.keeper import guest

        if self.status is None:
            with suppress(OSError):
                self.guests.add(guest.fork(order, self.launcher, self.confinement.enter))

    def _recipients(self, whom: Whom) -> list[int]:
        """Return the processes that a signal goes to: the first one, all, or those that set the variable for it."""
        if whom == "first":
            return [self.pid] if self.status is None else []
        variable = f"\0{MARK_VARIABLE}=".encode()
        return [pid for pid in _processes() if whom == "all" or variable in b"\0" + tree.read(pid, "environ")]

    def _run_timers(self, now: float) -> None:
        """Do the work of each timer that is due."""
        launch = self.launch
        self._stop_for_disk(self.output.flush())
        if now >= self.announce_at:
            self.announce_at = NEVER
            self.agent.decline_successors()  # another slot may be free sooner
            start_ticks = tree.start_ticks(self.pid) if self.status is None else None
            reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
            earlier_cpu_seconds = reaped.ru_utime + reaped.ru_stime - self.cpu_seconds
            self.agent.send(Launched(self.pid, start_ticks, os.getpid(), self.began, earlier_cpu_seconds, self.source))
        if now >= self.notify_at:
            self.notify_at = NEVER if self.agent.try_send(Wrote(self.output.sizes)) else now + _NOTIFY_SECONDS
        if self.feeder and now >= self.feeder.check_at:
            self.feeder.check(now)
        for stream, file in self.shared_files.items():
            if now >= file.release_at:
                self._write(stream, file.release())
        if now >= self.sample_at:
            self.sample_at = self.memory.sample() + time.monotonic()
            if breach := self.confinement.check():
                self._stop(*breach, grace_seconds=0)
            if self.memory.is_confirmed:
                self.agent.try_send(Measured(self.memory.present_bytes, self.memory.counted_bytes))
        if now >= self.signal_at and (early := self.launcher.recipe.early_signal):
            self.signal_at, self.has_signalled = NEVER, True
            if self.kill_at == NEVER:
                tree.send(self._recipients(early.to), early.number)
        if now >= self.limit_at:
            self.limit_at = NEVER
            limit = format_duration(launch.time_limit_seconds or 0)
            self._stop(Cause.TIME_LIMIT, f"it reached its --time limit of {limit}", launch.grace_seconds)
        if now >= self.linger_until:
            self.linger_until = NEVER
            self._note_leftovers()
            self._stop(Cause.EXITED, "", launch.grace_seconds)
        if now >= self.kill_at:
            self.kill_at = now + _KILL_AGAIN_SECONDS
            tree.send(_processes(), signal.SIGKILL)

    def _note_leftovers(self) -> None:
        """Record the processes that outlived a task that ended by itself, since they are about to be killed."""
        if self.cause is not Cause.EXITED or self.kill_at != NEVER or self.launcher.recipe.python:
            return
        if alive := [pid for pid in self._own_processes() if tree.start_ticks(pid) is not None]:
            self.detail = _describe_leftovers(alive, os.waitstatus_to_exitcode(self.status or 0))

    def _stop(self, cause: Cause, detail: str, grace_seconds: float) -> None:
        """Send the task TERM, and set the time for KILL.

        The first cause is the one that is reported. A task whose first process had ended by itself keeps that outcome.
        """
        self.agent.decline_successors()
        if self.cause is Cause.EXITED and self.status is None:
            self.cause, self.detail = cause, detail
        if self.kill_at == NEVER and grace_seconds:
            processes = _processes()
            tree.send(processes, signal.SIGTERM)
            if self.terminal is not None:
                tree.send(processes, signal.SIGHUP)  # a shell ignores TERM
            tree.send(reversed(processes), signal.SIGCONT)
            self.is_paused = False
        self.kill_at = min(self.kill_at, time.monotonic() + grace_seconds)

    def _catch_output(self, descriptor: int) -> None:
        """Read once from a pipe or terminal of the task, and write what came."""
        try:
            stream, data = self.streams[descriptor], os.read(descriptor, _READ_BYTES)
        except BlockingIOError:  # Ctrl-C discards what a terminal had yet to show
            return
        self.caught_bytes += len(data)
        if self.caught_bytes >= _FLOOD_BYTES and self.terminal is None:
            self.caught_bytes = 0
            pipes.enlarge(descriptor, _READ_BYTES)
        self._write(stream, self.shared_files[stream].whole_lines(data) if stream in self.shared_files else data)

    def _write(self, stream: int, data: bytes) -> None:
        """Write output to the spool or the user's file, and stop the task if the disk cannot take it."""
        if not data:
            return
        if file := self.shared_files.get(stream):
            problem = file.append(data, partial(self.output.write, stream))
        else:
            problem = self.output.write(stream, data)
        self.notify_at = min(self.notify_at, time.monotonic() + self.notify_seconds)
        self._stop_for_disk(problem)

    def _stop_for_disk(self, problem: str | None) -> None:
        """Stop the task if there is a problem with keeping its output."""
        if problem:
            self._stop(Cause.DISK_FULL, problem, grace_seconds=0)
            if self.cause in (Cause.EXITED, Cause.DISK_FULL):  # also if it has exited: output is never cut silently
                self.cause, self.detail = Cause.DISK_FULL, problem

    def _take_input(self, message: Input) -> None:
        """Pass the next piece of input to the task, or stop the task if its input was cut off."""
        if not (self.feeder and self.feeder.expects(message)):
            return
        if message.cut:
            self._stop(Cause.INPUT_CUT, "the sender of its input went away before the end", self.launch.grace_seconds)
        else:
            self.feeder.take(message.data)

    def _end(self, status: int) -> Ended:
        """Describe how the attempt ended, from the wait status of its first process and what was measured."""
        code = os.waitstatus_to_exitcode(status)
        # The kernel's figure catches a peak between samples, but is never below the size of the keeper itself.
        genuine = self.largest_bytes > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + 2**20
        peak = max(self.memory.peak_bytes, self.largest_bytes - self.memory.mapped_file_bytes if genuine else 0)
        return Ended(
            key=self.launch.key,
            cause=self.cause,
            started_at=self.started_at,
            ended_at=time.time(),
            exit_code=exit_status(code),
            signal=-code if code < 0 else None,
            detail=self.detail,
            seconds=time.monotonic() - self.began,
            cpu_seconds=self.cpu_seconds,
            peak_mem_bytes=peak or None,
            output_bytes=self.output.sizes,
            input_bytes=self.feeder.read_bytes if self.feeder else 0,
            source=self.source,
        )


def _processes() -> list[int]:
    """Return the ids of all of this keeper's descendants."""
    return tree.with_descendants(tree.children(os.getpid()))


def _describe_leftovers(pids: list[int], exit_code: int) -> str:
    """Say which processes the task left running.

    After a failure, the text begins with the exit status that it replaces.
    """
    names = {printable(from_bytes(tree.read(pid, "comm").rstrip(b"\n"))) for pid in pids} - {""}
    listed = f" ({', '.join(sorted(names)[:_MOST_NAMES])})" if names else ""
    count, verb = ("1 process", "was") if len(pids) == 1 else (f"{len(pids):,} processes", "were")
    text = f"it left {count} running{listed}, which {verb} killed"
    if exit_code < 0:
        return f"killed by signal {-exit_code}; {text}"
    return f"exit status {exit_code}; {text}" if exit_code else text
