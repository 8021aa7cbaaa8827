"""What nested calls inherit, what they are charged, and how they get out of a deadlock."""

import pytest

from taskyard.model.command.python_spec import PythonSpec
from taskyard.model.messages import wire
from taskyard.model.states import Cause
from tests.core import driving
from tests.core.calling import call_again, close, open_context


def nested(desk, parent, count=1, position=0, detach=False, context=None, **options):
    python = PythonSpec(
        executable="python", version="3.12", parent=f"{parent}.{position}", detach=detach, context=context
    )
    job = desk.do(driving.submit, desk.store, python=python, submitter=parent, **options)
    call_again(desk, job, count)
    desk.start()
    return job


def running(desk, *tasks, **options):
    job = desk.submit(*tasks, **options)
    desk.start()
    return job


def cpus_used(desk, worker="a"):
    return desk.cluster.ledger.workers[worker].capacity.use.cpus / 1000


def evictions(desk):
    """The jobs of the attempts that were told to make way."""
    recalls = [each for each in desk.take_sent(wire.Recall) if each.cause is Cause.EVICTED]
    return sorted(desk.cluster.ledger.assignments[each.assignment].allocation.group.job.id for each in recalls)


def test_a_call_that_is_larger_than_its_lender_is_charged_the_rest(desk):
    desk.add_worker("a", cpus=8)
    parent = running(desk)
    inner = nested(desk, parent, cpus=8)
    assert (desk.slots(inner), cpus_used(desk)) == ({"a": 1}, 8)
    desk.finish(parent)
    assert (desk.slots(desk.submit()), cpus_used(desk)) == ({}, 8)
    desk.restart()
    assert cpus_used(desk) == 8


def test_the_rest_of_a_larger_call_counts_against_the_cap(desk):
    desk.configure({"queues.default.max_cpus": 4})
    desk.add_worker("a", cpus=8)
    parent, other = running(desk), running(desk)
    inner = nested(desk, parent, cpus=4)
    assert desk.slots(inner) == {}
    desk.finish(other)
    assert (desk.slots(inner), cpus_used(desk)) == ({"a": 1}, 4)


def test_cpus_that_are_borrowed_from_another_queue_count_against_the_cap_of_the_calls(desk):
    desk.configure({"queues.small.max_cpus": 2})
    desk.add_worker("a", cpus=4)
    inner = nested(desk, running(desk, cpus=4), 9, queue="small")
    desk.add_worker("b", cpus=4)
    assert (desk.slots(inner), desk.slots(desk.submit(queue="small"))) == ({"a": 2}, {})


def test_a_larger_call_amid_an_endless_stream_of_small_tasks_runs(desk):
    desk.add_worker("a", cpus=4)
    parent, stream = running(desk), running(desk, 1000, priority="low")
    inner = nested(desk, parent, cpus=4)
    for _ in range(9):
        desk.pass_time(10)
        if not desk.slots(inner):
            desk.finish(stream)
            desk.start()
    assert desk.slots(inner) == {"a": 1}


def test_a_larger_call_evicts_strangers_and_they_stay_out_until_it_has_started(desk):
    desk.add_worker("a", cpus=3)
    parent, strangers = running(desk), running(desk, 2, preemptible=True)
    inner = nested(desk, parent, cpus=3)
    assert evictions(desk) == [strangers] * 2
    desk.finish(strangers, cause=Cause.EVICTED, exit_code=143)
    desk.finish(strangers, cause=Cause.EVICTED, exit_code=143)
    assert desk.running() == {parent, inner}


def test_a_call_that_outlives_a_borrower_is_covered_by_the_task_above(desk):
    desk.add_worker("a", cpus=2)
    top = running(desk, cpus=2)
    middle = nested(desk, top, cpus=2)
    bottom = nested(desk, middle, cpus=2, detach=True)
    desk.finish(middle)
    close(desk, middle)
    assert (desk.slots(bottom), desk.slots(nested(desk, top)), cpus_used(desk)) == ({"a": 1}, {}, 2)


def test_a_task_lends_only_once_no_other_can_take_its_slot_unasked(desk):
    desk.configure({"backlog.metric": "length"})
    desk.add_worker("a")
    array = running(desk, 5)
    inner = nested(desk, array, detach=True)
    assert (desk.backlog(array) > 0, desk.slots(inner)) == (True, {})
    desk.answer_recalls()
    assert (desk.backlog(array), desk.slots(inner)) == (0, {"a": 1})


def test_a_lender_is_evicted_together_with_the_calls_on_its_cpus(desk):
    desk.add_worker("a", cpus=2)
    parent = running(desk, cpus=2, preemptible=True)
    inner = nested(desk, parent, 2)
    assert evictions(desk) == []
    desk.submit(cpus=2)
    assert evictions(desk) == [parent, inner, inner]


def test_what_a_task_submits_spares_it_at_any_depth_and_evicts_others(desk):
    desk.add_worker("a", cpus=2)
    stranger, top = running(desk, preemptible=True), running(desk, preemptible=True)
    middle = nested(desk, top)
    desk.submit(cpus=2, submitter=middle)
    assert evictions(desk) == []
    desk.submit(submitter=middle)
    assert evictions(desk) == [stranger]


def test_calls_that_come_back_to_a_context_through_other_calls_get_a_replica(desk):
    desk.add_worker("a")
    model = open_context(desk, max_replicas=1)
    first = nested(desk, running(desk), context=model)
    assert desk.slots(nested(desk, nested(desk, first), context=model)) == {"a": 1}


def test_tasks_that_all_wait_for_larger_calls_lend_to_each_other(desk):
    desk.add_worker("a", cpus=2)
    array = running(desk, 2)
    first, second = (nested(desk, array, position=position, cpus=2) for position in (0, 1))
    desk.pass_time(1)
    assert (desk.slots(first), desk.slots(second), cpus_used(desk)) == ({"a": 1}, {}, 2)
    desk.finish(first)
    desk.finish(array, 0)
    assert (desk.slots(second), cpus_used(desk)) == ({"a": 1}, 2)


@pytest.mark.parametrize(
    ("settings", "holds", "needs"),
    [
        ({}, {"gpus": 2}, {"gpus": 1}),
        ({}, {"mem": "6G"}, {"mem": "6G"}),
        ({"queues.default.max_gpus": 1}, {"gpus": 1}, {"gpus": 1}),
    ],
)
def test_a_call_that_needs_what_its_waiting_task_holds_fails_unless_it_is_detached(desk, settings, holds, needs):
    desk.configure(settings)
    desk.add_worker("a", cpus=4, mem="10G", gpus=2)
    parent = running(desk, **holds)
    attached, detached = nested(desk, parent, **needs), nested(desk, parent, detach=True, **needs)
    for _ in range(7):
        desk.pass_time(1)
    assert (desk.state(attached), desk.state(detached)) == ("failed", "waiting")
    assert f"held by task {parent}.0, which submitted it" in desk.why(detached).reasons[0].message
    desk.finish(parent)
    assert desk.running() == {detached}


@pytest.mark.parametrize("needs", [{"gpus": 1}, {"gpus": 8}])
def test_a_call_goes_on_waiting_for_a_task_that_will_end_or_a_worker_that_may_come(desk, needs):
    desk.add_worker("a", cpus=4, gpus=2)
    parent, _ = running(desk, gpus=1), running(desk, gpus=1)
    inner = nested(desk, parent, **needs)
    for _ in range(20):
        desk.pass_time(1)
    assert desk.state(inner) == "waiting"
