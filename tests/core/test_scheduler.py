"""The core's entry point, used as a driver uses it: through events and queries alone."""

from pathlib import Path

import pytest

from taskyard.core.scheduler import Scheduler, events
from taskyard.model import api
from taskyard.model.errors import NotFound
from taskyard.model.states import State
from tests.core.pooling import Pool


def test_changing_an_answer_does_not_change_the_scheduler(desk):
    job, pool, scheduler = desk.submit(3), Pool(desk), desk.scheduler
    scheduler.jobs.counts(job).clear()
    scheduler.chosen_settings().clear()
    name = scheduler.pools.wanted(pool.name)[0]
    desk.handle(events.StartMember(name, "here")).asked_by = "elsewhere"
    assert scheduler.jobs.counts(job) == {State.WAITING: 3}
    assert scheduler.chosen_settings()["lost_after"]
    assert scheduler.pools.members()[name].asked_by == "here"


def test_an_attempt_is_found_only_on_its_own_worker_and_until_it_ends(desk):
    desk.add_worker("a")
    job = desk.submit()
    desk.add_worker("b")
    ((_, key),), workers = desk.attempts(job), desk.scheduler.workers
    assert (workers.attempt(key, "a").job, workers.attempt(key).worker, workers.attempt(key, "b")) == (job, "a", None)
    desk.finish(job)
    assert workers.attempt(key) is None


def test_a_scheduler_that_is_rebuilt_keeps_only_the_named_connections_and_fails_the_culprits(desk):
    for name in "abc":
        desk.add_worker(name)
    desk.disconnect("c")
    culprit, other = desk.submit(hold=True), desk.submit(hold=True)
    rebuilt = Scheduler(
        desk.store.snapshot(), desk.now, failed_jobs={culprit: "a bug"}, previous=desk.scheduler, connected="ac"
    )
    assert [rebuilt.workers.is_connected(name) for name in "abc"] == [True, False, False]
    assert (culprit in rebuilt.jobs, other in rebuilt.jobs) == (False, True)
    assert {job.id: job.counts for job in rebuilt.step().changes.jobs}[culprit] == {State.FAILED: 1}


def test_an_event_that_cannot_be_carried_out_is_not_ignored(desk):
    with pytest.raises(NotFound, match="no open context"):
        desk.handle(events.Deploy(desk.submit(), 1, detach=False))
    without_a_loader = Scheduler(desk.store.snapshot(), desk.now)
    with pytest.raises(TypeError, match="Retry"):
        without_a_loader.handle(events.Retry({1: None}, api.Retry()))


def test_the_benchmarks_use_only_the_entry_point():
    """import-linter checks this for the package, which the benchmarks are not part of."""
    sources = [path.read_text() for path in (Path(__file__).parents[2] / "benchmarks").rglob("*.py")]
    uses = {line.split()[1] for source in sources for line in source.splitlines() if "taskyard.core" in line}
    assert uses == {"taskyard.core.scheduler"}
