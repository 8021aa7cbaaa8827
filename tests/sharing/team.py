"""A shared cluster, driven through the command line and watched through the client."""

import shlex
from collections import Counter

from tests.rig import kill, until

# Runs until the test lets its job go.
GATED = 'until [ -e "go-$TASKYARD_JOB_ID" ]; do sleep 0.1; done'


class Team:
    def __init__(self, rig):
        self.rig = rig

    def do(self, line, **options):
        return self.rig.cli(*shlex.split(line), **options)

    def add(self, name, cpus, options=""):
        return self.rig.add_worker(name, "--cpus", cpus, "--gpus", "none", *shlex.split(options))

    def submit(self, options="", script=GATED):
        return self.rig.client.job(int(self.do(f"submit {options} --shell {shlex.quote(script)}").stdout))

    def finish(self, *jobs):
        for job in jobs:
            (self.rig.dir / f"go-{job.id}").touch()
        assert [job.wait(60) for job in jobs] == ["succeeded"] * len(jobs)

    def crash_server(self):
        kill(self.rig.server_pid)

    def start_server(self):
        self.do("server start")
        until(lambda: all(worker.state == "ready" for worker in self.rig.client.workers()), "the workers to be back")


def attempts(job):
    return [task.attempts for task in job.show().tasks]


def running(job, count):
    """Waits until exactly so many of its tasks run, and counts them by worker."""

    def places():
        found = Counter(task.attempts[-1].worker for task in job.show(state="running").tasks)
        return found.total() == count and found

    return until(places, f"job {job} to run {count} tasks")


def waits_for(job, code):
    until(lambda: code in [reason.code for reason in job.why().reasons], f"job {job} to wait for {code}")
