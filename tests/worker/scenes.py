"""Tasks that tests of the worker run, and ways to find their processes."""

import os
import subprocess
import sys
from contextlib import contextmanager

import psutil

from tests.rig import is_alive, needs, until

# The daemon leaves the task's session and loses its parent. Each attempt adds a line: its own id, then the daemon's.
WITH_DAEMON = 'echo $$ $(setsid sh -c "sleep 999 >/dev/null 2>&1 & echo \\$!") >> pids; sleep 999'
UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"
OWN_MOUNTS = ["unshare", "--mount", *(["--map-current-user", "--keep-caps"] if os.geteuid() else [])]


def python(code):
    return [sys.executable, "-S", "-c", code]


def pids_of(rig, attempt=1):
    """Waits for that attempt to write its line."""
    until(lambda: len(rig.lines("pids")) >= attempt, f"attempt {attempt} to start")
    return [int(pid) for pid in rig.lines("pids")[attempt - 1].split()]


@contextmanager
def agent_behind(rig):
    """Frozen with an order unread, so that it then reads the server's later orders before any other news."""
    agent = psutil.Process(rig.agent_pid(rig.worker().pid))
    agent.suspend()
    until(lambda: agent.status() == psutil.STATUS_STOPPED)
    rig.client.config(kill_grace="9s")
    yield
    agent.resume()


def survivors(pids):
    return [pid for pid in pids if is_alive(pid)]


def keeper_of(pid):
    return psutil.Process(pid).ppid()


def attempts(job):
    (task,) = job.show().tasks
    return task.attempts


def last_attempt(job):
    return attempts(job)[-1]


def output_of(rig, command=None, **options):
    job = rig.submit(command, **options)
    assert job.wait() == "succeeded", (last_attempt(job), job.logs("stderr"))
    return job.logs()


def reasons(job):
    return [reason.code for reason in job.why().reasons]


def after(setup):
    """A prefix that runs a worker in the same process as these shell commands."""
    return ["sh", "-c", f'{setup}\nexec "$@"', "sh"]


def add_worker_on_small_disk(rig, folder, size):
    """Only the worker and its tasks see that disk."""
    os.makedirs(folder)
    probe = subprocess.run([*OWN_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True)
    needs(probe.returncode == 0, "root or user namespaces, to mount a small disk")
    rig.client.config(min_free_disk="1M")
    return rig.add_worker("w", "--cpus", 2, prefix=[*OWN_MOUNTS, *after(f"mount -t tmpfs -o size={size} x '{folder}'")])
