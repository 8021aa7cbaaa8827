"""The one loop that changes anything: gather events, apply them, place tasks, commit, and only then speak."""

import asyncio
import gc
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol, TypeVar

from taskyard.core import stepping
from taskyard.core.yard import Effects, Yard
from taskyard.model import wire
from taskyard.model.errors import StandingBy, TaskyardError, Unavailable
from taskyard.model.states import UNFINISHED
from taskyard.server.clock import TICK_SECONDS, UptimeClock
from taskyard.server.filling import Filler
from taskyard.server.inbox import Inbox
from taskyard.server.news import News, Topic
from taskyard.store import loading, saving
from taskyard.store.database import Connection, DatabaseLost, Store, StoreFailure
from taskyard.store.saving import Batch

T = TypeVar("T")
log = logging.getLogger("taskyard")

_PAUSE_AFTER_FAILURE_SECONDS = 0.2
_QUICK_COMMIT_SECONDS = 0.002
_FEW_CHANGES = 8
_POLL_SECONDS = 0.001
_NOTHING = Batch()


class Peer(Protocol):
    def send(self, message: wire.Order) -> None: ...
    def close(self) -> None: ...


class CommitLoop:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.clock = UptimeClock()
        self.news = News()
        self.pools_changed = asyncio.Event()
        self.links: dict[str, Peer] = {}  # by worker; exactly those that the core takes to be connected
        self.problem: str | None = None  # why the last commit failed
        self.yard = self._restored()
        self.batch = Batch()  # what the handlers of this turn add to the core's changes
        self.on_commit: Callable[[Batch, Effects, float], None] = lambda batch, effects, seconds: None
        self._filler = Filler(store)
        self._is_store_quick = False  # going by the last commit
        self._may_poll = len(os.sched_getaffinity(0)) > 1  # on one core it would hold up whoever it waits for
        self._inbox = Inbox()
        self._woken = asyncio.Event()
        self._alarm: tuple[float, asyncio.TimerHandle] | None = None
        self._turn = asyncio.Lock()
        self._writer = ThreadPoolExecutor(1, "commit")
        self._readers = ThreadPoolExecutor(4, "query")

    def _restored(self) -> Yard:
        with self.store.reading() as db:
            return stepping.restore(loading.snapshot(db), self.clock.now())

    def post(self, handler: Callable[[], None]) -> None:
        self._inbox.add((handler, None))
        self._woken.set()

    def post_from_worker(self, handler: Callable[[], None], weigh: Callable[[], int] = lambda: 1) -> None:
        """These keep their order, but others may pass them. `weigh` says about how many attempts it concerns."""
        self._inbox.add_from_worker(handler, weigh)
        self._woken.set()

    def post_idly(self, handler: Callable[[], None]) -> None:
        """It shares the next turn, whenever that is, and so holds up nothing with a commit of its own."""
        self._inbox.add((handler, None))

    async def apply(self, handler: Callable[[], T]) -> T:
        """Run `handler` in the next turn, and return once that is on disk.

        It may refuse only before it changes anything. While it runs, all that is not in the core's memory or in
        `batch` can be read from the store.
        """
        return await self.ask(handler)

    def ask(self, handler: Callable[[], T]) -> asyncio.Future[T]:
        """`apply`, for a caller that is no coroutine."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._inbox.add((handler, answer))
        self._woken.set()
        return answer

    def is_unfinished(self, job_id: int) -> bool:
        if (job := self.yard.jobs.get(job_id)) is None:
            self.confirm_leading()
        return job is not None and not job.finished

    def confirm_leading(self) -> None:
        """Before it says from memory that a job is over. The job may have begun under a later leader."""
        try:
            with self.store.reading():
                pass
        except DatabaseLost as error:
            raise cannot_save(error) from None

    async def query(self, read: Callable[[Connection], T]) -> T:
        def run() -> T:
            with self.store.reading() as db:
                return read(db)

        return await self.in_thread(run)

    async def in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._readers, work)
        except DatabaseLost as error:
            raise cannot_save(error) from None

    async def between_turns(self, write: Callable[[], T]) -> T:
        """For writes that do not concern the core."""
        async with self._turn:
            try:
                return await asyncio.get_running_loop().run_in_executor(self._writer, write)
            except StoreFailure as error:
                raise cannot_save(error) from None

    async def run(self) -> None:
        while True:
            self._set_alarm()
            if self._may_poll and _is_about_a_lone_call(self.batch):
                await self._poll()
            await self._woken.wait()
            async with self._turn:
                await self._take_turn()

    async def _poll(self) -> None:
        """Its result or its successor is due at once, and a core that has gone to sleep is slow to wake."""
        deadline = time.monotonic() + _POLL_SECONDS
        while not self._woken.is_set() and time.monotonic() < deadline:
            await asyncio.sleep(0)

    def _set_alarm(self) -> None:
        """For the next timer or tick. One that is set already stays, unless it would be late."""
        now, due = self.clock.now(), self.yard.timers.next_at()
        at = now + TICK_SECONDS if due is None else min(max(due, now + 0.001), now + TICK_SECONDS)
        if self._alarm and self._alarm[0] <= at:
            return
        if self._alarm:
            self._alarm[1].cancel()
        self._alarm = at, asyncio.get_running_loop().call_later(at - now, self._ring)

    def _ring(self) -> None:
        self._alarm = None
        self._woken.set()

    async def _take_turn(self) -> None:
        events = self._inbox.take()
        if not self._inbox:
            self._woken.clear()
        self.batch = batch = Batch()
        if self.problem and not events:
            batch.facts["probed_at"] = time.time()  # only a commit can show that the problem is over
        try:
            self.store.check_leading()
            stepping.advance(self.yard, self.clock.now())
            outcomes = [_outcome(handler) for handler, _ in events]
            effects = stepping.step(self.yard)
            batch.changes = effects.changes
            began = time.monotonic()
            if has_news := batch != _NOTHING:
                await self._save(batch, effects)
                self.problem = None
            seconds = time.monotonic() - began
            self._speak(batch, effects)
            if has_news:
                self.on_commit(batch, effects, seconds)
        except Exception as error:
            outcomes = [self._start_again(error)] * len(events)
        for (_, answer), outcome in zip(events, outcomes, strict=True):
            if answer is not None and not answer.done():
                (answer.set_exception if isinstance(outcome, TaskyardError) else answer.set_result)(outcome)
        if self.problem and events:
            await asyncio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)

    async def _save(self, batch: Batch, effects: Effects) -> None:
        """Going to the writer's thread and back takes as long as a small commit on a quick disk, so that one stays."""
        if self._is_store_quick and _is_small(batch, effects):
            self._commit(batch, effects)
        else:
            await asyncio.get_running_loop().run_in_executor(self._writer, self._commit, batch, effects)

    def _commit(self, batch: Batch, effects: Effects) -> None:
        """The core does not change meanwhile."""
        began = time.monotonic()
        saving.commit(self.store, batch, time.time())
        self._is_store_quick = not self.store.is_shared and time.monotonic() - began < _QUICK_COMMIT_SECONDS
        if assignments := [message for _, message in effects.messages if isinstance(message, wire.Assign)]:
            self._filler.fill(self.yard, assignments, batch.values.appended)

    def _speak(self, batch: Batch, effects: Effects) -> None:
        for job_id, results in batch.values.results.items():
            self.news.publish_results(job_id, results)
        for name, message in effects.messages:
            if link := self.links.get(name):
                link.send(message)
        if batch.changes.members or batch.changes.settings is not None:
            self.pools_changed.set()
        for name in effects.hang_ups:
            worker = self.yard.ledger.workers.get(name)
            if not (worker and worker.connected) and (link := self.links.pop(name, None)):
                log.warning("worker %s has fallen silent", name)
                link.close()
        for job in batch.changes.jobs:
            finished = UNFINISHED.isdisjoint(job.counts)
            self.news.publish(job.id, Topic.CHANGED | Topic.FINISHED if finished else Topic.CHANGED)
        ended_with_output = (a.job for a in batch.changes.attempts if a.end and a.end.output_bytes != (0, 0))
        for job_id in {*ended_with_output, *(arrival.job for arrival in batch.output)}:
            self.news.publish(job_id, Topic.OUTPUT)

    def _start_again(self, error: Exception) -> TaskyardError:
        """Nothing of the batch was said, so forget it. Workers attach again, and resend."""
        if isinstance(error, StoreFailure):
            refusal = cannot_save(error)
            if self.problem != str(refusal):
                log.error("%s", refusal)
        else:
            refusal = Unavailable(
                f"the server met an internal error ({type(error).__name__}). Its log has the details."
            )
            log.error("a batch was dropped", exc_info=error)
        self.problem = str(refusal)
        self._filler, self._is_store_quick = Filler(self.store), False
        self.news.lose_results()
        while self.links:
            self.links.popitem()[1].close()
        with suppress(DatabaseLost):  # then no turn gets past `check_leading` again
            self.yard = self._restored()
        gc.collect()  # on a full disk, discarded cores would pile up at five a second
        return refusal

    async def close(self, running: asyncio.Task[None]) -> None:
        async with self._turn:
            running.cancel()
        self._writer.shutdown()
        self._readers.shutdown(cancel_futures=True)


def _is_small(batch: Batch, effects: Effects) -> bool:
    """It writes a few rows, and syncs no file but the database's."""
    changes = batch.changes
    if batch.new_jobs or batch.output or any(job.discard_values for job in changes.jobs):
        return False
    rows = len(effects.messages) + len(changes.attempts) + len(changes.needs) + len(changes.lanes)
    rows += sum(len(job.runs) for job in changes.jobs) + sum(len(each.items) for each in batch.values.appended)
    return rows <= _FEW_CHANGES


def _is_about_a_lone_call(batch: Batch) -> bool:
    jobs = batch.changes.jobs
    if len(jobs) != 1 or not (batch.values.appended or batch.values.results):
        return False
    return sum(count for state, count in jobs[0].counts.items() if state in UNFINISHED) <= 1


def _outcome(handler: Callable[[], T]) -> T | TaskyardError:
    try:
        return handler()
    except TaskyardError as refusal:
        return refusal


def cannot_save(error: BaseException) -> Unavailable:
    if isinstance(error, DatabaseLost):
        return StandingBy(f"the server has lost its connection to the database: {error}.")
    cause = error.strerror if isinstance(error, OSError) else error
    return Unavailable(
        f"the server cannot save anything: {cause}.\nFree some disk, and try again. `taskyard prune` still works."
    )
