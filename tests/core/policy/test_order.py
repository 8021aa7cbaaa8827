"""Priorities, and fairness between users."""

import pytest

from taskyard.core.lifecycle import task_control
from taskyard.model.states import Cause


def test_priority_goes_first_and_then_submission(desk):
    sizes = (("low", 40), ("low", 40), ("normal", 20), ("high", 30))
    jobs = [desk.submit(priority=priority, cpus=cpus) for priority, cpus in sizes]
    desk.add_worker("a", cpus=100)
    assert [assignment.allocation.group.job.id for assignment in desk.cluster.ledger.assignments.values()] == [4, 3, 1]
    desk.add_worker("b", cpus=100)
    assert desk.slots(jobs[1]) == {"b": 1}


def test_a_task_pinned_to_an_absent_worker_holds_nobody_up(desk):
    desk.add_worker("w1", cpus=50)
    high, normal = desk.submit(priority="high", cpus=40, on=["w2"]), desk.submit(cpus=20, on=["w1"])
    assert desk.running() == {normal}
    desk.add_worker("w2", cpus=50)
    assert desk.slots(high) == {"w2": 1}


def test_of_two_that_each_need_it_all_only_one_runs(desk):
    desk.add_worker("a", cpus=10)
    with desk.together():
        first, _ = desk.submit(cpus=10), desk.submit(cpus=10)
    assert desk.running() == {first}


def test_cancelling_a_job_drops_all_that_it_has_waiting(desk):
    job, other = desk.submit(50), desk.submit()
    desk.steer(task_control.cancel, job)
    desk.add_worker("a", cpus=9)
    assert desk.running() == {other}


def test_a_task_that_waits_again_keeps_its_place(desk):
    desk.add_worker("a")
    first, _ = desk.submit(), desk.submit()
    desk.finish(first, cause=Cause.DIED, exit_code=None)
    assert desk.running() == {first}


def test_under_fair_nobody_gains_by_marking_everything_high(desk):
    desk.add_worker("a", cpus=2)
    jobs = [desk.submit(100, user="ann", priority="high"), desk.submit(100, user="bob")]
    first, second = desk.use_over_time(jobs, 100)
    assert first / second == pytest.approx(1, rel=0.05)


def test_under_fair_turns_alternate_on_one_gpu(desk):
    desk.add_worker("a", cpus=8, gpus=1)
    jobs = [desk.submit(9, user=user, gpus=1) for user in ("ann", "bob")]
    turns = [desk.use_over_time(jobs, 1) for _ in range(6)]
    assert turns == [[1, 0], [0, 1], [1, 0], [0, 1], [1, 0], [0, 1]]


def test_under_fifo_users_do_not_matter(desk):
    desk.configure(order="fifo")
    jobs = [desk.submit(3, user="ann"), desk.submit(3, user="bob"), desk.submit(user="cy", priority=1)]
    desk.add_worker("a", cpus=4)
    assert [desk.slots(job) for job in jobs] == [{"a": 3}, {}, {"a": 1}]


@pytest.mark.parametrize(("by_admin", "slots"), [(True, 4), (False, 2)])
def test_only_a_priority_that_an_admin_sets_outranks_other_users(desk, by_admin, slots):
    desk.submit(9, user="ann")
    job = desk.submit(9, user="bob")
    desk.update(job, priority="high", by_admin=by_admin)
    desk.add_worker("a", cpus=4)
    assert desk.slots(job) == {"a": slots}
