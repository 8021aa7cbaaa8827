"""Requests that fall into one batch, which real clients cannot be made to do."""

import asyncio
from contextlib import closing
from functools import partial

import pytest

from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput, InternalError
from taskyard.server.api import submitting
from taskyard.server.commit.loop import CommitLoop
from taskyard.store.backends.sqlite import SqliteStore
from taskyard.store.views import queries


@pytest.fixture
def in_one_batch(tmp_path):
    """Runs handlers in one turn, and returns their outcomes and then the saved state of each job."""

    async def start(store):
        loop = CommitLoop(store)
        return loop, asyncio.create_task(loop.run())

    async def turn(handlers):
        outcomes = await asyncio.gather(*(loop.apply(partial(each, loop)) for each in handlers), return_exceptions=True)
        return outcomes, [job.state for job in await loop.query(lambda db: queries.jobs(db, api.ListQuery(all=True)))]

    with closing(SqliteStore(tmp_path / "store")) as store, asyncio.Runner() as runner:
        loop, running = runner.run(start(store))
        yield lambda *handlers: runner.run(turn(handlers))
        runner.run(loop.close(running))


def submit(request=None, **spec):
    return partial(submitting.submit, prepared=submitting.prepare(JobSpec(command=["true"], **spec), "ann", request))


@pytest.mark.parametrize("same", [{"request": "r"}, {"key": "k"}])
def test_a_submission_and_its_repeat_make_one_job(in_one_batch, same):
    outcomes, states = in_one_batch(submit(**same), submit(**same))
    assert ([each.id for each in outcomes], states) == ([1, 1], ["waiting"])


def test_a_refusal_does_not_touch_its_neighbours(in_one_batch):
    (first, refusal, last), states = in_one_batch(submit(), submit(after=["9"]), submit())
    assert isinstance(refusal, BadInput)
    assert (first.id, last.id, len(states)) == (1, 2, 2)


def test_a_request_that_meets_a_bug_is_refused_alone_and_nothing_of_it_is_saved(in_one_batch):
    def submit_and_raise(loop):
        submit()(loop)
        raise ZeroDivisionError

    (first, refusal, last), states = in_one_batch(submit(), submit_and_raise, submit())
    assert isinstance(refusal, InternalError)
    assert (first.id, last.id, states) == (1, 2, ["waiting", "waiting"])


def test_a_retry_restores_a_dependent_that_is_not_yet_saved(in_one_batch):
    in_one_batch(submit())
    in_one_batch(lambda loop: loop.scheduler.handle(events.Cancel({1: None}, api.Cancel())))

    def retry(loop):
        return loop.scheduler.handle(events.Retry({1: None}, api.Retry()))

    _, states = in_one_batch(submit(after=["1"]), retry)
    assert states == ["waiting", "waiting"]
