"""Reservation and backfill."""

from random import Random

import pytest

from taskyard.core.explain.explainer import Explainer
from taskyard.core.lifecycle import task_control
from taskyard.model.states import Cause


def blocked_behind_an_hour(desk, **settings):
    """8 CPUs, of which 4 are taken for an hour, and a task that needs 6."""
    desk.configure(settings)
    desk.add_worker("a", cpus=8)
    running = desk.submit(cpus=4, time="1h")
    desk.start()
    return running, desk.submit(cpus=6, time="1h")


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({"cpus": 4, "time": "1h"}, True),
        ({"cpus": 4, "time": "61m"}, False),
        ({"cpus": 4}, False),
        ({"cpus": 2}, True),
        ({"cpus": 4, "preemptible": True}, True),
        ({"cpus": 4, "priority": "high"}, True),
        ({"cpus": 4, "priority": "high", "user": "bob"}, False),
    ],
)
def test_others_start_only_if_they_cannot_delay_it(desk, options, starts):
    blocked_behind_an_hour(desk)
    desk.submit(cpus=3)  # makes the claim
    job = desk.submit(**options)
    assert (job in desk.running(), desk.codes(job)) == (starts, set() if starts else {"reserved"})


def test_what_it_does_not_need_is_given_out_only_once(desk):
    blocked_behind_an_hour(desk)
    assert desk.slots(desk.submit(9)) == {"a": 2}


def test_a_task_is_let_in_as_soon_as_a_late_start_makes_time_for_it(desk):
    desk.add_worker("a", cpus=8)
    desk.submit(cpus=4, time="60s")
    desk.submit(cpus=8)
    desk.pass_time(2)
    job = desk.submit(time="59s")
    assert desk.codes(job) == {"reserved"}
    desk.start()
    assert job in desk.running()


def test_without_backfill_nothing_passes_it(desk):
    blocked_behind_an_hour(desk, backfill=False)
    assert desk.codes(desk.submit(time="1s")) == {"reserved"}


def test_the_reserved_start_is_the_end_of_a_time_limit(desk):
    _, job = blocked_behind_an_hour(desk)
    desk.pass_time(600)
    assert Explainer(desk.cluster).reserved.start - desk.now == 3000
    assert "a is reserved for this job" in desk.why(job).reasons[0].message


def test_without_limits_finished_siblings_and_time_already_run_stand_in(desk):
    desk.add_worker("a")
    array = desk.submit(2)
    desk.submit()
    desk.finish(array, seconds=100)
    desk.start()
    desk.pass_time(30)
    assert Explainer(desk.cluster).reserved.start - desk.now == 70
    desk.pass_time(170)
    assert Explainer(desk.cluster).reserved.start - desk.now == 200


def test_it_reserves_the_capacity_that_frees_soonest(desk):
    for name, time in (("late", "2h"), ("soon", "1h")):
        desk.add_worker(name, cpus=4)
        desk.submit(cpus=2, time=time, on=[name])
    desk.submit(cpus=4)
    assert desk.slots(desk.submit(9)) == {"late": 2}


@pytest.mark.parametrize("limits", [None, "100s"])
@pytest.mark.parametrize(
    ("wide", "workers"), [({"cpus": 8}, 1), ({"cpus": 8, "nodes": 2}, 3), ({"total_cpus": 8, "parts": 1}, 2)]
)
@pytest.mark.parametrize("stream", [{"priority": "low"}, {"user": "bob", "priority": "high"}])
def test_a_wide_task_amid_an_endless_stream_of_narrow_ones_runs(desk, wide, workers, stream, limits):
    random = Random(1)
    for number in range(workers):
        desk.add_worker(f"w{number}", cpus=8)
    desk.submit(1_000_000, time=limits, **stream)
    job = desk.submit(**wide)
    for _ in range(150 * workers):
        desk.start()
        desk.pass_time(random.uniform(1, 10))
        desk.finish(position=random.choice(desk.attempts())[1][1], seconds=random.uniform(1, 90))
        if job in desk.running():
            return
    pytest.fail("it starved")


def test_nodes_amid_a_stream_that_keeps_every_worker_at_the_task_limit_run(desk):
    desk.configure(max_tasks_per_worker=1)
    for name in "ab":
        desk.add_worker(name, cpus=8)
    stream = desk.submit(1_000_000, priority="low", time="1h")
    job = desk.submit(nodes=2)
    desk.pass_time(10)
    for name in "ab":
        desk.finish(stream, worker=name)
    assert desk.running() == {job}


def test_nodes_reserve_workers_that_do_not_need_the_same_gpu(desk):
    for name, host in (("a1", "a"), ("a2", "a"), ("b", "b")):
        desk.add_worker(name, host=host, gpus=1)
    stream = desk.submit(1_000_000, gpus=1, priority="low", time="1h")
    job = desk.submit(nodes=2, gpus=1)
    desk.pass_time(10)
    for name in desk.slots(stream):
        desk.finish(stream, worker=name)
    assert desk.running() == {job}


def test_a_blocked_gpu_task_leaves_no_cpu_idle_that_it_does_not_need(desk):
    desk.add_worker("a", cpus=8, gpus=1)
    holder = desk.submit(gpus=1, cpus=1, time="1h")
    waiter = desk.submit(gpus=1, cpus=2)
    assert desk.slots(desk.submit(99)) == {"a": 6}
    desk.finish(holder)
    assert waiter in desk.running()


def test_under_fair_a_reservation_stays_though_the_order_changes(desk):
    desk.add_worker("a", cpus=4)
    desk.add_worker("b", cpus=100, labels={"other": "yes"})
    first = desk.submit(2, on=["a"], user="bob", time="2h")
    wide, narrow = desk.submit(cpus=4, on=["a"], user="ann"), desk.submit(9, on=["a"], user="bob")
    desk.submit(100, on=["b"], user="ann")  # now bob has far the lesser share
    desk.pass_time(3600)
    desk.finish_all(first)
    assert wide in desk.running()
    assert narrow not in desk.running()


def test_a_higher_priority_takes_the_reservation_over(desk):
    running, _ = blocked_behind_an_hour(desk)
    desk.submit(cpus=3)
    urgent = desk.submit(cpus=8, priority="high")
    assert desk.slots(desk.submit(cpus=2)) == {}
    desk.finish(running)
    assert desk.running() == {urgent}


@pytest.mark.parametrize("action", [task_control.cancel, task_control.hold])
def test_the_capacity_is_released_when_its_task_leaves(desk, action):
    _, wide = blocked_behind_an_hour(desk)
    job = desk.submit(cpus=4)
    desk.steer(action, wide)
    assert job in desk.running()


@pytest.mark.parametrize("held_back", [{"queue": "capped"}, {"max_running": 1}, {"cpus": 99}])
def test_tasks_that_a_quota_holds_back_or_that_never_fit_reserve_nothing(desk, held_back):
    desk.configure({"queues.capped.max_cpus": 5})
    desk.add_worker("a", cpus=8)
    desk.submit(2, **{"cpus": 5} | held_back)
    desk.submit(99)
    assert desk.cluster.ledger.capacities["a"].use.cpus == 8000


def easy_backfilling(jobs, processors):
    """The start time of each job, by the algorithm as published. A job is its arrival, width, limit and run time."""
    starts, queue, running, arrivals = {}, [], [], list(enumerate(jobs))
    while arrivals or queue:
        now = min([end for end, *_ in running] + [job[0] for _, job in arrivals[:1]])
        running = [each for each in running if each[0] > now]
        while arrivals and arrivals[0][1][0] <= now:
            queue.append(arrivals.pop(0))
        shadow = spare = None
        for number, (_, width, limit, seconds) in list(queue):
            free = processors - sum(each[2] for each in running)
            if shadow is None and width > free:
                limits = sorted(each[1] for each in running)
                shadow = next(t for t in limits if free + sum(each[2] for each in running if each[1] <= t) >= width)
                spare = free + sum(each[2] for each in running if each[1] <= shadow) - width
            elif width <= free and (shadow is None or now + limit <= shadow or width <= spare):
                spare = spare - width if shadow is not None and now + limit > shadow else spare
                starts[number] = now
                running.append((now + seconds, now + limit, width))
                queue.remove((number, jobs[number]))
    return starts


@pytest.mark.parametrize("seed", range(10))
def test_with_fifo_and_time_limits_it_is_easy_backfilling(desk, seed):
    random, jobs, arrival = Random(seed), [], 0
    for _ in range(60):
        limit, arrival = random.choice([10, 50, 200]), arrival + random.randint(0, 25)
        jobs.append((arrival, random.choice([1, 2, 3, 8, 12, 16]), limit, random.randint(1, limit)))
    desk.configure(order="fifo")
    desk.add_worker("a", cpus=16)
    starts, ends = {}, {}
    for now in range(10**6):
        if len(starts) == len(jobs):
            break
        if now not in ends.values() and all(job[0] != now for job in jobs):
            continue
        with desk.together():
            desk.pass_time(now - desk.now)
            for number in [number for number, end in ends.items() if end == now]:
                desk.finish(number + 1, cause=Cause.EXITED)
            for _, width, limit, _ in [job for job in jobs if job[0] == now]:
                desk.submit(cpus=width, time=f"{limit}s", user=random.choice(["ann", "bob"]))
        for number in {job - 1 for job in desk.running()} - starts.keys():
            starts[number], ends[number] = now, now + jobs[number][3]
    assert starts == easy_backfilling(jobs, 16)


def test_others_pass_only_while_an_older_task_with_no_limit_is_in_the_way(desk):
    desk.add_worker("a", cpus=2)
    endless, wide, passer = desk.submit(), desk.submit(cpus=2), desk.submit()
    assert desk.running() == {endless, passer}
    desk.finish(endless)
    assert desk.codes(desk.submit()) == {"reserved"}
    desk.finish(passer)
    assert desk.running() == {wide}


def test_a_task_with_no_limit_that_is_not_in_the_way_lets_nobody_pass(desk):
    desk.add_worker("a", cpus=4)
    desk.submit()
    desk.start()
    desk.pass_time(7200)
    desk.submit(cpus=2, time="1h")
    desk.submit(cpus=3)
    assert desk.codes(desk.submit()) == {"reserved"}


def test_a_task_with_no_limit_that_outranks_the_reservation_counts_as_older(desk):
    desk.add_worker("a", cpus=3)
    desk.submit(time="1h")
    desk.submit(cpus=3)
    job = desk.submit()
    desk.submit(priority="high")
    assert job in desk.running()


def test_a_reservation_behind_an_endless_task_does_not_starve_the_next_wide_task(desk):
    desk.add_worker("a", cpus=4)
    desk.submit()
    stream = desk.submit(1_000_000, priority="low", time="1h")
    desk.submit(cpus=4)
    job = desk.submit(cpus=3)
    for _ in range(10):
        desk.start()
        desk.pass_time(10)
        desk.finish(stream)
        if job in desk.running():
            return
    pytest.fail("it starved")
