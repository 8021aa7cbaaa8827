"""The server's part in a request that changes jobs: waiting for the workers to confirm it, and wording the answer."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from taskyard.core.scheduler import ControlResult
from taskyard.model import api
from taskyard.model.addressing.spans import Span
from taskyard.model.reporting.outcomes import describe_pending, first_few
from taskyard.model.text import plural
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.commit.notifier import Topic, deadline_in
from taskyard.store.views import queries
from taskyard.store.views.selection import Selection

_RECALL_SECONDS = 30.0
_CONFIRM_SECONDS = 5.0
_LOOK_SECONDS = 0.5
_START_SECONDS = 2.0
_STOP_SECONDS = 2.0  # a task may use its whole grace period; nobody wants to wait for that


async def await_starts(loop: CommitLoop, selection: Selection) -> None:
    """Wait briefly for workers to report the selected tasks that are starting, before acting on running tasks.

    A task may be running, and may even be the one who asks, before the server has heard of its start.
    """
    deadline = deadline_in(_START_SECONDS)
    for job_id in selection:
        await _wait_while(loop, job_id, lambda job: loop.scheduler.jobs.is_starting(job), deadline)


@asynccontextmanager
async def confirming_delivery(loop: CommitLoop) -> AsyncIterator[list[str]]:
    """Wait for workers to confirm the signals and time limits that the block sends them.

    Afterwards the list names each worker that has not. It may have frozen too recently to count as unreachable.
    """
    sent_before = {link: link.urgent_orders for link in loop.links.values()}
    silent: list[str] = []
    yield silent
    ordered = {name: link for name, link in loop.links.items() if link.urgent_orders != sent_before.get(link, 0)}
    pings = {asyncio.ensure_future(link.confirm()): name for name, link in ordered.items()}
    if pings:
        for ping in (await asyncio.wait(pings, timeout=_CONFIRM_SECONDS))[1]:
            ping.cancel()
            silent.append(pings[ping])


async def answer(loop: CommitLoop, selection: Selection, result: ControlResult) -> api.ControlReply:
    """Describe what the request did, once the connected workers have said what became of their tasks."""
    for stops_too, seconds in ((False, _RECALL_SECONDS), (result.cancels_attempts, _STOP_SECONDS)):
        deadline = deadline_in(seconds)
        for job_id, spans in selection.items():
            await _wait_while(loop, job_id, partial(_is_answer_due, loop, spans, stops_too), deadline)

    def take_stock() -> tuple[list[api.Pending], int, int]:
        """Return what workers have yet to do, how many tasks have no answer, and for how many it came too late."""
        return loop.scheduler.jobs.pending_requests(selection), *result.count_unchanged()

    awaited, unanswered, late = await loop.apply(take_stock)
    progress = await loop.query(lambda db: queries.progress(db, selection))
    changed = max(result.changed - unanswered - late, 0)
    notices, problems = result.notices, result.problems
    if late:
        too_late = f"the request came too late for {plural(late, 'task')}, which a worker had just started or finished"
        if changed or unanswered:
            notices.append(too_late)
        else:
            problems.append(too_late)
    return api.ControlReply(
        jobs=progress.jobs,
        counts=progress.counts,
        finished=progress.finished,
        changed=changed,
        changed_jobs=0 if late and not (changed or unanswered) else result.changed_jobs,
        pending=awaited,
        problems=first_few(problems),
        notices=first_few([describe_pending(each) for each in awaited]) + first_few(notices),
    )


async def _wait_while(loop: CommitLoop, job_id: int, is_due: Callable[[int], bool], deadline: float) -> None:
    """Wait while `is_due` holds for a job, until the deadline at the latest.

    It also looks again now and then, since a worker that goes away changes no job.
    """
    with loop.notifier.watching(job_id, Topic.CHANGED) as change:
        while is_due(job_id):
            if not await loop.notifier.wait(change, min(deadline, deadline_in(_LOOK_SECONDS)), interruptible=False):
                return


def _is_answer_due(loop: CommitLoop, spans: list[Span] | None, stops_too: bool, job_id: int) -> bool:
    """Whether a connected worker has yet to answer a request about these tasks of a job."""
    return loop.scheduler.jobs.is_answer_due({job_id: spans}, stops_too=stops_too)
