"""How one job has fared on each worker, and which workers should therefore get no more of it.

A worker that lacks a file or a library fails tasks within milliseconds, so it is always the one with room, and would
use up a whole job. But tasks also fail for reasons of their own. So a worker is barred from a job only while another
worker does better, and only if its run of failures is unlikely to be chance. None of this is saved.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from math import inf

_FAILURES = 3  # of different tasks in a row, before a worker is suspected
_CHANCE = 1e-3
_FIRST_PAUSE_SECONDS = 15.0
_LONGEST_PAUSE_SECONDS = 1800.0
_FAILURES_OF_THE_JOB = 50  # a worker that gets this far without being barred is no worse than the others


@dataclass(slots=True)
class Results:
    """One job's results on one worker."""

    has_succeeded: bool = False
    failures: int = 0  # since its last success
    has_failed_anew: bool = False  # since it was last paused
    pauses: int = 0
    paused_until: float = 0.0


class TrackRecord:
    __slots__ = ("_by_chance", "_successes", "_suspects", "barred", "cannot_launch", "workers")

    def __init__(self) -> None:
        self.workers: dict[str, Results] = {}
        self._suspects: dict[str, Results] = {}
        self._successes = 0
        self._by_chance = 0  # failures that a success followed on the same worker
        self.cannot_launch: set[str] = set()  # where a task of a --nodes job, or a replica, could not be launched
        self.barred: dict[str, float] = {}  # the suspects that get none of the job, and until when

    @property
    def needs_review(self) -> bool:
        return bool(self._suspects or self.barred or self.cannot_launch)

    def has_succeeded_on(self, name: str) -> bool:
        return name in self.workers and self.workers[name].has_succeeded

    def is_suspect(self, name: str) -> bool:
        return name in self._suspects

    def is_doubtful(self, name: str) -> bool:
        """Whether the worker should get no backlog, which it could fail before the server has seen a pattern."""
        if (results := self.workers.get(name)) is None:
            return False
        return (_FAILURES if results.has_succeeded else 1) <= results.failures < _FAILURES_OF_THE_JOB

    def succeeded(self, name: str, count: int) -> None:
        self._successes += count
        if (results := self.workers.get(name)) is None or results.failures or not results.has_succeeded:
            self._by_chance += results.failures if results else 0
            self.workers[name] = Results(has_succeeded=True)
            self._suspects.pop(name, None)

    def failed(self, name: str) -> None:
        results = self.workers.setdefault(name, Results())
        results.failures += 1
        results.has_failed_anew = True
        if results.failures >= _FAILURES:
            self._suspects[name] = results

    def excuse(self, name: str) -> None:
        """Take back one failure, because the same task has now failed on a worker where others succeed."""
        if (results := self.workers.get(name)) and results.failures:
            results.failures -= 1
            self._by_chance += 1
            if results.failures < _FAILURES:
                self._suspects.pop(name, None)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.workers.pop(name, None)
            self._suspects.pop(name, None)
            self.cannot_launch.discard(name)

    def review(self, now: float, is_ready: Callable[[str], bool], running_on: Callable[[], Collection[str]]) -> None:
        """Work out `barred` again.

        A worker stays barred if the job has never succeeded on it and does elsewhere. The case is less clear if it has
        succeeded there before, or if its first tasks are still running elsewhere. Then the worker is only paused.
        """
        self.barred = {}
        if not self._suspects:
            return
        succeeds = any(
            each.has_succeeded and name not in self._suspects and is_ready(name) for name, each in self.workers.items()
        )
        if not (succeeds or any(self._has_no_failure(name) and is_ready(name) for name in running_on())):
            return
        rate = self._by_chance / max(self._by_chance + self._successes, 1)
        for name, results in self._suspects.items():
            if rate**results.failures >= _CHANCE:
                continue
            if results.has_failed_anew and now >= results.paused_until:
                seconds = min(_FIRST_PAUSE_SECONDS * 4 ** min(results.pauses, 10), _LONGEST_PAUSE_SECONDS)
                results.paused_until, results.pauses = now + seconds, results.pauses + 1
            results.has_failed_anew = False
            until = inf if succeeds and not results.has_succeeded else results.paused_until
            if now < until:
                self.barred[name] = until

    def _has_no_failure(self, name: str) -> bool:
        return name not in self.workers or not self.workers[name].failures
