"""Pausing and releasing tasks, on the pure core."""

import pytest

from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.messages import wire
from taskyard.model.states import Cause


@pytest.fixture
def job(desk):
    desk.add_worker("box")
    made = desk.submit()
    desk.start()
    assert desk.handle(events.Pause({made: None})).changed == 1
    return made


def orders(desk):
    return [order.paused for order in desk.take_sent(wire.SetPaused)]


def test_a_paused_task_keeps_its_slot_until_it_is_released(desk, job):
    desk.submit()
    assert (desk.state(job), desk.running(), orders(desk)) == ("paused", {job}, [True])
    assert desk.handle(events.Release({job: None}, "held")).changed == 0
    assert desk.handle(events.Release({job: None})).changed == 1
    assert (desk.state(job), orders(desk)) == ("running", [False])


def test_a_returning_worker_learns_only_what_it_missed(desk, job):
    keys = [key for _, key in desk.attempts()]
    orders(desk)
    for frozen, expected in (([], [True]), (keys, [])):
        desk.restart()
        desk.rejoin("box", running=keys, paused=frozen)
        assert (desk.state(job), orders(desk)) == ("paused", expected)
    desk.configure(lost_after="1m")
    desk.disconnect("box")
    desk.pass_time(61)
    assert desk.state(job) == "lost"
    desk.rejoin("box", running=keys, paused=keys)
    assert (desk.state(job), orders(desk)) == ("paused", [])
    desk.disconnect("box")
    desk.handle(events.Release({job: None}))
    desk.rejoin("box", running=keys, paused=keys)
    assert (desk.state(job), orders(desk)) == ("running", [False])


def test_a_task_that_is_being_stopped_is_not_paused_and_nor_is_its_next_attempt(desk, job):
    desk.handle(events.Requeue({job: None}, api.Requeue()))
    assert desk.state(job) == "running"
    assert desk.handle(events.Pause({job: None})).problems
    desk.finish(job, cause=Cause.REQUEUED)
    desk.start()
    assert desk.state(job) == "running"


def test_a_gang_pauses_as_one_and_a_backlog_is_recalled(desk):
    desk.configure({"backlog.metric": "length"})
    for name in "ab":
        desk.add_worker(name, cpus=2)
    gang, array = desk.submit(nodes=2), desk.submit(20)
    desk.start()
    assert desk.backlog(array)
    result = desk.handle(events.Pause({gang: [(0, 1)], array: None}))
    desk.answer_recalls()
    assert (desk.counts(gang), desk.counts(array), desk.backlog()) == ({"paused": 2}, {"paused": 2, "waiting": 18}, 0)
    assert result.notices == [f"18 tasks of job {array} may still start; `taskyard hold {array}` stops that"]
