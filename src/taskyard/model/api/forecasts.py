"""The bodies that say why a job waits, and when it is expected to start."""

from typing import Literal

import msgspec

from taskyard.model.api.base import Request
from taskyard.model.reasons import Reason
from taskyard.model.states import State

ReducedOption = Literal["time", "cpus", "gpus", "mem"]


class Ahead(msgspec.Struct):
    """The waiting jobs of one user that are expected to start before a given job."""

    user: str
    count: int
    jobs: list[int]  # the ids of the first few


class Sooner(msgspec.Struct):
    """A smaller request, or a shorter time limit, with which a job is expected to start much sooner."""

    option: ReducedOption
    value: str  # as that option takes it
    expected_start: float


class Forecast(msgspec.Struct, kw_only=True):
    """When a job's next task is expected to start, and when its last one is expected to end."""

    position: int | None = None  # its place, from 1, in the order in which the waiting jobs are expected to start
    expected_start: float | None = None  # None if there is no basis for it
    start_range: tuple[float, float] | None = None  # meant to hold the real start for 80% of the jobs that wait
    expected_end: float | None = None
    expected_because: str = ""  # what the expected start rests on, or why there is none, in words
    ahead: list[Ahead] = []  # for the ten users who have the most jobs ahead of it
    sooner: list[Sooner] = []  # given only to the job's owner and to admins

    def copy_to(self, other: "Forecast") -> None:
        """Give an explanation or an estimate this forecast."""
        for name in Forecast.__struct_fields__:
            setattr(other, name, getattr(self, name))


class Estimate(Forecast, kw_only=True):
    """The forecast for a job that has not been submitted."""

    needs: str  # what a task asks for, in words
    notices: list[str] = []  # warnings, such as that no worker could ever take it


class WhyQuery(Request):
    """Whether the explanation is to have a forecast, which takes the server more work than the reasons do."""

    forecast: bool = True


class Why(Forecast, kw_only=True):
    """The explanation of why a job waits, with its forecast."""

    id: int
    state: State
    waiting: int  # the number of tasks that wait or are held
    waited: float  # seconds since the submission
    needs: str  # what a task asks for, in words
    reasons: list[Reason]
    can_fit: bool  # false if no known worker could ever take it
