"""What cancel, hold, release and the other requests do to the tasks of one job."""

from taskyard.core.lifecycle import inputs, membership, task_control
from taskyard.model.messages.wire import Assign
from taskyard.model.records import WorkerOwnership
from taskyard.model.states import Cause


def test_failures_are_retried_after_growing_pauses(desk):
    desk.add_worker("a")
    job = desk.submit(retries=2)
    for pause in (1, 2):
        desk.finish(job, exit_code=1)
        desk.pass_time(pause - 0.01)
        assert desk.codes(job) == {"back-off"}
        desk.pass_time(0.02)
    desk.finish(job, exit_code=1)
    assert desk.state(job) == "failed"
    assert [assign.number for assign in desk.take_sent(Assign)] == [1, 2, 3]


def test_a_pause_ends_also_after_a_restart(desk):
    desk.add_worker("a")
    job = desk.submit(retries=1)
    desk.finish(job, exit_code=1)
    desk.restart()
    desk.rejoin("a")
    desk.pass_time(1)
    assert desk.running() == {job}


def test_a_task_that_fails_as_it_is_cancelled_is_not_retried(desk):
    desk.add_worker("a")
    job = desk.submit(retries=5)
    desk.steer(task_control.cancel, job)
    desk.finish(job, exit_code=1)
    assert desk.state(job) == "cancelled"


def test_cancel_waiting_leaves_running_tasks_alone(desk):
    desk.add_worker("a", cpus=2)
    job = desk.submit(7)
    desk.start()
    assert desk.steer(task_control.cancel, job, only_waiting=True) == 5
    desk.finish_all()
    assert desk.counts(job) == {"succeeded": 2, "cancelled": 5}


def test_a_task_that_has_read_input_never_runs_again(desk):
    desk.add_worker("a")
    job = desk.submit(retries=3)
    desk.do(inputs.note_sent, desk.cluster.jobs[job])
    desk.do(inputs.note_read, desk.cluster.jobs[job], 1)
    desk.finish(job, cause=Cause.DIED, exit_code=None)
    assert desk.state(job) == "lost"


def test_update_lets_a_task_that_was_too_big_run(desk):
    desk.add_worker("a", cpus=2)
    job = desk.submit(3, cpus=8)
    desk.update(job, 1, cpus=2)
    assert [key[1] for _, key in desk.attempts(job)] == [1]
    assert desk.codes(job) == {"too-big"}


def test_a_retry_with_more_memory_changes_only_what_failed(desk):
    desk.add_worker("a", cpus=2)
    job = desk.submit(2, mem="1G")
    desk.finish(job, 0, cause=Cause.MEMORY_LIMIT, exit_code=137)
    desk.retry(job, mem="2G")
    assert desk.cluster.ledger.capacities["a"].use.mem_bytes == 3 * 2**30


def test_max_running_counts_slots_across_workers(desk):
    desk.add_worker("a", cpus=4)
    desk.add_worker("b", cpus=4)
    job = desk.submit(9, max_running=3)
    assert (sum(desk.slots(job).values()), desk.codes(job)) == (3, {"max-running"})


def test_a_drained_worker_stays_drained_across_restarts(desk):
    desk.add_worker("a")
    desk.do(membership.set_draining, "a", True)
    desk.report("a", leaving=True, gone=True)
    desk.restart()
    desk.rejoin("a")
    job = desk.submit()
    assert desk.running() == set()
    desk.do(membership.set_draining, "a", False)
    assert desk.running() == {job}


def test_a_worker_that_alone_cannot_launch_is_quarantined_for_a_while(desk):
    desk.add_worker("broken")
    desk.add_worker("sound")
    job = desk.submit(100)
    desk.finish(job, worker="sound")
    while "broken" in desk.slots():
        desk.finish(job, worker="broken", cause=Cause.LAUNCH_FAILED, exit_code=127)
    assert desk.cluster.ledger.workers["broken"].state == "quarantined"
    assert "failed" not in desk.counts(job)
    desk.pass_time(60)
    assert "broken" in desk.slots()


def test_a_users_job_quarantines_anothers_worker_for_that_user_alone(desk):
    desk.add_worker("roots")
    desk.add_worker("sound")
    desk.cluster.ledger.workers["roots"].record.ownership = WorkerOwnership(user="root", serves_all=True)
    job = desk.submit(100, user="ann")
    desk.finish(job, worker="sound")
    while "roots" in desk.slots():
        desk.finish(job, worker="roots", cause=Cause.LAUNCH_FAILED, exit_code=126)
    assert "failed" not in desk.counts(job)
    assert "a job of ann" in str(desk.why(job))
    other = desk.submit(user="bob")
    assert desk.slots(other) == {"roots": 1}
    desk.finish(other)
    desk.pass_time(60)
    assert "roots" in desk.slots(job)


def test_a_job_that_launches_nowhere_quarantines_nobody(desk):
    desk.add_worker("a")
    desk.add_worker("b")
    job = desk.submit(100)
    desk.finish_all(cause=Cause.LAUNCH_FAILED, exit_code=127)
    assert desk.counts(job) == {"failed": 100}
    assert {worker.state for worker in desk.cluster.ledger.workers.values()} == {"ready"}
