"""Tasks that leave their GPUs idle, in a queue with `idle_gpu_after`."""

import pytest

from taskyard.core.scheduler import events
from taskyard.model.messages.wire import Recall
from taskyard.model.messages.wire_use import WarnTask
from taskyard.model.states import Cause

LIMIT, NOTICE = 600, 300


@pytest.fixture(autouse=True)
def _cluster(desk):
    desk.configure({"queues.default.idle_gpu_after": "10m"})
    desk.add_worker("a", cpus=8, gpus=2)


def started(desk, **options):
    job = desk.submit(**options)
    desk.start()
    return job


def report_idle(desk, *jobs, seconds=LIMIT):
    with desk.together():
        for name in desk.offers:
            idle = {key: seconds for job in jobs for _, key in desk.attempts(job, name)}
            desk.handle(events.GpusIdle(name, idle))


def stay_idle(desk, *jobs):
    report_idle(desk, *jobs)
    desk.pass_time(NOTICE)
    report_idle(desk, *jobs)


def stopped(desk):
    assignments = desk.cluster.ledger.assignments
    return [
        (assignments[each.assignment].allocation.job.id, each.cause) for each in desk.take_sent(Recall) if each.stop
    ]


def test_it_is_warned_once_and_preempted_after_the_notice_only_if_a_task_waits(desk):
    idle, _busy = started(desk, gpus=1), started(desk, gpus=1)
    report_idle(desk, idle, seconds=LIMIT - 1)
    assert not desk.take_sent(WarnTask)
    stay_idle(desk, idle)
    assert [type(message) for _, message in desk.sent] == [WarnTask]
    waiting = desk.submit(gpus=1)
    report_idle(desk, idle)
    report_idle(desk, idle)
    assert stopped(desk) == [(idle, Cause.EVICTED)]
    desk.finish(idle, cause=Cause.EVICTED, exit_code=143)
    assert desk.slots(waiting) == {"a": 1} and desk.state(idle) == "waiting"


def test_a_task_that_goes_back_to_work_gets_its_whole_notice_again(desk):
    idle = started(desk, gpus=2)
    desk.submit(gpus=1)
    report_idle(desk, idle)
    desk.pass_time(NOTICE - 1)
    report_idle(desk)
    desk.pass_time(1)
    report_idle(desk, idle)
    assert not stopped(desk)


@pytest.mark.parametrize(
    "waiter",
    [{"gpus": 2}, {"gpus": 1, "cpus": 8}, {"gpus": 1, "preemptible": True}, {"gpus": 1, "hold": True}, {"cpus": 7}],
    ids=str,
)
def test_it_is_not_preempted_for_a_task_that_would_gain_nothing_or_has_no_claim(desk, waiter):
    idle, _busy = started(desk, gpus=1), started(desk, gpus=1)
    desk.submit(**waiter)
    stay_idle(desk, idle)
    assert not stopped(desk)


def test_a_job_never_preempts_itself_or_takes_revenge(desk):
    first = started(desk, tasks=2, gpus=2)
    stay_idle(desk, first)
    assert not stopped(desk)
    second = desk.submit(gpus=2, priority="high")
    report_idle(desk, first)
    desk.finish(first, cause=Cause.EVICTED, exit_code=143)
    desk.start()
    desk.sent.clear()
    stay_idle(desk, second)
    assert desk.running() == {second} and not stopped(desk)


def test_a_task_that_must_not_run_twice_is_cancelled(desk):
    idle = started(desk, gpus=2, rerun="never")
    waiting = desk.submit(gpus=1)
    stay_idle(desk, idle)
    assert stopped(desk) == [(idle, Cause.CANCELLED)]
    desk.finish(idle, cause=Cause.CANCELLED, exit_code=143)
    assert desk.state(idle) == "cancelled" and desk.running() == {waiting}


def test_a_gang_is_preempted_only_if_all_of_it_is_idle_and_may_preempt_too(desk):
    desk.add_worker("b", cpus=8, gpus=2)
    gang = started(desk, nodes=2, gpus=2)
    desk.submit(nodes=2, gpus=1)
    for _ in range(2):
        desk.handle(events.GpusIdle("a", {key: LIMIT for _, key in desk.attempts(gang, "a")}))
        desk.pass_time(NOTICE)
    assert not stopped(desk)
    stay_idle(desk, gang)
    assert stopped(desk) == [(gang, Cause.EVICTED)] * 2


def test_nothing_happens_in_another_queue_or_on_another_workers_word(desk):
    desk.configure({"queues.other.weight": 1})
    desk.add_worker("b")
    lenient, strict = started(desk, gpus=1, queue="other"), started(desk, gpus=1)
    desk.submit(gpus=1)
    desk.sent.clear()
    stay_idle(desk, lenient)
    desk.handle(events.GpusIdle("b", {key: LIMIT for _, key in desk.attempts(strict)}))
    assert not desk.sent
