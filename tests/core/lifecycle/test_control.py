"""Requests that race with a worker, and what a new time limit does to the scheduler."""

import pytest

from taskyard.core.lifecycle import control, pending
from taskyard.model import api
from taskyard.model.errors import TaskyardError
from taskyard.model.messages import wire

REQUESTS = {
    "hold": control.hold,
    "cancel --waiting": lambda cluster, chosen: control.cancel(cluster, chosen, api.Cancel(waiting=True)),
    "update": lambda cluster, chosen: control.update(cluster, chosen, api.Update(mem="1G")),
}


def set_limit(desk, job, time):
    return desk.do(control.update, {job: None}, api.Update(time=time))


def limits_sent(desk):
    return [order.seconds for order in desk.take_sent(wire.SetTimeLimit)]


@pytest.mark.parametrize("name", REQUESTS)
def test_a_task_that_starts_before_the_recall_arrives_is_not_counted(desk, name):
    desk.add_worker("w", cpus=2)
    job = desk.submit(2)
    result = desk.do(REQUESTS[name], {job: None})
    assert (result.changed, pending.count_unchanged(result.requested)) == (2, (2, 0))
    (_, first), _ = desk.attempts()
    desk.report("w", started=[wire.Started(first, 0.0)])
    desk.answer_recalls()
    assert pending.count_unchanged(result.requested) == (0, 1)


def test_a_task_that_succeeds_before_the_cancel_arrives_is_not_counted(desk):
    desk.add_worker("w")
    job = desk.submit()
    desk.start()
    result = desk.do(control.cancel, {job: None}, api.Cancel())
    desk.finish()
    assert (desk.state(job), pending.count_unchanged(result.requested)) == ("succeeded", (0, 1))


def test_a_task_that_starts_during_an_update_gets_the_new_limit(desk):
    desk.add_worker("w")
    result = set_limit(desk, desk.submit(time="1m"), "1h")
    desk.start()
    assert (limits_sent(desk), pending.count_unchanged(result.requested)) == ([3600], (0, 0))


def test_a_limit_that_is_changed_back_while_the_worker_is_away_reaches_it(desk):
    desk.add_worker("w")
    job = desk.submit(time="1h")
    desk.start()
    set_limit(desk, job, "1m")
    desk.disconnect("w")
    set_limit(desk, job, "1h")
    desk.restart()
    desk.rejoin("w", running=[key for _, key in desk.attempts()])
    assert limits_sent(desk) == [60, 3600]


def test_the_forecast_follows_the_new_limit(desk):
    desk.add_worker("w", cpus=2)
    first = desk.submit(time="10m")
    desk.start()
    desk.submit(cpus=2)
    small = desk.submit(time="30m")
    assert desk.running() == {first}
    set_limit(desk, first, "1h")
    assert desk.running() == {first, small}


def test_a_task_that_has_reached_its_limit_cannot_be_given_more(desk):
    desk.add_worker("w")
    job = desk.submit(time="1m")
    desk.start()
    desk.pass_time(61)
    result = set_limit(desk, job, "1h")
    assert (result.changed_jobs, limits_sent(desk)) == (0, [])
    assert "already reached the old time limit" in result.problems[0]


def test_a_worker_of_the_last_release_cannot_take_a_new_limit(desk):
    desk.add_worker("w")
    job = desk.submit(time="1m")
    desk.start()
    desk.cluster.ledger.workers["w"].outdated = True
    with pytest.raises(TaskyardError, match="cannot change a time limit"):
        set_limit(desk, job, "1h")
    assert [task_config.time_limit_seconds for task_config in desk.cluster.jobs[job].config.task_configs] == [60]


def test_a_task_that_is_being_requeued_starts_over_with_the_update(desk):
    desk.add_worker("w", cpus=2)
    job = desk.submit()
    desk.start()
    loader = control.Loader(list, desk.store.job_record)
    desk.do(control.requeue, {job: None}, api.Requeue(), loader)
    desk.do(control.update, {job: None}, api.Update(cpus=2))
    desk.finish()
    assert [order.cpus for order in desk.take_sent(wire.Assign)] == [1000, 2000]
