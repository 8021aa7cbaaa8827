"""The history as a workload."""

import time

import pytest

from taskyard.model.command.spec import JobSpec
from taskyard.model.messages.wire import Ended
from taskyard.model.reporting.history import HistoryQuery
from taskyard.model.states import Cause
from taskyard.store import commands, loading, saving
from taskyard.store.views import history
from tests.core.desk import Desk
from tests.core.memory_store import MemoryStore


class Saved(MemoryStore):
    """Commits to a real store as well, at time 0."""

    def __init__(self, real):
        super().__init__()
        self.real = real

    def commit(self, changes):
        same = {"user": "", "name": "", "queue": "", "key": None, "fingerprint": None, "request": None}
        command = commands.encode(JobSpec(command=["true"]))
        new = [saving.NewJob(id=job.id, command=command, **same) for job in changes.jobs if job.id not in self.plans]
        saving.commit(self.real, saving.Batch(changes, new), 0.0)
        super().commit(changes)


@pytest.fixture
def desk(store):
    made = Desk()
    made.store = Saved(store)
    made.add_worker("a", cpus=9)
    made.pass_time(100)
    return made


def test_pages_give_the_last_attempt_of_each_task_that_ran(store, desk, monkeypatch):
    monkeypatch.setattr(history, "_MOST_JOBS", 2)
    monkeypatch.setattr(history, "_MOST_TASKS", 2)
    array = desk.submit(3)
    desk.finish(array, 1, cause=Cause.DIED, seconds=99)
    for position in range(3):
        desk.finish(array, position, seconds=10 + position)
    desk.submit(hold=True), desk.submit()
    batch = desk.submit(2, after=array, user="bob")
    desk.report("a", ended=[Ended(desk.attempts(batch)[0][1], Cause.EXITED, 50, 58, 0, seconds=8, count=2)])

    query, jobs = HistoryQuery(), []
    while query:
        with store.reading() as db:
            page = history.page(db, query)
        jobs, query = jobs + page.jobs, page.next
    assert [(job.id, job.user, job.after, job.tasks) for job in jobs] == [
        (array, "ann", (), [(90, 10), (89, 11)]),
        (array, "ann", (), [(88, 12)]),
        (batch, "bob", (array,), [(50, 4), (54, 4)]),
    ]


def test_a_restart_is_told_how_long_the_unstarted_jobs_have_waited(store, desk):
    desk.start(desk.submit())
    waiting = desk.submit(cpus=9)
    with store.reading() as db:
        assert loading.snapshot(db).waited_seconds == {waiting: pytest.approx(time.time(), abs=600)}
