"""Random clusters and work, checked against a plain scan."""

from contextlib import suppress
from random import Random

import pytest

from taskyard.core.explain.explainer import Explainer
from taskyard.core.lifecycle import membership, task_control
from taskyard.core.policy import alike, lines, placement
from taskyard.core.policy.scoring import POLICIES
from taskyard.core.scheduling import assigning
from taskyard.model.errors import TaskyardError
from tests.core import plain_scan


def a_day_at(desk, seed, copies=1):
    """Yields after each thing that happens. Each worker that joins comes with so many copies of itself."""
    random = Random(seed)
    pick = random.choice

    def configure():
        desk.configure(
            {"queues.b.weight": pick([1, 3]), "queues.b.max_cpus": pick([None, 4]), "backlog.top_k": 2},
            placement=pick(list(POLICIES)),
            gpu_placement=pick(list(POLICIES)),
            order=pick(["fair", "fifo", "shortest"]),
            sharing=pick(["borrow", "strict"]),
            backfill=pick([True, False]),
            max_tasks_per_worker=pick([None, 3]),
        )

    def add_worker():
        size = {"cpus": pick([1, 2, 4, 8]), "mem": pick(["4G", "16G"]), "gpus": pick([0, 1, 4])}
        size |= {"rack": pick(["r1", "r2"]), "labels": {"k": pick("xy")}, "memory_percent": pick([10, 40])}
        for _ in range(copies):
            desk.add_worker(f"w{len(desk.offers)}", **size)

    def submit():
        choices = {
            "cpus": [0.5, 2, 4, 16],
            "mem": ["1G", "3G", "9G"],
            "gpus": [0.4, 1, 2],
            "time": ["1m", "1h"],
            "priority": ["low", "high"],
            "labels": [{"k": "x"}],
            "avoid": [["w0"]],
            "prefer_host": [["w1"]],
            "prefer_rack": [["r2"]],
            "max_running": [2],
            "preemptible": [True],
        }
        options = {name: pick(values) for name, values in choices.items() if random.random() < 0.2}
        desk.submit(pick([1, 1, 3, 10]), user=pick(["ann", "bob", "cy"]), queue=pick(["default", "b"]), **options)

    def finish():
        if out := desk.attempts():
            desk.finish(worker=pick(out)[0], seconds=pick([30, 600]))

    def on_a_job(action):
        return lambda: desk.cluster.jobs and action(pick(list(desk.cluster.jobs)))

    def on_a_worker(action):
        return lambda: desk.offers and action(pick(list(desk.offers)))

    events = [
        *[submit, finish] * 5,
        configure,
        add_worker,
        on_a_job(lambda job: desk.steer(pick([task_control.hold, task_control.release]), job)),
        on_a_job(lambda job: desk.update(job, priority=200, by_admin=True)),
        on_a_worker(lambda name: desk.do(membership.set_draining, name, random.random() < 0.3)),
        on_a_worker(lambda name: desk.measure(name, memory_percent=pick([10, 40]), free_disk=pick([0, 2**40, 2**40]))),
        lambda: desk.pass_time(pick([10, 100, 50_000])),
    ]
    for event in [configure, add_worker, add_worker, *random.choices(events, k=60)]:
        with suppress(TaskyardError):
            event()
        yield


@pytest.mark.parametrize("seed", range(40))
def test_an_indexed_pass_places_what_a_plain_scan_places(desk, seed, monkeypatch):
    start, placed = assigning.start, []

    def checked(cluster, group, places):
        if not evicted:  # room that was held for a task goes to it out of turn
            assert group in plain_scan.next_groups(cluster)
            workers = plain_scan.best_workers(cluster, group, cluster.candidates(group.request).turns)
            assert places[0].worker.name in [worker.name for worker in workers]
            placed.append(group)
        start(cluster, group, places)

    monkeypatch.setattr(assigning, "start", checked)
    if seed % 2:  # so that small clusters take the short cuts of large ones
        monkeypatch.setattr(placement, "_FAR_BEHIND", 1)
        monkeypatch.setattr(placement, "_MOST_SKIMMED", 2)
        monkeypatch.setattr(lines, "FEW_LINES", 0)
    evicted = False
    for _ in a_day_at(desk, seed):
        evicted = bool(desk.cluster.ledger.nominations)
        assert plain_scan.startable(desk.cluster) == []
    assert placed


@pytest.mark.parametrize("seed", range(40))
def test_every_waiting_task_has_reasons_that_a_plain_scan_confirms(desk, seed):
    confirmed = 0
    for _ in a_day_at(desk, seed):
        cluster = desk.cluster
        for job in cluster.jobs.values():
            why = desk.why(job.id)
            assert why.reasons or not why.waiting
        for group in plain_scan.waiting_groups(cluster):
            if len(group.job.config.task_configs) > 1:
                continue
            answers = [plain_scan.refusals(cluster, group, worker) for worker in cluster.ledger.workers.values()]
            assert all(answers)
            told = {}
            for reason in desk.why(group.job.id).reasons:
                told[reason.code] = told.get(reason.code, 0) + reason.workers
            for code in told.keys() - {"starting", "held", "quota"}:
                assert told[code] == sum(code in codes for codes in answers)
            assert set().union(*answers) <= told.keys()
            confirmed += 1
    assert confirmed


@pytest.mark.parametrize("seed", range(12))
def test_one_worker_stands_for_all_that_are_like_it(desk, seed, monkeypatch):
    def reasons(**how):
        explainer = Explainer(desk.cluster, **how)
        return [explainer.explain(job, [(0, job.tasks.size)]).reasons for job in desk.cluster.jobs.values()]

    def codes(by_job):
        return [[reason.code for reason in found] for found in by_job]

    for _ in a_day_at(desk, seed, copies=3):
        with monkeypatch.context() as patched:
            patched.setattr(alike.AlikeWorkers, "_key", lambda _, worker: worker.name)
            of_each_worker = reasons()
        assert reasons() == of_each_worker
        assert codes(reasons(codes_only=True)) == codes(of_each_worker)
