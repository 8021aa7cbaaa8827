"""Virtual workers. They keep a real worker's `Holdings`, and alone know how long a task will run."""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf

import msgspec

from taskyard.model import wire
from taskyard.model.states import Cause
from taskyard.worker.agent.local_queue import LocalQueue


class Stint(msgspec.Struct, gc=False):
    """An attempt that has ended."""

    job: int
    position: int
    began: float
    seconds: float
    cpus: int
    gpus: int
    cause: Cause


class Crew:
    def __init__(self, names: Sequence[str]) -> None:
        self.seconds: dict[int, Sequence[float]] = {}  # by job, for each of its tasks
        self.stints: list[Stint] = []
        self.has_news = False  # that cannot wait for the next event
        self._local_queue = {name: LocalQueue() for name in names}
        self._running: dict[wire.Key, Stint] = {}
        self._ends: list[tuple[float, int, str, wire.Key]] = []
        self._serials = count()
        self._reports: dict[str, wire.Report] = {}
        self._gpus: dict[int, int] = {}  # by lane

    def next_end(self) -> float:
        while self._ends and self._ends[0][3] not in self._running:
            heappop(self._ends)
        return self._ends[0][0] if self._ends else inf

    def run_until(self, now: float) -> Iterator[tuple[str, wire.Report]]:
        """What each worker has to say by now. A start is told along with the next event, and gives its age."""
        while self.next_end() <= now:
            _, _, name, key = heappop(self._ends)
            self._end(name, key, now)
        reports, self._reports, self.has_news = self._reports, {}, False
        for name, report in reports.items():
            for start in report.started:
                start.age_seconds = now - start.at
            yield name, report

    def assign(self, name: str, assign: wire.Assign, gpus: int, now: float) -> None:
        self._gpus[assign.allocation] = gpus
        self._local_queue[name].assign(assign)
        self._start(name, assign.allocation, now)

    def recall(self, name: str, recall: wire.Recall, now: float) -> None:
        """A task that is told to stop does so at once."""
        returned, started = self._local_queue[name].recall(recall)
        if returned:
            self._report(name).returned += returned
            self.has_news = True
        for key in started if recall.stop else ():
            stint = self._running[key]
            stint.seconds, stint.cause, self.has_news = now - stint.began, recall.cause, True
            self._end(name, key, now)

    def _report(self, name: str) -> wire.Report:
        return self._reports.get(name) or self._reports.setdefault(name, wire.Report(0))

    def _start(self, name: str, allocation: int, now: float) -> None:
        for held in self._local_queue[name].take_startable(allocation):
            assign, position = held.assign, held.key[1]
            seconds, cause = self.seconds[assign.job][position], Cause.EXITED
            if assign.time_limit_seconds and seconds > assign.time_limit_seconds:
                seconds, cause = assign.time_limit_seconds, Cause.TIME_LIMIT
            self._running[held.key] = Stint(
                assign.job, position, now, seconds, assign.cpus, self._gpus[allocation], cause
            )
            heappush(self._ends, (now + seconds, next(self._serials), name, held.key))
            self._report(name).started.append(wire.Started(held.key, now))

    def _end(self, name: str, key: wire.Key, now: float) -> None:
        stint = self._running.pop(key)
        self.stints.append(stint)
        self._report(name).ended.append(wire.Ended(key, stint.cause, stint.began, now, 0, seconds=stint.seconds))
        self._start(name, self._local_queue[name].finish(key).assign.allocation, now)
