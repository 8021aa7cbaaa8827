"""The core's one entry point: `Scheduler` takes events, steps, and answers read-only queries.

The server, the simulator and the benchmarks import nothing else of the core, so the types that they need are exported
from here.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from math import inf
from typing import TypeVar

from taskyard.core import events, handlers
from taskyard.core.events import Event
from taskyard.core.forecast import handover, playing
from taskyard.core.lifecycle import internal_errors
from taskyard.core.lifecycle.control import ControlResult, Loader
from taskyard.core.policy.scoring import POLICIES
from taskyard.core.scheduling import stepping
from taskyard.core.state.cluster import ClusterState, Effects
from taskyard.core.state.services import ServiceName
from taskyard.core.views.calendar import CalendarViews
from taskyard.core.views.holdings import Holding, HoldingViews
from taskyard.core.views.job_counts import JobCounts
from taskyard.core.views.jobs import JobInfo, JobViews
from taskyard.core.views.pools import MemberInfo, PoolViews
from taskyard.core.views.reasons import ReasonViews
from taskyard.core.views.services import Route, ServiceViews
from taskyard.core.views.suspects import job_of
from taskyard.core.views.usage import UsageViews
from taskyard.core.views.workers import AttemptInfo, WorkerViews
from taskyard.model.configuration.settings import Settings, Value
from taskyard.model.forecasts import Assumption, Future, Goal
from taskyard.model.records import Snapshot

__all__ = [
    "PLACEMENT_POLICIES",
    "AttemptInfo",
    "ControlResult",
    "Effects",
    "Event",
    "Holding",
    "JobCounts",
    "JobInfo",
    "Loader",
    "MemberInfo",
    "Route",
    "Scheduler",
    "ServiceName",
    "events",
    "job_of",
]

R = TypeVar("R")
PLACEMENT_POLICIES = tuple(POLICIES)


class Scheduler:
    """Decides where and when tasks run, from the events and the time that its driver gives it.

    A driver repeats a turn: `advance` the time, `handle` any number of events, and `step`. It must save the changes
    that `step` returns before it sends the messages. If it cannot, it must make a new scheduler from what is saved.

    Queries change nothing, and may be asked at any time. They are grouped under `jobs`, `workers`, `pools`,
    `calendar`, `usage`, `holdings`, `services` and `reasons`. They return plain values or the API's views, never the
    scheduler's objects.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        now: float,
        *,
        seed: int = 0,
        loader: Loader | None = None,
        saves_statistics: bool = True,
        failed_jobs: Mapping[int, str] | None = None,
        previous: "Scheduler | None" = None,
        connected: Iterable[str] = (),
    ) -> None:
        """Start from the state that the last commit left, with every worker disconnected.

        `loader` reads finished jobs from the store, which only `Retry` and `Requeue` need. A driver without a store
        turns off `saves_statistics`, to spare the work of copying recent use and run times into the changes.

        The rest is for recovering from a bug. The stored jobs in `failed_jobs` fail with the given messages, and the
        workers named in `connected` stay connected if they were in the `previous` scheduler.
        """
        known = previous._cluster.ledger.workers if previous else {}
        kept = [worker for worker in map(known.get, connected) if worker and worker.connected]
        cluster = internal_errors.rebuild(snapshot, now, failed_jobs or {}, kept, seed)
        self._cluster: ClusterState = cluster
        self._loader = loader
        if not saves_statistics:
            cluster.stats.use_saved_at = cluster.stats.learned_saved_at = inf
        self.jobs = JobViews(cluster)
        self.workers = WorkerViews(cluster)
        self.pools = PoolViews(cluster)
        self.calendar = CalendarViews(cluster)
        self.services = ServiceViews(cluster)
        self.usage = UsageViews(cluster)
        self.holdings = HoldingViews(cluster)
        self.reasons = ReasonViews(cluster)

    def advance(self, now: float) -> None:
        """Begin a turn by moving the time forward and running the timers that are due."""
        stepping.advance(self._cluster, now)

    def handle(self, event: Event[R]) -> R:
        """Update the state for one event, and return the event's result. No task is placed until `step`.

        A `TaskyardError` means that the event was refused, and that nothing has changed.
        """
        result: R = handlers.handle(self._cluster, event, self._loader)
        return result

    def step(self) -> Effects:
        """End the turn: place the tasks that can start, and return the changes to save and the messages to send."""
        return stepping.step(self._cluster)

    def run_forward(
        self, wall_now: float, assumption: Assumption, goal: Goal, is_spent: Callable[[int], bool]
    ) -> Future:
        """Play the future with virtual workers. This ruins the scheduler, so `taskyard.forecast` does it to a copy."""
        return playing.run_forward(self._cluster, self._handover, wall_now, assumption, goal, is_spent)

    def prepare_to_run_forward(self) -> None:
        """Do the part of `run_forward` that all runs share, before a copy is made for each. It ruins the scheduler."""
        _ = self._handover

    @cached_property
    def _handover(self) -> handover.Handover:
        return handover.take_over(self._cluster)

    def next_timer_at(self) -> float | None:
        """Return the time at which a turn is needed even if no event comes, or None if no timer is set."""
        return self._cluster.timers.next_at()

    def has_periodic_timers(self) -> bool:
        """Whether a reservation or a backlog is being reviewed every few seconds."""
        return "review" in self._cluster.timers or bool(self._cluster.backlogs.allocations)

    @property
    def now(self) -> float:
        """The time of the latest turn, in seconds on the driver's clock."""
        return self._cluster.now

    @property
    def settings(self) -> Settings:
        """The settings in force, with defaults for those that were not chosen."""
        return self._cluster.settings

    def chosen_settings(self) -> dict[str, Value]:
        """Return the settings that someone has set, by their keys."""
        return dict(self._cluster.chosen_settings)
