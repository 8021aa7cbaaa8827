"""Jobs that wait for other jobs, are skipped when those fail, and are restored when they succeed after all."""

import pytest

from taskyard.core.lifecycle import task_control
from taskyard.model.errors import BadInput


@pytest.fixture(autouse=True)
def _worker(desk):
    desk.add_worker("a", cpus=8)


@pytest.mark.parametrize(
    ("option", "exit_code", "state"),
    [("after", 0, "succeeded"), ("after", 1, "skipped"), ("after_any", 0, "succeeded"), ("after_any", 1, "succeeded")],
)
@pytest.mark.parametrize("parent_ends_first", [False, True])
def test_a_job_follows_its_parent(desk, option, exit_code, state, parent_ends_first):
    parent = desk.submit()
    if parent_ends_first:
        desk.finish(parent, exit_code=exit_code)
    child = desk.submit(**{option: parent})
    if not parent_ends_first:
        assert desk.codes(child) == {"dependency"}
        desk.finish(parent, exit_code=exit_code)
    desk.finish_all()
    assert desk.state(child) == state


def test_a_job_can_follow_one_task(desk):
    parent = desk.submit(3)
    child = desk.submit(after=(parent, 1))
    desk.finish(parent, 0, exit_code=1)
    assert desk.running() == {parent}
    desk.finish(parent, 1)
    assert desk.running() == {parent, child}


@pytest.mark.parametrize("child_array", ["1-9:2", "3,7"])
def test_after_each_pairs_tasks_by_index(desk, child_array):
    parent = desk.submit(array="1-9:2")
    child = desk.submit(array=child_array, after_each=parent)
    desk.finish(parent, 1)
    desk.finish(parent, 3, exit_code=1)
    assert [desk.cluster.jobs[child].indexes.index(key[1]) for _, key in desk.attempts(child)] == [3]
    assert desk.counts(child)["skipped"] == 1


def test_after_each_needs_every_index_in_the_parent(desk):
    parent = desk.submit(array="1-3")
    with pytest.raises(BadInput, match="no task 4"):
        desk.submit(array="1-4", after_each=parent)
    assert desk.submit() == parent + 1


@pytest.mark.parametrize("option", ["after", "after_each"])
def test_a_retry_restores_a_whole_chain_also_after_a_restart(desk, option):
    chain = [desk.submit()]
    for _ in range(5):
        chain.append(desk.submit(**{option: chain[-1]}))
    desk.finish(chain[0], exit_code=1)
    assert (desk.state(chain[-1]), desk.cluster.jobs) == ("skipped", {})
    desk.restart()
    desk.rejoin("a")
    desk.retry(chain[0])
    desk.finish_all()
    assert {desk.state(job) for job in chain} == {"succeeded"}


def test_a_chain_deeper_than_python_recurses_is_skipped(desk):
    with desk.together():
        chain = [desk.submit()]
        chain += [desk.submit(after=chain[0] + n) for n in range(1500)]
    desk.finish(chain[0], exit_code=1)
    assert desk.state(chain[-1]) == "skipped"


def test_a_held_task_is_held_again_when_it_is_restored(desk):
    parent = desk.submit()
    child = desk.submit(after=parent, hold=True)
    desk.finish(parent, exit_code=1)
    desk.retry(parent)
    desk.finish(parent)
    assert desk.state(child) == "held"


def test_a_cancelled_child_stays_cancelled_when_its_parent_is_retried(desk):
    parent = desk.submit()
    child = desk.submit(after=parent)
    desk.steer(task_control.cancel, child)
    desk.finish(parent, exit_code=1)
    desk.retry(parent)
    desk.finish(parent)
    assert desk.state(child) == "cancelled"
    desk.retry(child)
    assert desk.running() == {child}


def test_max_fails_skips_the_rest_until_the_failures_are_retried(desk):
    job = desk.submit(10, max_running=1, max_fails=2)
    desk.finish_all(job, exit_code=1)
    assert desk.counts(job) == {"failed": 2, "skipped": 8}
    desk.retry(job, 0)
    desk.finish_all(job)
    assert desk.counts(job) == {"failed": 1, "succeeded": 9}


def test_a_task_that_was_released_while_it_was_skipped_is_not_held_again(desk):
    parent = desk.submit(2)
    child = desk.submit(2, after_each=parent, hold=True)
    desk.finish(parent, 0, exit_code=1)
    desk.steer(task_control.release, child)
    desk.retry(parent)
    desk.finish_all()
    assert desk.state(child) == "succeeded"
