"""Queries about workers, and the attempts that they have."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from taskyard.core.explain import wording
from taskyard.core.lifecycle import attempts, membership
from taskyard.core.policy import filters
from taskyard.core.scheduling import bookings
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.workers import Worker
from taskyard.core.views import machines
from taskyard.model import api
from taskyard.model.messages.wire import Key
from taskyard.model.records import WorkerOwnership
from taskyard.model.reporting.history import WorkerKind
from taskyard.model.reporting.reports import MachinePage, MachinesQuery
from taskyard.model.resources import Gpu, Offer, ResourceRequest
from taskyard.model.states import WorkerState
from taskyard.model.text import natural_key
from taskyard.model.timing.calendar import view_of
from taskyard.model.units import amount, exact_size


class WorkerInfo(msgspec.Struct, frozen=True):
    """The main facts about a worker, as they were when it was asked for."""

    offer: Offer
    ownership: WorkerOwnership
    journal_id: str
    state: WorkerState
    is_leaving: bool  # it was told to exit
    quarantine: str  # why it is quarantined, while it is


class AttemptInfo(msgspec.Struct, frozen=True, gc=False):
    """An attempt whose end the scheduler has not heard of."""

    job: int
    number: int  # which attempt of its task it is
    worker: str
    is_detached: bool  # it is a Python call whose result is kept


class WorkerViews:
    """Answers questions about workers, which it knows by their names."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._workers = cluster.ledger.workers

    def __contains__(self, name: str) -> bool:
        """Whether the worker is known, connected or not."""
        return name in self._workers

    def __getitem__(self, name: str) -> WorkerInfo:
        """Return the main facts about a worker. Raise NotFound if there is none of that name."""
        worker = membership.named(self._cluster, name)
        ownership, journal_id = worker.record.ownership, worker.record.journal_id
        return WorkerInfo(worker.offer, ownership, journal_id, worker.state, worker.leaving, worker.quarantine)

    def is_connected(self, name: str) -> bool:
        """Whether the worker is known, and the scheduler takes it to be connected."""
        worker = self._workers.get(name)
        return worker is not None and worker.connected

    def with_token(self, token: str) -> dict[str, WorkerOwnership]:
        """Return the workers that last attached with this token, by name."""
        return {name: w.record.ownership for name, w in self._workers.items() if w.record.ownership.token == token}

    def with_key(self, key: str) -> dict[str, WorkerOwnership]:
        """Return the workers whose own key has this digest, by name."""
        return {name: w.record.ownership for name, w in self._workers.items() if w.record.ownership.key == key}

    def is_idle(self, name: str) -> bool:
        """Whether the worker has no attempt at all."""
        return not self._workers[name].allocations

    def has_tasks(self, name: str) -> bool:
        """Whether the worker has any attempt other than a replica, which could be loaded again elsewhere."""
        return any(not each.job.kind.is_long_running for each in self._workers[name].allocations.values())

    def attempt(self, key: Key, worker: str | None = None) -> AttemptInfo | None:
        """Look an attempt up. The result is None if it has ended, or if it is not on the `worker` that is named."""
        assignment = self._cluster.ledger.assignments.get(key[0])
        if assignment is None:
            return None
        holder, config = assignment.allocation.worker, assignment.allocation.job.config
        if worker not in (None, holder.name) or not attempts.find(self._cluster, holder, key):
            return None
        return AttemptInfo(config.id, assignment.number, holder.name, bool(config.calls and config.calls.detach))

    def gpu_share(self, assignment: int) -> int:
        """Return how much GPU each attempt of an assignment has, in thousandths of a device."""
        return sum(share for _, share in self._cluster.ledger.assignments[assignment].allocation.gpus)

    def has_gpus(self) -> bool:
        """Whether any worker offers a GPU."""
        return any(self._cluster.ledger.gpu_workers.values())

    def any_lacks_files(self) -> bool:
        """Whether any worker, connected or not, runs without its submitters' files, and so with its own Python."""
        return any(worker.offer.python for worker in self._workers.values())

    def connected_offers(self) -> Iterator[Offer]:
        """Yield what each connected worker offers."""
        return (worker.offer for worker in self._workers.values() if worker.connected)

    def could_ever_run(self, name: str, request: ResourceRequest) -> bool:
        """Whether a worker passes the filters that do not change with time, such as those on size and labels."""
        return not filters.refusals(filters.PERMANENT, self._workers[name], request, self._cluster.settings)

    def count_by_state(self) -> Counter[WorkerState]:
        """Count the known workers in each state."""
        return Counter(worker.state for worker in self._workers.values())

    def count_by_pool(self) -> Counter[str]:
        """Count the connected workers of each pool."""
        return Counter(worker.record.ownership.pool for worker in self._workers.values() if worker.connected)

    def changed_since(self, version: int) -> tuple[list[str], int]:
        """List the workers that have come, gone or changed state, and return the version to pass next. Begin with 0."""
        roster = self._cluster.ledger.roster
        return list(roster.since(version)), roster.version

    def views(self, user: str) -> list[api.WorkerView]:
        """Describe every worker as this user sees it, in the order of their names."""
        return [self.view(name, user) for name in sorted(self._workers, key=natural_key)]

    def view(self, name: str, user: str) -> api.WorkerView:
        """Describe one worker for the API, with what keeps it from taking this user's tasks."""
        worker = self._workers[name]
        offer, use, ownership = worker.offer, worker.capacity.use, worker.record.ownership
        outside = filters.gpus_used_outside(worker, self._cluster.settings)
        quarantine = worker.quarantine and f"quarantined, as {worker.quarantine}"
        booked_now = bookings.in_force(self._cluster, worker, user)
        obstacles = machines.obstacles(worker, ResourceRequest(user=user), self._cluster.settings, booked_now)
        unavailable = None if worker.state is WorkerState.READY and not obstacles else "out of service"
        if list(obstacles) == ["private"]:
            unavailable = f"only for {ownership.user}"
        kept = {
            uuid: f"booked for {booking.user or 'maintenance'}"
            for booking, gpus in booked_now
            for uuid in gpus or (gpu.uuid for gpu in offer.gpus)
        }
        problems = *obstacles.values(), quarantine, wording.lost_gpus(worker), offer.problem
        allocations = worker.allocations.values()
        return api.WorkerView(
            name=worker.name,
            user=ownership.user,
            serves_all=ownership.serves_all,
            state=worker.state,
            host=offer.host,
            rack=offer.rack or None,
            pool=ownership.pool or None,
            takes="own" if not ownership.serves_all else "accounts" if ownership.switches else "shared",
            pid=offer.pid,
            cpus=amount(offer.cpus),
            cpus_used=amount(use.cpus),
            mem=offer.mem_bytes,
            mem_used=use.mem_bytes,
            tmp=offer.tmp_bytes or None,
            version=offer.version or None,
            memory_percent=worker.load.memory_percent if worker.load else None,
            gpus=[
                self._gpu_view(worker, gpu, gpu.uuid in outside, kept.get(gpu.uuid, unavailable)) for gpu in offer.gpus
            ],
            resources={resource: amount(count) for resource, count in offer.resources.items()},
            resources_used={resource: amount(use.resources.get(resource, 0)) for resource in offer.resources},
            labels=offer.labels,
            cpu_control=offer.cpu_control,
            memory_control=offer.memory_control,
            running=sum(each.slots for each in allocations if not each.group.request.replica),
            replicas=sum(each.slots for each in allocations if each.group.request.replica),
            backlog=sum(each.backlog for each in allocations),
            problem="; ".join(filter(None, problems)) or None,
            directory=offer.directory or None,
            blocked=next(iter(obstacles), None),
            leaving=worker.connected and membership.is_leaving(self._cluster, worker),
            drain=worker.drain,
            bookings=[view_of(each.booking, bookings.wall_now(self._cluster)) for each in worker.bookings],
            manager=worker.manager,
        )

    def _gpu_view(self, worker: Worker, gpu: Gpu, outside_use: bool, unavailable: str | None) -> api.GpuView:
        """Describe one of a worker's GPUs, and the jobs that hold a share of it."""
        allocations = (each for each in self._cluster.ledger.gpu_allocations.get(gpu.uuid, {}).values() if each.slots)
        shares: Counter[tuple[int, str]] = Counter()
        for each in allocations:
            shares[each.job.id, each.job.user] += dict(each.gpus)[gpu.uuid] * each.slots
        holders = [api.GpuHolder(job, user, amount(share)) for (job, user), share in shares.most_common()]
        return api.GpuView(
            id=gpu.id,
            uuid=gpu.uuid,
            model=gpu.model,
            mem=gpu.mem_bytes or None,
            mem_used=worker.load.gpu_used_bytes.get(gpu.uuid) if worker.load else None,
            percent=worker.load.gpu_percent.get(gpu.uuid) if worker.load else None,
            holders=holders,
            outside_use=outside_use,
            unavailable=unavailable,
            fault=filters.lost_gpus(worker).get(gpu.uuid),
        )

    def machine_page(self, query: MachinesQuery, user: str) -> MachinePage:
        """Describe one page of machines for the overview. Workers that share their capacity count as one machine.

        Only the machines on the page are described, so that it stays cheap with thousands.
        """
        survey = machines.MachineSurvey(self._cluster, user)
        matching = survey.matching(query)
        shown = matching[query.skip : query.skip + query.limit]
        listed = [[self.view(name, user) for name in sorted(each.workers, key=natural_key)] for each in shown]
        return MachinePage(listed, len(matching), len(survey.free_gpus), len(survey.troubled))

    def for_simulation(self) -> list[WorkerKind]:
        """Describe every worker in the form that the simulator reads."""
        return [_for_simulation(worker) for _, worker in sorted(self._workers.items())]


def _for_simulation(worker: Worker) -> WorkerKind:
    """Describe one worker in the form that the simulator reads."""
    offer, ownership = worker.offer, worker.record.ownership
    return WorkerKind(
        name=offer.name,
        cpus=amount(offer.cpus),
        mem=exact_size(offer.mem_bytes),
        tmp=exact_size(offer.tmp_bytes) if offer.tmp_bytes else None,
        gpus=len(offer.gpus),
        gpu_mem=[exact_size(gpu.mem_bytes) for gpu in offer.gpus] or None,
        gpu_ids=[gpu.uuid for gpu in offer.gpus],
        resources={name: amount(count) for name, count in offer.resources.items()},
        labels=offer.labels,
        host=offer.host,
        rack=offer.rack,
        user="" if ownership.serves_all else ownership.user,
        capacity=min(worker.capacity.workers) if len(worker.capacity.workers) > 1 else "",
    )
