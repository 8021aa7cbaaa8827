"""`--begin` in the core, whose driver reports the wall clock."""

from math import inf

from taskyard.core.scheduler import events
from taskyard.model import api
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
