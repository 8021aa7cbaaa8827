"""Workers with a limited lifetime."""

import pytest

from taskyard.model.states import Rerun
from tests.core.pooling import Pool

MINUTE = 60


def mortal(desk, name, minutes, cpus=1):
    desk.add_worker(name, cpus=cpus)
    desk.rejoin(name, journal_id=name, lifetime_seconds=minutes * MINUTE, life_left_seconds=minutes * MINUTE)


def test_once_one_task_has_ended_none_is_started_that_is_then_cut_short(desk):
    pool, job, began = Pool(desk, max=10, time="60m"), desk.submit(100), {}
    while desk.state(job) != "succeeded":
        pool.settle()
        desk.start()
        for name, key in desk.attempts(job):
            assert began.setdefault(key, desk.now) + 25 * MINUTE <= pool.ends_at[name]
        desk.pass_time(25 * MINUTE)
        for _, key in desk.attempts(job):
            desk.finish(job, key[1], seconds=25 * MINUTE)
    assert (len(began), len(pool.ends_at)) == (100, 50)
    assert desk.now == 10 * 25 * MINUTE  # old workers made way at once


def test_a_worker_takes_no_task_whose_limit_ends_after_it(desk):
    mortal(desk, "w", 60, cpus=2)
    desk.pass_time(30 * MINUTE)
    long, exact = desk.submit(time="31m", cpus=2), desk.submit(time="30m", cpus=2)
    assert desk.running() == {exact}  # nor does it keep its resources for that one
    desk.finish(exact)
    (reason,) = desk.why(long).reasons
    assert reason.code == "end-of-life" and "w has 30m left" in reason.message


def test_a_backlog_is_not_refilled_past_the_end(desk):
    desk.configure({"backlog.metric": "length"})
    mortal(desk, "w", 60)
    job = desk.submit(20, time="10m")
    assert desk.backlog(job)
    desk.start()
    desk.pass_time(51 * MINUTE)
    desk.finish(job)
    desk.start()
    desk.answer_recalls()
    assert desk.backlog(job) == 0


def test_a_limit_longer_than_a_whole_lifetime_is_too_big_and_one_of_a_whole_lifetime_runs(desk):
    pool = Pool(desk, time="1h")
    longer, whole = desk.submit(time="61m"), desk.submit(time="1h")
    assert len(pool.grow()) == 1 and desk.running() == {whole}
    assert "too-big" in desk.codes(longer) and not desk.why(longer).can_fit


def test_an_old_worker_stays_for_work_that_it_can_still_do(desk):
    pool = Pool(desk, min=1, max=1, time="1h")
    (old,) = pool.grow()
    desk.pass_time(45 * MINUTE)
    with desk.together():
        long, short = desk.submit(time="30m"), desk.submit(time="5m")
    assert desk.slots(short) == {old: 1}
    desk.finish(short)
    (new,) = pool.settle()
    assert desk.slots(long) == {new: 1}


def cut(desk, pool, job, *, reported=True):
    (name,) = desk.slots(job)
    desk.start()
    desk.pass_time(pool.ends_at[name] - desk.now)
    pool.end_life(name) if reported else pool.kill(name)
    pool.settle()


@pytest.mark.parametrize("reported", [True, False])
def test_being_cut_short_uses_a_rerun_only_after_a_whole_lifetime(desk, reported):
    pool = Pool(desk, min=1, max=1, time="1h")
    pool.grow()
    desk.pass_time(40 * MINUTE)
    job, deaths = desk.submit(), []
    while desk.state(job) != "lost":
        deaths.append(desk.store.status(job, 0).deaths)
        cut(desk, pool, job, reported=reported)
    assert deaths == [0, 0, 1, 2, 3]


def test_a_task_that_must_never_rerun_is_lost_when_cut_short(desk):
    pool = Pool(desk, min=1, time="1h")
    pool.grow()
    desk.pass_time(40 * MINUTE)
    cut(desk, pool, job := desk.submit(rerun=Rerun.NEVER))
    assert desk.state(job) == "lost"


def test_a_task_that_was_cut_short_is_not_given_to_a_worker_with_as_little_left(desk):
    pool = Pool(desk, min=1, max=2, time="1h")
    pool.grow()
    desk.pass_time(30 * MINUTE)
    job = desk.submit()
    pool.set(min=2)
    (middle_aged,) = pool.grow()
    cut(desk, pool, job)
    assert middle_aged not in desk.slots(job) and desk.slots(job)


def test_a_worker_is_not_young_again_after_a_restart(desk):
    pool = Pool(desk, min=1, max=1, time="1h")
    (name,) = pool.grow()
    desk.pass_time(45 * MINUTE)
    desk.restart()
    pool.attach(name)
    assert desk.slots(desk.submit(time="30m")) == {}


@pytest.mark.parametrize("order", ["fair", "fifo", "shortest"])
def test_a_task_that_was_cut_short_gets_the_next_new_worker_before_the_rest_of_its_job(desk, order):
    desk.configure(order=order)
    pool = Pool(desk, min=1, max=1, time="1h")
    pool.grow()
    cut(desk, pool, job := desk.submit(10))
    assert [position for _, (_, position) in desk.attempts(job)] == [0]


def test_work_that_a_worker_is_too_old_for_does_not_take_its_backlog_away(desk):
    desk.configure({"backlog.metric": "length"})
    mortal(desk, "w", 60)
    desk.pass_time(30 * MINUTE)
    desk.submit(time="45m")
    assert desk.backlog(desk.submit(20, time="1m"))
