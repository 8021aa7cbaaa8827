"""`order = shortest`."""

import pytest
from msgspec.structs import replace

from taskyard.core.policy import run_times

DAY = 86400


@pytest.fixture
def desk(desk):
    desk.configure(order="shortest")
    desk.add_worker("a", cpus=4, gpus=1)
    return desk


def has_run(desk, user, *seconds):
    for each in seconds:
        desk.finish(desk.submit(user=user), seconds=each)


def turns(desk, *asks):
    """The order in which jobs start, as their places among `asks`. No two of them fit at once."""
    with desk.together():
        jobs = [desk.submit(**{"cpus": 4} | ask) for ask in asks]
    order = []
    while desk.running():
        (job,) = desk.running()
        order.append(jobs.index(job))
        desk.finish(job, seconds=desk.cluster.order.run_times.predict(desk.cluster.jobs[job].group(0)))
    return order


def test_a_users_last_two_jobs_predict_the_next(desk):
    has_run(desk, "ann", 1, 1, 1, 100, 300)
    has_run(desk, "bob", 9000, 50, 310)
    assert turns(desk, {"user": "ann"}, {"user": "bob"}) == [1, 0]


def test_a_time_limit_caps_the_prediction_and_stands_in_for_a_newcomers(desk):
    has_run(desk, "ann", 600)
    has_run(desk, "bob", 100)
    asks = {"user": "cy", "time": "1h"}, {"user": "bob", "time": "2h"}, {"user": "ann", "time": "1m"}, {"user": "dee"}
    assert turns(desk, *asks) == [3, 2, 1, 0]


def test_size_is_the_largest_part_of_any_resource(desk):
    assert turns(desk, {"cpus": 3, "gpus": 1}, {"cpus": 3, "mem": "56G"}, {"cpus": 3}) == [2, 1, 0]


def test_priority_goes_before_length(desk):
    assert turns(desk, {"time": "1m"}, {"time": "9h", "priority": "high", "user": "bob"}) == [1, 0]


def test_jobs_that_wait_move_as_their_user_shows_more(desk):
    has_run(desk, "ann", 10)
    has_run(desk, "bob", 100)
    first, _, bobs = (desk.submit(user=user, cpus=4) for user in ("ann", "ann", "bob"))
    desk.finish(first, seconds=5000)
    assert desk.running() == {bobs}


def test_a_jobs_own_tasks_predict_it_best(desk):
    has_run(desk, "ann", 9000)
    has_run(desk, "bob", 100)
    job, _ = desk.submit(2, cpus=4, time="9h"), desk.submit(user="bob", cpus=4)
    desk.finish(job, seconds=5)
    assert desk.running() == {job}


def test_the_reservation_follows_the_order(desk):
    desk.submit(cpus=3, time="1h")
    long = desk.submit(cpus=4, time="9h")
    desk.submit(time="99h")
    assert desk.cluster.reservations.claim.group.job.id == long
    short = desk.submit(cpus=4, time="1m", user="bob")
    assert desk.cluster.reservations.claim.group.job.id == short


def test_what_has_waited_a_day_goes_first_for_one_task(desk):
    stream, long = desk.submit(99, cpus=4, time="1h"), desk.submit(2, cpus=4, time="9h", user="bob")
    holders = []
    for _ in range(8):
        desk.pass_time(DAY / 3.5)
        desk.finish(seconds=3600 if desk.running() == {stream} else 9 * 3600)
        holders += desk.running()
    assert holders == [stream, stream, stream, long] * 2


def test_a_restart_forgets_neither_run_times_nor_waiting(desk, monkeypatch):
    has_run(desk, "ann", 900)
    has_run(desk, "bob", 9)
    desk.pass_time(10)
    desk.disconnect("a")
    jobs = [desk.submit(user=user, cpus=4) for user in ("ann", "bob", "ann")]
    snapshot = replace(desk.store.snapshot(), waited_seconds={jobs[2]: DAY})
    with monkeypatch.context() as patch:
        patch.setattr(desk.store, "snapshot", lambda: snapshot)
        desk.restart()
    desk.rejoin("a")
    assert desk.running() == {jobs[2]}
    desk.finish(seconds=900)
    assert desk.running() == {jobs[1]}


def test_only_so_many_users_are_remembered(desk, monkeypatch):
    monkeypatch.setattr(run_times, "_MOST_USERS", 2)
    for user in ("ann", "bob", "ann", "cy"):
        has_run(desk, user, 1, 2, 3)
    assert {user: len(jobs) for user, jobs in desk.cluster.order.run_times.recent.items()} == {"ann": 2, "cy": 2}
