"""The parts of the cluster's state that each belong to one mechanism. None of them is saved."""

from dataclasses import dataclass, field

from taskyard.core.state.backlog_limit import BacklogLimit
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.workers import Allocation, Free, Place, Worker
from taskyard.model.messages.wire import Key
from taskyard.model.resources import ResourceRequest

# For each worker: while it has exactly this much free, time limits will make space for this request by this time.
Outlook = dict[Worker, tuple[Free, ResourceRequest, float]]


class Claim:
    """The workers that a blocked task group has reserved. The forecast of its start is made anew in each cycle."""

    def __init__(self, group: TaskGroup, workers: list[Worker], chosen_at: float, passed_by: set[Key]) -> None:
        self.group = group  # whose next task the workers are reserved for
        self.workers = workers  # one, or as many as a gang needs
        self.chosen_at = chosen_at  # when the choice of workers was last reviewed
        self.passed_by = passed_by  # the attempts that were backfilled onto those workers
        self.moves = 0  # how often the reservation has moved to other workers
        self.outlook: Outlook = {}  # what earlier reviews worked out
        self._offering: dict[object, list[Worker]] = {}  # its workers, by capacity and by GPU
        for worker in workers:
            for key in (worker.capacity, *(gpu.uuid for gpu in worker.offer.gpus)):
                self._offering.setdefault(key, []).append(worker)

    def touches(self, where: Allocation | Place) -> list[Worker]:
        """Return the reserved workers that would lose any resources to a task in this place."""
        if not where.gpus:
            return self._offering.get(where.capacity, [])
        keys = (where.capacity, *(uuid for uuid, _ in where.gpus))
        return list(dict.fromkeys(worker for key in keys for worker in self._offering.get(key, ())))


@dataclass(slots=True)
class Reserver:
    """What is remembered of a task group that has tried to reserve workers."""

    last_assignment: int | None  # the last one that is older than its reservation; None if it could not make one
    tried_at: float  # when it last tried


@dataclass(slots=True)
class ReservationState:
    """Who has the cluster's one reservation, and who else wants it. See `scheduling.reservation`."""

    next_contest_at: float  # when another group may next try to take the reservation
    claim: Claim | None = None  # the present reservation
    reservers: dict[TaskGroup, Reserver] = field(default_factory=dict)  # its group, and others that were offered it
    by_age: TaskGroup | None = None  # its group, if that got it in a turn for overdue jobs; see `policy.ageing`
    has_refused: bool = False  # whether it has kept any task out since the last cycle began


@dataclass(slots=True)
class CycleState:
    """What one scheduling cycle leaves for the next. See `scheduling.cycle`."""

    roster_seen: int = 0  # the version of `Ledger.roster` that the last cycle saw
    openings_seen: int = 0  # the version of `Ledger.openings` that it saw
    is_due: bool = False  # a cycle is needed, although neither of those logs nor the order may show why
    # The workers where preemptible tasks are stopping for a task that has no nomination, each with its group.
    making_way: dict[Worker, TaskGroup] = field(default_factory=dict)


@dataclass(slots=True)
class BacklogState:
    """Which allocations have more attempts than slots, and which could take more. See `scheduling.backlog`."""

    limit: BacklogLimit = field(default_factory=BacklogLimit)  # how long a backlog may be
    reports: int = 0  # how many reports all workers have sent, which numbers them
    allocations: dict[int, Allocation] = field(default_factory=dict)  # those that have a backlog, by id
    # The allocations of each group whose backlog may be below the limit, by id.
    refillable: dict[TaskGroup, dict[int, Allocation]] = field(default_factory=dict)


@dataclass(slots=True)
class LoanState:
    """Which jobs may borrow CPUs from the tasks that submitted them, and who lends. See `scheduling.loans`."""

    borrowers: dict[int, Job] = field(default_factory=dict)  # the jobs that have a lineage, by id
    # The allocations with a task that lends its CPUs or is asked to. They take no backlog.
    lending: set[Allocation] = field(default_factory=set)
    guest_cpus: dict[str, int] = field(default_factory=dict)  # what each queue has borrowed from other queues' tasks


@dataclass(slots=True)
class CallState:
    """What jobs of Python calls have in common. See `kinds.calls` and `kinds.deadlocks`."""

    executor_jobs: dict[str, dict[int, Job]] = field(default_factory=dict)  # jobs that share a limit, by executor
    deadlock_check_due: bool = False  # the next step is to look for deadlocks
    deadlocked_since: dict[TaskGroup, float] = field(default_factory=dict)  # the groups that the last check found


@dataclass(slots=True)
class ReplicaState:
    """The open contexts and their replicas. See `kinds.contexts`."""

    contexts: dict[int, Job] = field(default_factory=dict)  # the jobs that may load more replicas, by id
    unattended: set[int] = field(default_factory=set)  # the ids of those that no connected client uses
    idle_since: dict[Key, float] = field(default_factory=dict)  # since when each idle replica has had no call


@dataclass(slots=True)
class StatsSaving:
    """When the statistics were last saved. They change too often to be saved in every step."""

    use_saved_at: float  # the recent use on which fair shares rest
    learned_saved_at: float  # the run times and GPU requests that the policies have learnt
    has_learnt: bool = False  # something has been learnt since then


@dataclass(slots=True)
class IdleGpuState:
    """The tasks that have left their GPUs idle for longer than their queues allow."""

    warned_at: dict[str, dict[Key, float]] = field(default_factory=dict)  # when each was warned, by its worker's name
    heard_at: dict[str, float] = field(default_factory=dict)  # when each of those workers last confirmed that
    offenders: set[int] = field(default_factory=set)  # the jobs that have been preempted for it
    is_due: bool = False  # a worker has confirmed some in this step
