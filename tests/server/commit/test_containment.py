"""A bug in the server's handling of one job fails that job, and nothing else."""

import textwrap

import pytest

import taskyard
from tests.rig import Rig, is_alive, kill, until
from tests.server.scripts import GATED

DOOMED = 7  # the priority by which a planted bug knows its job

# The server imports this as `sitecustomize`. It wraps one function, which then raises whenever a condition holds.
PLANT = """
import importlib, os, sys

if "server" in " ".join(sys.orig_argv):
    module, _, path = {target!r}.partition(":")
    owner = importlib.import_module("taskyard." + module)
    *classes, name = path.split(".")
    for each in classes:
        owner = getattr(owner, each)
    real = getattr(owner, name)

    def doomed(job):
        return job.config.task_configs[0].priority == {priority}

    def planted(*a, **keywords):
        if not os.path.exists({cure!r}) and ({condition}):
            raise KeyError("planted")
        return real(*a, **keywords)

    setattr(owner, name, planted)
"""

BUGS = {
    "placing": ("core.scheduling.assigning:start", "doomed(a[1].job)"),
    "a start": ("core.lifecycle.attempts:started", "doomed(a[1].allocation.group.job)"),
    "an end": ("core.lifecycle.attempts:ended", "doomed(a[1].allocation.group.job)"),
    "any change once it runs": (
        "core.state.cluster:ClusterState.put",
        "doomed(a[1]) and a[0].ledger.allocations_of(a[1]) and a[4].is_with_worker",
    ),
    "no frame names it": (
        "core.scheduling.stepping:step",
        "any(doomed(job) and a[0].ledger.allocations_of(job) for job in a[0].jobs.values())",
    ),
    "saving": ("store.saving:_attempt_row", "a[0].cpus == 1500 and (not a[0].end or a[0].end.cause == 'exited')"),
    "filling in": ("server.commit.payloads:PayloadFiller._from_store", "doomed(a[2]._cluster.jobs[a[3].job])"),
    "sending": ("server.streams.links:Link.send", "getattr(a[1], 'cpus', 0) == 1500"),
}


@pytest.fixture
def buggy(tmp_path):
    """Starts a server that has a planted bug, and a worker. Unlike with `rig`, the log may have tracebacks."""
    rig = Rig(tmp_path)

    def start(target, condition):
        (site := tmp_path / "site").mkdir()
        source = PLANT.format(target=target, condition=condition, priority=DOOMED, cure=str(rig.dir / "cure"))
        (site / "sitecustomize.py").write_text(textwrap.dedent(source))
        rig.env["PYTHONPATH"] = str(site)
        rig.start(worker=False, max_memory_percent=100)
        rig.add_worker("w", "--cpus", 4, "--gpus", "none")
        return rig

    yield start
    print(rig.logs())
    rig.close()


def states_after(jobs):
    until(lambda: all(job.state not in ("waiting", "running") for job in jobs), "the jobs to end", seconds=30)
    return [job.state for job in jobs]


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_fails_its_job_while_a_hundred_others_succeed(buggy, bug):
    rig = buggy(*BUGS[bug])
    running = rig.submit(shell=GATED, rerun="never")
    until(lambda: rig.lines("started"))
    others = [rig.submit(["true"]) for _ in range(50)]
    doomed = rig.submit(["sleep", "0.3"], priority=DOOMED, cpus=1.5)
    dependent = rig.submit(["true"], after=[str(doomed.id)])
    others += [rig.submit(["true"]) for _ in range(49)]
    assert states_after([doomed, dependent]) == ["failed", "skipped"]
    (rig.dir / "go").touch()
    assert states_after([running, *others]) == ["succeeded"] * 100
    assert "internal error (KeyError)" in rig.cli("show", doomed).stdout
    log = rig.logs()
    assert "KeyError: 'planted'" in log
    assert log.count("worker w attached") == 1
    assert rig.worker().cpus_used == 0


def test_the_processes_of_such_a_job_are_stopped_and_it_can_be_retried(buggy):
    rig = buggy(*BUGS["an end"])
    wait = "until [ -s pid ]; do sleep 0.05; done"
    script = f"[ -e cure ] && exit; if [ {{}} = 1 ]; then echo $$ > pid; exec sleep 900; else {wait}; fi"
    job = rig.submit(shell=script, array="1-2", priority=DOOMED)
    assert states_after([job]) == ["failed"]
    until(lambda: not is_alive(int(rig.lines("pid")[0])), "its other task to be stopped")
    (rig.dir / "cure").touch()
    rig.cli("retry", job)
    assert states_after([job]) == ["succeeded"]
    assert "internal error" not in rig.cli("show", job).stdout.partition("attempt")[0]


def test_several_such_jobs_in_one_turn_all_fail(buggy):
    rig = buggy(*BUGS["placing"])
    gate = rig.submit(shell=GATED)
    jobs = [rig.submit(["true"], after=[str(gate.id)], priority=DOOMED * (n % 2)) for n in range(10)]
    (rig.dir / "go").touch()
    assert states_after(jobs) == ["succeeded", "failed"] * 5


def test_the_calls_of_such_a_job_raise(buggy):
    rig = buggy(*BUGS["placing"])
    with taskyard.Executor(client=rig.client, priority=DOOMED) as pool:
        assert "internal error" in str(pool.submit(abs, -1).exception(30))


def test_a_server_starts_although_a_stored_job_cannot_be_loaded(buggy):
    rig = buggy("core.policy.ageing:begin_day", "doomed(a[1])")
    (rig.dir / "cure").touch()
    doomed, other = rig.submit(["true"], priority=DOOMED, hold=True), rig.submit(["true"], hold=True)
    kill(rig.server_pid)
    (rig.dir / "cure").unlink()
    rig.cli("release", other)
    assert states_after([doomed, other]) == ["failed", "succeeded"]


def test_a_bug_in_monitoring_does_not_fail_a_committed_request(buggy):
    rig = buggy("server.monitoring.decisions:Decisions.submitted", "True")
    assert states_after([rig.submit(["true"])]) == ["succeeded"]
    assert "KeyError: 'planted'" in rig.logs()
    assert rig.logs().count("worker w attached") == 1


def test_housekeeping_goes_on_after_a_bug(buggy):
    rig = buggy("server.auth.access:Access.tend", "True")
    until(lambda: rig.logs().count("KeyError: 'planted'") >= 2, "housekeeping to run again", seconds=15)
    rig.submit(["true"], on=["absent"])
    until(lambda: "job 1 waits" in rig.logs(), "the chores after the one that fails", seconds=15)
