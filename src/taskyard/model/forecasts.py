"""What one run of the core into the future is asked, and what it finds. Times are seconds from the run's beginning."""

from enum import IntEnum
from math import inf

import msgspec


class Assumption(IntEnum):
    """How long tasks are taken to run."""

    LIKELY = 0  # as long as is most likely
    EARLY = 1  # rather briefly, which gives the beginning of a range
    LATE = 2  # rather long, which gives its end
    LIMITS = 3  # until their time limits, which the simulator compares with


class Basis(IntEnum):
    """What an expected time rests on."""

    FREE = 0  # nothing had to happen first
    LIMIT = 1  # a task reaches its time limit
    FINISHED_TASKS = 2  # a task runs for as long as the finished ones of its job
    EARLIER_JOBS = 3  # a task runs for as long as its user's latest jobs
    BEGIN = 4  # the time of --begin comes
    TIMER = 5  # something else ends by the clock, such as the delay before a retry
    STOPPING = 6  # a task is being stopped
    UNKNOWN = 7  # a task ends of which nothing is known, so the time means nothing
    BOOKING = 8  # a booking ends


class Outlook(msgspec.Struct, array_like=True, gc=False):
    """What becomes of one job in a run."""

    position: int = 0  # its place in the line, from 1; 0 if no waiting task of it starts
    start: float | None = None  # of its next task; None if there is no basis
    fixed: float = 0.0  # the part of that wait which is set by a --begin or a booking, and not by run times
    basis: Basis = Basis.FREE
    after: int = 0  # the job whose task ended just before that start
    end: float | None = None  # of its last task
    later: list[tuple[int, float]] = []  # the position and start of its tasks in an array, or of a sample of them


class Future(msgspec.Struct):
    """The result of one run."""

    outlooks: dict[int, Outlook] = {}  # by job; only of those that start a task or end
    line: list[int] = []  # the jobs that start a waiting task, in that order
    unreached: list[int] = []  # if the run was cut short: the rest of the line, by rising id
    places: dict[str, list[int]] = {}  # by user: the indexes of their jobs in `line` followed by `unreached`
    reached: float = inf  # if the run was cut short: how far it got with a basis
    unknown: int = 0  # the job of the first task that had to end without any basis, if there was one
    has_pools: bool = False  # workers may be added, which the run knows nothing of


class Goal(msgspec.Struct, frozen=True):
    """How far a run is to go. By default it goes on until nothing more happens."""

    job: int | None = None  # it ends once this job has started a task
    with_end: bool = False  # or rather, once that job has ended
    seconds: float = inf  # it ends at this time


class Prediction(msgspec.Struct):
    """The three runs of one forecast, which all begin at the same state."""

    made_at: float  # in Unix seconds
    likely: Future
    early: Future
    late: Future
