"""The attempts that a worker holds, and which of them may start. No I/O, so that tests can drive it with the core."""

from collections import deque
from dataclasses import dataclass, field
from itertools import chain
from math import inf

from taskyard.model.spans import Span, Spans, positions
from taskyard.model.wire import Assign, Key, Recall, SetTimeLimit
from taskyard.worker.host.accounts import Account

Returned = list[tuple[int, list[Span]]]


@dataclass(slots=True)
class LocalAttempt:
    key: Key
    assign: Assign
    rank: int  # among the assignment's tasks
    account: Account | None = None  # None: the worker's own
    is_asked_back: bool = False  # while it could not be given up
    new_limit: SetTimeLimit | None = None  # replaces the time limit of the assignment

    @property
    def time_limit_seconds(self) -> float | None:
        return self.new_limit.seconds if self.new_limit else self.assign.time_limit_seconds

    @property
    def uid(self) -> int | None:
        return self.account.uid if self.account else None


@dataclass(slots=True)
class _Allocation:
    slots: int = 0
    running: int = 0
    backlog: deque[LocalAttempt] = field(default_factory=deque)


class LocalQueue:
    def __init__(self) -> None:
        self.running: dict[Key, LocalAttempt] = {}
        self._successors: dict[Key, LocalAttempt] = {}  # by the attempt that each follows. They are among the running
        self._allocations: dict[int, _Allocation] = {}
        self.last_assignment = 0  # the server is told of it, and never goes below it

    def assign(self, assign: Assign, account: Account | None = None) -> None:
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
        waiting = (
            attempt
            for allocation in self._allocations.values()
            for attempt in allocation.backlog
            if attempt.key == order.key
        )
        if attempt := self.running.get(order.key) or next(waiting, None):
            attempt.new_limit = order

    def take_startable(self, allocation_id: int) -> list[LocalAttempt]:
        """These now count as running."""
        allocation, taken = self._allocations.get(allocation_id), []
        while allocation and allocation.backlog and allocation.running < allocation.slots:
            attempt = allocation.backlog.popleft()
            self.running[attempt.key] = attempt
            allocation.running += 1
            taken.append(attempt)
        return taken

    def take_successor(self, key: Key) -> LocalAttempt | None:
        """The attempt that is to have this one's slot next. Enough must be left for the lane's other slots."""
        before = self.running[key]
        allocation = self._allocations[before.assign.allocation]
        if len(allocation.backlog) < allocation.slots:
            return None
        if (allocation.backlog[0].account, allocation.backlog[0].assign.recipe) != (
            before.account,
            before.assign.recipe,
        ):
            return None
        attempt = self._successors[key] = allocation.backlog.popleft()
        self.running[attempt.key] = attempt
        return attempt

    @property
    def has_successors(self) -> bool:
        return bool(self._successors)

    def successor_of(self, key: Key) -> LocalAttempt | None:
        return self._successors.get(key)

    def put_back_successor(self, key: Key) -> LocalAttempt:
        """It is the next in its backlog again, unless it was asked back meanwhile."""
        attempt = self.running.pop(self._successors.pop(key).key)
        if not attempt.is_asked_back:
            self._allocations[attempt.assign.allocation].backlog.appendleft(attempt)
        return attempt

    def waiting_for_a_start(self, allocation_id: int) -> tuple[LocalAttempt, int, int] | None:
        """If the lane has both: its next attempt, how many slots are free, and how many attempts wait."""
        allocation = self._allocations.get(allocation_id)
        if allocation and allocation.backlog and allocation.running < allocation.slots:
            return allocation.backlog[0], allocation.slots - allocation.running, len(allocation.backlog)
        return None

    def take_batch(self, allocation_id: int, most: int) -> list[LocalAttempt]:
        """Neighbouring calls for one slot. The first stands for them all among the running."""
        allocation = self._allocations[allocation_id]
        batch = [allocation.backlog.popleft()]
        assignment, position = batch[0].key
        while (
            len(batch) < most
            and allocation.backlog
            and allocation.backlog[0].key == (assignment, position + len(batch))
        ):
            batch.append(allocation.backlog.popleft())
        self.running[batch[0].key] = batch[0]
        allocation.running += 1
        return batch

    def rename(self, key: Key, attempt: LocalAttempt) -> None:
        del self.running[key]
        self.running[attempt.key] = attempt

    def take_backlog(self, allocation_id: int) -> list[LocalAttempt]:
        if (allocation := self._allocations.get(allocation_id)) is None:
            return []
        taken, allocation.backlog = list(allocation.backlog), deque()
        for attempt in self._successors.values():
            attempt.is_asked_back |= attempt.assign.allocation == allocation_id
        self._tidy(allocation_id)
        return taken

    def blobs(self) -> set[str]:
        """That the attempts which run or wait here need."""
        everything = chain(self.running.values(), *(allocation.backlog for allocation in self._allocations.values()))
        return {
            name
            for assign in {attempt.key[0]: attempt.assign for attempt in everything}.values()
            for name in assign.blobs
        }

    def finish(self, key: Key) -> LocalAttempt:
        """Its successor, if it has one, has taken its slot."""
        attempt = self.running.pop(key)
        if not self._successors.pop(key, None):
            self._allocations[attempt.assign.allocation].running -= 1
            self._tidy(attempt.assign.allocation)
        return attempt

    def stock_seconds(self, allocation_id: int) -> float:
        """For how long the lane's backlog is expected to keep its slots busy. More than a round counts as for ever."""
        if (allocation := self._allocations.get(allocation_id)) is None or not allocation.backlog:
            return 0.0
        rounds = len(allocation.backlog) / allocation.slots
        return inf if rounds > 1 else rounds * (allocation.backlog[-1].assign.estimate_seconds or 0.0)

    def recall(self, recall: Recall) -> tuple[Returned, list[Key]]:
        """What is given up, and what had already started."""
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
        return as_returned(
            [attempt for allocation_id in list(self._allocations) for attempt in self.take_backlog(allocation_id)]
        )

    def _tidy(self, allocation_id: int) -> None:
        allocation = self._allocations[allocation_id]
        if not allocation.running and not allocation.backlog:
            del self._allocations[allocation_id]


def _starts_its_own_runner(assign: Assign) -> bool:
    """Such a call counts as started once it has a slot, as a command does, while its runner may need a moment."""
    return assign.kind == "call" and assign.replica is None


def as_returned(attempts: list[LocalAttempt]) -> Returned:
    spans: dict[int, Spans] = {}
    for assignment, position in (attempt.key for attempt in attempts):
        spans.setdefault(assignment, Spans()).add(position, position + 1)
    return [(assignment, list(each)) for assignment, each in spans.items()]


Held = LocalAttempt  # until the fault simulation uses the new name
