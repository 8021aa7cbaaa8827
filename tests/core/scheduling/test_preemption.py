import pytest

from taskyard.core.lifecycle import task_control
from taskyard.model.messages.wire import Recall
from taskyard.model.states import Cause


def preemptible(desk, *sizes, **options):
    """Each starts a second after the last."""
    jobs = []
    for size in sizes:
        jobs.append(desk.submit(mem=size, preemptible=True, **options))
        desk.start()
        desk.pass_time(1)
    return jobs


def evicted(desk):
    recalls = [recall for recall in desk.take_sent(Recall) if recall.cause is Cause.EVICTED]
    return sorted(desk.cluster.ledger.assignments[recall.assignment].allocation.group.job.id for recall in recalls)


def leave(desk, *jobs):
    for job in jobs:
        desk.finish(job, cause=Cause.EVICTED, exit_code=143)


@pytest.fixture(autouse=True)
def _worker(desk):
    desk.add_worker("a", cpus=16, mem="2048M", gpus=1)


@pytest.mark.parametrize(
    ("running", "newcomers", "victims"),
    [
        (["512M"] * 3, ["1500M"], [2, 3]),
        (["512M"] * 4, ["512M", "512M"], [3, 4]),
        (["1536M", "256M", "256M"], ["1024M"], [1]),  # the two newest are taken first, and then spared
        (["1024M", "1024M"], ["512M", "512M"], [2]),  # the second newcomer needs no victim of its own
        (["512M"] * 3, ["512M"], []),
    ],
)
def test_the_newest_are_evicted_and_no_more_than_needed(desk, running, newcomers, victims):
    preemptible(desk, *running)
    jobs = [desk.submit(mem=size) for size in newcomers]
    assert evicted(desk) == victims
    leave(desk, *victims)
    assert set(jobs) <= desk.running()


def test_nothing_is_evicted_if_that_would_not_free_enough(desk):
    desk.submit(mem="1024M")
    preemptible(desk, "512M", "512M")
    job = desk.submit(mem="1500M")
    assert (evicted(desk), desk.codes(job)) == ([], {"busy"})


def test_the_capacity_is_held_for_the_task_that_evicted(desk):
    first, second = preemptible(desk, "1024M", "1024M")
    job = desk.submit(mem="2048M")
    assert desk.codes(job) == {"evicting"}
    leave(desk, first)
    desk.submit(mem="512M", priority="high")
    assert desk.running() == {second}
    leave(desk, second)
    assert desk.running() == {job}


def test_a_victim_waits_again_without_using_a_retry_or_a_rerun(desk):
    (victim,) = preemptible(desk, "2048M")
    for _ in range(5):
        job = desk.submit(mem="1G")
        leave(desk, victim)
        desk.finish(job)
    desk.finish(victim)
    assert desk.state(victim) == "succeeded"


def test_a_victim_that_finishes_first_keeps_its_result(desk):
    (victim,) = preemptible(desk, "2048M")
    job = desk.submit(mem="1G")
    desk.finish(victim)
    assert (desk.state(victim), desk.running()) == ("succeeded", {job})


def test_held_capacity_is_let_go_when_its_task_is_cancelled(desk):
    (victim,) = preemptible(desk, "2048M")
    desk.steer(task_control.cancel, desk.submit(mem="1G"))
    leave(desk, victim)
    assert desk.running() == {victim}


def test_an_eviction_is_asked_for_again_after_a_restart(desk):
    (victim,) = preemptible(desk, "2048M")
    desk.submit(mem="1G")
    keys = [key for _, key in desk.attempts(victim)]
    desk.take_sent(Recall)
    desk.restart()
    desk.rejoin("a", running=keys)
    assert evicted(desk) == [victim]


def test_free_capacity_elsewhere_is_used_before_anyone_is_evicted(desk):
    preemptible(desk, "2048M")
    desk.add_worker("b")
    assert (desk.slots(desk.submit(mem="1G")), evicted(desk)) == ({"b": 1}, [])


def test_preemptible_work_evicts_nothing_whatever_its_priority(desk):
    preemptible(desk, "2048M", priority="low")
    desk.submit(mem="1G", preemptible=True, priority="high")
    assert evicted(desk) == []


def test_a_gpu_is_taken_back_from_another_machine(desk):
    desk.add_worker("b", host="a", gpus=1)
    (victim,) = preemptible(desk, "1M", gpus=0.5, on=["b"])
    job = desk.submit(gpus=1, on=["a"])
    assert evicted(desk) == [victim]
    leave(desk, victim)
    assert desk.running() == {job}


def test_preemptible_work_goes_past_a_cap_and_is_not_counted_against_it(desk):
    desk.configure({"queues.default.max_cpus": 2})
    assert desk.slots(desk.submit(10, preemptible=True)) == {"a": 10}
    assert desk.slots(desk.submit(10)) == {"a": 2}


def test_spread_jobs_evict_too(desk):
    desk.add_worker("b", cpus=16)
    victim = desk.submit(2, cpus=16, preemptible=True)
    for options in ({"nodes": 2}, {"total_cpus": 32, "parts": 2}):
        job = desk.submit(**options)
        leave(desk, victim, victim)
        assert desk.slots(job) == {"a": 1, "b": 1}
        desk.finish_all(job)


def test_a_task_evicts_to_get_under_the_task_limit(desk):
    desk.configure(max_tasks_per_worker=2)
    older, newer = preemptible(desk, "1M", "1M")
    job = desk.submit()
    assert (evicted(desk), desk.running()) == ([newer], {older, newer})
    leave(desk, newer)
    assert desk.running() == {older, job}


def test_a_part_does_not_evict_its_way_past_a_cap(desk):
    desk.configure({"queues.default.max_cpus": 3})
    desk.submit(cpus=16, preemptible=True)
    job = desk.submit(total_cpus=8, parts=2)
    assert (evicted(desk), "quota" in desk.codes(job)) == ([], True)


def test_tasks_that_it_could_evict_are_not_given_as_a_reason_beside_the_quota(desk):
    desk.configure({"queues.b.weight": 3}, sharing="strict")
    job = desk.submit(5)
    desk.submit(12, preemptible=True)
    assert desk.codes(job) == {"quota"}


def test_a_task_that_may_not_evict_in_reserved_capacity_is_told_so(desk):
    desk.submit(cpus=8, time="1h")
    desk.submit(cpus=8, preemptible=True)
    desk.submit(cpus=16)
    job = desk.submit()
    assert (evicted(desk), desk.codes(job)) == ([], {"reserved", "busy"})


def test_a_gpu_that_is_changing_hands_keeps_no_task_from_the_cpus(desk):
    preemptible(desk, "1M", gpus=1)
    desk.submit(gpus=1)
    assert desk.slots(desk.submit(preemptible=True)) == {"a": 1}
