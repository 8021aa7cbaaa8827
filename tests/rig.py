"""Real servers, workers and commands for tests, in a folder of their own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import taskyard
from taskyard.system.home import Home, lock_holder

TASKYARD = [sys.executable, "-m", "taskyard"]
PATIENCE_SECONDS = 60


def until(condition, what="", seconds=PATIENCE_SECONDS):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.02)
    return value


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    until(lambda: not is_alive(pid), f"process {pid} to die")


def needs(condition, what):
    """Skip, saying why, where root or a system package is missing. Under .ci/run that is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("TASKYARD_TEST_NO_SKIPS") else pytest.skip)(f"needs {what}")


class Rig:
    """Nothing runs until a test asks. `client` never starts a server; `cli` does, as it would for a user."""

    def __init__(self, folder, home=None):
        self.dir = Path(folder, "work")  # the current directory of commands, and so of their tasks
        self.dir.mkdir(exist_ok=True)
        self.home = Home(home or Path(folder, "home"))
        outside = {k: v for k, v in os.environ.items() if not k.startswith(("TASKYARD_", "CUDA_", "OMP_", "SLURM_"))}
        self.env = outside | {"TASKYARD_HOME": self.home.path, "TASKYARD_STANDALONE": "1", "PWD": str(self.dir)}
        self.env["PATH"] = f"{Path(sys.executable).parent}:{self.env['PATH']}"
        self.client = taskyard.Client(home=self.home.path, start=False)
        self._spawned = []
        self._logs = Path(folder)

    def disable_ssh(self):
        """Give what starts from now on an `ssh` that fails at once, and so reaches no machine."""
        (folder := self.dir.parent / "no-ssh").mkdir()
        (folder / "ssh").write_text("#!/bin/sh\nexit 255\n")
        (folder / "ssh").chmod(0o755)
        self.env["PATH"] = f"{folder}:{self.env['PATH']}"

    def cli(self, *arguments, status=0, input=None, env=None, text=True, cwd=None):
        """Run a command to its end. `status=None` accepts any exit status."""
        done = subprocess.run(
            [*TASKYARD, *map(_argument, arguments)],
            **({"stdin": subprocess.DEVNULL} if input is None else {"input": input}),
            capture_output=True,
            text=text,
            env=self.env | (env or {}),
            cwd=cwd or self.dir,
            timeout=2 * PATIENCE_SECONDS,
        )
        assert status in (None, done.returncode), f"{arguments} exited with {done.returncode}:\n{done.stderr}"
        return done

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json").stdout)

    def spawn(self, *arguments, env=None, prefix=(), **popen):
        """Start a command in the background. `prefix` goes before it, as in ["taskset", "1"]."""
        popen = {"stdin": subprocess.DEVNULL, "cwd": self.dir} | popen
        process = subprocess.Popen(
            [*prefix, *TASKYARD, *map(_argument, arguments)], env=self.env | (env or {}), **popen
        )
        self._spawned.append(process)
        return process

    def submit(self, command=None, **options):
        """Through the Python client, which is far quicker than the command line."""
        options["env"] = {"TASKYARD_HOME": self.home.path, "PATH": self.env["PATH"]} | options.get("env", {})
        return self.client.submit(command, **{"cwd": self.dir} | options)

    def start(self, *, worker=True, **settings):
        self.cli("server", "start", "--worker" if worker else "--no-worker")
        if settings:
            self.client.config(settings)
        return self

    def add_worker(self, name, *arguments, **spawn):
        """Returns its supervisor, once it has attached."""
        with open(self._logs / f"{name}.log", "ab") as log:
            process = self.spawn("worker", "--name", name, *arguments, **{"stdout": log, "stderr": log} | spawn)

        def attached():
            assert process.poll() is None, (self._logs / f"{name}.log").read_text()
            return any(w.pid == process.pid and w.state.is_attached for w in self.client.workers())

        until(attached, f"worker {name}")
        return process

    def worker(self, name=None):
        """The view of the worker with this name, or of the only one."""
        (found,) = [worker for worker in self.client.workers() if name in (None, worker.name)]
        return found

    def agent_pid(self, supervisor_pid):
        (agent,) = [p.pid for p in psutil.Process(supervisor_pid).children() if "taskyard.worker.agent" in _words(p)]
        return agent

    @property
    def server_pid(self):
        return lock_holder(self.home.server_lock)

    def wait_for(self, job, state):
        until(lambda: job.state == state, f"job {job} to be {state}")

    def lines(self, name):
        path = self.dir / name
        return path.read_text().splitlines() if path.exists() else []

    def processes(self):
        """Every live process that this rig has caused, known by the home in its environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("TASKYARD_HOME") == self.home.path:
                    found.append(process)
        return found

    def logs(self):
        paths = [*self._logs.glob("*.log"), *Path(self.home.path).glob("*.log")]
        return "".join(f"--- {path.name}\n{path.read_text(errors='replace')}" for path in paths)

    def close(self):
        def none_left():
            left = self.processes()
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return not left

        until(none_left, "the rig's processes to die")
        for process in self._spawned:
            with process:
                process.kill()


def _argument(value):
    return value if isinstance(value, bytes) else str(value)


def _words(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []
