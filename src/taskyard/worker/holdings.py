"""The attempts that a worker holds, and which of them may start. No I/O, so that tests can drive it with the core."""

from collections import deque
from dataclasses import dataclass, field
from itertools import chain
from math import inf

from taskyard.model.spans import Span, Spans, positions
from taskyard.model.wire import Assign, Key, Recall, SetTimeLimit
from taskyard.worker.accounts import Account

Returned = list[tuple[int, list[Span]]]


@dataclass(slots=True)
class Held:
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
class _Lane:
    slots: int = 0
    running: int = 0
    backlog: deque[Held] = field(default_factory=deque)


class Holdings:
    def __init__(self) -> None:
        self.running: dict[Key, Held] = {}
        self._successors: dict[Key, Held] = {}  # by the attempt that each follows. They are among the running
        self._lanes: dict[int, _Lane] = {}
        self.last_assignment = 0  # the server is told of it, and never goes below it

    def assign(self, assign: Assign, account: Account | None = None) -> None:
        if assign.id <= self.last_assignment:
            return
        self.last_assignment = assign.id
        lane = self._lanes.setdefault(assign.lane, _Lane())
        lane.slots = assign.slots
        lane.backlog += (
            Held((assign.id, at), assign, rank, account) for rank, at in enumerate(positions(assign.spans))
        )

    def set_time_limit(self, order: SetTimeLimit) -> None:
        """Note an attempt's new limit. The attempt may still be waiting here for its slot or its runner."""
        waiting = (held for lane in self._lanes.values() for held in lane.backlog if held.key == order.key)
        if held := self.running.get(order.key) or next(waiting, None):
            held.new_limit = order

    def take_startable(self, lane_id: int) -> list[Held]:
        """These now count as running."""
        lane, taken = self._lanes.get(lane_id), []
        while lane and lane.backlog and lane.running < lane.slots:
            held = lane.backlog.popleft()
            self.running[held.key] = held
            lane.running += 1
            taken.append(held)
        return taken

    def take_successor(self, key: Key) -> Held | None:
        """The attempt that is to have this one's slot next. Enough must be left for the lane's other slots."""
        before = self.running[key]
        lane = self._lanes[before.assign.lane]
        if len(lane.backlog) < lane.slots:
            return None
        if (lane.backlog[0].account, lane.backlog[0].assign.recipe) != (before.account, before.assign.recipe):
            return None
        held = self._successors[key] = lane.backlog.popleft()
        self.running[held.key] = held
        return held

    @property
    def has_successors(self) -> bool:
        return bool(self._successors)

    def successor_of(self, key: Key) -> Held | None:
        return self._successors.get(key)

    def put_back_successor(self, key: Key) -> Held:
        """It is the next in its backlog again, unless it was asked back meanwhile."""
        held = self.running.pop(self._successors.pop(key).key)
        if not held.is_asked_back:
            self._lanes[held.assign.lane].backlog.appendleft(held)
        return held

    def waiting_for_a_start(self, lane_id: int) -> tuple[Held, int, int] | None:
        """If the lane has both: its next attempt, how many slots are free, and how many attempts wait."""
        lane = self._lanes.get(lane_id)
        if lane and lane.backlog and lane.running < lane.slots:
            return lane.backlog[0], lane.slots - lane.running, len(lane.backlog)
        return None

    def take_batch(self, lane_id: int, most: int) -> list[Held]:
        """Neighbouring calls for one slot. The first stands for them all among the running."""
        lane = self._lanes[lane_id]
        batch = [lane.backlog.popleft()]
        assignment, position = batch[0].key
        while len(batch) < most and lane.backlog and lane.backlog[0].key == (assignment, position + len(batch)):
            batch.append(lane.backlog.popleft())
        self.running[batch[0].key] = batch[0]
        lane.running += 1
        return batch

    def rename(self, key: Key, held: Held) -> None:
        del self.running[key]
        self.running[held.key] = held

    def take_backlog(self, lane_id: int) -> list[Held]:
        if (lane := self._lanes.get(lane_id)) is None:
            return []
        taken, lane.backlog = list(lane.backlog), deque()
        for held in self._successors.values():
            held.is_asked_back |= held.assign.lane == lane_id
        self._tidy(lane_id)
        return taken

    def blobs(self) -> set[str]:
        """That the attempts which run or wait here need."""
        everything = chain(self.running.values(), *(lane.backlog for lane in self._lanes.values()))
        return {name for assign in {held.key[0]: held.assign for held in everything}.values() for name in assign.blobs}

    def finish(self, key: Key) -> Held:
        """Its successor, if it has one, has taken its slot."""
        held = self.running.pop(key)
        if not self._successors.pop(key, None):
            self._lanes[held.assign.lane].running -= 1
            self._tidy(held.assign.lane)
        return held

    def stock_seconds(self, lane_id: int) -> float:
        """For how long the lane's backlog is expected to keep its slots busy. More than a round counts as for ever."""
        if (lane := self._lanes.get(lane_id)) is None or not lane.backlog:
            return 0.0
        rounds = len(lane.backlog) / lane.slots
        return inf if rounds > 1 else rounds * (lane.backlog[-1].assign.estimate_seconds or 0.0)

    def recall(self, recall: Recall) -> tuple[Returned, list[Key]]:
        """What is given up, and what had already started."""
        wanted = Spans(recall.spans)
        given_up = []
        for lane_id, lane in list(self._lanes.items()):
            named = [held.key[0] == recall.assignment and held.key[1] in wanted for held in lane.backlog]
            if not recall.stop and lane.backlog and _starts_its_own_runner(lane.backlog[0].assign):
                starting = min(max(lane.slots - lane.running, 0), len(named))
                named[:starting] = [False] * starting
            if any(named):
                given_up += [held for held, gone in zip(lane.backlog, named, strict=True) if gone]
                lane.backlog = deque(held for held, gone in zip(lane.backlog, named, strict=True) if not gone)
                self._tidy(lane_id)
        started = [key for key in self.running if key[0] == recall.assignment and key[1] in wanted]
        for key in started:
            self.running[key].is_asked_back = True
        return as_returned(given_up), started

    def give_up_backlog(self) -> Returned:
        return as_returned([held for lane_id in list(self._lanes) for held in self.take_backlog(lane_id)])

    def _tidy(self, lane_id: int) -> None:
        lane = self._lanes[lane_id]
        if not lane.running and not lane.backlog:
            del self._lanes[lane_id]


def _starts_its_own_runner(assign: Assign) -> bool:
    """Such a call counts as started once it has a slot, as a command does, while its runner may need a moment."""
    return assign.kind == "call" and assign.replica is None


def as_returned(attempts: list[Held]) -> Returned:
    spans: dict[int, Spans] = {}
    for assignment, position in (held.key for held in attempts):
        spans.setdefault(assignment, Spans()).add(position, position + 1)
    return [(assignment, list(each)) for assignment, each in spans.items()]
