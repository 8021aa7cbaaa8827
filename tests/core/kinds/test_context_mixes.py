"""Random mixes of contexts, calls, loans and commands: nothing is overcommitted, and everything runs."""

from random import Random

import pytest

from taskyard.core.kinds import replicas
from taskyard.model.states import State
from tests.core.calling import call, close, obey, open_context
from tests.core.invariants import all_allocations


def _work(desk, random, children):
    """As workers would. A task that has submitted calls ends only after them."""
    obey(desk)
    desk.start()
    allocations = [allocation for allocation in all_allocations(desk.cluster) if not allocation.group.request.replica]
    free = [
        allocation
        for allocation in allocations
        if all(_is_done(desk, each) for each in children.get(allocation.group.job.id, ()))
    ]
    if free:
        allocation = random.choice(free)
        desk.finish(allocation.group.job.id, next(allocation.attempt_keys())[1])
    for worker in desk.cluster.ledger.workers.values():
        assert worker.capacity.use.cpus <= worker.offer.cpus and worker.capacity.use.mem_bytes <= worker.offer.mem_bytes
    for context in desk.cluster.replicas.contexts.values():
        assert len(replicas.live(desk.cluster, context)) <= (replicas.rules(context).max_replicas or 100)


def _is_done(desk, job):
    return desk.counts(job).keys() == {State.SUCCEEDED}


@pytest.mark.parametrize("seed", range(40))
def test_all_work_runs_without_waiting_for_keep_and_nothing_is_left(desk, seed):
    random, jobs, children = Random(seed), [], {}
    desk.configure({"queues.default.max_gpus": random.choice([1, 100])}, backfill=random.random() < 0.7)
    for name in "abc"[: random.randint(1, 3)]:
        desk.add_worker(name, cpus=random.randint(2, 3), mem="10G", gpus=1)
    sizes = [{"mem": "4G"}, {"mem": "7G"}, {"gpus": 0.5}, {"gpus": 1, "mem": "1G"}, {}]
    models = [open_context(desk, random.choice([None, 1, 2]), **random.choice(sizes)) for _ in range(3)]
    for _ in range(25):
        options = {"priority": random.choice(["low", "normal", "high"]), "cpus": random.randint(1, 2)}
        if (roll := random.random()) < 0.5:
            jobs.append(call(desk, random.randint(1, 5), random.choice(models), **options))
        elif roll < 0.75:
            jobs.append(desk.submit(**options, **random.choice(sizes)))
        else:
            jobs.append(parent := desk.submit(**options))
            if desk.slots(parent):
                children[parent] = [call(desk, 3, random.choice([None, *models]), parent)]
                jobs += children[parent]
        _work(desk, random, children)
    for _ in range(500):
        _work(desk, random, children)
        if all(_is_done(desk, job) for job in jobs):
            break
    assert {job: desk.why(job).reasons for job in jobs if not _is_done(desk, job)} == {}
    for job in [job for job in jobs if job in desk.cluster.jobs]:
        close(desk, job)
    desk.pass_time(600)
    obey(desk)
    assert (desk.cluster.jobs, desk.cluster.loans.borrowers, desk.cluster.ledger.replica_slots) == ({}, {}, {})
