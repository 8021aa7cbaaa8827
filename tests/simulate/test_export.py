"""Real runs, exported and simulated."""

import json
from random import Random

import pytest

from tests.rig import until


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
