"""Let the output of a busy array gather for a moment, so that its followers do not ask again after every commit."""

import asyncio

from taskyard.model import api
from taskyard.model.states import State
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.commit.notifier import Topic, deadline_in

GATHERING_SECONDS = 0.05


class FollowerPace:
    """Spaces the answers to a follower that has caught up with a job of which many tasks have yet to start.

    A request costs the server as much as a dozen short tasks. Output that comes after a pause is not delayed, and nor
    is that of a single task, or the end of the job.
    """

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._due: dict[tuple[int, str], float] = {}  # when a follower may be answered again, by its job and cursor

    def note_answer(self, job: int, page: api.OutputPage) -> None:
        """Record the last page of an answer to a follower."""
        if page.pieces and not page.more and page.progress.counts.get(State.WAITING, 0) > 1:
            self._due[job, page.cursor] = deadline_in(GATHERING_SECONDS)
            asyncio.get_running_loop().call_later(GATHERING_SECONDS, self._due.pop, (job, page.cursor), None)

    async def wait(self, job: int, cursor: str, deadline: float) -> None:
        """Wait until the follower at this cursor is due for its next answer, but not past its own deadline."""
        if (due := self._due.get((job, cursor))) and self._loop.scheduler.jobs.is_unfinished(job):
            with self._loop.notifier.watching(job, Topic.FINISHED) as finished:
                await self._loop.notifier.wait(finished, min(due, deadline))
