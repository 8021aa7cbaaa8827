"""Workers as processes on the server's host. Each has a session of its own, and outlives the server.

A worker's supervisor, agent and keepers all write to one log, which is locked before the first of them starts. So the
kernel knows whether any is left, from before the worker's first instruction, and whichever server asks.
"""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import psutil
from msgspec.structs import replace

from taskyard.model.configuration.pool_settings import Pool
from taskyard.pools.provider import EngineRefusal, Launch, ListedWorker, Site, last_lines, one_line, refusing
from taskyard.system.home import Home, lock_holder, private

_PATIENCE_SECONDS = 30.0  # with a worker that was told to stop


class Local:
    """The provider that runs workers as processes on the server's host."""

    def __init__(self, site: Site, pool: Pool, home: Home) -> None:
        self._folder, self._pool, self._home = Path(site.folder), pool, home
        self._told_at: dict[str, float] = {}  # when each worker was first told to stop, by name

    def start(self, launch: Launch) -> None:
        """Start a worker's process with a locked log, unless a log of that name exists."""
        with refusing():
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._log(launch.name).exists():
                return
            # Each is counted as separate capacity, so together they must not offer more memory than there is.
            mem_bytes = launch.mem_bytes or psutil.virtual_memory().total // (self._pool.max or 1)
            with open(self._log(launch.name), "xb", opener=private) as log:
                fcntl.flock(log, fcntl.LOCK_EX)
                gpus = self._allocate_gpus(launch)
                arguments = replace(launch, mem_bytes=mem_bytes).worker_arguments()
                environment = os.environ | {"TASKYARD_HOME": self._home.path, "TASKYARD_JOIN": launch.join}
                if "CUDA_VISIBLE_DEVICES" in environment and gpus.replace(",", "").isdecimal():
                    environment["CUDA_VISIBLE_DEVICES"] = gpus  # in --gpus, these indexes would mean bus order
                else:
                    arguments.append(f"--gpus={gpus or 'none'}")
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "taskyard", "worker", *arguments],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    start_new_session=True,
                )
        threading.Thread(target=process.wait, daemon=True).start()

    def _allocate_gpus(self, launch: Launch) -> str:
        """Reserve the first of the server's GPUs that no local pool's worker has.

        Return their ids, joined by commas.
        """
        taken = {name for path in self._folder.parent.glob("*/*.gpus") for name in path.read_text().split(",")}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = map(str, count()) if visible is None else filter(None, map(str.strip, visible.split(",")))
        chosen = list(islice((name for name in names if name not in taken), launch.gpus))
        if len(chosen) < launch.gpus:
            raise EngineRefusal(f"too few GPUs are left of the server's CUDA_VISIBLE_DEVICES={visible}")
        if chosen:
            (self._folder / f"{launch.name}.gpus").write_text(",".join(chosen))
        return ",".join(chosen)

    def workers(self) -> list[ListedWorker]:
        """List the workers that have a log in the pool's folder."""
        with refusing():
            return [self._describe_worker(log) for log in sorted(self._folder.glob("*.log"))]

    def _describe_worker(self, log: Path) -> ListedWorker:
        """Return the state of the worker with this log, and its last error if it has ended."""
        if _is_locked(log) or not self._clear_remains(log.stem):
            return ListedWorker(log.stem, "running")
        lines = last_lines(log)
        errors = [at for at, line in enumerate(lines) if line.startswith(("error: ", "Traceback"))]
        return ListedWorker(log.stem, "ended", one_line(" ".join(lines[errors[-1] :])) if errors else "")

    def _clear_remains(self, name: str) -> bool:
        """Kill the tasks that a dead worker left, and delete its folder. Return whether the folder is gone.

        A worker that exits normally deletes the folder itself.
        """
        if os.path.isdir(folder := self._home.file("workers", name)):
            with suppress(subprocess.TimeoutExpired):
                command = [sys.executable, "-P", "-m", "taskyard.worker.remains", folder]
                subprocess.run(command, stdin=subprocess.DEVNULL, cwd="/", timeout=_PATIENCE_SECONDS)
        return not os.path.isdir(folder)

    def stop(self, name: str) -> None:
        """Signal a worker that is running, or delete the files of one that has ended."""
        with refusing():
            if _is_locked(self._log(name)):
                self._signal(name)
            elif self._clear_remains(name):
                (self._folder / f"{name}.gpus").unlink(missing_ok=True)
                self._log(name).unlink(missing_ok=True)
                self._told_at.pop(name, None)

    def _signal(self, name: str) -> None:
        """Send TERM to a worker's supervisor, or INT once it is overdue.

        Repeated INTs end with the agent killed. A supervisor that has yet to take its lock is signalled at the next
        call.
        """
        if pid := lock_holder(self._home.file("workers", name, "supervisor.lock")):
            is_late = time.monotonic() > self._told_at.setdefault(name, time.monotonic()) + _PATIENCE_SECONDS
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT if is_late else signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"


def _is_locked(log: Path) -> bool:
    """Return whether any process of the worker that writes this log is still alive."""
    try:
        with open(log, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
