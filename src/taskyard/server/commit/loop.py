"""The commit loop, through which every change passes.

Each turn takes the actions that have gathered, runs them and a step of the scheduler, and commits all changes in one
transaction. Only then does it send messages and answer requests. `recovery.py` deals with a turn that meets a bug.
"""

import asyncio
import gc
import logging
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from taskyard.core.scheduler import Effects, Event, Loader, Scheduler, events
from taskyard.model.blob_names import is_segment
from taskyard.model.errors import TaskyardError, Unavailable
from taskyard.model.messages import wire
from taskyard.model.records import JobRecord
from taskyard.model.states import UNFINISHED
from taskyard.server.commit.blame import Blame
from taskyard.server.commit.clock import TICK_SECONDS, UptimeClock
from taskyard.server.commit.inbox import Action, Inbox, Peer
from taskyard.server.commit.local_calls import LocalCalls
from taskyard.server.commit.notifier import Notifier, Topic
from taskyard.server.commit.payloads import PayloadFiller
from taskyard.server.commit.recovery import Recovery
from taskyard.store import loading, saving
from taskyard.store.database import Connection, Store, StoreFailure
from taskyard.store.failures import diagnose
from taskyard.store.saving import Batch
from taskyard.store.views import queries

T = TypeVar("T")
log = logging.getLogger("taskyard")

_PAUSE_AFTER_FAILURE_SECONDS = 0.2
_QUICK_COMMIT_SECONDS = 0.002
_ACK_WAIT_SECONDS = 0.002  # for the next assignment, so that the worker is woken once for both
_FEW_CHANGES = 8
_POLL_SECONDS = 0.001
_COPYING_SECONDS = 0.05  # after a turn with large values, more are probably being written
_NOTHING = Batch()


class CommitLoop:
    """Joins the scheduler to the store, so that nobody hears of a change before it is on disk."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.scheduler: Scheduler  # replaced after a turn that fails, so do not keep it across an `await`
        self.clock = UptimeClock()
        self.notifier = Notifier()
        self.pools_changed = asyncio.Event()  # set by each commit that changes members or settings
        self.schedules_changed = asyncio.Event()  # set by each commit that changes a schedule
        self.messages_are_due = asyncio.Event()  # set by each commit that stores notifications
        self.links: dict[str, Peer] = {}  # by worker; exactly those that the scheduler takes to be connected
        self.problem: str | None = None  # why the last commit failed
        self.commits = 0  # how many turns have saved changes
        self.batch = Batch()  # what this turn saves: the scheduler's changes, and what the actions add to them
        self.on_commit: Callable[[Batch, Effects, float], None] = lambda batch, effects, seconds: None  # the monitor
        self.local = LocalCalls()  # sessions and links keep it up to date
        self._filler = PayloadFiller(store)
        self._is_store_quick = False  # going by the last commit
        self._is_scheduler_stale = True  # it may hold changes that were never committed
        self._may_poll = len(os.sched_getaffinity(0)) > 1  # on one core, polling would hold up whoever it waits for
        self._no_polling_until = 0.0  # on the monotonic clock
        self._inbox = Inbox()
        self._woken = asyncio.Event()  # set while a turn is due
        self._alarm: tuple[float, asyncio.TimerHandle] | None = None  # when a timer next wakes the loop
        self._turn = asyncio.Lock()  # held during a turn, and during a write between turns
        self._writer = ThreadPoolExecutor(1, "commit")
        self._readers = ThreadPoolExecutor(4, "query")
        self._unsendable: dict[int, Exception] = {}  # jobs whose committed assignments a bug kept from their workers
        self._recovery = Recovery(self)
        try:
            self.rebuild({}, None)
        except Exception as error:
            if not diagnose(error).is_bug:
                raise
            self._recovery.start_without_culprits(error)
            self._woken.set()

    def rebuild(self, failed_jobs: Mapping[int, str], previous: Scheduler | None) -> None:
        """Replace the scheduler by one that is made from the store, with `failed_jobs` failed for those reasons.

        The workers that have a link stay connected if they were in `previous`.
        """
        self._is_scheduler_stale = True
        with self.store.reading() as db:
            self.scheduler = Scheduler(
                loading.snapshot(db),
                self.clock.now(),
                loader=Loader(self._load_family, self._load_record),
                failed_jobs=failed_jobs,
                previous=previous,
                connected=self.links,
            )
        self._is_scheduler_stale = False

    def _load_family(self, jobs: list[int]) -> list[int]:
        """Return those of these jobs that are not pruned, and the jobs that depend on them."""
        with self.store.reading() as db:
            saved = loading.with_dependents(db, [job for job in jobs if not queries.summary(db, job).pruned])
        return saved + [new.id for new in self.batch.new_jobs]  # the store does not know yet what these depend on

    def _load_record(self, job: int) -> JobRecord:
        """Read a finished job from the store, for a retry or a requeue."""
        with self.store.reading() as db:
            return loading.job_record(db, job)

    def post_from_worker(self, link: Peer, handler: Callable[[], None], weigh: Callable[[], int] = lambda: 1) -> None:
        """Queue a handler for a worker's message. These keep their order, but users' requests may pass them.

        `weigh` says about how many attempts the message concerns.
        """
        self._inbox.add_from_worker(Action(handler, hang_up=link.close), weigh)
        self._woken.set()

    def post_without_waking(self, handler: Callable[[], None]) -> None:
        """Queue a handler for the next turn, whenever that is, so that it causes no commit of its own."""
        self._inbox.add(Action(handler))

    async def handle(self, event: Event[T]) -> T:
        """Give the scheduler an event in the next turn, and return its result once that turn is on disk."""
        return await self.ask(lambda: self.scheduler.handle(event))

    async def apply(self, handler: Callable[[], T]) -> T:
        """Run `handler` in the next turn, and return its result once that turn is on disk.

        It may refuse only before it changes anything. While it runs, all that is not in the scheduler's memory or in
        `batch` can be read from the store. If a bug spoils the turn, the handler runs again on a rebuilt scheduler.
        """
        return await self.ask(handler)

    def ask(self, handler: Callable[[], T], link: Peer | None = None) -> asyncio.Future[T]:
        """Queue `handler` as `apply` does, and return a future of its result. A worker's request gives its link."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._inbox.add(Action(handler, answer, link.close if link else None))
        self._woken.set()
        return answer

    def is_unfinished(self, job_id: int) -> bool:
        """Whether the job exists and has not finished."""
        if job_id not in self.scheduler.jobs:
            self.confirm_leading()
        return self.scheduler.jobs.is_unfinished(job_id)

    def confirm_leading(self) -> None:
        """Raise Unavailable unless this server still leads.

        Call it before saying from memory that a job is over, since the job may have begun under a later leader.
        """
        try:
            with self.store.reading():
                pass
        except StoreFailure as error:
            raise _refusal(error, "use its store") from None

    async def query(self, read: Callable[[Connection], T]) -> T:
        """Read from the store on another thread, with a connection of its own."""

        def run() -> T:
            with self.store.reading() as db:
                return read(db)

        return await self.in_thread(run)

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run blocking work on a reader's thread, and turn an error of the store into a refusal."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._readers, work)
        except StoreFailure as error:
            raise _refusal(error, "use its store") from None

    async def between_turns(self, write: Callable[[], T]) -> T:
        """Run a write that does not concern the scheduler, on the writer's thread and while no turn runs."""
        async with self._turn:
            try:
                return await asyncio.get_running_loop().run_in_executor(self._writer, write)
            except StoreFailure as error:
                raise _refusal(error, "save anything") from None

    async def run(self) -> None:
        """Take a turn whenever an action waits or a timer is due, until cancelled."""
        while True:
            self._set_alarm()
            if _names_a_segment(self.batch):  # whoever copies large values needs the CPU
                self._no_polling_until = time.monotonic() + _COPYING_SECONDS
            elif self._may_poll and _is_about_a_lone_call(self.batch) and time.monotonic() > self._no_polling_until:
                await self._poll()
            await self._woken.wait()
            async with self._turn:
                await self._take_turn()

    async def _poll(self) -> None:
        """Wait briefly for the next action without sleeping.

        After a lone call, its result or the next call is due at once, and a CPU that has gone to sleep is slow to wake.
        """
        deadline = time.monotonic() + _POLL_SECONDS
        while not self._woken.is_set() and time.monotonic() < deadline:
            await asyncio.sleep(0)

    def _set_alarm(self) -> None:
        """Arrange to wake for the scheduler's next timer or the clock's next tick, unless an earlier alarm is set."""
        now, due = self.clock.now(), self.scheduler.next_timer_at()
        at = now + TICK_SECONDS if due is None else min(max(due, now + 0.001), now + TICK_SECONDS)
        if self._alarm and self._alarm[0] <= at:
            return
        if self._alarm:
            self._alarm[1].cancel()
        self._alarm = at, asyncio.get_running_loop().call_later(at - now, self._on_alarm)

    def _on_alarm(self) -> None:
        """Wake the loop for a timer or a tick."""
        self._alarm = None
        self._woken.set()

    async def _take_turn(self) -> None:
        """Take one turn with the actions that wait, recovering if it raises, and answer whoever waits for them."""
        actions = self._inbox.take()
        if not self._inbox:
            self._woken.clear()
        try:
            outcomes = await self.carry_out(actions, Blame())
        except Exception as error:
            outcomes = await self._recover(actions, error)
        for action, outcome in zip(actions, outcomes, strict=True):
            if action.answer is None or action.answer.done():
                continue
            if isinstance(outcome, TaskyardError):
                action.answer.set_exception(outcome)
            else:
                action.answer.set_result(outcome)
        while self._unsendable:
            await self._recover([], next(iter(self._unsendable.values())))
        if self.problem and actions:
            await asyncio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)

    async def carry_out(self, actions: list[Action], blame: Blame) -> list[object]:
        """Decide, commit and announce one turn, and return each action's outcome. It raises only before the commit."""
        outcomes, effects = self.decide(actions, blame)
        batch, began = self.batch, time.monotonic()
        if self.problem and not actions:
            batch.facts["probed_at"] = time.time()  # only a commit can show that the problem is over
        unfilled: dict[int, Exception] = {}
        has_changes = batch != _NOTHING
        if has_changes:
            unfilled = await self._save(batch, effects)
            self.problem = None
            self.commits += 1
        seconds = time.monotonic() - began
        self._send(effects, unfilled)
        try:
            self._announce(batch, effects)
            if has_changes:
                self.on_commit(batch, effects, seconds)
        except Exception:
            log.exception("an internal error followed a commit, which stands")
            self.notifier.lose_results()
        return outcomes

    def decide(self, actions: list[Action], blame: Blame) -> tuple[list[object], Effects]:
        """Run the actions and a step of the scheduler, leaving out what is to blame for a bug. Nothing is saved."""
        self.batch = Batch()
        self.store.check_leading()
        if self._is_scheduler_stale:
            self.rebuild({}, None)
        self.scheduler.advance(self.clock.now())
        if self.scheduler.calendar.needs_wall_clock():
            self.scheduler.handle(events.WallClock(time.time()))
        outcomes = [blame.actions.get(action) or _outcome(action) for action in actions]
        for job_id, error in blame.jobs.items():
            self.scheduler.handle(events.FailJob(job_id, error))
        effects = self.scheduler.step()
        self.batch.changes = effects.changes
        return outcomes, effects

    async def _save(self, batch: Batch, effects: Effects) -> dict[int, Exception]:
        """Run `_commit`, on the writer's thread unless the commit is small and the disk is quick.

        Going to that thread and back takes as long as such a commit.
        """
        if self._is_store_quick and _is_small(batch, effects):
            return self._commit(batch, effects)
        return await asyncio.get_running_loop().run_in_executor(self._writer, self._commit, batch, effects)

    def _commit(self, batch: Batch, effects: Effects) -> dict[int, Exception]:
        """Save the batch and fill in its assignments, and return the errors of those that could not be filled in.

        The scheduler does not change meanwhile.
        """
        began = time.monotonic()
        saving.commit(self.store, batch, time.time(), may_skip_sync=self.local.are_all_that_changed(batch, effects))
        self._is_store_quick = not self.store.is_shared and time.monotonic() - began < _QUICK_COMMIT_SECONDS
        self._filler.forget(batch.new_code)
        assignments = [message for _, message in effects.messages if isinstance(message, wire.Assign)]
        return self._filler.fill(self.scheduler, assignments, batch.values.appended) if assignments else {}

    def _send(self, effects: Effects, unfilled: Mapping[int, Exception]) -> None:
        """Send a committed turn's messages to the workers, and note the jobs whose assignments a bug held back."""
        acknowledged = []
        for name, message in effects.messages:
            if (link := self.links.get(name)) is None:
                continue
            if type(message) is wire.Ack:
                acknowledged.append(link)
            try:
                if unfilled and isinstance(message, wire.Assign) and message.id in unfilled:
                    raise unfilled[message.id]
                link.send(message)
            except Exception as error:
                is_bug = diagnose(error).is_bug
                if isinstance(message, wire.Assign) and is_bug:
                    self._unsendable[message.job] = error
                else:  # when it attaches again, the worker learns what it missed
                    log.error("a message for worker %s could not be sent: %s", name, error, exc_info=is_bug)
                    link.close()
        if acknowledged:  # one timer for all, since setting one costs as much as a write
            asyncio.get_running_loop().call_later(_ACK_WAIT_SECONDS, _flush_all, acknowledged)

    def _announce(self, batch: Batch, effects: Effects) -> None:
        """Wake whoever waits for what a turn has committed, and hang up on the workers that have fallen silent."""
        for job_id in {arrival.job for arrival in batch.output}:  # a client gets a call's output before its result
            self.notifier.send_to_store(job_id)
        for job_id, results in batch.values.results.items():
            self.notifier.publish_results(job_id, results)
        if batch.changes.members or batch.changes.settings is not None:
            self.pools_changed.set()
        if batch.schedules.records:
            self.schedules_changed.set()
        if batch.has_messages:
            self.messages_are_due.set()
        for name in effects.hang_ups:
            if not self.scheduler.workers.is_connected(name) and (link := self.links.pop(name, None)):
                log.warning("worker %s has fallen silent", name)
                link.close()
        for job in batch.changes.jobs:
            finished = UNFINISHED.isdisjoint(job.counts)
            self.notifier.publish(job.id, Topic.CHANGED | Topic.FINISHED if finished else Topic.CHANGED)
        ended_with_output = (a.job for a in batch.changes.attempts if a.end and a.end.output_bytes != (0, 0))
        for job_id in {*ended_with_output, *(arrival.job for arrival in batch.output)}:
            self.notifier.publish(job_id, Topic.OUTPUT)

    async def _recover(self, actions: list[Action], error: Exception) -> list[object]:
        """Return the outcomes of a turn that has raised, by taking it again or else by refusing all of it."""
        known, self._unsendable = self._unsendable, {}
        outcomes = await self._recovery.retake_turn(actions, error, known)
        if isinstance(outcomes, Exception):
            return [self._abandon_turn(outcomes)] * len(actions)
        return outcomes

    def _abandon_turn(self, error: Exception) -> TaskyardError:
        """Give up a turn that could not be committed, and return the refusal for its requests.

        Nobody has heard anything of it. All links are closed, so the workers attach again and resend.
        """
        diagnosis = diagnose(error)
        refusal = diagnosis.refusal()
        if self.problem != str(refusal):
            log.error("%s", refusal, exc_info=error if diagnosis.is_bug else None)
        self.problem = str(refusal)
        self._filler = PayloadFiller(self.store)
        self._is_store_quick = False
        self.notifier.lose_results()
        while self.links:
            self.links.popitem()[1].close()
        with suppress(*StoreFailure):  # then the next turn tries again
            self.rebuild({}, None)
        gc.collect()  # on a full disk, discarded schedulers would pile up at five a second
        return refusal

    async def close(self, running: asyncio.Task[None]) -> None:
        """Cancel the task that runs the loop once its turn is over, and stop the threads."""
        async with self._turn:
            running.cancel()
        self._writer.shutdown()
        self._readers.shutdown(cancel_futures=True)


def _flush_all(links: list[Peer]) -> None:
    """Send the acknowledgements that no other message has taken along."""
    for link in links:
        link.flush()


def _is_small(batch: Batch, effects: Effects) -> bool:
    """Whether a commit writes only a few rows, and syncs no file but the database's."""
    changes = batch.changes
    if batch.new_jobs or batch.output or any(job.discard_values for job in changes.jobs):
        return False
    rows = len(effects.messages) + len(changes.attempts) + len(changes.depends_on) + len(changes.allocations)
    rows += sum(len(job.runs) for job in changes.jobs) + sum(len(each.items) for each in batch.values.appended)
    if changes.graph:
        rows += len(changes.graph.values) // 2
    return rows <= _FEW_CHANGES


def _names_a_segment(batch: Batch) -> bool:
    """Whether a turn added calls or results with values that are stored apart."""
    blobs = [each.blobs for each in batch.values.appended] + [each.blobs for each in batch.changes.outcomes]
    return any(is_segment(name) for names in blobs for name in names)


def _is_about_a_lone_call(batch: Batch) -> bool:
    """Whether a turn concerned only one job of calls, of which at most one call is unfinished."""
    jobs = batch.changes.jobs
    if len(jobs) != 1 or not (batch.values.appended or batch.values.results):
        return False
    return sum(count for state, count in jobs[0].counts.items() if state in UNFINISHED) <= 1


def _refusal(error: Exception, action: str) -> Unavailable:
    """Word an error of the store for a client. If it is a bug, log its traceback."""
    if (diagnosis := diagnose(error)).is_bug:
        log.error("the store met an internal error", exc_info=error)
    return diagnosis.refusal(action)


def _outcome(action: Action) -> object:
    """Run an action, and return its result or its refusal."""
    try:
        return action.handler()
    except TaskyardError as refusal:
        return refusal


def cannot_save(error: BaseException) -> Unavailable:
    """Return the refusal that tells a client why the server could not write to its disk."""
    return diagnose(error).refusal()
