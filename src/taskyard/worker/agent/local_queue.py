"""The attempts that are assigned to a worker, and which of them may start.

It does no I/O, so simulations can use it.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import inf

from taskyard.model.addressing.spans import Span, Spans, positions
from taskyard.model.messages.wire import Assign, Ended, Key, Recall, SetTimeLimit
from taskyard.worker.host.accounts import Account

Returned = list[tuple[int, list[Span]]]  # attempts that are handed back: assignment ids, each with positions


@dataclass(slots=True)
class LocalAttempt:
    """An attempt that is assigned to this worker, and is waiting or running."""

    key: Key  # its assignment's id, and its task's position in the job
    assign: Assign  # the assignment that brought it
    rank: int  # its place among the assignment's tasks, from 0
    account: Account | None = None  # to run it as; None for the worker's own
    is_asked_back: bool = False  # it was recalled at a time when it could not be given up
    new_limit: SetTimeLimit | None = None  # replaces the time limit of the assignment

    @property
    def time_limit_seconds(self) -> float | None:
        """The time limit that is now in force."""
        return self.new_limit.seconds if self.new_limit else self.assign.time_limit_seconds

    @property
    def uid(self) -> int | None:
        """The user id to run it as, or None for the worker's own."""
        return self.account.uid if self.account else None


@dataclass(slots=True)
class _Allocation:
    """The equal slots that one group of tasks has on this worker."""

    slots: int = 0  # how many attempts may run at once
    running: int = 0  # how many slots are in use
    backlog: deque[LocalAttempt] = field(default_factory=deque)  # the attempts that wait for a slot, in order


class LocalQueue:
    """A worker's running attempts, and the backlog of each of its allocations.

    A successor is an attempt that was sent to a busy keeper, to start as soon as the attempt before it ends. A job is
    halted from a failure that may count towards --max-fails until the server has acknowledged that failure.
    """

    def __init__(self) -> None:
        self.running: dict[Key, LocalAttempt] = {}  # a batch of calls is listed under its first call
        self._successors: dict[Key, LocalAttempt] = {}  # by the attempt that each follows. They are among the running
        self._allocations: dict[int, _Allocation] = {}  # by id; only those with attempts
        self._halts: dict[Key, int] = {}  # the job that each unacknowledged failure halts
        self.last_assignment = 0  # the highest id seen; the server is told of it, and never goes below it

    def assign(self, assign: Assign, account: Account | None = None) -> None:
        """Add an assignment's attempts to the backlog of their allocation. A repeated assignment is ignored."""
        if assign.id <= self.last_assignment:
            return
        self.last_assignment = assign.id
        allocation = self._allocations.setdefault(assign.allocation, _Allocation())
        allocation.slots = assign.slots
        allocation.backlog += (
            LocalAttempt((assign.id, at), assign, rank, account) for rank, at in enumerate(positions(assign.spans))
        )

    def set_time_limit(self, order: SetTimeLimit) -> None:
        """Note an attempt's new limit. The attempt may still be waiting here for its slot or its runner."""
        backlogs = (allocation.backlog for allocation in self._allocations.values())
        waiting = (attempt for backlog in backlogs for attempt in backlog if attempt.key == order.key)
        if attempt := self.running.get(order.key) or next(waiting, None):
            attempt.new_limit = order

    def take_startable(self, allocation_id: int) -> list[LocalAttempt]:
        """Move as many attempts as there are free slots from the backlog to `running`, and return them."""
        taken = []
        while self.waiting_for_a_start(allocation_id):
            allocation = self._allocations[allocation_id]
            attempt = allocation.backlog.popleft()
            self.running[attempt.key] = attempt
            allocation.running += 1
            taken.append(attempt)
        return taken

    def take_successor(self, key: Key) -> LocalAttempt | None:
        """Take the next waiting attempt as the successor of this running one, and count it as running.

        Return None if too few would be left for the allocation's other slots, or if its recipe or account differs.
        """
        before = self.running[key]
        allocation = self._allocations[before.assign.allocation]
        if len(allocation.backlog) < allocation.slots or before.assign.job in self._halts.values():
            return None
        first = allocation.backlog[0]
        if first.account != before.account or first.assign.recipe != before.assign.recipe:
            return None
        attempt = self._successors[key] = allocation.backlog.popleft()
        self.running[attempt.key] = attempt
        return attempt

    @property
    def has_successors(self) -> bool:
        """Whether any running attempt has a successor."""
        return bool(self._successors)

    def successor_of(self, key: Key) -> LocalAttempt | None:
        """Return the attempt that is to follow this one, if there is one."""
        return self._successors.get(key)

    def unwanted_successors(self) -> list[Key]:
        """Return the successors that should not start after all, because they were recalled or their job is halted."""
        halted = self._halts.values()
        return [each.key for each in self._successors.values() if each.is_asked_back or each.assign.job in halted]

    def put_back_successors(self, key: Key) -> list[LocalAttempt]:
        """Undo `take_successor` for all that were to follow this attempt, and return them.

        They are first in their backlog again, apart from those that were recalled.
        """
        backlog, taken = self._allocations[self.running[key].assign.allocation].backlog, []
        while successor := self._successors.pop(key, None):
            taken.append(self.running.pop(key := successor.key))
        backlog.extendleft(attempt for attempt in reversed(taken) if not attempt.is_asked_back)
        return taken

    def halt_if_failed(self, end: Ended) -> bool:
        """Halt the job of a running attempt if this end of it calls for that. Return whether it does."""
        assign = self.running[end.key].assign
        if assign.halts_on_failure and end.has_failed:
            self._halts[end.key] = assign.job
        return end.key in self._halts

    def acknowledge(self, keys: list[Key]) -> list[int]:
        """Lift the halts that these ends have caused. Return the allocations in which attempts may now start."""
        jobs = {self._halts.pop(key) for key in keys if key in self._halts}
        return [head.assign.allocation for head in self.heads() if head.assign.job in jobs] if jobs else []

    def waiting_for_a_start(self, allocation_id: int) -> tuple[LocalAttempt, int, int] | None:
        """Return an allocation's next attempt, its number of free slots and the length of its backlog.

        Return None if it has no free slot or no waiting attempt, or if its job is halted.
        """
        allocation = self._allocations.get(allocation_id)
        if not (allocation and allocation.backlog and allocation.running < allocation.slots):
            return None
        if allocation.backlog[0].assign.job in self._halts.values():
            return None
        return allocation.backlog[0], allocation.slots - allocation.running, len(allocation.backlog)

    def heads(self) -> list[LocalAttempt]:
        """Return the first waiting attempt of each allocation."""
        return [allocation.backlog[0] for allocation in self._allocations.values() if allocation.backlog]

    def backlog_of(self, allocation_id: int) -> Sequence[LocalAttempt]:
        """Return an allocation's waiting attempts, in order."""
        allocation = self._allocations.get(allocation_id)
        return allocation.backlog if allocation else ()

    def take_batch(self, allocation_id: int, most: int) -> list[LocalAttempt]:
        """Take up to `most` consecutive calls to run in one slot. Only the first is listed in `running`."""
        allocation = self._allocations[allocation_id]
        batch = [allocation.backlog.popleft()]
        assignment, position = batch[0].key
        backlog = allocation.backlog
        while len(batch) < most and backlog and backlog[0].key == (assignment, position + len(batch)):
            batch.append(backlog.popleft())
        self.running[batch[0].key] = batch[0]
        allocation.running += 1
        return batch

    def rename(self, key: Key, attempt: LocalAttempt) -> None:
        """Let another call of a batch stand for that batch in `running`, in place of `key`."""
        del self.running[key]
        self.running[attempt.key] = attempt

    def take_backlog(self, allocation_id: int) -> list[LocalAttempt]:
        """Remove and return all of an allocation's waiting attempts, and flag its successors as recalled."""
        if (allocation := self._allocations.get(allocation_id)) is None:
            return []
        taken, allocation.backlog = list(allocation.backlog), deque()
        for attempt in self._successors.values():
            attempt.is_asked_back |= attempt.assign.allocation == allocation_id
        self._tidy(allocation_id)
        return taken

    def attempts(self) -> Iterator[LocalAttempt]:
        """Yield the running attempts, and then the waiting ones."""
        return chain(self.running.values(), *(allocation.backlog for allocation in self._allocations.values()))

    def blobs(self) -> set[str]:
        """Return the names of the blobs that the running and waiting attempts need."""
        assigns = {attempt.key[0]: attempt.assign for attempt in self.attempts()}
        return {name for assign in assigns.values() for name in assign.blobs}

    def finish(self, key: Key) -> LocalAttempt:
        """Remove and return an attempt that has ended. Its slot goes to its successor, or else becomes free."""
        attempt = self.running.pop(key)
        if not self._successors.pop(key, None):
            self._allocations[attempt.assign.allocation].running -= 1
            self._tidy(attempt.assign.allocation)
        return attempt

    def stock_seconds(self, allocation_id: int) -> float:
        """Estimate for how long an allocation's backlog will keep its slots busy.

        The result is infinite if more than one attempt waits for each slot.
        """
        if (allocation := self._allocations.get(allocation_id)) is None or not allocation.backlog:
            return 0.0
        rounds = len(allocation.backlog) / allocation.slots
        return inf if rounds > 1 else rounds * (allocation.backlog[-1].assign.estimate_seconds or 0.0)

    def recall(self, recall: Recall) -> tuple[Returned, list[Key]]:
        """Give up the recalled attempts that still wait. Return those, and the keys of the ones that have started."""
        wanted = Spans(recall.spans)
        given_up = []
        for allocation_id, allocation in list(self._allocations.items()):
            named = [attempt.key[0] == recall.assignment and attempt.key[1] in wanted for attempt in allocation.backlog]
            if not recall.stop and allocation.backlog and _starts_its_own_runner(allocation.backlog[0].assign):
                starting = min(max(allocation.slots - allocation.running, 0), len(named))
                named[:starting] = [False] * starting
            if any(named):
                given_up += [attempt for attempt, gone in zip(allocation.backlog, named, strict=True) if gone]
                allocation.backlog = deque(
                    attempt for attempt, gone in zip(allocation.backlog, named, strict=True) if not gone
                )
                self._tidy(allocation_id)
        started = [key for key in self.running if key[0] == recall.assignment and key[1] in wanted]
        for key in started:
            self.running[key].is_asked_back = True
        return as_returned(given_up), started

    def give_up_backlog(self) -> Returned:
        """Remove every waiting attempt, and return them in the form in which they are handed back to the server."""
        taken = [attempt for allocation_id in list(self._allocations) for attempt in self.take_backlog(allocation_id)]
        return as_returned(taken)

    def _tidy(self, allocation_id: int) -> None:
        """Forget an allocation that has no attempts left."""
        allocation = self._allocations[allocation_id]
        if not allocation.running and not allocation.backlog:
            del self._allocations[allocation_id]


def _starts_its_own_runner(assign: Assign) -> bool:
    """Return whether these are calls that need no replica.

    Such a call counts as started once it has a slot, as a command does, although its runner may need a moment.
    """
    return assign.kind == "call" and assign.replica is None


def as_returned(attempts: list[LocalAttempt]) -> Returned:
    """Group attempts into spans of positions for each assignment, the form in which a report hands them back."""
    spans: dict[int, Spans] = {}
    for assignment, position in (attempt.key for attempt in attempts):
        spans.setdefault(assignment, Spans()).add(position, position + 1)
    return [(assignment, list(each)) for assignment, each in spans.items()]
