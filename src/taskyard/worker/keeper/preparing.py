"""Carry out the stages that a job needs before its first task, in a keeper.

Each build runs in a forked child, so that the keeper can still stop it. What is already in a cache costs no process.
"""

import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress

from taskyard.model.command.recipe import Recipe
from taskyard.model.errors import TaskyardError
from taskyard.model.messages.wire import STDERR, Ended
from taskyard.model.states import Cause
from taskyard.model.text import printable
from taskyard.system.home import private
from taskyard.worker.disk.spool import SpoolWriter
from taskyard.worker.host import tree
from taskyard.worker.keeper.agent_link import AgentLink
from taskyard.worker.keeper.messages import Launch, Preparing, Stop
from taskyard.worker.keeper.signals import SignalWatch
from taskyard.worker.preparation import cache, plan
from taskyard.worker.preparation.stages import Stage

_LOG_BYTES = 64 * 1024  # the end of a failed build's log, which becomes the attempt's stderr
_DETAIL_CHARACTERS = 1000  # as much of it as goes into the detail of a Python call, which has no stderr
_SAME_FAILURE_SECONDS = 60.0  # for which a job's other tasks take over a failure, and do not build again
_KILL_AGAIN_SECONDS = 0.01


class _Ends(Exception):
    """Preparation has failed or was stopped, and so the attempt ends without a process."""

    def __init__(self, cause: Cause, detail: str, log: bytes = b"") -> None:
        self.cause, self.detail, self.log = cause, detail, log


class Preparation:
    """The stages of a keeper's present recipe. It keeps their cache entries from being deleted until the next one."""

    def __init__(self, agent: AgentLink, signals: SignalWatch, worker: str, *, shared_files: bool) -> None:
        self._agent, self._signals = agent, signals
        self._worker, self._shared_files = worker, shared_files
        self.pending: Stage | None = None  # the next stage; None once the recipe is ready
        self._later: Iterator[Stage] = iter(())  # the stages after that
        self._held: list[int] = []  # a descriptor for the entry of each stage that is done
        self._builds: list[float] = []  # when each of those was built

    def begin(self, recipe: Recipe, launch: Launch) -> None:
        """Let go of the last recipe's entries, and find the first stage of a new one."""
        while self._held:
            os.close(self._held.pop())
        self.pending = None
        if plan.is_needed(recipe):
            self._builds = []
            job = f"{launch.store_id}.{launch.job}"
            self._later = plan.stages_of(recipe, job, self._builds, shared_files=self._shared_files)
            self.pending = next(self._later, None)

    def run(
        self, recipe: Recipe, launch: Launch, variables: Callable[[], dict[bytes, bytes]], spool: str
    ) -> Ended | None:
        """Apply the remaining stages to the recipe. Return None once it is ready, or else how the attempt has ended.

        `variables` returns the task's environment, as far as the recipe has come.
        """
        started_at = time.time()
        try:
            while stage := self.pending:
                self._complete(stage, recipe, launch, variables)
                self.pending = next(self._later, None)
        except _Ends as ends:
            output = SpoolWriter(spool, launch.key, launch.min_free_disk_bytes)
            if ends.log:
                output.write(STDERR, ends.log)
            output.close()
            exit_code = 126 if ends.cause is Cause.LAUNCH_FAILED else None
            return Ended(
                launch.key, ends.cause, started_at, time.time(), exit_code, None, ends.detail, output_bytes=output.sizes
            )
        return None

    def _complete(
        self, stage: Stage, recipe: Recipe, launch: Launch, variables: Callable[[], dict[bytes, bytes]]
    ) -> None:
        """Build a stage's entry unless it is there, hold it, and apply it to the recipe."""
        try:
            stage.cache.create()
            while (held := stage.cache.hold(stage.key)) is None:
                self._build(stage, recipe, launch, variables())
            self._held.append(held)
            stage.apply(recipe, stage.cache.path(stage.key))
            self._builds.append(cache.receipt(held).built_at)
        except (OSError, TaskyardError) as error:
            raise _Ends(Cause.LAUNCH_FAILED, self._failure(stage, _cause_of(error))) from None

    def _failure(self, stage: Stage, cause: str) -> str:
        """Return the detail of an attempt whose stage has failed."""
        return f"worker {self._worker} failed at {stage.words}: {cause}"

    def _build(self, stage: Stage, recipe: Recipe, launch: Launch, variables: dict[bytes, bytes]) -> None:
        """Have a child build a stage's entry, or wait for whoever else is building it. Raises _Ends."""
        self._agent.decline_successors()
        self._agent.send(Preparing(stage.words))
        reading, writing = os.pipe()
        with open(reading, "rb") as outcome:
            try:
                if (pid := os.fork()) == 0:
                    _become_builder(stage, recipe, launch, variables, writing)
            finally:
                os.close(writing)
            try:
                status = self._await(pid, launch)
            finally:
                _kill_children()
                self._agent.send(Preparing(""))
            cause = outcome.read().decode(errors="replace")
        if status:
            log = _end_of_log(stage)
            detail = self._failure(stage, cause or f"it ended with status {status}")
            if said := " ".join(printable(line) for line in log.decode(errors="replace").split())[-_DETAIL_CHARACTERS:]:
                detail += f". Its log ends: {said if launch.is_runner else said[-_DETAIL_CHARACTERS // 4 :]}"
            raise _Ends(Cause.LAUNCH_FAILED, detail, log)

    def _await(self, pid: int, launch: Launch) -> int:
        """Wait for the builder, and return its exit status. Raise _Ends if the attempt is to stop before that."""
        agent, poller = self._agent, select.poll()
        poller.register(agent.socket, select.POLLIN)
        poller.register(self._signals.descriptor, select.POLLIN)
        while True:
            self._obey_pending(launch)
            if agent.is_closed or self._signals.got_term:
                raise _Ends(Cause.DIED, "its worker's agent died" if agent.is_closed else "its worker was stopped")
            if (reaped := os.waitpid(pid, os.WNOHANG))[0]:
                return os.waitstatus_to_exitcode(reaped[1])
            for descriptor, _ in poller.poll():
                if descriptor == self._signals.descriptor:
                    os.read(descriptor, 4096)
                else:
                    agent.receive()

    def _obey_pending(self, launch: Launch) -> None:
        """Decline a successor, and raise _Ends for a stop. Other messages stay, for the attempt once it has started."""
        agent = self._agent
        for message in list(agent.pending):
            if isinstance(message, Launch):
                agent.pending.remove(message)
                agent.accept(message)
                agent.decline_successors()
            elif isinstance(message, Stop) and message.key == launch.key:
                raise _Ends(message.cause, message.detail)


def _become_builder(stage: Stage, recipe: Recipe, launch: Launch, variables: dict[bytes, bytes], outcome: int) -> None:
    """Build a stage's entry in a newly forked child, and write why that failed to `outcome`. It never returns."""
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environb.clear()
        os.environb.update(variables)
        os.umask(recipe.umask)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        try:
            with stage.cache.building(stage.key) as folder:
                if folder:
                    _build_once(stage, folder, f"{launch.store_id}.{launch.job}.{launch.number}")
            status = 0
        finally:
            stage.cache.evict(sparing=stage.key)
    except (OSError, TaskyardError) as error:
        os.write(outcome, _cause_of(error).encode(errors="replace")[: select.PIPE_BUF])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _build_once(stage: Stage, folder: str, attempt: str) -> None:
    """Fill an entry's folder, with all output going to its log.

    If that has just failed for the same `attempt` of another of the job's tasks, raise that error again. Otherwise
    each task of a sweep would repeat a slow failure.
    """
    failed = folder + ".failed"
    with suppress(FileNotFoundError), open(failed, encoding="utf-8") as file:
        if file.readline() == f"{attempt}\n" and time.time() - os.stat(failed).st_mtime < _SAME_FAILURE_SECONDS:
            raise TaskyardError(file.read())
    log = private(folder + ".log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    try:
        stage.build(folder)
    except (OSError, TaskyardError) as error:
        with suppress(OSError), open(failed, "w", encoding="utf-8", errors="replace", opener=private) as record:
            record.write(f"{attempt}\n{_cause_of(error)}")
        raise
    if os.fstat(log).st_size > _LOG_BYTES:
        os.ftruncate(log, 0)


def _cause_of(error: OSError | TaskyardError) -> str:
    """Put a stage's error into a few words."""
    if isinstance(error, OSError) and error.filename:
        return printable(f"{os.fsdecode(error.filename)}: {error.strerror}")
    return str(error)


def _end_of_log(stage: Stage) -> bytes:
    """Return the last part of the output of a stage's latest build."""
    with suppress(OSError), open(stage.cache.path(stage.key) + ".log", "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _LOG_BYTES, 0))
        return file.read(_LOG_BYTES)
    return b""


def _kill_children() -> None:
    """Kill and reap whatever a build has left running, so that it is not taken for part of the task."""
    with suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            tree.send(tree.with_descendants(tree.children(os.getpid())), signal.SIGKILL)
            time.sleep(_KILL_AGAIN_SECONDS)
