"""Virtual workers. They use a real worker's `LocalQueue`, and they alone know how long a task will run."""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf

import msgspec

from taskyard.model.messages import wire
from taskyard.model.states import Cause
from taskyard.worker.agent.local_queue import LocalQueue


class Stint(msgspec.Struct, gc=False):
    """One attempt on a virtual worker: when it began, how long it ran, what it held and why it ended."""

    job: int
    position: int
    began: float
    seconds: float
    cpus: int  # in thousandths
    gpus: int  # likewise
    cause: Cause


class Crew:
    """Plays all the workers of a replay: it takes the scheduler's orders, and makes their reports."""

    def __init__(self, names: Sequence[str]) -> None:
        self.seconds: dict[int, Sequence[float]] = {}  # by job, for each of its tasks
        self.stints: list[Stint] = []  # the attempts that have ended
        self.has_urgent_report = False  # some report cannot wait for the next event
        self._local_queue = {name: LocalQueue() for name in names}  # by worker
        self._running: dict[wire.Key, Stint] = {}
        self._ends: list[tuple[float, int, str, wire.Key]] = []  # a heap of time, serial number, worker and attempt
        self._serials = count()  # so that attempts with the same end stay in the order of their starts
        self._reports: dict[str, wire.Report] = {}  # not yet sent, by worker
        self._gpus: dict[int, int] = {}  # the GPUs of each attempt, in thousandths, by allocation

    def next_end(self) -> float:
        """Return the time at which the next running attempt ends, or infinity if none runs."""
        while self._ends and self._ends[0][3] not in self._running:
            heappop(self._ends)
        return self._ends[0][0] if self._ends else inf

    def run_until(self, now: float) -> Iterator[tuple[str, wire.Report]]:
        """End the attempts that are due by `now`, and yield the report of each worker that has something to say.

        A start is reported only with the next event, so the report says how long ago it happened.
        """
        while self.next_end() <= now:
            _, _, name, key = heappop(self._ends)
            self._end(name, key, now)
        reports, self._reports = self._reports, {}
        self.has_urgent_report = False
        for name, report in reports.items():
            for start in report.started:
                start.age_seconds = now - start.at
            yield name, report

    def assign(self, name: str, assign: wire.Assign, gpus: int, now: float) -> None:
        """Give a worker an assignment, and start as much of it as has slots. `gpus` is each attempt's share."""
        self._gpus[assign.allocation] = gpus
        self._local_queue[name].assign(assign)
        self._start(name, assign.allocation, now)

    def recall(self, name: str, recall: wire.Recall, now: float) -> None:
        """Give back the recalled attempts that have not started. One that is told to stop does so at once."""
        returned, started = self._local_queue[name].recall(recall)
        if returned:
            self._report(name).returned += returned
            self.has_urgent_report = True
        if not recall.stop:
            return
        for key in started:
            stint = self._running[key]
            stint.seconds, stint.cause = now - stint.began, recall.cause
            self.has_urgent_report = True
            self._end(name, key, now)

    def _report(self, name: str) -> wire.Report:
        """Return the report that a worker will send next, so that something can be added to it."""
        return self._reports.get(name) or self._reports.setdefault(name, wire.Report(0))

    def _start(self, name: str, allocation: int, now: float) -> None:
        """Start the attempts of an allocation that have a free slot, and schedule their ends."""
        for attempt in self._local_queue[name].take_startable(allocation):
            assign, position = attempt.assign, attempt.key[1]
            seconds, cause = self.seconds[assign.job][position], Cause.EXITED
            if assign.time_limit_seconds and seconds > assign.time_limit_seconds:
                seconds, cause = assign.time_limit_seconds, Cause.TIME_LIMIT
            self._running[attempt.key] = Stint(
                assign.job, position, now, seconds, assign.cpus, self._gpus[allocation], cause
            )
            heappush(self._ends, (now + seconds, next(self._serials), name, attempt.key))
            self._report(name).started.append(wire.Started(attempt.key, now))

    def _end(self, name: str, key: wire.Key, now: float) -> None:
        """End a running attempt, and start the next one of its allocation's backlog."""
        stint = self._running.pop(key)
        self.stints.append(stint)
        self._report(name).ended.append(wire.Ended(key, stint.cause, stint.began, now, 0, seconds=stint.seconds))
        self._start(name, self._local_queue[name].finish(key).assign.allocation, now)
