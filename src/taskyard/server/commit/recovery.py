"""Recover from a bug in a turn: find what triggers it, leave that out, and take the turn again.

Workers stay connected meanwhile, and other work goes on. `blame.py` searches for the culprits.
"""

import logging
import time
from collections.abc import Mapping
from typing import Protocol

from taskyard.core.scheduler import Effects, Scheduler
from taskyard.server.commit.blame import Blame, Detective, Suspect
from taskyard.server.commit.inbox import Action, Peer
from taskyard.store import loading, saving
from taskyard.store.database import Store
from taskyard.store.failures import diagnose
from taskyard.store.saving import Batch

log = logging.getLogger("taskyard")
_MOST_RECOVERIES = 3  # for one turn


class TurnTaker(Protocol):
    """What recovery needs of the commit loop. `CommitLoop` describes each part."""

    store: Store
    scheduler: Scheduler
    links: dict[str, Peer]
    batch: Batch

    def rebuild(self, failed_jobs: Mapping[int, str], previous: Scheduler | None) -> None: ...
    def decide(self, actions: list[Action], blame: Blame) -> tuple[list[object], Effects]: ...
    async def carry_out(self, actions: list[Action], blame: Blame) -> list[object]: ...


class Recovery:
    """Gets one commit loop past the bugs that its turns meet."""

    def __init__(self, loop: TurnTaker) -> None:
        self._loop = loop
        self._detective = Detective()

    def start_without_culprits(self, error: Exception) -> None:
        """Build a scheduler although a bug keeps some stored job from loading. The first turn saves its failure."""
        log.error("the scheduler met an internal error while loading its jobs", exc_info=error)
        blame = self._investigate([], error, None, {})
        if blame is None:
            raise error
        self._loop.rebuild(blame.jobs, None)

    async def retake_turn(
        self, actions: list[Action], error: Exception, known: Mapping[int, Exception]
    ) -> list[object] | Exception:
        """Take a turn again without whatever made it raise, and return the outcome of each action.

        `known` has the jobs that are already known to trigger a bug. If the error is no bug, such as a full disk, or
        if leaving things out does not help, the result is the last error.
        """
        loop = self._loop
        for _ in range(_MOST_RECOVERIES):
            if not diagnose(error).is_bug:
                break
            log.error("the scheduler met an internal error", exc_info=error)
            try:
                previous = loop.scheduler
                blame = self._investigate(actions, error, previous, known)
                if blame is None:
                    break
                loop.rebuild(blame.jobs, previous)
                if blame.jobs:  # their failure is saved first, since actions may read those jobs from the store
                    await loop.carry_out([], Blame())
                outcomes = await loop.carry_out(actions, blame)
            except Exception as another:
                error = another
            else:
                self._close_stale_links(blame)
                return outcomes
        return error

    def _investigate(
        self, actions: list[Action], error: Exception, previous: Scheduler | None, known: Mapping[int, Exception]
    ) -> Blame | None:
        """Find the jobs and actions that the turn must leave out, by rehearsing it in rolled-back transactions."""
        loop, links = self._loop, dict(self._loop.links)

        def rehearse(blame: Blame) -> None:
            """Take the turn without what is blamed, and roll it back. Raise whatever it raises."""
            try:
                loop.rebuild(blame.jobs, previous)
                loop.decide(actions, blame)
                saving.rehearse(loop.store, loop.batch, time.time())
            finally:
                loop.links = dict(links)  # an action may have let a worker in or out

        with loop.store.reading() as db:
            stored = loading.snapshot(db)
        jobs = {record.config.id for record in stored.jobs} | {job.id for job in loop.batch.new_jobs}
        # Where failing either of two jobs would do, the earlier one here fails. So running jobs come last.
        running = {allocation.job for allocation in stored.allocations}
        everyone: list[Suspect] = [*sorted(jobs, key=lambda job: (job in running, -job)), *actions]
        return self._detective.investigate(error, rehearse, everyone, known)

    def _close_stale_links(self, blame: Blame) -> None:
        """Close the links whose messages were left out, and those that the failed turn had given up."""
        for action in blame.actions:
            if action.hang_up:
                action.hang_up()
        for name in list(self._loop.links):
            if not self._loop.scheduler.workers.is_connected(name):
                self._loop.links.pop(name).close()
