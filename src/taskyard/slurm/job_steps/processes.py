"""Start the processes of a step, and work out its exit status."""

import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, NamedTuple, NoReturn

from taskyard.model.errors import TaskyardError
from taskyard.model.signals import exit_status
from taskyard.model.text import quoted
from taskyard.slurm import notation, variables
from taskyard.slurm.job_steps.mpi.exchange import Broken
from taskyard.slurm.job_steps.mpi.world import World
from taskyard.slurm.job_steps.relay import Part, Remote
from taskyard.slurm.options import Given, tell

# The signals that `srun` forwards to a step's processes.
PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.02
Streams = tuple[int, int]  # stdout, stderr


class _Task(NamedTuple):
    """One process to start on this node."""

    command: list[str]
    environment: dict[str, str]
    streams: Streams


def run(part: Part | None, environments: list[dict[str, str]], given: Given, remotes: list[Remote]) -> int:
    """Run a step to its end, and return its exit status.

    `part` is this node's, with a process for each environment, and the `remotes` are on other nodes. Only the first
    process reads the input. Where one process is all that is needed, it replaces this one, and this does not return.
    """
    minutes = notation.minutes(given.get("time", "0"))
    appends = variables.appends(given.get("open-mode", os.environ.get("SLURM_OPEN_MODE")))
    files: dict[str, int] = {}
    commands = zip(part.commands if part else [], environments, strict=False)
    tasks = [_Task(command, each, _streams(given, each, files, appends)) for command, each in commands]
    for remote in remotes:
        remote.await_node()
    targets = {remote: _streams(remote.shared_files, remote.variables, files, appends) for remote in remotes}
    world = World(part) if part and needs_world(given, sum(part.counts)) else None
    step = _Step(given, minutes, world)
    try:
        if len(tasks) == 1 and not (minutes or remotes or world or "label" in given):
            _become(tasks[0])
        step.start(tasks, targets)
        return step.finish()
    except _CannotRun as failure:
        name, error = failure.args
        tell("srun", f"error: cannot run {quoted(name)}: {error.strerror}")
        return error.errno or 1
    finally:
        step.kill()  # what is left when `srun` cannot go on, as when its output is closed
        if world:
            world.leave()
            world.close()


def needs_world(given: Given, tasks: int) -> bool:
    """Return whether a step with this many tasks serves PMI. A lone task is a whole world without it."""
    return "pty" not in given and given.get("mpi", "pmi2" if tasks > 1 else "none") != "none"


class _CannotRun(Exception):
    """A task could not be started. Its arguments are the program's name and the OSError."""


def _program(task: _Task) -> str:
    """Return the path of a program on the PATH or, as in Slurm, last of all in the current directory."""
    name = task.command[0]
    paths = (os.path.join(folder, name) for folder in [*os.get_exec_path(task.environment), "."] if "/" not in name)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), name)


def _streams(given: Given, environment: dict[str, str], files: dict[str, int], appends: bool) -> Streams:
    """Open the files of --output and --error for one process, and return the descriptors for its stdout and stderr.

    `files` caches descriptors by path, so that processes whose files have the same name share one.
    """

    def opened(pattern: str) -> int:
        path = (
            os.devnull if pattern.lower() == "none" else variables.file_name(pattern, environment, placeholders=False)
        )
        path = os.path.expanduser(path)
        if path not in files:
            try:
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                files[path] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC * (not appends), 0o666)
            except OSError as error:
                raise TaskyardError(f"cannot write to {quoted(path)}: {error.strerror}. Name another file.") from None
        return files[path]

    stdout = opened(given["output"]) if "output" in given else 1
    return stdout, opened(given["error"]) if "error" in given else stdout if "output" in given else 2


def restore_signals() -> None:
    """Reset the signals that Python ignores, since a program that replaces it would inherit that."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)


def _become(task: _Task) -> NoReturn:
    """Replace this process with the program, so that signals and the exit status need no forwarding."""
    restore_signals()
    os.dup2(task.streams[0], 1)
    os.dup2(task.streams[1], 2)
    try:
        os.execve(_program(task), task.command, task.environment | {"SLURM_TASK_PID": str(os.getpid())})
    except OSError as error:
        raise _CannotRun(task.command[0], error) from None


class _Step:
    """Supervises a step's processes: it forwards signals, labels output, serves MPI, and enforces the time limit."""

    def __init__(self, given: Given, minutes: int | None, world: World | None) -> None:
        self._world = world
        self._broken_status = 0  # the step's exit status, once its MPI world has failed
        self._labels = "label" in given
        self._kills_on_failure = given.get("kill-on-bad-exit", "0") != "0"  # stop the others as soon as one fails
        self._wait_seconds = notation.count(given.get("wait", "0"), "wait", 0) or math.inf
        self._stop_at = time.monotonic() + 60 * (minutes or math.inf)  # when to signal the processes that are left
        self._live: list[subprocess.Popen[bytes] | Remote] = []  # not yet reaped, so their ids are still theirs
        self._ranks: dict[subprocess.Popen[bytes], int] = {}
        self._caught: list[int] = []  # signals that are yet to be forwarded
        self._copiers: list[threading.Thread] = []  # the threads that label output
        self._writing = threading.Lock()
        self._has_lost_output = False  # one of them could not write

    def start(self, tasks: list[_Task], remotes: dict[Remote, Streams]) -> None:
        """Start the local processes and the parts on other nodes."""
        for number in PASSED_ON:
            signal.signal(number, lambda number, _: self._caught.append(number))
        for task in tasks:
            try:
                self._start(task)
            except OSError as error:
                raise _CannotRun(task.command[0], error) from None
        for remote, targets in remotes.items():
            remote.start(targets)
            self._live.append(remote)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def finish(self) -> int:
        """Wait for all processes, and return the highest exit status.

        They are stopped at the time limit, when their MPI world fails, or after another has ended if --wait or
        --kill-on-bad-exit says so.
        """
        started, ending = list(self._live), signal.SIGTERM
        while self._live:
            if not self._attend(partial(World.serve, seconds=_POLL_SECONDS)):
                time.sleep(_POLL_SECONDS)
            while self._caught:
                self._signal(self._caught.pop(0))
            now = time.monotonic()
            for process in [process for process in self._live if process.poll() is not None]:
                self._live.remove(process)
                if not isinstance(process, Remote):
                    rank, status = self._ranks[process], exit_status(process.returncode)
                    self._attend(partial(World.note_end, rank=rank, status=status))
                if ending == signal.SIGTERM:
                    wait_seconds = 0 if process.returncode and self._kills_on_failure else self._wait_seconds
                    self._stop_at = min(self._stop_at, now + wait_seconds)
            if self._live and (now >= self._stop_at or (self._broken_status and ending == signal.SIGTERM)):
                self._signal(ending)
                ending, self._stop_at = signal.SIGKILL, now + _GRACE_SECONDS
        for copier in self._copiers:
            copier.join()
        if self._broken_status:
            return self._broken_status
        for task, rank in self._ranks.items():
            if status := exit_status(task.returncode):
                tell("srun", f"error: task {rank}: Exited with exit code {status}")
        return max(exit_status(process.returncode or 0) for process in started) or int(self._has_lost_output)

    def _attend(self, action: Callable[[World], None]) -> bool:
        """Act on the MPI world, and note if it fails. Return False if there is none, or it had already failed."""
        if self._world is None or self._broken_status:
            return False
        try:
            action(self._world)
        except Broken as failure:
            self._broken_status = failure.status
            self._world.fail(failure.status)
            if str(failure):
                tell("srun", f"error: {failure}")
        return True

    def _start(self, task: _Task) -> None:
        """Start one local process in a session of its own, with threads that label its output under --label."""
        environment, targets, inherited = task.environment, task.streams, []
        stdout, stderr = (subprocess.PIPE, subprocess.PIPE) if self._labels else targets
        with ExitStack() as closing:
            if self._world:
                link, of_world = self._world.admit(int(environment["SLURM_PROCID"]))
                environment, inherited = environment | of_world, [closing.enter_context(link).fileno()]
            process = subprocess.Popen(
                task.command,
                executable=_program(task),
                env=environment,
                stdin=subprocess.DEVNULL if self._live else None,
                stdout=stdout,
                stderr=stderr,
                pass_fds=inherited,
                start_new_session=True,
            )
        self._live.append(process)
        self._ranks[process] = int(environment["SLURM_PROCID"])
        label = environment["SLURM_PROCID"].rjust(len(str(int(environment["SLURM_NTASKS"]) - 1))) + ": "
        for pipe, target in zip((process.stdout, process.stderr), targets, strict=True):
            if pipe:
                self._copiers.append(threading.Thread(target=self._copy, args=(pipe, target, label.encode())))
                self._copiers[-1].start()

    def _copy(self, pipe: IO[bytes], target: int, label: bytes) -> None:
        """Copy lines from a process's pipe to the target, each with the label in front."""
        try:
            with suppress(BrokenPipeError), pipe, open(target, "wb", closefd=False) as file:
                for line in pipe:
                    with self._writing:
                        file.write(label + line.removesuffix(b"\n") + b"\n")
                        file.flush()
        except OSError as error:
            self._has_lost_output = True
            with suppress(OSError):
                tell("srun", f"error: cannot write a task's output: {error.strerror}")

    def _signal(self, number: int) -> None:
        """Send a signal to the process group of every live process, and to every part on another node."""
        for process in self._live:
            with suppress(ProcessLookupError, PermissionError):
                if isinstance(process, Remote):
                    process.send(number)
                else:
                    os.killpg(process.pid, number)
