"""Every command that changes a job, in every state of that job: its message, count, JSON and status match the facts."""

import json
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from taskyard.cli import main
from tests.rig import Rig, until

# The words of each command, and the verb with which it reports that it changed something.
COMMANDS = {
    "cancel": (["cancel"], "cancel"),
    "unqueue": (["cancel", "--waiting"], "cancelled"),
    "hold": (["hold"], "held"),
    "release": (["release"], "released"),
    "signal": (["signal"], "signalled"),
    "priority": (["update", "--priority", "high"], "updated"),
    "time": (["update", "--time", "2h"], "updated"),
    "retry": (["retry"], "retrying"),
    "requeue": (["requeue"], "requeue"),
    "prune": (["prune"], "pruned"),
}
# A cell is how many tasks the command changes, then the state that the job comes to if that is another.
# "-" changes nothing and exits with 0, "!" changes nothing and fails, and "?" leaves the request pending.
TABLE = """
                cancel       unqueue      hold    release    signal  priority  time  retry      requeue    prune
waiting         1>cancelled  1>cancelled  1>held  -          !       1         1     -          -          !
held            1>cancelled  1>cancelled  -       1>waiting  !       1         1     -          -          !
backing_off     1>cancelled  1>cancelled  1>held  -          !       1         1     -          -          !
skipped         -            -            !       -          !       !         !     !          !          1
running         1>cancelled  -            !       -          1       !         1     -          1>waiting  !
being_stopped   -            -            !       -          1       !         !     !          !          !
succeeded       -            -            !       -          !       !         !     -          1>waiting  1
failed          -            -            !       -          !       !         !     1>waiting  1>waiting  1
timed_out       -            -            !       -          !       !         !     1>waiting  1>waiting  1
cancelled       -            -            !       -          !       !         !     1>waiting  1>waiting  1
doomed          -            -            !       -          !       !         !     !>skipped  !>skipped  1
pruned          -            -            !       -          !       !         !     !          !          -
unreachable     ?            -            !       -          !       !         ?     -          ?          !
unconfirmed     ?            ?            ?       -          !       ?         ?     -          -          !
lost            ?>cancelled  -            !       -          !       !         ?     !          !          !
waiting_gang    2>cancelled  2>cancelled  2>held  -          !       2         2     -          -          !
running_gang    2>cancelled  -            !       -          2       !         2     -          2>waiting  !
failed_gang     -            -            !       -          !       !         !     2>waiting  2>waiting  1
waiting_call    1>cancelled  1>cancelled  1>held  -          !       1         1     -          !          !
failed_call     -            -            !       -          !       !         !     !          !          1
"""
ROWS = {name: dict(zip(COMMANDS, cells, strict=True)) for name, *cells in map(str.split, TABLE.splitlines()[2:])}
CALLS = """
import sys, taskyard
for _ in range(int(sys.argv[1])):
    pool = taskyard.Executor(detach=sys.argv[2] == "detach", cpus=0.1)
    pool.submit(int, "x")
    pool.shutdown(wait=sys.argv[2] != "detach")
"""


class Scene:
    """Each public method brings one job for each command into the state that it is named for."""

    def __init__(self, rig, count):
        self.rig, self.client, self.count = rig, rig.client, count
        self.frozen = None

    def _submit(self, command, state=None, **options):
        jobs = [self.rig.submit(command, cpus=0.1, **options) for _ in range(self.count)]
        for job in jobs if state else ():
            until(lambda job=job: job.show().counts.keys() == {state}, f"job {job} to be {state}")
        return jobs

    def _calls(self, kind):
        known = {job.id for job in self.client.jobs(all=True)}
        subprocess.run([sys.executable, "-c", CALLS, str(self.count), kind], env=self.rig.env, check=True)
        return [self.client.job(job.id) for job in self.client.jobs(all=True) if job.id not in known]

    def _freeze(self):
        self.frozen = psutil.Process(self.rig.agent_pid(self.rig.worker("a").pid))
        self.frozen.suspend()

    def _give_up_on_worker(self, **settings):
        self.client.drain("b")
        self.client.config(unreachable_after="1s", **settings)
        until(lambda: self.rig.worker("a").state == "unreachable")

    def waiting(self):
        return self._submit(["true"], on=["nowhere"])

    def held(self):
        return self._submit(["true"], hold=True)

    def backing_off(self):
        jobs = self._submit(["sleep", 999], "running", retries=1)
        self.drain()
        self.client.signal(jobs, "KILL")
        until(lambda: self.client.wait(jobs, 0).counts == {"waiting": len(jobs)})
        return jobs

    def skipped(self):
        return self._submit(["true"], "skipped", after=self.rig.submit(["false"]))

    def running(self):
        return self._submit(["sleep", 999], "running")

    def being_stopped(self):
        self.client.config(kill_grace="1h")
        jobs = self._submit(["sh", "-c", "trap '' TERM; echo up; exec sleep 999"], "running")
        until(lambda: all(job.logs() for job in jobs))
        self.client.cancel(jobs)
        return jobs

    def succeeded(self):
        return self._submit(["true"], "succeeded")

    def failed(self):
        return self._submit(["false"], "failed")

    def timed_out(self):
        return self._submit(["sleep", 999], "timed-out", time="0.05s")

    def cancelled(self):
        self.client.cancel(jobs := self.held())
        return jobs

    def doomed(self):
        """Cancelled, and waiting for a job that has failed since."""
        parent = self.rig.submit(["false"], hold=True)
        self.client.cancel(jobs := self._submit(["true"], after=parent))
        parent.release()
        parent.wait()
        return jobs

    def pruned(self):
        jobs = self.failed()
        self.client.prune("0s")
        return jobs

    def unreachable(self):
        jobs = self._submit(["sleep", 999], "running", on=["a"])
        self._freeze()
        self._give_up_on_worker()
        return jobs

    def unconfirmed(self):
        """Sent to a worker that has not answered since."""
        self._freeze()
        jobs = self._submit(["sleep", 999], on=["a"])
        self._give_up_on_worker()
        return jobs

    def lost(self):
        jobs = self._submit(["sleep", 999], "running", on=["a"])
        self._freeze()
        self._give_up_on_worker(lost_after="1s")
        until(lambda: self.client.wait(jobs, 0).counts == {"lost": len(jobs)})
        return jobs

    def waiting_gang(self):
        self.drain()
        return self._submit(["true"], nodes=2)

    def running_gang(self):
        return self._submit(["sleep", 999], "running", nodes=2)

    def failed_gang(self):
        """One task has succeeded, and runs again with the one that failed."""
        jobs = self._submit(["sh", "-c", 'test "$TASKYARD_RANK" = 0 || exec sleep 999'], nodes=2)
        until(lambda: self.client.wait(jobs, 0).counts == {"succeeded": len(jobs), "running": len(jobs)})
        self.client.signal(jobs, "KILL")
        assert self.client.wait(jobs).counts == {"succeeded": len(jobs), "failed": len(jobs)}
        return jobs

    def waiting_call(self):
        self.drain()
        return self._calls("detach")

    def failed_call(self):
        self.client.wait(jobs := self._calls("attach"))
        return jobs

    def drain(self):
        """Keep whatever comes to wait from starting, so that its state can be checked."""
        for name in "ab":
            self.client.drain(name)

    def clear(self):
        self.client.config(unreachable_after=None, lost_after=None, kill_grace=None)
        if self.frozen:
            self.frozen.resume()
            until(lambda: all(worker.state.is_attached for worker in self.client.workers()))
        self.client.signal("all", "KILL")
        self.client.wait(self.client.cancel("all").jobs or "all")
        for name in "ab":
            self.client.resume(name)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("outcomes"))
    try:
        rig.start(worker=False, max_memory_percent=100)
        for name in "ab":
            rig.add_worker(name, "--cpus", 32, "--gpus", "none", "--host", name)
        yield rig
        assert "Traceback" not in rig.logs()
    finally:
        rig.close()


@pytest.fixture
def run(cluster, monkeypatch, capsys):
    """Runs a command in this process, since the table has hundreds, and returns its status, stdout and stderr."""
    monkeypatch.setenv("TASKYARD_HOME", cluster.home.path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["taskyard", *map(str, words)])
        return main._run(), *capsys.readouterr()

    return run


@contextmanager
def scene_of(cluster, state, count):
    scene = Scene(cluster, count)
    try:
        jobs = getattr(scene, state)()
        scene.drain()
        yield jobs
    finally:
        scene.clear()


def facts(job):
    """All that a command can change of a job."""
    view = job.show()
    asks = [task.asks or view.asks for task in view.tasks]
    return view.state, view.pruned, view.asks, asks, [len(task.attempts) for task in view.tasks]


@pytest.mark.slow
@pytest.mark.parametrize("state", ROWS)
def test_a_command_reports_what_it_did(cluster, run, state):
    cases = [(name, as_json) for name in COMMANDS for as_json in (False, True)]
    with scene_of(cluster, state, len(cases)) as jobs:
        for job, (name, as_json) in zip(jobs, cases, strict=True):
            (words, verb), before = COMMANDS[name], facts(job)
            mark, _, new_state = ROWS[state][name].partition(">")
            changed = int(mark) if mark.isdecimal() else 0
            status, out, err = run(*words, job, *["CONT"] * (name == "signal"), *["--json"] * as_json)
            case, first_line = f"{name} of a {state} job: {out}{err}", err.partition("\n")[0].removeprefix("taskyard: ")

            assert bool(status) == (mark == "!"), case
            if out and name == "prune":
                assert json.loads(out)["jobs"] == changed, case
            elif out:
                answer = json.loads(out)
                assert (answer["changed"], bool(answer["problems"])) == (changed, mark == "!"), case
                assert any(not each["stopping"] for each in answer["pending"]) == (mark == "?"), case
            elif as_json:
                assert first_line.startswith("error: "), case
            elif changed:
                assert first_line.startswith(verb) and first_line.split()[1] == str(changed), case
            else:
                assert not first_line.startswith(verb) or first_line == "pruned 0 jobs", case
                assert ("is pending" in first_line) == (mark == "?"), case

            if new_state:
                cluster.wait_for(job, new_state)
            if mark == "?":
                assert [(each.action, each.worker) for each in job.show().pending] == [(words[0], "a")], case
            elif changed and name != "signal":
                assert facts(job) != before, case
            elif not new_state:
                assert facts(job) == before, case


@pytest.mark.slow
@pytest.mark.parametrize("state", ["unreachable", "lost"])
def test_a_pending_cancel_is_in_show_until_its_worker_has_carried_it_out(cluster, run, state):
    with scene_of(cluster, state, 1) as (job,):
        for _ in range(2):
            assert "the cancel of 1 task is pending" in run("cancel", job)[2]
        assert "pending, because worker a does not answer" in " ".join(run("show", job)[1].split())
    until(lambda: not job.show().pending)
    assert (job.state, "pending" in run("show", job)[1]) == ("cancelled", False)


def test_a_retry_of_nothing_leaves_the_jobs_requests_as_they_were(cluster, run):
    with scene_of(cluster, "succeeded", 1) as (job,):
        before = facts(job)
        assert "nothing to retry" in run("retry", job, "--mem", "3G")[2]
        assert facts(job) == before
