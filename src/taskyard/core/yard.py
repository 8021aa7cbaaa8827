"""The whole state of the scheduler, and the few ways in which handlers change it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from taskyard.core.job import Job, Lot, task_verdict
from taskyard.core.ledger import Lane, Ledger, Worker
from taskyard.core.order import Order
from taskyard.core.placement import Candidates
from taskyard.core.timers import Timers
from taskyard.model import wire
from taskyard.model.records import Changes, Counters, Standing
from taskyard.model.resources import Shape
from taskyard.model.settings import Value, in_force
from taskyard.model.spans import Span

_SPARE_CANDIDATES = 64  # indexes kept for shapes that no longer wait, since they tend to come back


@dataclass(slots=True)
class Effects:
    changes: Changes
    messages: list[tuple[str, wire.Order]]  # by worker; to be sent once `changes` is on disk
    hang_ups: list[str]


@dataclass(slots=True)
class Claim:
    """Which lot has reserved room, and where."""

    lot: Lot
    worker: Worker
    since: float
    chosen_at: float


class Yard:
    def __init__(self, now: float, settings: dict[str, Value], counters: Counters) -> None:
        self.now = now  # seconds on a clock that never jumps, and stands still while the server does
        self.chosen_settings = settings
        self.settings = in_force(settings)
        self.last_job, self.last_assignment = counters.job, counters.assignment
        self.saved_counters = counters
        self.jobs: dict[int, Job] = {}  # the open ones
        self.ledger = Ledger()
        self.order = Order()
        self.timers = Timers()
        self.claim: Claim | None = None
        self.roster_seen = self.room_changes_seen = 0  # by the last pass
        self._candidates: OrderedDict[Shape, Candidates] = OrderedDict()

        # Gathered during one step.
        self.effects = Effects(Changes(), [], [])
        self.changed_jobs: dict[int, Job] = {}
        self.unsettled_jobs: dict[int, Job] = {}  # whose change has yet to reach their lots and their dependents
        self.changed_lanes: dict[int, Lane] = {}
        self.closed_jobs: list[Job] = []  # they leave memory once the last step is saved

    def put(self, job: Job, start: int, stop: int, old: Standing, new: Standing) -> None:
        """Every change of a task goes through here."""
        job.tasks.set(start, stop, new)
        job.count(start, stop, old, -1)
        job.count(start, stop, new, +1)
        if job.watchers and task_verdict(old) is not task_verdict(new):
            job.watchers.changed.append((start, stop))
        self.changed_jobs[job.id] = self.unsettled_jobs[job.id] = job

    def change(self, job: Job, spans: Iterable[Span], rule: Callable[[Standing], Standing]) -> int:
        """Apply `rule` to these tasks, and count those that it changed."""
        changed = 0
        for span in spans:
            for start, stop, old in reversed(job.tasks.runs(*span)):  # from the end, so that merging moves little
                if (new := rule(old)) != old:
                    self.put(job, start, stop, old, new)
                    changed += stop - start
        return changed

    def touch(self, job: Job) -> None:
        self.changed_jobs[job.id] = self.unsettled_jobs[job.id] = job

    def touch_plan(self, job: Job) -> None:
        job.plan_saved = False
        self.touch(job)

    def wants_slot(self, lot: Lot) -> bool:
        return bool(lot.ready) and not (lot.job.awaits_others or lot.job.at_max_running)

    def requeue(self, job: Job) -> None:
        for lot in job.lots.values():
            self.order.set_queued(lot, self.wants_slot(lot))

    def send(self, worker: Worker, message: wire.Order) -> None:
        """A worker that is away learns what it missed when it returns."""
        if worker.connected:
            self.effects.messages.append((worker.name, message))

    def candidates(self, shape: Shape) -> Candidates:
        cache = self._candidates
        if shape in cache:
            cache.move_to_end(shape)
            return cache[shape]
        cache[shape] = Candidates(shape, self.ledger, self.settings)
        while len(cache) > len(self.order) + _SPARE_CANDIDATES:
            cache.popitem(last=False)
        return cache[shape]

    def apply_settings(self, chosen: dict[str, Value]) -> None:
        self.chosen_settings = self.effects.changes.settings = chosen
        self.settings = in_force(chosen)
        self._candidates.clear()
        self.order.unpark_all()
