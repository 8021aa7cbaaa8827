"""Many waiting jobs that each have their own memory or time limit."""

from random import Random

import pytest

from taskyard.core.policy import lines
from taskyard.core.scheduling import cycle
from tests.core import plain_scan
from tests.core.desk import Desk


def replay(order, seed):
    """Run random jobs to their ends, and yield the jobs that are running after each event."""
    desk, random = Desk(), Random(seed)
    desk.configure(order=order)
    for number in range(1 + seed % 2):
        desk.add_worker(f"w{number}", cpus=6, mem="16G", gpus=2)
    for _ in range(12):
        with desk.together():
            for _ in range(6):
                ask = {"mem": f"{random.randint(1, 18_000)}M", "time": f"{random.randint(60, 9000)}s"}
                desk.submit(user=random.choice(["ann", "ann", "bob"]), gpus=random.choice([0, 0, 0, 1]), **ask)
        for _ in range(3):
            assert plain_scan.startable(desk.cluster) == []
            yield desk.running()
            desk.start()
            desk.pass_time(random.randint(1, 50))
            if out := desk.attempts():
                desk.finish(worker=random.choice(out)[0], seconds=random.randint(1, 5000))


@pytest.mark.parametrize("seed", range(4))
def test_under_fifo_skipping_lines_changes_no_decision(seed, monkeypatch):
    monkeypatch.setattr(lines, "FEW_LINES", 10**6)
    trying_all = list(replay("fifo", seed))
    monkeypatch.setattr(lines, "FEW_LINES", 0)
    assert list(replay("fifo", seed)) == trying_all


@pytest.mark.parametrize("order", ["fair", "shortest"])
@pytest.mark.parametrize("seed", range(4))
def test_no_line_that_could_start_is_skipped(order, seed):
    assert len(set().union(*replay(order, seed))) > 20


@pytest.mark.parametrize("order", ["fair", "fifo", "shortest"])
def test_a_cycle_tries_only_a_few_of_many_different_requests(desk, order, monkeypatch):
    desk.configure(order=order)
    desk.add_worker("a", cpus=8, mem="10000M")
    desk.submit(mem="6000M", time="1h", priority="high")
    with desk.together():
        desk.submit(mem="10000M", time="1h", priority="high")
        for number in range(500):  # those that fit the free memory would end too late
            desk.submit(mem=f"{9000 - 16 * number}M", time=f"{60 + 20 * number}s")
    tried, needs_too_many_cpus = [], cycle.SchedulingCycle._needs_too_many_cpus
    monkeypatch.setattr(
        cycle.SchedulingCycle, "_needs_too_many_cpus", lambda *each: tried.append(1) or needs_too_many_cpus(*each)
    )
    job = desk.submit(mem="4000M", time="50m", priority="low")
    assert desk.running() == {1, job}
    assert 0 < len(tried) < 10


def test_a_walk_skips_another_users_head_that_has_stopped_waiting_meanwhile(desk):
    for user in ("ann", "bob", "cat"):
        desk.submit(user=user)
    order = desk.cluster.order
    first, second, third = order.heads()
    walk = order.heads()
    assert next(walk) is first
    order.set_queued(second, False)
    assert list(walk) == [third]
