"""How one job has fared on each worker, and which workers should therefore get no more of it.

A worker that lacks a file or a library fails tasks within milliseconds, so it always has free capacity, and would use
up a whole job. But tasks also fail for reasons of their own. So a worker is barred from a job only while another worker
does better, and only if its run of failures is unlikely to be chance. None of this is saved.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf

from taskyard.model.back_off import BackOff

_FAILURES = 3  # of different tasks in a row, before a worker is suspected
_CHANCE = 1e-3  # a run of failures that is less likely than this is put down to the worker
_BACK_OFF = BackOff(first_seconds=15.0, longest_seconds=1800.0, factor=4)
_FAILURES_OF_THE_JOB = 50  # a worker that gets this far without being barred is no worse than the others


@dataclass(slots=True)
class Results:
    """One job's results on one worker."""

    has_succeeded: bool = False  # at least once
    failures: int = 0  # since its last success
    has_failed_anew: bool = False  # since it was last paused
    pauses: int = 0  # how often it has been barred for a while
    paused_until: float = 0.0  # when the latest of those pauses ends


class TrackRecord:
    """One job's results on each worker, and the workers that it is barred from as a result."""

    __slots__ = ("_by_chance", "_successes", "_suspects", "barred", "cannot_launch", "workers")

    def __init__(self) -> None:
        self.workers: dict[str, Results] = {}  # by name
        self._suspects: dict[str, Results] = {}  # those with several failures in a row
        self._successes = 0  # on all workers
        self._by_chance = 0  # failures that a success followed on the same worker
        self.cannot_launch: set[str] = set()  # where a task of a --nodes job, or a replica, could not be launched
        self.barred: dict[str, float] = {}  # the suspects that get none of the job, and until when

    @property
    def needs_review(self) -> bool:
        """Whether any worker is suspected or barred, so that the job's bars must be kept up to date."""
        return bool(self._suspects or self.barred or self.cannot_launch)

    def has_succeeded_on(self, name: str) -> bool:
        return name in self.workers and self.workers[name].has_succeeded

    def is_suspect(self, name: str) -> bool:
        """Whether several tasks in a row have failed on the worker."""
        return name in self._suspects

    def is_doubtful(self, name: str) -> bool:
        """Whether the worker should get no backlog, which it could fail before the server has seen a pattern."""
        if (results := self.workers.get(name)) is None:
            return False
        return (_FAILURES if results.has_succeeded else 1) <= results.failures < _FAILURES_OF_THE_JOB

    def succeeded(self, name: str, count: int) -> None:
        """Record that `count` tasks succeeded on the worker, which clears it of suspicion."""
        self._successes += count
        results = self.workers.get(name)
        if results is None or results.failures or not results.has_succeeded:
            self._by_chance += results.failures if results else 0
            self.workers[name] = Results(has_succeeded=True)
            self._suspects.pop(name, None)

    def failed(self, name: str) -> None:
        """Record that a task failed on the worker."""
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
        """Drop all that is known of these workers."""
        for name in names:
            self.workers.pop(name, None)
            self._suspects.pop(name, None)
            self.cannot_launch.discard(name)

    def review(self, now: float, is_ready: Callable[[str], bool], running_on: Iterable[str]) -> None:
        """Work out again which of the suspected workers are barred, and until when.

        A worker stays barred if the job has never succeeded on it and does elsewhere. The case is less clear if it has
        succeeded there before, or if its first tasks are still running elsewhere. Then the worker is only paused.
        """
        self.barred = {}
        if not self._suspects:
            return
        trusted = (name for name, each in self.workers.items() if each.has_succeeded and name not in self._suspects)
        succeeds = any(map(is_ready, trusted))
        if not (succeeds or any(self._has_no_failure(name) and is_ready(name) for name in running_on)):
            return
        rate = self._by_chance / max(self._by_chance + self._successes, 1)
        for name, results in self._suspects.items():
            if rate**results.failures >= _CHANCE:
                continue
            if results.has_failed_anew and now >= results.paused_until:
                results.paused_until = now + _BACK_OFF.seconds(results.pauses)
                results.pauses += 1
            results.has_failed_anew = False
            until = inf if succeeds and not results.has_succeeded else results.paused_until
            if now < until:
                self.barred[name] = until

    def _has_no_failure(self, name: str) -> bool:
        return name not in self.workers or not self.workers[name].failures
