"""Start the processes of a step, and work out its exit status."""

import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, NoReturn

from taskyard.model.errors import TaskyardError
from taskyard.model.text import quoted
from taskyard.slurm import notation, variables
from taskyard.slurm.options import Given, tell
from taskyard.slurm.relay import Remote

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.02
Streams = tuple[int, int]  # stdout, stderr


def run(command: list[str], environments: list[dict[str, str]], given: Given, remotes: list[Remote]) -> int:
    """One process for each environment, beside the parts on other nodes. Only the first reads the input."""
    minutes = notation.minutes(given.get("time", "0"))
    appends = variables.appends(given.get("open-mode", os.environ.get("SLURM_OPEN_MODE")))
    files: dict[str, int] = {}
    streams = [_streams(given, each, files, appends) for each in environments]
    for remote in remotes:
        remote.await_node()
    targets = {remote: _streams(remote.shared_files, remote.variables, files, appends) for remote in remotes}
    program = _program(command[0], environments[0]) if environments else ""
    try:
        if len(environments) == 1 and not (minutes or remotes or "label" in given):
            _become(program, command, environments[0], streams[0])
        step = _Step(given, minutes)
        step.start(program, command, zip(environments, streams, strict=True), targets)
    except OSError as error:
        tell("srun", f"error: cannot run {quoted(command[0])}: {error.strerror}")
        return error.errno or 1
    try:
        return step.finish()
    finally:
        step.kill()  # what is left when `srun` cannot go on, as when its output is closed


def _program(name: str, environment: dict[str, str]) -> str:
    """Slurm also looks in the current directory, last."""
    paths = (os.path.join(folder, name) for folder in [*os.get_exec_path(environment), "."] if "/" not in name)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), name)


def _streams(given: Given, environment: dict[str, str], files: dict[str, int], appends: bool) -> Streams:
    """Processes whose files have the same name share one descriptor."""

    def opened(pattern: str) -> int:
        path = os.devnull if pattern.lower() == "none" else variables.file_name(pattern, environment, marks=False)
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
    """Python ignores these, and a program that takes its place would inherit that."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)


def _become(program: str, command: list[str], environment: dict[str, str], streams: Streams) -> NoReturn:
    """With nothing in between, signals and the exit status need no passing on."""
    restore_signals()
    os.dup2(streams[0], 1)
    os.dup2(streams[1], 2)
    os.execve(program, command, environment | {"SLURM_TASK_PID": str(os.getpid())})


def _status(code: int) -> int:
    return code if code >= 0 else 128 - code


class _Step:
    def __init__(self, given: Given, minutes: int | None) -> None:
        self._labels = "label" in given
        self._strict = given.get("kill-on-bad-exit", "0") != "0"
        self._patience_seconds = notation.count(given.get("wait", "0"), "wait", 0) or math.inf
        self._stop_at = time.monotonic() + 60 * (minutes or math.inf)
        self._live: list[subprocess.Popen[bytes] | Remote] = []  # not yet reaped, so their ids are still theirs
        self._ranks: dict[subprocess.Popen[bytes], str] = {}
        self._caught: list[int] = []
        self._copiers: list[threading.Thread] = []
        self._writing = threading.Lock()

    def start(
        self,
        program: str,
        command: list[str],
        tasks: Iterable[tuple[dict[str, str], Streams]],
        remotes: dict[Remote, Streams],
    ) -> None:
        for number in PASSED_ON:
            signal.signal(number, lambda number, _: self._caught.append(number))
        try:
            for environment, targets in tasks:
                self._start(program, command, environment, targets)
            for remote, targets in remotes.items():
                remote.start(targets)
                self._live.append(remote)
        except OSError:
            self.kill()
            raise

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def finish(self) -> int:
        started, ending = list(self._live), signal.SIGTERM
        while self._live:
            time.sleep(_POLL_SECONDS)
            while self._caught:
                self._signal(self._caught.pop(0))
            now = time.monotonic()
            for process in [process for process in self._live if process.poll() is not None]:
                self._live.remove(process)
                if ending == signal.SIGTERM:
                    patience = 0 if process.returncode and self._strict else self._patience_seconds
                    self._stop_at = min(self._stop_at, now + patience)
            if self._live and now >= self._stop_at:
                self._signal(ending)
                ending, self._stop_at = signal.SIGKILL, now + _GRACE_SECONDS
        for copier in self._copiers:
            copier.join()
        for task, rank in self._ranks.items():
            if status := _status(task.returncode):
                tell("srun", f"error: task {rank}: Exited with exit code {status}")
        return max(_status(process.returncode or 0) for process in started)

    def _start(self, program: str, command: list[str], environment: dict[str, str], targets: Streams) -> None:
        stdout, stderr = (subprocess.PIPE, subprocess.PIPE) if self._labels else targets
        process = subprocess.Popen(
            command,
            executable=program,
            env=environment,
            stdin=subprocess.DEVNULL if self._live else None,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        self._live.append(process)
        self._ranks[process] = environment["SLURM_PROCID"]
        label = environment["SLURM_PROCID"].rjust(len(str(int(environment["SLURM_NTASKS"]) - 1))) + ": "
        for pipe, target in zip((process.stdout, process.stderr), targets, strict=True):
            if pipe:
                self._copiers.append(threading.Thread(target=self._copy, args=(pipe, target, label.encode())))
                self._copiers[-1].start()

    def _copy(self, pipe: IO[bytes], target: int, label: bytes) -> None:
        with pipe, open(target, "wb", closefd=False) as file, suppress(BrokenPipeError):
            for line in pipe:
                with self._writing:
                    file.write(label + line.removesuffix(b"\n") + b"\n")
                    file.flush()

    def _signal(self, number: int) -> None:
        for process in self._live:
            with suppress(ProcessLookupError, PermissionError):
                process.send(number) if isinstance(process, Remote) else os.killpg(process.pid, number)
