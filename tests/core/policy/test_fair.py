"""What `order = fair` adds to fair share: turns for overdue jobs, and backfill by predicted run time."""

import pytest

DAY, HOUR = 86400, 3600


def has_run(desk, user, seconds):
    desk.finish(desk.submit(user=user), seconds=seconds)


def next_starts(desk, count, seconds=60):
    """End the oldest task again and again, and return the jobs that start."""
    started = []
    for _ in range(count):
        before = desk.running()
        desk.pass_time(seconds)
        desk.finish(seconds=HOUR)
        started += desk.running() - before
    return started


@pytest.mark.parametrize(("waiting", "earlier_starts", "ask"), [(1000, 0, {}), (30, 1, {"time": "2d"}), (30, 2, {})])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_newcomer_is_among_the_next_two_despite_an_old_backlog(desk, workers, waiting, earlier_starts, ask):
    for number in range(workers):
        desk.add_worker(f"w{number}", cpus=64, gpus=8 // workers)
    with desk.together():
        for _ in range(waiting + 8):
            desk.submit(user="ann", gpus=1, time="1h")
    desk.pass_time(2 * DAY)
    desk.submit(user="ann", time="3h")  # it needs no GPU, so a job of the backlog gets the reservation
    next_starts(desk, earlier_starts)
    newcomer = desk.submit(user="bob", gpus=1, **ask)
    assert newcomer in next_starts(desk, 2)


def test_a_long_queue_becomes_overdue_a_few_jobs_at_a_time_and_oldest_first(desk):
    with desk.together():
        jobs = [desk.submit(user="ann") for _ in range(26)]
    desk.scheduler.advance(desk.scheduler.now + DAY)
    counts = []
    for _ in range(4):
        desk.scheduler.step()
        overdue = [job for job in jobs if desk.cluster.jobs[job].overdue]
        assert overdue == jobs[: len(overdue)]
        counts.append(len(overdue))
        desk.scheduler.advance(desk.scheduler.now + 1)
    assert counts == [8, 16, 24, 26]


def test_overdue_jobs_take_every_second_turn_oldest_first(desk):
    desk.add_worker("a")
    desk.submit(user="ann")
    old = [desk.submit(user="ann") for _ in range(3)]
    desk.pass_time(DAY - 600)
    new = [desk.submit(user="bob") for _ in range(5)]
    assert next_starts(desk, 2) == new[:2]
    desk.pass_time(600)
    assert next_starts(desk, 6) == [old[0], new[2], old[1], new[3], old[2], new[4]]


def test_a_heavy_users_wide_job_gets_the_reservation_once_it_is_overdue(desk):
    desk.add_worker("a", cpus=4)
    desk.add_worker("b", cpus=100)
    desk.submit(100, on=["b"], user="ann")
    stream = desk.submit(999, on=["a"], user="bob", time="9h")
    wide = desk.submit(cpus=4, on=["a"], user="ann", time="9h")
    while wide not in desk.running():
        desk.start()
        desk.pass_time(2 * HOUR)
        desk.finish(stream, seconds=8 * HOUR)
        assert desk.now <= DAY + 8 * HOUR
    assert desk.now > DAY


def test_an_overdue_job_that_cannot_start_shuts_nobody_out(desk):
    desk.configure({"queues.default.max_gpus_per_user": 1})
    desk.add_worker("a", gpus=2)
    desk.submit(user="ann")
    desk.submit(user="cy", gpus=2)
    old = [desk.submit(user="ann") for _ in range(3)]
    desk.pass_time(2 * DAY)
    new = [desk.submit(user="bob") for _ in range(2)]
    assert next_starts(desk, 4) == [old[0], new[0], old[1], new[1]]


def test_an_overdue_job_does_not_pass_a_priority(desk):
    desk.add_worker("a")
    desk.submit(user="ann")
    desk.submit(user="ann")
    desk.pass_time(2 * DAY)
    own, others = desk.submit(user="ann", priority="high"), desk.submit(user="bob")
    desk.update(others, priority="high", by_admin=True)
    assert next_starts(desk, 2) == [others, own]


@pytest.mark.parametrize(("order", "first"), [("fair", "bob"), ("shortest", "bob"), ("fifo", "ann")])
def test_backfill_tries_the_shortest_predicted_task_first(desk, order, first):
    desk.configure(order=order)
    desk.add_worker("a", cpus=4)
    has_run(desk, "ann", 3000)
    has_run(desk, "bob", 10)
    has_run(desk, "cy", 1)
    has_run(desk, "eve", 5)
    desk.submit(cpus=3, time="2h", user="dee")
    desk.submit(cpus=4, time="2h", user="cy")
    passer = desk.submit(time="1h", user="dee")
    jobs = {"ann": desk.submit(time="1h", user="ann"), "bob": desk.submit(cpus=1, time="1h", user="bob")}
    too_long = desk.submit(time="3h", user="eve")  # its prediction is shorter still, but only its limit counts
    desk.finish(passer)
    assert desk.running() & {*jobs.values(), too_long} == {jobs[first]}


def test_short_tasks_do_not_take_everything_while_another_job_is_blocked(desk):
    desk.add_worker("a", cpus=10, gpus=1)
    has_run(desk, "ann", 1)
    has_run(desk, "bob", 3000)
    desk.submit(gpus=1, time="9d", user="cy")
    desk.submit(gpus=1, user="dee")
    with desk.together():
        short, long = (desk.submit(99, time="1h", user=user) for user in ("ann", "bob"))
    assert desk.cluster.reservations.claim
    assert sorted([desk.slots(short)["a"], desk.slots(long)["a"]]) == [4, 5]


@pytest.mark.parametrize(
    ("ask", "waited", "passes"),
    [({"time": "3h"}, HOUR, True), ({}, HOUR, False), ({"time": "99h"}, HOUR, False), ({"time": "3h"}, DAY, False)],
)
def test_a_lighter_users_smaller_job_may_delay_a_reservation_that_is_not_overdue(desk, ask, waited, passes):
    desk.add_worker("a", cpus=4)
    desk.submit(cpus=2, time=f"{waited + HOUR}s", user="ann")
    desk.start()
    desk.submit(cpus=4, time="9h", user="ann")
    own = desk.submit(time="3d", user="ann")
    desk.pass_time(waited)
    job = desk.submit(user="bob", **ask)
    assert (job in desk.running(), own in desk.running()) == (passes, False)
