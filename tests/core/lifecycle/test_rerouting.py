"""Tasks and jobs stay away from the workers on which they fail, and are never stuck because of that."""

import random

import pytest

from taskyard.core.lifecycle import membership, task_control
from taskyard.model.addressing.spans import positions
from taskyard.model.messages import wire
from taskyard.model.resources import Load
from taskyard.model.states import Cause
from tests.core.calling import call, holders, open_context
from tests.core.desk import PLENTY

UNLAUNCHED = {"cause": Cause.LAUNCH_FAILED, "exit_code": 127}


@pytest.fixture
def pair(desk):
    desk.add_worker("bad")
    desk.add_worker("good")
    return desk


def fail_on(desk, job, worker, **outcome):
    """Fail whatever of the job the worker gets, until it gets no more. Returns how many attempts that was."""
    count = 0
    while worker in desk.slots(job):
        desk.finish(job, worker=worker, **{"exit_code": 1} | outcome)
        count += 1
    return count


def said(desk, job):
    return " ".join(reason.message for reason in desk.why(job).reasons)


def test_a_retry_waits_briefly_for_a_busy_worker_and_then_goes_back(pair):
    job = pair.submit(retries=1)
    pair.submit()
    pair.finish(job, exit_code=1)
    pair.pass_time(1)
    assert pair.slots(job) == {}
    assert "an attempt failed on bad" in said(pair, job)
    pair.pass_time(10)
    assert pair.slots(job) == {"bad": 1}


def test_a_retry_does_not_wait_where_there_is_no_other_worker(pair):
    job = pair.submit(retries=1, on=["bad"])
    pair.finish(job, exit_code=1)
    pair.pass_time(1)
    assert pair.slots(job) == {"bad": 1}


def test_retries_try_every_worker_before_they_try_one_again(pair):
    pair.add_worker("spare")
    job, tried = pair.submit(retries=4), []
    while pair.state(job) != "failed":
        tried += pair.slots(job)
        pair.finish(job, exit_code=1)
        pair.pass_time(8)
    assert tried == ["bad", "good", "spare", "bad", "good"]


def test_a_task_that_only_a_barred_worker_can_launch_goes_there(pair):
    job = pair.submit(6)
    pair.finish(job, worker="good")
    fail_on(pair, job, "bad")
    pair.finish(job, worker="good", **UNLAUNCHED)
    assert pair.slots(job) == {"bad": 1, "good": 1}


def test_a_retry_waits_longer_for_a_worker_that_runs_its_job(pair):
    job = pair.submit(2, retries=1)
    pair.finish(job, worker="bad", exit_code=1)
    for _ in range(3):
        pair.pass_time(10)
    pair.finish(job, worker="good")
    assert pair.slots(job) == {"good": 1}


def test_no_task_uses_up_its_retries_on_a_bad_worker_while_the_first_long_task_runs_elsewhere(pair):
    job = pair.submit(12, retries=1)
    for _ in range(600):
        fail_on(pair, job, "bad")
        pair.pass_time(10)
    pair.finish_all(job)
    assert pair.counts(job) == {"succeeded": 12}


def test_a_worker_on_which_a_job_never_succeeds_gets_no_more_of_it_until_it_is_resumed(pair):
    job = pair.submit(100)
    pair.finish(job, worker="good")
    assert fail_on(pair, job, "bad") == 3
    pair.pass_time(86400)
    assert pair.slots(job) == {"good": 1}
    assert "keep failing on bad" in said(pair, job)
    other = pair.submit()
    assert pair.slots(other) == {"bad": 1}
    pair.finish(other)
    pair.do(membership.set_draining, "bad", False)
    assert "bad" in pair.slots(job)


@pytest.mark.parametrize("has_succeeded", [False, True], ids=["nothing has ended elsewhere", "it succeeded before"])
def test_a_worker_is_only_paused_where_the_evidence_is_weak(pair, has_succeeded):
    job = pair.submit(100)
    for worker in ("bad", "good") * has_succeeded:
        pair.finish(job, worker=worker)
    assert fail_on(pair, job, "bad") == 3
    for seconds in (15, 60, 240):
        pair.pass_time(seconds - 1)
        assert "bad" not in pair.slots(job)
        pair.pass_time(1)
        assert fail_on(pair, job, "bad") == 1


@pytest.mark.parametrize("how", ["drained", "failing too"])
def test_a_bar_is_lifted_when_no_other_worker_does_better(pair, how):
    job = pair.submit(100)
    pair.finish(job, worker="good")
    fail_on(pair, job, "bad")
    if how == "drained":
        pair.do(membership.set_draining, "good", True)
    for _ in range(3 * (how == "failing too")):
        pair.finish(job, worker="good", exit_code=1)
    assert "bad" in pair.slots(job)


def test_tasks_that_fail_at_random_bar_no_worker_for_good(desk):
    chance = random.Random(1)
    for number in range(10):
        desk.add_worker(f"w{number}")
    job = desk.submit(1000)
    for _ in range(600):
        desk.finish(job, exit_code=int(chance.random() < 0.5))
    desk.pass_time(60)
    assert len(desk.slots(job)) == 10


def test_a_task_is_launched_on_one_worker_after_another_and_keeps_its_retries(desk):
    for name in "abcdefgh":
        desk.add_worker(name)
    job = desk.submit(retries=1)
    for _ in range(7):
        desk.finish(job, **UNLAUNCHED)
    assert desk.slots(job) == {"h": 1}
    desk.finish(job, exit_code=1)
    assert desk.state(job) == "waiting"


def test_a_mistyped_command_does_not_wait_for_every_busy_worker_of_a_large_cluster(desk):
    for name in "abcdefgh":
        desk.add_worker(name)
    desk.submit(3)
    job = desk.submit()
    desk.finish_all(job, **UNLAUNCHED)
    assert desk.state(job) == "failed"


def test_a_task_fails_once_the_only_worker_that_it_waited_for_has_left(pair):
    job = pair.submit()
    other = pair.submit()
    pair.finish(job, **UNLAUNCHED)
    pair.pass_time(86400)
    assert "bad could not launch it" in said(pair, job)
    pair.do(membership.set_draining, "good", True)
    pair.pass_time(10)
    pair.finish(job, **UNLAUNCHED)
    assert (pair.state(job), pair.slots()) == ("failed", pair.slots(other))


def test_a_detour_outlasts_a_restart_of_the_server(pair):
    job = pair.submit()
    other = pair.submit()
    pair.finish(job, **UNLAUNCHED)
    pair.restart()
    pair.rejoin("bad")
    pair.rejoin("good", running=[key for _, key in pair.attempts(other)])
    pair.finish(other)
    assert pair.slots(job) == {"good": 1}


def test_a_job_on_several_nodes_starts_again_without_the_worker_that_could_not_launch_it(pair):
    pair.add_worker("spare")
    job = pair.submit(nodes=2)
    pair.finish(job, worker="bad", **UNLAUNCHED)
    pair.finish(job, worker="good", cause=Cause.PEER_ENDED, exit_code=None)
    assert pair.slots(job) == {"good": 1, "spare": 1}
    pair.finish(job, worker="spare", **UNLAUNCHED)
    pair.finish(job, worker="good", cause=Cause.PEER_ENDED, exit_code=None)
    assert pair.state(job) == "failed"


@pytest.mark.parametrize("lacks", ["directory", "account"])
@pytest.mark.parametrize("anywhere", [True, False])
def test_a_context_is_loaded_on_another_worker_if_one_cannot_launch_it(pair, anywhere, lacks):
    def refuse(name):
        ((_, key),) = pair.attempts(job)
        pair.finish(context, worker=name, **UNLAUNCHED)
        if lacks == "directory":
            hand_back(pair, name, key)
        else:
            pair.finish(job, worker=name, **UNLAUNCHED)

    context = open_context(pair)
    job = call(pair, context=context)
    refuse("bad")
    assert (holders(pair, context), pair.slots(job)) == (["good"], {"good": 1})
    if not anywhere:
        refuse("good")
        assert pair.counts(job) == {"failed": 1}


def hand_back(desk, name, key, **news):
    desk.report(name, returned=[(key[0], [(key[1], key[1] + 1)])], **news)


def test_a_task_that_is_handed_back_again_and_again_fails_with_an_internal_error(desk):
    desk.add_worker("w")
    job, other = desk.submit(retries=5), desk.submit()
    for _ in range(9):
        hand_back(desk, *desk.attempts(job)[0])
    with desk.together():
        hand_back(desk, *desk.attempts(job)[0])
        (attempt,) = desk.cluster.effects.changes.attempts
    assert attempt.end.cause is Cause.INTERNAL_ERROR and "handed back" in attempt.end.detail
    assert (desk.state(job), desk.running()) == ("failed", {other})


def test_calls_fail_when_the_replicas_of_their_context_are_handed_back_again_and_again(desk):
    desk.add_worker("w")
    context = open_context(desk)
    job = call(desk, context=context)
    for _ in range(10):
        with desk.together():
            for attempt in desk.attempts():
                hand_back(desk, *attempt)
    assert desk.counts(job) == {"failed": 1}


def by_hold(desk, job):
    desk.steer(task_control.hold, job)
    desk.steer(task_control.release, job)
    desk.answer_recalls()


def by_update(desk, job):
    desk.update(job, priority=desk.cluster.last_assignment)
    desk.answer_recalls()


def by_leaving(desk, job):
    hand_back(desk, *desk.attempts(job)[0], leaving=True)
    desk.disconnect("w")
    desk.rejoin("w")


def by_full_disk(desk, job):
    hand_back(desk, *desk.attempts(job)[0], load=Load(10, -1))
    desk.measure("w", free_disk=PLENTY)


def by_lost_gpu(desk, job):
    hand_back(desk, *desk.attempts(job)[0], load=Load(10, PLENTY, gpu_faults={"GPU-w-0": "GPU is lost"}))
    desk.measure("w")


def by_reconnecting(desk, job):
    desk.disconnect("w")
    desk.rejoin("w")


@pytest.mark.parametrize("take_back", [by_hold, by_update, by_leaving, by_full_disk, by_lost_gpu, by_reconnecting])
def test_ordinary_recalls_never_count_against_a_task(desk, take_back):
    desk.add_worker("w", gpus=1)
    job = desk.submit(gpus=1)
    for _ in range(30):
        take_back(desk, job)
    assert desk.cluster.last_assignment == 31
    desk.finish(job)
    assert desk.state(job) == "succeeded"


def test_the_rest_of_a_batch_that_comes_back_behind_a_slow_call_never_counts(desk):
    desk.add_worker("w")
    job = call(desk, 40)
    desk.finish(job, seconds=0.001)
    while desk.attempts(job):
        (_, first), *rest = desk.attempts(job)
        returned = [(key[0], [(key[1], key[1] + 1)]) for _, key in rest]
        desk.report("w", returned=returned, ended=[wire.Ended(first, Cause.EXITED, 0.0, 0.0, 0, seconds=0.001)])
    assert desk.counts(job) == {"succeeded": 40}


def test_an_idle_replica_leaves_a_gpu_that_is_withdrawn(desk):
    desk.add_worker("w", gpus=2)
    context = open_context(desk, gpus=1)
    job = call(desk, context=context)
    desk.start()
    desk.finish(job)
    desk.report("w", load=Load(10, PLENTY, gpu_faults={"GPU-w-0": "GPU is lost"}))
    (recall,) = desk.take_sent(wire.Recall)
    assert (recall.cause, list(positions(recall.spans))) == (Cause.RETIRED, [0])
