"""`--begin` in the core, whose driver reports the wall clock."""

from math import inf

import pytest

from taskyard import BadInput
from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.timing.moments import parse_moment
from tests.core import driving
from tests.core.desk import Desk


def test_a_job_holds_nothing_until_its_time_even_after_a_restart():
    desk = Desk()
    desk.add_worker("w", cpus=2)
    night = desk.submit(cpus=2, priority="high", begin_at=100.0)
    other = desk.submit(tasks=2)
    assert (desk.slots(other), desk.scheduler.reasons.reservation()) == ({"w": 2}, None)
    desk.finish_all(other)
    desk.restart()
    desk.rejoin("w")
    desk.handle(events.WallClock(99.9))
    assert (desk.running(), desk.codes(night), desk.scheduler.jobs.next_begin_at()) == (set(), {"begin-time"}, 100)
    desk.handle(events.WallClock(100.0))
    assert (desk.running(), desk.scheduler.jobs.next_begin_at()) == ({night}, inf)


def test_a_cancelled_job_needs_no_clock_and_keeps_its_time_when_it_is_retried():
    desk = Desk()
    desk.add_worker("w")
    job = desk.submit(begin_at=100.0)
    desk.handle(events.Cancel(driving.selection(job), api.Cancel()))
    assert desk.scheduler.jobs.next_begin_at() == inf
    desk.retry(job)
    assert desk.codes(job) == {"begin-time"}
    desk.handle(events.WallClock(200.0))
    assert desk.running() == {job}


def test_an_update_moves_the_time_of_the_tasks_that_have_yet_to_start():
    desk = Desk()
    desk.add_worker("w", cpus=1)
    job = desk.submit(tasks=2)
    desk.start(job)

    def update(begin):
        request, begin_at = api.Update(begin=begin), parse_moment(begin, 100.0)
        return desk.handle(events.Update(driving.selection(job), request, wall_now=100.0, begin_at=begin_at))

    assert update("1m").changed == 1
    desk.finish_all(job)
    assert (desk.running(), desk.scheduler.jobs.next_begin_at()) == (set(), 160)
    update("now")
    assert (desk.running(), desk.scheduler.jobs.next_begin_at()) == ({job}, inf)
    desk.start(job)
    assert update("1m").problems and desk.scheduler.jobs.next_begin_at() == inf


def test_a_retry_can_set_a_time_and_changes_nothing_if_it_is_refused():
    desk = Desk()
    desk.add_worker("w")
    job = desk.submit()
    desk.finish_all(job, exit_code=1)
    with pytest.raises(BadInput, match="whole job"):
        desk.handle(events.Retry(driving.selection(job, 0), api.Retry(begin="1m"), begin_at=60.0))
    assert desk.running() == set()
    desk.handle(events.Retry(driving.selection(job), api.Retry(begin="1m"), begin_at=60.0))
    assert (desk.running(), desk.codes(job)) == (set(), {"begin-time"})
