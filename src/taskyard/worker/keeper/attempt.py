"""One attempt inside its keeper: start it, obey the agent, enforce its limits, and say how it ended."""

import math
import os
import resource
import select
import signal
import termios
import time
from contextlib import suppress
from functools import partial

from taskyard.model.code.record import Source
from taskyard.model.messages.wire import Ended, Input, SetPaused, SetTimeLimit, Signal
from taskyard.model.messages.wire_use import WarnTask
from taskyard.model.signals import Whom, exit_status
from taskyard.model.states import Cause
from taskyard.model.units import format_duration
from taskyard.worker.host import tree
from taskyard.worker.keeper import task_processes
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
from taskyard.worker.keeper.signals import SignalWatch
from taskyard.worker.keeper.stdin_feeder import StdinFeeder
from taskyard.worker.keeper.task_output import NOTIFY_SECONDS, TaskOutput

_ANNOUNCE_SECONDS = 0.01
_LINGER_SECONDS = 0.5  # lets a `tee` or a `gzip` that the task left behind finish its output
# A TERM for every process may reach the task first. After all but a short task, the keeper waits a little for its own.
_SHORT_SECONDS, _TERM_WAIT_FRACTION, _MOST_TERM_WAIT_SECONDS = 0.5, 0.002, 0.05
_KILL_AGAIN_SECONDS = 0.05
_SIGNAL_BYTES = 4096  # each signal writes one byte to the descriptor that wakes the keeper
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
        self.poller = select.poll()
        self.output = TaskOutput(launch, launcher, self.poller, spool)
        self.memory = confinement.memory
        self.pid = 0  # of the first process
        self.source: Source | None = None  # the version of its project that it started on
        self.is_paused = False  # its processes are frozen, apart from its guests
        self.guests: set[int] = set()  # the processes that serve `taskyard exec`
        self.status: int | None = None  # the first process's wait status, once it has ended
        self.cause, self.detail = Cause.EXITED, ""  # why it was stopped, or EXITED if it was not
        self.cpu_seconds, self.largest_bytes = 0.0, 0  # of the reaped processes: total time, and largest size
        self.feeder: StdinFeeder | None = None  # if the submitter sends input

        # The timers: when to do each of these next, by the monotonic clock.
        self.announce_at = self.began + _ANNOUNCE_SECONDS  # tell the agent that it has started
        self.sample_at = self.began + self.memory.first_sample_seconds  # measure its memory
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

    def _start(self) -> None:
        """Open the task's streams, and start its first process."""
        launcher = self.launcher
        stdin = launcher.no_input
        try:
            launcher.prepare(self.launch)
            self.source = launcher.source_before(self.launch)
            stdout, stderr = self.output.open()
            if launcher.recipe.stdin:
                terminal = self.output.terminal
                stdin, feed = os.pipe() if terminal is None else (os.dup(stdout), os.dup(terminal))
                typed = terminal is not None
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

    def _supervise(self) -> None:
        """Handle output, input, orders and timers until every process of the task has ended."""
        self.poller.register(self.agent.socket, select.POLLIN)
        self.poller.register(self.signals.descriptor, select.POLLIN)
        self._obey_pending()
        output, has_children = self.output, True
        while has_children:
            due = min(self.announce_at, self.sample_at, self.limit_at, self.linger_until, self.kill_at)
            due = min(due, output.notify_at, self.signal_at, self.feeder.check_at if self.feeder else NEVER)
            for file in output.shared_files.values():
                due = min(due, file.release_at)
            for descriptor, _ in self.poller.poll(max(due - time.monotonic(), 0) * 1000):
                if descriptor == self.signals.descriptor:
                    os.read(descriptor, _SIGNAL_BYTES)
                    self._stop_if_terminated()
                    has_children = self._reap()
                elif descriptor in output.streams:
                    self._stop_for_disk(output.catch(descriptor))
                elif descriptor == self.agent.socket.fileno():
                    self._listen()
                elif self.feeder:
                    self.feeder.handle(descriptor)
            self._obey_pending()
            if has_children and (now := time.monotonic()) >= due:
                self._run_timers(now)
        if problem := output.drain():
            self._stop_for_disk(problem)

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
                self._send_signal(message.number, message.to)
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
            self._stop_for_disk(self.output.warn(message.text))
        elif isinstance(message, StartGuest):
            self._start_guest(message)
        elif isinstance(message, Input):
            self._take_input(message)
        elif self.output.terminal is not None:
            termios.tcsetwinsize(self.output.terminal, (message.rows, message.columns))

    def _send_signal(self, number: int, whom: Whom) -> None:
        """Send a signal to the chosen processes of the task."""
        tree.send(task_processes.recipients(whom, self.pid if self.status is None else None), number)

    def _set_paused(self, paused: bool) -> None:
        """Freeze the task's processes, or let them go on. One that is ending or being stopped is not frozen.

        Children go on before their parents, so that a shell never finds its command stopped.
        """
        if paused and self.status is None and self.kill_at == NEVER:
            self.is_paused = True
            tree.freeze(partial(task_processes.without_guests, self.guests))
        elif not paused and self.is_paused:
            self.is_paused = False
            tree.send(reversed(task_processes.without_guests(self.guests)), signal.SIGCONT)

    def _start_guest(self, order: StartGuest) -> None:
        """Run a command beside the task, unless that has ended. The agent tells the client if none starts."""
        from taskyard.worker.keeper import guest

        if self.status is None:
            with suppress(OSError):
                self.guests.add(guest.fork(order, self.launcher, self.confinement.enter))

    def _run_timers(self, now: float) -> None:
        """Do the work of each timer that is due."""
        launch, output = self.launch, self.output
        self._stop_for_disk(output.writer.flush())
        if now >= self.announce_at:
            self.announce_at = NEVER
            self.agent.decline_successors()  # another slot may be free sooner
            start_ticks = tree.start_ticks(self.pid) if self.status is None else None
            reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
            earlier_cpu_seconds = reaped.ru_utime + reaped.ru_stime - self.cpu_seconds
            self.agent.send(Launched(self.pid, start_ticks, os.getpid(), self.began, earlier_cpu_seconds, self.source))
        if now >= output.notify_at:
            output.notify_at = NEVER if self.agent.try_send(Wrote(output.writer.sizes)) else now + NOTIFY_SECONDS
        if self.feeder and now >= self.feeder.check_at:
            self.feeder.check(now)
        for stream, file in output.shared_files.items():
            if now >= file.release_at:
                self._stop_for_disk(output.write(stream, file.release()))
        if now >= self.sample_at:
            self.sample_at = self.memory.sample() + time.monotonic()
            if breach := self.confinement.check():
                self._stop(*breach, grace_seconds=0)
            if self.memory.is_confirmed:
                self.agent.try_send(Measured(self.memory.present_bytes, self.memory.counted_bytes))
        if now >= self.signal_at and (early := self.launcher.recipe.early_signal):
            self.signal_at, self.has_signalled = NEVER, True
            if self.kill_at == NEVER:
                self._send_signal(early.number, early.to)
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
            tree.send(task_processes.descendants(), signal.SIGKILL)

    def _note_leftovers(self) -> None:
        """Record the processes that outlived a task that ended by itself, since they are about to be killed."""
        if self.cause is not Cause.EXITED or self.kill_at != NEVER or self.launcher.recipe.python:
            return
        if alive := [pid for pid in task_processes.without_guests(self.guests) if tree.start_ticks(pid) is not None]:
            self.detail = task_processes.describe_leftovers(alive, os.waitstatus_to_exitcode(self.status or 0))

    def _stop(self, cause: Cause, detail: str, grace_seconds: float) -> None:
        """Send the task TERM, and set the time for KILL.

        The first cause is the one that is reported. A task whose first process had ended by itself keeps that outcome.
        """
        self.agent.decline_successors()
        if self.cause is Cause.EXITED and self.status is None:
            self.cause, self.detail = cause, detail
        if self.kill_at == NEVER and grace_seconds:
            task_processes.terminate(has_terminal=self.output.terminal is not None)
            self.is_paused = False
        self.kill_at = min(self.kill_at, time.monotonic() + grace_seconds)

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
            output_bytes=self.output.writer.sizes,
            input_bytes=self.feeder.read_bytes if self.feeder else 0,
            source=self.source,
        )
