"""Find the jobs or actions that make a turn of the commit loop raise an exception.

The traceback suggests suspects, and an experiment decides: the turn is rehearsed without them, on a scheduler that is
rebuilt from the store. A suspect is a culprit only if the turn cannot succeed with it.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from traceback import walk_tb

from taskyard.core.scheduler import job_of
from taskyard.model.errors import InternalError
from taskyard.server.commit.inbox import Action
from taskyard.store.failures import diagnose
from taskyard.store.output import Arrival
from taskyard.store.saving import NewJob

log = logging.getLogger("taskyard")

Suspect = int | Action  # a job's id, or an action
_Rehearse = Callable[["Blame"], None]
_MOST_STRIKES = 3


@dataclass(slots=True)
class Blame:
    """What a turn must leave out."""

    jobs: dict[int, str] = field(default_factory=dict)  # these fail, with this reason
    actions: dict[Action, InternalError] = field(default_factory=dict)  # these are refused

    @classmethod
    def of(cls, errors: Mapping[Suspect, Exception]) -> "Blame":
        """Blame these suspects, each for its error."""
        return cls(
            {each: str(InternalError.of(error)) for each, error in errors.items() if isinstance(each, int)},
            {each: InternalError.of(error) for each, error in errors.items() if isinstance(each, Action)},
        )


class Detective:
    """Investigates the exceptions of one commit loop, and remembers which jobs were involved in earlier ones."""

    def __init__(self) -> None:
        self._strikes: Counter[int] = Counter()  # by job: how often it was the first suspect

    def investigate(
        self, error: Exception, rehearse: _Rehearse, everyone: Sequence[Suspect], known: Mapping[int, Exception]
    ) -> Blame | None:
        """Return the least that the turn must leave out, beside the jobs that are `known` to trigger a bug.

        That is nothing if the exception does not repeat. The result is None if leaving out `everyone` does not help.
        """
        errors: dict[Suspect, Exception] = dict([*known.items(), *self._repeat_offender(error).items()])
        certain = list(errors)

        def error_without(left_out: list[Suspect]) -> Exception | None:
            """Rehearse the turn without these suspects, and return the bug that it still meets, if any."""
            try:
                rehearse(Blame.of({each: errors[each] for each in left_out}))
            except Exception as raised:
                if not diagnose(raised).is_bug:
                    raise
                return raised
            return None

        while raised := error_without(list(errors)):
            named = [each for each in _suspects(raised) if each not in errors]
            more = named[:1] or [each for each in everyone if each not in errors]
            if not more:
                return None
            errors |= dict.fromkeys(more, raised)
        doubtful = list(errors)[len(certain) :]
        culprits = certain + _needed(lambda left_out: not error_without(left_out), certain, doubtful)
        for job in (each for each in culprits if isinstance(each, int)):
            del self._strikes[job]
            log.error("job %d is failed, since it triggers this internal error", job, exc_info=errors[job])
        return Blame.of({each: errors[each] for each in culprits})

    def _repeat_offender(self, error: Exception) -> dict[int, Exception]:
        """Count the exception against its first suspect, and return that job if it has been one too often.

        A rebuilt scheduler may get past a bug that depends on what the old one had learnt, and meet it again later.
        """
        if isinstance(job := next(iter(_suspects(error)), None), int):
            self._strikes[job] += 1
            if self._strikes[job] >= _MOST_STRIKES:
                return {job: error}
        return {}


def _needed(cures: Callable[[list[Suspect]], bool], certain: list[Suspect], doubtful: list[Suspect]) -> list[Suspect]:
    """Find by bisection which of the `doubtful` must be left out too, given that `certain` alone is not enough."""
    if len(doubtful) <= 1:
        return doubtful
    first, second = doubtful[: len(doubtful) // 2], doubtful[len(doubtful) // 2 :]
    if cures(certain + first):
        return _needed(cures, certain, first)
    of_second = _needed(cures, certain + first, second)
    if cures(certain + of_second):
        return of_second
    return _needed(cures, certain + of_second, first) + of_second


def _suspects(error: Exception) -> list[Suspect]:
    """List what the frames of the traceback were working on, the likeliest cause first.

    A request that raises is refused, so it comes before any job that it names. A worker's action comes after the jobs,
    since the worker would only send it again.
    """
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    values = [value for frame in reversed(frames) for value in frame.f_locals.values()]
    actions = [value for value in values if isinstance(value, Action)]
    jobs = [job for value in values if (job := _job_of(value)) is not None]
    hang_ups = [action for action in actions if action.hang_up]
    return [*(action for action in actions if not action.hang_up), *jobs, *hang_ups]


def _job_of(value: object) -> int | None:
    """Return the id of the job that a local variable belongs to, if it belongs to one."""
    if isinstance(value, NewJob):
        return value.id
    return value.job if isinstance(value, Arrival) else job_of(value)
