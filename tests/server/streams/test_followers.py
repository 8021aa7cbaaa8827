"""The pace of answers to those who follow a busy array's output."""

import asyncio
from contextlib import closing
from math import inf

from msgspec.structs import replace

from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.command.spec import JobSpec
from taskyard.model.states import State
from taskyard.server.api import submitting
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.commit.notifier import deadline_in
from taskyard.server.streams import followers
from taskyard.store.backends.sqlite import SqliteStore

BUSY = api.Progress(jobs=[1], counts={State.WAITING: 8}, finished=False)
PAGE = api.OutputPage(pieces=[api.Piece(1, 1, "stdout", b"")], cursor="1.2.0", more=False, progress=BUSY)


def test_only_a_follower_that_has_caught_up_with_a_busy_array_waits_and_the_end_wakes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(followers, "GATHERING_SECONDS", 3600)

    async def scenario(store):
        loop = CommitLoop(store)
        running, pace = asyncio.create_task(loop.run()), followers.FollowerPace(loop)
        prepared = submitting.prepare(JobSpec(command=["true"], array="1-8"), "ann", None)
        await loop.apply(lambda: submitting.submit(loop, prepared))
        single = replace(BUSY, counts={State.RUNNING: 1})
        for page in (replace(PAGE, more=True), replace(PAGE, pieces=[]), replace(PAGE, progress=single)):
            pace.note_answer(1, page)
            await pace.wait(1, page.cursor, inf)

        pace.note_answer(1, PAGE)
        await pace.wait(1, "", inf)  # another follower
        await pace.wait(1, PAGE.cursor, deadline_in(0))  # a request without `wait`
        waiting = asyncio.create_task(pace.wait(1, PAGE.cursor, inf))
        await loop.handle(events.Hold({1: [(0, 1)]}))
        assert not waiting.done()
        await loop.handle(events.Cancel({1: None}, api.Cancel()))
        await waiting
        await pace.wait(1, PAGE.cursor, inf)
        await loop.close(running)

    with closing(SqliteStore(tmp_path / "store")) as store:
        asyncio.run(asyncio.wait_for(scenario(store), 60))
