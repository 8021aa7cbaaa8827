"""Which jobs of calls and which contexts still have a client, and what happens to those that have lost theirs."""

import logging
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from taskyard.core.scheduler import events
from taskyard.model.calls import CLIENT_GONE_SECONDS, UNSEEN_CLIENT_SECONDS
from taskyard.model.errors import InternalError
from taskyard.server.commit.loop import CommitLoop
from taskyard.store import commands
from taskyard.store.database import Connection
from taskyard.system import presence

log = logging.getLogger("taskyard")


class Lease(NamedTuple):
    """A client's interest in a job of calls or a context, which keeps that job open."""

    job: int
    pins: bool = False  # it is on a context's deployment, and not on the context itself


@dataclass(slots=True)
class _Absence:
    """A lease that no connected client holds."""

    since: float  # on the loop's clock
    client: str | None = None  # the last holder's name. None stands for the client that submitted the job
    is_from_restart: bool = False  # the server broke the link, so nothing suggests that the client has ended


class Leases:
    """Closes the jobs of calls and the contexts whose clients have gone.

    A client holds a lease for as long as it is connected. Time counts only while the server is up.
    """

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._holders: Counter[Lease] = Counter()  # how many connected clients hold each
        self._absences: dict[Lease, _Absence] = {}
        for job in loop.scheduler.jobs.accepting():
            self._absences[Lease(job.id)] = _Absence(0.0, is_from_restart=True)
            if job.is_context:
                self._absences[Lease(job.id, pins=True)] = _Absence(0.0, is_from_restart=True)
                self._note_attended(job.id, False)
            elif job.is_calls and not job.is_detached:
                self._close_if_rebooted(Lease(job.id))

    def _close_if_rebooted(self, lease: Lease) -> None:
        """Close a job in the first turn, before any worker attaches, if its client ended with this machine's last boot.

        The last commits about its calls may have been lost, and those calls must not run again.
        """
        with self._loop.store.reading() as db:
            client = client_of(db, lease.job)
        if presence.is_from_earlier_boot(client):
            self._loop.post_without_waking(partial(self._release_in_turn, lease, self._absences[lease]))

    def _note_attended(self, job: int, is_attended: bool) -> None:
        """Tell the scheduler whether a connected client holds this job. That matters only if it is a context."""
        self._loop.scheduler.handle(events.ContextAttended(job, is_attended))

    def expect(self, job: int, client: str | None = None, *, pins: bool = False) -> None:
        """Start the time within which a client must connect."""
        self._absences[Lease(job, pins)] = _Absence(self._loop.clock.now(), client)

    def take(self, job: int, *, pins: bool = False) -> None:
        """Record that a connected client holds this lease."""
        self._holders[Lease(job, pins)] += 1
        self._note_attended(job, True)

    def give_up(self, job: int, client: str | None = None, *, pins: bool = False) -> None:
        """Record that a client no longer holds this lease. If it was the last, the time for a return begins."""
        lease = Lease(job, pins)
        self._holders[lease] -= 1
        if not self._holders[lease]:
            del self._holders[lease]
            self.expect(job, client, pins=pins)
            if not pins:
                self._note_attended(job, False)

    async def end(self, job: int) -> None:
        """Release a job at once, because its client has finished with it and nobody else holds it."""
        for lease in (Lease(job, pins=True), Lease(job)):
            if lease not in self._holders and lease in self._absences:
                self._absences[lease] = absence = _Absence(-CLIENT_GONE_SECONDS, client="")
                await self._release(lease, absence)

    async def tend(self) -> None:
        """Release the jobs whose clients have been away for too long, and will not return."""
        now = self._loop.clock.now()
        for lease, absence in list(self._absences.items()):
            if lease in self._holders or lease.job not in self._loop.scheduler.jobs:
                self._forget(lease, absence)
                continue
            if not lease.pins:
                self._note_attended(lease.job, False)  # a scheduler that was rebuilt has forgotten it
            if now - absence.since > CLIENT_GONE_SECONDS and not await self._may_return(lease.job, absence, now):
                try:
                    await self._release(lease, absence)
                except InternalError:  # the loop has logged it, and the next round tries again
                    log.warning("could not close job %d, whose client has gone", lease.job)

    async def _may_return(self, job: int, absence: _Absence, now: float) -> bool:
        """Whether an absent client may still be alive.

        One that is stopped, or whose interpreter is busy, cannot connect again and yet wants its results.
        """
        if absence.client is None:
            absence.client = await self._loop.query(partial(client_of, job=job))
        if (is_alive := presence.is_alive(absence.client)) is None:
            return absence.is_from_restart and now - absence.since < UNSEEN_CLIENT_SECONDS
        return is_alive

    async def _release(self, lease: Lease, absence: _Absence) -> None:
        """End a lease in the next turn, unless it is on a context that detached calls still need."""
        if not lease.pins and self._loop.scheduler.jobs.has_calls_to_come(lease.job):
            return
        await self._loop.apply(partial(self._release_in_turn, lease, absence))
        self._forget(lease, absence)

    def _release_in_turn(self, lease: Lease, absence: _Absence) -> None:
        """Close the job of a lease, or retire its context's replicas, unless the absence has ended.

        A client may have connected meanwhile, or its link may have broken again and started the time anew.
        """
        if lease in self._holders or self._absences.get(lease) is not absence:
            return
        scheduler = self._loop.scheduler
        job = scheduler.jobs.info(lease.job)
        if job and job.is_context and not lease.pins:
            scheduler.handle(events.RetireReplicas(lease.job))
        else:
            scheduler.handle(events.CloseJob(lease.job))

    def _forget(self, lease: Lease, absence: _Absence) -> None:
        """Drop the record of an absence, unless a newer one has replaced it."""
        if self._absences.get(lease) is absence:
            del self._absences[lease]


def client_of(db: Connection, job: int) -> str:
    """Return the name of the client that submitted a job."""
    python = commands.spec_of_job(db, job).python
    return python.session if python else ""
