"""Real runs, exported and simulated."""

import json
from random import Random

import pytest
from msgspec.structs import replace

from taskyard.model.command.spec import JobSpec, job_config_of
from taskyard.model.job_config import JobConfig
from taskyard.model.records import Dependency
from taskyard.model.reporting.history import PastJob
from taskyard.model.resources import ResourceRequest
from taskyard.model.states import Rerun
from taskyard.simulate import traces
from taskyard.store.views import history
from tests.rig import until

# What the scheduler keeps of a job, other than under the name of an option, and the field of the export that has it.
EXPORTED_AS = {"indexes": "tasks", "task_configs": "cpus", "is_unsized": "total_cpus", "mem_bytes": "mem"}
EXPORTED_AS |= {"gpu_mem_bytes": "gpu_mem", "tmp_bytes": "tmp", "prefer_hosts": "prefer_host"}
EXPORTED_AS |= {"prefer_racks": "prefer_rack"}
# The scheduler's own notes on a job, and what marks calls, contexts and services. None of these is an option.
NOT_EXPORTED = """by_admin token revivals earlier_queues shown_config_index sent_input input_read_bytes calls replicas
service never_evicts awaits_begin notifies accepting internal_error python context replica barred"""


def test_the_export_has_a_field_for_all_that_a_job_is_scheduled_by():
    kept = {*JobConfig.__struct_fields__, *ResourceRequest.__struct_fields__} - set(NOT_EXPORTED.split())
    kept |= {name for name in JobSpec.__struct_fields__ if name.startswith("after")} - {"after_any", "after_fail"}
    assert {EXPORTED_AS.get(name, name) for name in kept} <= set(PastJob.__struct_fields__)


def test_every_field_of_the_export_is_filled_in():
    """A field that `Ask` or `PastJob` gains fails this test, until a job here has it and the export gives it back."""
    options = {"cpus": 2, "mem": "1G", "gpus": 1, "gpu_mem": "2G", "resources": {"licence": 1}, "time": "90s"}
    options |= {"priority": 5, "labels": {"a": "b"}, "tmp": "3G", "on": ["w"], "avoid": ["x"], "queue": "night"}
    options |= {"prefer_host": ["h"], "prefer_rack": ["r"], "nodes": 2, "preemptible": True, "max_running": 3}
    options |= {"retries": 2, "max_fails": 4, "rerun": Rerun.ALWAYS}
    config = job_config_of(JobSpec(command=["true"], **options), "ann")
    config.id, config.begin_at, config.task_configs = 9, 50.0, [replace(config.task_configs[0], by_admin=True)]
    kinds = ["after", "after-any", "after-fail", "after-start", "after-each"]
    depends_on = [Dependency(9, parent, kind) for parent, kind in enumerate(kinds, 1)]
    options |= {"id": 9, "user": "ann", "submitted_at": 1.0, "begin_at": 50.0, "priority_by_admin": True}
    options |= {"after": (1, 2, 3), "after_start": (4,), "after_each": 5, "tasks": [(0, 1)]}

    assert history._past_job(config, depends_on, 1.0, [(0, 1)]) == PastJob(**options)
    assert set(PastJob.__struct_fields__) - set(options) == {"total_cpus", "usage"}
    config = job_config_of(JobSpec(command=["true"], total_cpus=4, parts=2), "ann")
    assert history._past_job(config, [], 1.0, []).total_cpus == 4


def test_a_replay_keeps_the_temporary_disk_and_the_time_to_begin(rig):
    rig.start()
    first = rig.submit(["true"], tmp="1K", begin="1s")
    assert rig.submit(["true"], after=[first.id]).wait() == "succeeded"
    (trace := rig.dir / "run.jsonl").write_text(rig.cli("export").stdout)
    parent, child = traces.read(str(trace)).arrivals
    assert (parent.id, parent.task_config.request.tmp_bytes) == (first.id, 1024)
    assert parent.at == child.at == first.show().begin_at

    rig.submit(["true"]).wait()
    trace.write_text(rig.cli("export").stdout)
    for size, jobs in (("1K", 3), ("1023B", 1)):
        (rig.dir / "cluster.toml").write_text(f'[[workers]]\ncpus = 1\ntmp = "{size}"')
        assert rig.json("simulate", "run.jsonl", "--cluster", "cluster.toml")["jobs"] == jobs


@pytest.mark.slow
def test_a_simulation_agrees_with_the_real_run_that_it_replays(rig):
    rig.start(worker=False, max_memory_percent=100)
    for name, cpus in (("a", 16), ("b", 16), ("c", 8)):
        rig.add_worker(name, "--cpus", cpus, "--gpus", "none")
    warm_up = rig.submit(["sleep", "0.5"], array="1-40")  # on a busy machine, forking the keepers takes a second
    warm_up.wait()
    until(lambda: rig.client.prune("0s"), "the warm-up to be pruned")
    random = Random(1)
    jobs = [
        rig.submit(
            ["sleep", "{}"],
            each=[f"{random.uniform(2, 3):.2f}" for _ in range(5)],
            cpus=random.choice([1, 1, 2, 2, 3, 6]),
            time="1m",
        )
        for _ in range(40)
    ]
    assert {job.wait() for job in jobs} == {"succeeded"}
    views = [job.show() for job in jobs]
    attempts = [(view.submitted_at, task.attempts[0]) for view in views for task in view.tasks]
    mean_wait = sum(attempt.started_at - at for at, attempt in attempts) / 200
    total = max(attempt.ended_at for _, attempt in attempts) - views[0].submitted_at

    (rig.dir / "run.jsonl").write_text(rig.cli("export").stdout)
    found = rig.json("simulate", "run.jsonl")
    print(f"mean wait {found['mean_wait']:.2f} for {mean_wait:.2f}, total {found['makespan']:.2f} for {total:.2f}")
    assert (found["jobs"], found["workers"]) == (200, 3)
    assert found["recorded"]["mean_wait"] == pytest.approx(mean_wait, abs=0.001)
    assert found["mean_wait"] == pytest.approx(mean_wait, rel=0.1)
    assert found["makespan"] == pytest.approx(total, rel=0.1)


@pytest.mark.slow
def test_an_export_holds_nothing_that_its_user_may_not_see(site):
    admin = site.rig
    admin.client.config({"queues.hush.weight": 3})
    admin.add_worker("w", "--cpus", 2, "--gpus", "none")
    first = admin.submit(["echo", "secret {}"], each=["secret item"], env={"SECRET": "secret"}, mem="1.5G", time="90s")
    assert admin.submit(["secret-program"], after=[first.id], priority="high").wait() == "failed"
    admin.submit(["true"], hold=True)

    ours, theirs = admin.cli("export").stdout, site.user("bob").cli("export").stdout
    assert "secret" not in ours.lower() and "hush" in ours and "hush" not in theirs
    assert theirs.splitlines()[1:] == ours.splitlines()[1:]
    setup, job, *_ = map(json.loads, theirs.splitlines())
    assert [(worker["name"], worker["cpus"]) for worker in setup["workers"]] == [("w", 2)]
    assert (job["id"], job["mem"], job["time"], len(job["tasks"])) == (first.id, "1536M", "90s", 1)
    assert len(admin.cli("export", "--since", "1ms").stdout.splitlines()) == 1
