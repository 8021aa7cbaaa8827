"""What becomes of the tasks of a worker that dies, falls silent or comes back."""

import pytest
from msgspec.structs import replace

from taskyard.core.lifecycle import membership, task_control
from taskyard.model.errors import TaskyardError
from taskyard.model.messages.wire import Ended, Recall
from taskyard.model.states import Cause, Rerun


@pytest.fixture(autouse=True)
def _worker(desk):
    desk.add_worker("a")


def fall_silent(desk):
    desk.disconnect("a")
    desk.configure(lost_after="5m")
    desk.pass_time(301)
    desk.configure(lost_after="1000d")


def never_started(desk):
    desk.disconnect("a")
    desk.rejoin("a")


def reported_dead(desk):
    desk.finish(cause=Cause.DIED, exit_code=None)


def rebooted(desk):
    desk.disconnect("a")
    desk.rejoin("a", boot_id="second", journal_whole=False)


def forgotten(desk):
    desk.disconnect("a")
    desk.do(membership.forget, "a")


def lost_and_then_forgotten(desk):
    fall_silent(desk)
    desk.do(membership.forget, "a")


@pytest.mark.parametrize(
    ("event", "states"),
    [
        (never_started, ["waiting", "waiting", "waiting"]),
        (reported_dead, ["lost", "waiting", "waiting"]),
        (rebooted, ["lost", "waiting", "waiting"]),
        (forgotten, ["lost", "waiting", "waiting"]),
        (lost_and_then_forgotten, ["lost", "waiting", "waiting"]),
        (fall_silent, ["lost", "lost", "waiting"]),
    ],
)
@pytest.mark.parametrize(("column", "rerun"), list(enumerate(["never", "if-dead", "always"])))
def test_the_rerun_table(desk, event, states, column, rerun):
    job = desk.submit(rerun=Rerun(rerun))
    event(desk)
    assert desk.state(job) == states[column]


def test_a_dead_task_runs_again_three_times_at_most(desk):
    job = desk.submit()
    desk.finish_all(cause=Cause.DIED, exit_code=None)
    assert (desk.state(job), desk.store.status(job, 0).attempts) == ("lost", 4)


def test_a_lost_task_keeps_its_resources_and_needs_force(desk):
    job = desk.submit()
    fall_silent(desk)
    assert desk.slots() == {"a": 1}
    with pytest.raises(TaskyardError, match="--force"):
        desk.retry(job)
    desk.retry(job, force=True)
    assert desk.state(job) == "waiting"


def test_a_late_success_counts_and_restores_what_was_skipped(desk):
    job = desk.submit()
    child, ((_, key),) = desk.submit(after=job), desk.attempts(job)
    fall_silent(desk)
    assert desk.state(child) == "skipped"
    desk.restart()
    desk.rejoin("a", ended=[key])
    desk.report("a", ended=[Ended(key, Cause.EXITED, 0.0, 1.0, 0)])
    assert (desk.state(job), desk.running()) == ("succeeded", {child})


def test_under_always_the_old_copy_is_killed_and_its_result_is_not_the_tasks(desk):
    job = desk.submit(rerun=Rerun.ALWAYS)
    ((_, key),) = desk.attempts(job)
    fall_silent(desk)
    desk.add_worker("b")
    desk.rejoin("a", running=[key])
    assert [(each.assignment, each.stop) for each in desk.take_sent(Recall)] == [(key[0], True)]
    desk.finish(job, worker="a", cause=Cause.CANCELLED)
    desk.finish(job, worker="b")
    assert desk.state(job) == "succeeded"


def test_a_cancel_reaches_a_worker_that_was_away(desk):
    job = desk.submit()
    ((_, key),) = desk.attempts(job)
    desk.disconnect("a")
    desk.steer(task_control.cancel, job)
    desk.restart()
    desk.rejoin("a", running=[key])
    assert [each.stop for each in desk.take_sent(Recall)] == [True]


def test_a_forgotten_worker_gets_nothing_until_its_old_attempts_have_ended(desk):
    job = desk.submit()
    ((_, key),) = desk.attempts(job)
    forgotten(desk)
    desk.rejoin("a", running=[key])
    assert desk.running() == set()
    desk.report("a", ended=[Ended(key, Cause.CANCELLED, 0.0, 1.0, 143)])
    assert desk.running() == {job}


def test_a_silent_worker_gets_no_new_work(desk):
    desk.configure(unreachable_after="15s")
    desk.pass_time(15)
    assert desk.codes(desk.submit()) == {"no-eligible-worker"}


def test_silence_counts_only_while_the_server_is_up(desk):
    job = desk.submit()
    desk.configure(lost_after="5m")
    desk.now += 3600
    desk.restart()
    desk.pass_time(299)
    assert desk.state(job) == "waiting"
    desk.pass_time(1)
    assert desk.state(job) == "lost"


@pytest.mark.parametrize("attached", [True, False])
def test_another_worker_cannot_take_a_name_that_is_in_use(desk, attached):
    desk.submit()
    if not attached:
        desk.disconnect("a")
    with pytest.raises(TaskyardError, match="another --name"):
        desk.rejoin("a", journal_id="other")


def a_neighbour_holds_the_capacity(desk):
    desk.disconnect("a")
    desk.add_worker("neighbour", host="box", capacity="box")
    job = desk.submit()
    desk.start()
    desk.add_worker("witness", host="box", capacity="box")
    desk.disconnect("witness")
    return job


def test_a_worker_that_returns_from_a_reboot_shows_that_its_neighbours_attempts_are_dead(desk):
    job = a_neighbour_holds_the_capacity(desk)
    desk.restart()
    desk.rejoin("witness", boot_id="second", journal_whole=False)
    assert (desk.slots(job), desk.store.status(job, 0).deaths) == ({"witness": 1}, 1)


@pytest.mark.parametrize("doubt", ["another journal", "another name", "the neighbour is attached"])
def test_another_machine_with_the_same_host_name_shows_nothing(desk, doubt):
    job = a_neighbour_holds_the_capacity(desk)
    if doubt != "the neighbour is attached":
        desk.disconnect("neighbour")
    if doubt == "another name":
        desk.offers["new"], desk.loads["new"] = replace(desk.offers["witness"], name="new"), desk.loads["witness"]
    name = "new" if doubt == "another name" else "witness"
    desk.rejoin(name, boot_id="second", journal_id="other" if doubt == "another journal" else name)
    assert (desk.slots(job), desk.state(job)) == ({"neighbour": 1}, "running")


def test_a_task_that_waits_for_a_silent_workers_resources_is_told_to_forget_it(desk):
    a_neighbour_holds_the_capacity(desk)
    desk.disconnect("neighbour")
    desk.rejoin("witness")
    assert "`taskyard forget neighbour`" in desk.why(desk.submit()).reasons[0].remedy
