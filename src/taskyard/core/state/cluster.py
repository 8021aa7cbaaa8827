"""The whole state of the scheduler, and the few ways in which handlers change it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from random import Random

from msgspec.structs import replace

from taskyard.core.autoscale.pool_state import Pools
from taskyard.core.policy.filters import wanted_labels
from taskyard.core.policy.fragmentation import GpuRequestMix
from taskyard.core.policy.order import Order
from taskyard.core.policy.placement import Candidates, smallest_like
from taskyard.core.policy.run_times import RunTimes
from taskyard.core.policy.scoring import policy_for, spares_gpus
from taskyard.core.scheduling.backlog_limit import BacklogLimit
from taskyard.core.state.fair_share import Shares
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.ledger import Allocation, Free, Ledger, Nomination, Place, Worker
from taskyard.core.state.timers import Timers
from taskyard.model import wire
from taskyard.model.configuration.settings import Value, in_force
from taskyard.model.records import Changes, Outcome, Snapshot, TaskStatus
from taskyard.model.resources import ResourceRequest
from taskyard.model.spans import Span
from taskyard.model.states import UNFINISHED

_SPARE_CANDIDATES = 64  # indexes kept for shapes that no longer wait, since they tend to come back
_MOST_CURSORS = 1024
_SPARE_NAMES = 256  # of workers that have left
Outlook = dict[
    Worker, tuple[Free, ResourceRequest, float]
]  # while it has this free, time limits make room for the shape by then


@dataclass(slots=True)
class Effects:
    changes: Changes
    messages: list[tuple[str, wire.Order]]  # by worker; to be sent once `changes` is on disk
    hang_ups: list[str]


@dataclass(slots=True)
class Reserver:
    """A lot that has asked to reserve room for its next task."""

    last_assignment: int | None  # the last that is older than its reservation; None if it could not make one
    tried_at: float


class Claim:
    """Which lot has reserved room, and where."""

    def __init__(self, group: TaskGroup, workers: list[Worker], chosen_at: float, passed_by: set[wire.Key]) -> None:
        self.group, self.workers, self.chosen_at = group, workers, chosen_at
        self.passed_by = passed_by  # the attempts that were let into its room
        self.moves = 0  # how often it has gone to other workers
        self.outlook: Outlook = {}  # from its reviews
        self._offering: dict[object, list[Worker]] = {}  # by room and by device
        for worker in workers:
            for key in (worker.capacity, *(gpu.uuid for gpu in worker.offer.gpus)):
                self._offering.setdefault(key, []).append(worker)

    def touches(self, where: Allocation | Place) -> list[Worker]:
        """Those of its workers that would lose anything to a task there."""
        if not where.gpus:
            return self._offering.get(where.capacity, [])
        keys = (where.capacity, *(uuid for uuid, _ in where.gpus))
        return list(dict.fromkeys(worker for key in keys for worker in self._offering.get(key, ())))


@lru_cache(maxsize=4096)
def _anyones(request: ResourceRequest) -> ResourceRequest:
    """Users with no worker of their own can run in the same places, and so share an index."""
    return replace(request, user="")


class ClusterState:
    def __init__(self, now: float, snapshot: Snapshot, seed: int) -> None:
        settings, counters = snapshot.settings, snapshot.counters
        self.random = Random(seed)
        self.now = now  # seconds on a clock that never jumps, and stands still while the server does
        self.chosen_settings = settings
        self.settings = in_force(settings)
        self.last_job, self.last_assignment, self.last_member = counters.job, counters.assignment, counters.member
        self.saved_counters = counters
        self.jobs: dict[int, Job] = {}  # the open ones
        self.ledger = Ledger(Shares(now, self.settings.share_half_life, snapshot.recent_use))
        self.order = Order(self.ledger, self.settings, RunTimes(snapshot.learned_stats.run_times))
        self.gpu_requests = GpuRequestMix(snapshot.learned_stats.gpu_requests)
        self.has_learnt = False  # something that is not saved yet
        self.waiting_since: OrderedDict[int, float] = OrderedDict()  # of the jobs that are not overdue, earliest first
        self.timers = Timers()
        self.pools = Pools(snapshot.members)
        self.claim: Claim | None = None
        self.reservers: dict[TaskGroup, Reserver] = {}  # the claim's lot, and the others that were offered the claim
        self.next_contest_at = now  # when one of those may next try to take the claim
        self.making_way: dict[Worker, None] = {}  # where preemptible tasks are stopping for a call, which has no hold
        self.claim_refused = False  # anyone, since the last pass began
        self.roster_seen = self.openings_seen = 0  # by the last pass
        self.pass_due = False  # for a reason other than those two, or a new head
        self.reports = 0
        self.backlog_limit = BacklogLimit()
        self.backlogged: dict[int, Allocation] = {}
        self.hungry: dict[TaskGroup, dict[int, Allocation]] = {}  # lanes that may have room in their backlog
        self.contexts: dict[int, Job] = {}
        self.unattended: set[int] = set()  # contexts that no connected client holds; the server keeps it up to date
        self.idle_since: dict[wire.Key, float] = {}  # of replicas
        self.borrowers: dict[int, Job] = {}  # jobs of calls that a task submitted
        self.lending: set[Allocation] = (
            set()
        )  # lanes with a task that lends its CPUs or is asked to; they take no backlog
        self.guest_cpus: dict[str, int] = {}  # by queue: what its calls have borrowed from tasks of other queues
        self.deadlock_check_due = False
        self.deadlocked_since: dict[TaskGroup, float] = {}  # as of the last check
        self.rerouted: dict[int, Job] = {}  # jobs that avoid some worker, or may have to
        self.executor_jobs: dict[str, dict[int, Job]] = {}
        self.use_saved_at = self.learned_stats_saved_at = now
        self._turns: dict[object, dict[str, int]] = {}  # the cursors of round-robin, the latest asked for last
        self._candidates: OrderedDict[ResourceRequest, Candidates] = OrderedDict()
        self._ranks_by_backlog = False  # whether any of those does

        # Gathered during one step.
        self.effects = Effects(Changes(), [], [])
        self.changed_jobs: dict[int, Job] = {}
        self.unsettled_jobs: dict[int, Job] = {}  # whose change has yet to reach their lots and their dependents
        self.changed_allocations: dict[int, Allocation] = {}
        self.early_recalls: list[tuple[str, wire.Order]] = []  # of this step's assignments, which must be sent first
        self.closed_jobs: list[Job] = []  # they leave memory once the last step is saved

    def put(self, job: Job, start: int, stop: int, old: TaskStatus, new: TaskStatus) -> None:
        """Every change of a task goes through here."""
        job.tasks.set(start, stop, new)
        job.count(start, stop, old, -1)
        job.count(start, stop, new, +1)
        if (job.config.calls or job.config.replicas) and old.state in UNFINISHED and new.state not in UNFINISHED:
            self.effects.changes.outcomes.append(Outcome(job.id, start, stop, new.state))
        if job.watchers and old.state is not new.state:
            job.watchers.changed.append((start, stop))
        self.changed_jobs[job.id] = self.unsettled_jobs[job.id] = job

    def change(self, job: Job, spans: Iterable[Span], rule: Callable[[TaskStatus], TaskStatus]) -> int:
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

    def touch_config(self, job: Job) -> None:
        job.config_saved = False
        self.touch(job)

    def wants_slot(self, group: TaskGroup) -> bool:
        enough_ready = group.ready.count - group.nominations >= (group.request.nodes or 1)
        return enough_ready and not (group.job.awaits_others or group.job.at_max_running)

    def requeue(self, job: Job) -> None:
        for each in job.siblings.values() if job.siblings else (job,):
            for group in each.groups.values():
                self.order.set_queued(group, self.wants_slot(group))
                if self.reservers and not group.queued:
                    self.reservers.pop(group, None)
            if self.pools.pool_states:
                self.pools.waiting.stale[each.id] = each

    def binds(self, claim: Claim, group: TaskGroup) -> bool:
        return (
            group is not claim.group and not group.request.preemptible and not self.order.outranks(group, claim.group)
        )

    def drop_nomination(self, hold: Nomination) -> None:
        del self.ledger.nominations[hold]
        self.ledger.charge_nomination(hold, -1)
        self.requeue(hold.group.job)

    def ask_for_pass(self) -> None:
        self.pass_due = True

    def ask_for_deadlock_check(self) -> None:
        self.deadlock_check_due = True

    def rerank(self, worker: Worker) -> None:
        """After a change that only shortest-backlog looks at."""
        if self._ranks_by_backlog:
            self.ledger.touch(worker, opening=False)

    def send(self, worker: Worker, message: wire.Order) -> None:
        """A worker that is away learns what it missed when it returns."""
        if isinstance(message, wire.Recall) and (assignment := self.ledger.assignments.get(message.assignment)):
            assignment.was_recalled = True
            if assignment.id > self.saved_counters.assignment:
                self.early_recalls.append((worker.name, message))
                return
        if worker.connected:
            self.effects.messages.append((worker.name, message))

    def candidates(self, request: ResourceRequest) -> Candidates:
        cache = self._candidates
        if request.user not in self.ledger.owners:
            request = _anyones(request)
        if found := cache.get(request):
            cache.move_to_end(request)
            return found
        turns: dict[str, int] = {}
        if policy_for(request, self.settings) == "round-robin":
            eligibility = wanted_labels(request, self.settings), request.on, request.avoid, bool(request.gpu_count)
            turns = self._turns[eligibility] = self._turns.pop(eligibility, turns)
            if len(self._turns) > _MOST_CURSORS:
                del self._turns[next(iter(self._turns))]
        mix = self.gpu_requests.mix if spares_gpus(request, self.settings) else None
        smallest = None if mix else smallest_like(request, self.settings)
        wider = self.candidates(smallest) if smallest else None
        cache[request] = Candidates(request, self.ledger, self.settings, turns, wider, mix)
        self._ranks_by_backlog |= cache[request].policy == "shortest-backlog"
        while len(cache) > 2 * self.order.lines + _SPARE_CANDIDATES:
            cache.popitem(last=False)
        return cache[request]

    def drop_departed(self) -> None:
        """Each worker of a pool has a new name, so the names of those that have left would pile up."""
        ledger = self.ledger
        if len(ledger.roster) <= 2 * len(ledger.workers) + _SPARE_NAMES:
            return
        for log in (ledger.roster, ledger.capacity_changes, ledger.openings):
            log.keep_only(ledger.workers)
        for turns in self._turns.values():
            for name in turns.keys() - ledger.workers.keys():
                del turns[name]
        self._candidates.clear()

    def learn_request(self, request: ResourceRequest, tasks: int) -> None:
        self.has_learnt = True
        if self.gpu_requests.learn(request, tasks, self.settings, len(self.ledger.workers)):
            self._candidates.clear()

    def apply_settings(self, chosen: dict[str, Value]) -> None:
        self.chosen_settings = self.effects.changes.settings = chosen
        self.settings = self.order.settings = in_force(chosen)
        self.ledger.shares.half_life_seconds = self.settings.share_half_life
        self._candidates.clear()
        for worker in self.ledger.workers.values():
            worker.free = None
        self._ranks_by_backlog, self.pass_due = False, True
        self.order.unpark_all()
        self.changed_allocations |= self.backlogged
