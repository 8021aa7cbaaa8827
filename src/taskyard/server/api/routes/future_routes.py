"""The API for futures whose results stay on the server, and for programs that resume."""

from taskyard.core.scheduler import events
from taskyard.model.call_graph import Release, ResumeKeys, ResumeName, ResumeQuery
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.server.streams.leases import client_of
from taskyard.store import resume_keys
from taskyard.store.views import selection
from taskyard.system import presence

operations = Operations()


@operations.add("POST", "/jobs/{id}/release-results", Rule.JOB_OWNER)
async def release_results(call: Call, id: str, body: Release) -> None:
    """Free large results that were kept for an executor's futures. An empty list only renews the hold on the rest."""
    job, _ = await call.loop.query(lambda db: selection.resolve_one(db, id, call.user))
    await call.server.result_holds.release(job, body.starts)


@operations.add("GET", "/resumable-calls", Rule.USER)
async def list_resumable_calls(call: Call, query: ResumeQuery) -> list[ResumeKeys]:
    """The keys of the caller's own calls that were submitted under a name for resuming, a page at a time."""
    return await call.loop.query(lambda db: resume_keys.page(db, call.user, query))


@operations.add("POST", "/resumable-calls/drop", Rule.USER)
async def drop_resumable_calls(call: Call, body: ResumeName) -> None:
    """Cancel the caller's waiting calls under such a name, if their program has ended and none has joined them."""
    jobs = call.scheduler.jobs.droppable(call.user, body.name)
    clients = await call.loop.query(lambda db: {job: client_of(db, job) for job in jobs})

    def drop() -> None:
        for job in jobs:  # the newest first, since its calls may be all that has joined those of an older one
            info = call.scheduler.jobs.info(job)
            if info and (not info.is_accepting or presence.is_alive(clients[job]) is False):
                call.scheduler.handle(events.DropUnjoined(job))

    await call.loop.apply(drop)
