"""The whole state of the scheduler, and the few ways in which the rest of the core changes it."""

import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from random import Random

from sortedcontainers import SortedSet

from taskyard.core.autoscale.pool_state import Pools
from taskyard.core.policy.fragmentation import GpuRequestMix
from taskyard.core.policy.indexes import WorkerIndexes
from taskyard.core.policy.lines import Least
from taskyard.core.policy.order import Order
from taskyard.core.policy.run_history import RunHistory
from taskyard.core.policy.run_times import RunTimes
from taskyard.core.state import components
from taskyard.core.state.call_graph import CallGraph
from taskyard.core.state.fair_share import Shares
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.ledger import Ledger
from taskyard.core.state.services import ServiceState
from taskyard.core.state.timers import Timers
from taskyard.core.state.workers import Allocation, Nomination, Place, Worker
from taskyard.model.addressing.spans import Span, Spans
from taskyard.model.configuration.settings import Value, in_force
from taskyard.model.messages import wire
from taskyard.model.records import Changes, Outcome, Snapshot
from taskyard.model.states import UNFINISHED, Cause, State
from taskyard.model.task_status import TaskStatus


@dataclass(slots=True)
class Effects:
    """What a step asks of the outside world."""

    changes: Changes  # to be saved in one transaction
    messages: list[tuple[str, wire.Order]]  # each with its worker's name; to be sent once `changes` is on disk
    hang_ups: list[str]  # the workers whose connections are to be closed


class ClusterState:
    """Everything that the scheduler knows: the open jobs, the workers, and the state of each mechanism."""

    def __init__(self, now: float, snapshot: Snapshot, seed: int) -> None:
        self.now = now  # seconds on a clock that never jumps, and stands still while the server does
        self.timers = Timers()  # what is to happen later on that clock
        self.random = Random(seed)  # the only source of chance, so that a run can be repeated
        self.chosen_settings = snapshot.settings  # only those that an admin has set
        self.settings = in_force(snapshot.settings)  # those, and the defaults for the rest

        self.saved_counters = snapshot.counters  # the last ids as of the previous step; any higher id is new
        self.last_job = snapshot.counters.job  # the last id given to a job
        self.last_assignment = snapshot.counters.assignment  # the last id given to an assignment
        self.last_member = snapshot.counters.member  # the last number given to a pool's worker

        learned, shares = snapshot.learned_stats, Shares(now, self.settings.share_half_life, snapshot.recent_use)
        self.jobs: dict[int, Job] = {}  # the open jobs, by id
        # The users of those that have waiting tasks. A forecast that looked at each job would copy all their memory.
        self.waiting_jobs: dict[int, str] = {}
        self.rerouted: dict[int, Job] = {}  # those that avoid some worker after a failure, or may have to
        self.begin_times: SortedSet[tuple[float, int]] = SortedSet()  # those that await --begin: Unix time, and id
        self.ledger = Ledger(shares, snapshot.calendar)  # the workers, and what is allocated on them
        self.order = Order(self.ledger, self.settings, RunTimes(learned.run_times))  # the waiting task groups
        # The workers that could take each resource request, and the function that looks them up.
        self.indexes = WorkerIndexes(self.ledger, self.order, self.settings, GpuRequestMix(learned.gpu_requests))
        self.candidates = self.indexes.candidates
        self.run_history = RunHistory(learned.run_history)  # how long finished jobs ran, for forecasts

        # Each of these belongs to one mechanism, and is explained by its class.
        self.cycle = components.CycleState()
        self.reservations = components.ReservationState(next_contest_at=now)
        self.backlogs = components.BacklogState()
        self.loans = components.LoanState()
        self.calls = components.CallState()
        self.graph = CallGraph()
        self.replicas = components.ReplicaState()
        self.idle_gpus = components.IdleGpuState()
        self.services = ServiceState()
        self.pools = Pools(snapshot.members)
        self.stats = components.StatsSaving(use_saved_at=now, learned_saved_at=now)

        # These are gathered during one step.
        self.effects = Effects(Changes(), [], [])  # what the step will return
        self.changed_jobs: dict[int, Job] = {}  # to be saved
        self.unsettled_jobs: dict[int, Job] = {}  # whose change has yet to reach their groups and their dependents
        self.changed_allocations: dict[int, Allocation] = {}  # to be saved, and to have their backlogs adjusted
        self.early_recalls: list[tuple[str, wire.Order]] = []  # of this step's assignments, which must be sent first
        self.closed_jobs: list[Job] = []  # they leave memory once the step is saved

    def put(self, job: Job, start: int, stop: int, old: TaskStatus, new: TaskStatus) -> None:
        """Change the status of a run of tasks from `old` to `new`. Every change of a task goes through here."""
        job.tasks.set(start, stop, new)
        job.count(start, stop, old, -1)
        job.count(start, stop, new, +1)
        if job.kind.reports_outcomes and old.state in UNFINISHED and new.state not in UNFINISHED:
            self.effects.changes.outcomes.append(Outcome(job.id, start, stop, new.state))
        if job.watchers and old.state is not new.state:
            job.watchers.changed.append((start, stop))
        self.changed_jobs[job.id] = self.unsettled_jobs[job.id] = job

    def change(self, job: Job, spans: Iterable[Span], rule: Callable[[TaskStatus], TaskStatus]) -> int:
        """Apply `rule` to the status of these tasks, and return how many it changed."""
        changed = 0
        for span in spans:
            for start, stop, old in reversed(job.tasks.runs(*span)):  # from the end, so that merging moves little
                if (new := rule(old)) != old:
                    self.put(job, start, stop, old, new)
                    changed += stop - start
        return changed

    def touch(self, job: Job) -> None:
        """Mark the job as changed, so that this step settles and saves it."""
        self.changed_jobs[job.id] = self.unsettled_jobs[job.id] = job

    def touch_config(self, job: Job) -> None:
        """Mark the job as changed, and have its configuration saved too."""
        job.config_saved = False
        self.touch(job)

    def wants_slot(self, group: TaskGroup) -> bool:
        """Return whether the group has a task that waits for nothing but a worker."""
        job = group.job
        enough_ready = group.ready.count - group.nominations >= job.kind.tasks_at_once
        return enough_ready and not (job.awaits_others or job.at_max_running or job.config.awaits_begin)

    def requeue(self, job: Job) -> None:
        """Put the job's groups into the order or take them out, according to whether each wants a slot."""
        if State.WAITING in job.counts:
            self.waiting_jobs[job.id] = sys.intern(job.user)
        else:
            self.waiting_jobs.pop(job.id, None)
        reservers = self.reservations.reservers
        jobs = job.siblings.values() if job.siblings else (job,)
        for each in jobs:
            for group in each.groups.values():
                self.order.set_queued(group, self.wants_slot(group))
                if reservers and not group.queued:
                    reservers.pop(group, None)
            if self.pools.pool_states:
                self.pools.waiting.stale[each.id] = each

    def binds(self, claim: components.Claim, group: TaskGroup, least: Least | None = None) -> bool:
        """Return whether the group has to respect this reservation. `least` is as in `Order.outranks`.

        A gang may be waiting on one worker for a task whose nested calls need another, so those may pass it.
        """
        is_holder = group is claim.group and least is None
        if is_holder or group.request.preemptible or self.order.outranks(group, claim.group, least):
            return False
        lineage = group.job.kind.lineage if len(claim.workers) > 1 else ()
        ancestors = (self.jobs[job] for job, _ in lineage if job in self.jobs)
        return not (lineage and any(map(claim.touches, self.ledger.allocations_of_all(ancestors))))

    def drop_nomination(self, nomination: Nomination) -> None:
        """Release the resources that were kept for a group during a preemption, and let its tasks queue again."""
        del self.ledger.nominations[nomination]
        self.ledger.charge_nomination(nomination, -1)
        self.requeue(nomination.group.job)

    def drop_nominations_at(self, is_gone: Callable[[Place], bool]) -> None:
        """Drop each nomination that counts on a place which passes this test."""
        for nomination in [each for each in self.ledger.nominations if any(map(is_gone, each.places))]:
            self.drop_nomination(nomination)

    def wake_at(self, timer: Hashable, at: float) -> None:
        """Have a scheduling cycle run at this time, unless this timer is already set."""
        if timer not in self.timers:
            self.timers.set(timer, at, self.ask_for_pass)

    def ask_for_pass(self) -> None:
        """Have this step run a scheduling cycle, even if no resources have come free."""
        self.cycle.is_due = True

    def ask_for_next_pass(self) -> None:
        """Have another step follow this one at once, and run a scheduling cycle."""
        self.timers.set("pass", self.now, self.ask_for_pass)

    def send(self, worker: Worker, message: wire.Order) -> None:
        """Queue a message for a worker. One that is not connected learns what it missed when it returns."""
        if isinstance(message, wire.Recall) and (assignment := self.ledger.assignments.get(message.assignment)):
            assignment.was_recalled = True
            if assignment.id > self.saved_counters.assignment:
                self.early_recalls.append((worker.name, message))
                return
        if worker.connected:
            self.effects.messages.append((worker.name, message))

    def stop_attempt(self, allocation: Allocation, key: wire.Key, cause: Cause, detail: str) -> None:
        """Tell a worker to stop one attempt, and note that it is stopping. No backlog may take its slot."""
        if allocation.backlog and not allocation.stopping:
            self.recall_unstarted(allocation)
        allocation.stopping.add(key)
        self.send(allocation.worker, wire.Recall(key[0], [(key[1], key[1] + 1)], True, cause, detail))

    def recall_unstarted(self, allocation: Allocation) -> None:
        """Ask a worker to give back every attempt of the allocation that is not known to have started."""
        unstarted = {each.id: Spans(each.positions) for each in allocation.assignments.values()}
        for assignment, position in allocation.running:
            unstarted[assignment].remove(position, position + 1)
        for assignment, spans in reversed(unstarted.items()):
            if spans:
                self.send(allocation.worker, wire.Recall(assignment, list(spans)))

    def apply_settings(self, chosen: dict[str, Value]) -> None:
        """Put new settings into force, and drop all that was worked out from the old ones."""
        self.chosen_settings = self.effects.changes.settings = chosen
        self.settings = self.order.settings = in_force(chosen)
        self.ledger.shares.half_life_seconds = self.settings.share_half_life
        self.indexes.reset(self.settings)
        for worker in self.ledger.workers.values():
            worker.free = None
        self.ask_for_pass()
        self.order.unpark_all()
        self.changed_allocations |= self.backlogs.allocations
