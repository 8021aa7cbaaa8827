"""Jobs of Python calls that need a context. Each call gets a slot that names a replica, which is loaded if need be."""

from msgspec.structs import replace

from taskyard.core.kinds import contexts, replicas
from taskyard.core.kinds.calls import CallKind
from taskyard.core.kinds.replicas import Replica
from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import ancestry, assigning, bookings, preemption
from taskyard.core.scheduling.decision import Decision
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.overlay import LedgerOverlay
from taskyard.core.state.workers import Allocation, Place, Worker
from taskyard.model.command.spec import Ask
from taskyard.model.errors import BadInput, Forbidden
from taskyard.model.job_config import JobConfig
from taskyard.model.messages.wire import Key
from taskyard.model.resources import ResourceRequest


class ContextCallKind(CallKind):
    """A job whose calls run in the replicas of a context."""

    context: contexts.ContextKind  # set as the job enters memory

    @staticmethod
    def server_of(config: JobConfig) -> int | None:
        """Return the id of the context that a job with this configuration uses."""
        return config.calls.context if config.calls else None

    @staticmethod
    def prepare(cluster: ClusterState, config: JobConfig) -> None:
        """Refuse the job unless its context is open and belongs to the same user."""
        context_id = ContextCallKind.server_of(config) or 0
        if (context := cluster.replicas.contexts.get(context_id)) is None:
            raise BadInput(f"job {context_id} is no open context. Submit the context again.")
        if context.user != config.user:
            raise Forbidden(f"context {context.id} belongs to {context.user}. Submit one of your own.")

    def on_open(self) -> None:
        """Register the job with its context. A finished job can outlast that, and is then like any job of calls."""
        cluster, job = self.cluster, self.job
        if (context := cluster.jobs.get(self.rules.context or 0)) is None:
            job.kind = CallKind(cluster, job)
            job.kind.on_open()
            return
        self.context = contexts.kind_of(context)
        self.context.users[job.id] = job
        self.served_by = context.id
        super().on_open()

    def on_close(self) -> None:
        del self.context.users[self.job.id]
        super().on_close()

    def check_update(self, ask: Ask) -> None:
        """Refuse a change of GPUs, since those belong to the context."""
        if ask.gpus or ask.gpu_mem:
            raise contexts.fixed_size_error(self.job)

    def _live(self) -> list[Replica]:
        """Return the live replicas of the job's context."""
        return replicas.live(self.cluster, self.context.job)

    def growth_limit(self) -> tuple[int, int] | None:
        """Return the context's limit, since each call on a new worker needs a new replica."""
        may_grow = self.context.may_grow(self.job, self._live())
        return self.context.growth_limit() if may_grow else (self.context.job.id, 0)

    def _usable(self, request: ResourceRequest) -> tuple[list[Replica], bool]:
        """Return the idle replicas that a call with this request may go to, and whether another may be loaded."""
        live, suitable = self._live(), self.cluster.candidates(request).suitable()
        own = live if self.lineage else live[: self.context.rules.max_replicas]
        idle = [each for each in own if each.is_idle and each.allocation.worker.name in suitable]
        if self.cluster.ledger.calendar.bookings:
            idle = [each for each in idle if not self._is_too_near_a_booking(each)]
        return idle, self.context.may_grow(self.job, live)

    def _is_too_near_a_booking(self, replica: Replica) -> bool:
        """Return whether the job's next call could not end before a booking needs the replica's resources."""
        waiting = (group for group in self.job.groups.values() if group.ready)
        return any(bookings.in_the_way(self.cluster, group, replica.allocation.place) for group in waiting)

    def _cap_on_replica(self) -> str | None:
        """Return the cap that a new replica would break. It counts even if its calls are preemptible, and do not."""
        return queues.cap_in_the_way(self.cluster, self.context.group.request, self.context.job.user)

    def request_on_new_worker(self, request: ResourceRequest) -> ResourceRequest:
        """Return what a call and a new replica need together."""
        held = self.context.group.request
        with_gpus = replace(request, gpus=held.gpus, gpu_mem_bytes=held.gpu_mem_bytes)
        return replace(with_gpus, mem_bytes=request.mem_bytes + held.mem_bytes, replica=held.replica)

    def next_request(self, request: ResourceRequest) -> ResourceRequest | None:
        """Return what the next call waits for, or None if it waits only for a replica to come free."""
        idle, can_grow = self._usable(request)
        if idle:
            return replace(request, on=tuple(sorted({each.allocation.worker.name for each in idle})))
        # A call that could not start anyway is not waiting for a replica, and `why` has to name what is really wrong.
        is_misfit = not self.cluster.candidates(request).suitable() or queues.cap_never_met(self.cluster, request)
        return self.request_on_new_worker(request) if can_grow or is_misfit else None

    def place(self, decision: Decision, group: TaskGroup) -> list[Place]:
        """Start a call beside an idle replica, or else with a new one. Failing both, preempt for it."""
        cluster = self.cluster
        idle, can_grow = self._usable(group.request)
        place = self._beside_idle_replica(decision, group, idle)
        if place is None and can_grow and (free := self._place_for_replica(decision, group)):
            place = Place(free.worker, free.capacity, (), self.context.load(free))
        if place and place.replica:
            cluster.replicas.idle_since.pop(place.replica, None)
            assigning.start(cluster, group, [place])
            return [place]
        request = self.next_request(group.request) if cluster.ledger.preemptible_slots else None
        if request and not (request.replica and self._cap_on_replica()):
            preemption.make_way(cluster, group, decision.cheapest_preemption(group, request))
        return []

    def _cleared(self, decision: Decision) -> set[Worker]:
        """Return the workers that this job must stay off, because earlier work waits for their replicas to go.

        There are none if the job was submitted from within a replica, since that replica may be waiting for it.
        """
        if decision.cleared and any(each.allocation.replica for each in ancestry.ancestors(self.cluster, self.job)):
            return set()
        return decision.cleared

    def _beside_idle_replica(self, decision: Decision, group: TaskGroup, idle: list[Replica]) -> Place | None:
        """Return a place on the best worker that has one of these replicas and can take the call.

        Where earlier work waits for replicas to go, only deployed ones take calls. The context itself may be what
        fills a worker's memory, so an idle worker takes a call whatever the pressure.
        """
        request, settings = group.request, self.cluster.settings
        candidates = self.cluster.candidates(request)
        cleared = self._cleared(decision)
        staying = [each for each in idle if each.is_pinned or each.allocation.worker not in cleared]
        staying.sort(key=lambda each: (each.is_loaded, -each.key[0]))
        holders = {each.allocation.worker: each for each in staying}  # the last, which is loaded and oldest, wins
        worker = candidates.best_of(
            each
            for each in holders
            if candidates.admits(each) or filters.takes_one_while_idle(each, request, settings)
            if decision.allows(group, request, [Place(each, each.capacity, (), holders[each].key)])
        )
        return Place(worker, worker.capacity, (), holders[worker].key) if worker else None

    def _place_for_replica(self, decision: Decision, group: TaskGroup) -> Place | None:
        """Return the best place where a new replica fits together with its first call."""
        cluster, request = self.cluster, self.request_on_new_worker(group.request)
        if self._cap_on_replica():
            return None
        overlay, cleared = LedgerOverlay(cluster.ledger, cluster.settings), self._cleared(decision)

        def accept(worker: Worker) -> bool:
            place = None if worker in cleared else overlay.place(worker, request)
            return place is not None and decision.allows(group, request, [place])

        worker = cluster.candidates(request).best(accept, cluster.random)
        return overlay.place(worker, request) if worker else None

    def on_blocked(self, decision: Decision, group: TaskGroup) -> None:
        """Retire whichever replicas keep the next call from getting one: of its own context, or of others."""
        request = self.next_request(group.request)
        if request is None:
            self._move_a_replica(group)
        elif request.replica and self._cap_on_replica():
            self.on_capped(group, self.context.group.request)
        else:
            self._make_space(decision, group, request)

    def _move_a_replica(self, group: TaskGroup) -> None:
        """Retire one replica if the context may have no more, and all are where the group's calls may not run."""
        cluster, live = self.cluster, self._live()
        suitable = cluster.candidates(group.request).suitable()
        if any(each.allocation.worker.name in suitable and not self._is_too_near_a_booking(each) for each in live):
            return
        for replica in live:
            if replica.is_idle and not replica.is_pinned and replica.allocation.worker.connected:
                replicas.retire(cluster, replica, f"job {self.job.id} needed it on another worker")
                cluster.ask_for_next_pass()
                return

    def request_on(self, group: TaskGroup, worker: Worker) -> ResourceRequest | None:
        """Include a new replica unless the worker has an idle one. A worker that is leaving takes no new replica."""
        live = self._live()
        if _idle_on(worker, live):
            return group.request
        if worker.leaving or not self.context.may_grow(self.job, live):
            return None
        return self.request_on_new_worker(group.request)

    def gpu_request(self, group: TaskGroup) -> ResourceRequest:
        """Return the replica's request, since the GPUs that a call uses are its replica's."""
        return self.context.group.request

    def start_borrowed(self, group: TaskGroup, place: Place) -> Allocation:
        """Start a call on borrowed CPUs, in the worker's idle replica or else in a new one."""
        replica = _idle_on(place.worker, self._live()) or self.context.load(place)
        self.cluster.replicas.idle_since.pop(replica, None)
        return super().start_borrowed(group, Place(place.worker, place.capacity, (), replica))


def _idle_on(worker: Worker, live: list[Replica]) -> Key | None:
    """Return the first of these replicas that is idle on this worker."""
    return next((each.key for each in live if each.is_idle and each.allocation.worker is worker), None)
