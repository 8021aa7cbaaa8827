"""Workers that join, report, fall silent and leave."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from taskyard.core.kinds import contexts
from taskyard.core.lifecycle import attempts, handbacks, lifetime, quarantine, rerouting, time_limits
from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import backlog
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.ledger import Assignment, Worker
from taskyard.model.configuration import settings
from taskyard.model.configuration.members import Stage, starts_alike
from taskyard.model.errors import NotFound, TaskyardError
from taskyard.model.records import ANYONES, WorkerOwnership, WorkerRecord
from taskyard.model.resources import Load, Offer
from taskyard.model.spans import Span, positions
from taskyard.model.states import WorkerState
from taskyard.model.text import quoted
from taskyard.model.units import format_duration
from taskyard.model.wire import Configure, Hello, Key, Recall, Report, Welcome

_LONGEST_HEARTBEAT_SECONDS = 2.0


def join(cluster: ClusterState, hello: Hello, welcome: Welcome, ownership: WorkerOwnership = ANYONES) -> Worker:
    """Take a worker in, and settle every attempt that it was thought to have."""
    name = hello.offer.name
    record = WorkerRecord(offer=hello.offer, journal_id=hello.journal_id, boot_id=hello.boot_id, ownership=ownership)
    member = cluster.pools.members.get(name)
    if member and member.pool != ownership.pool:
        raise TaskyardError(f"the name {name} is kept for a worker of pool {member.pool}. Choose another --name.")
    if ownership.pool and not member:
        raise TaskyardError(f"pool {ownership.pool} no longer wants the worker {name}. It starts others as it needs.")
    record.draining, record.life = _is_stopping(cluster, name), lifetime.life_of(cluster, hello)
    worker = cluster.ledger.workers.get(name) or _under_earlier_name(cluster, hello, ownership)
    if worker is None:
        worker, rebooted = enrol(cluster, record), False
    else:
        rebooted = worker.offer.host == hello.offer.host and worker.record.boot_id != hello.boot_id
        _check_same_owner(worker, ownership)
        _check_same_worker(worker, hello, rebooted)
        if rebooted and worker.record.journal_id == hello.journal_id:
            _settle_neighbours(cluster, worker)
        _unlist(cluster, worker)
        if worker.name != name:
            cluster.effects.changes.workers[worker.name], worker.name = None, name
        record.draining = worker.record.draining
        worker.record, worker.offer = record, hello.offer
        # What this step had for the earlier link, such as an Ack, would mean something else on the new one.
        cluster.effects.messages = [message for message in cluster.effects.messages if message[0] != name]
    worker.connected, worker.leaving, worker.load, worker.heard_at = True, hello.leaving, hello.load, cluster.now
    worker.has_unread = False
    worker.ends_at = cluster.now + hello.life_left_seconds if record.life else None
    cluster.ledger.add_worker(worker)
    cluster.effects.changes.workers[name] = record
    cluster.send(worker, welcome)
    cluster.send(worker, _configuration(cluster))
    watch_silence(cluster, worker)
    _skip_used_ids(cluster, hello)

    listed = {news.key for news in hello.running} | set(hello.ended)
    if rebooted or not hello.journal_whole:
        cause = "its host was restarted" if rebooted else "its worker has no complete record of it"
        _settle_all(cluster, worker, listed.__contains__, never_started=False, detail=cause)
    else:
        _settle_all(cluster, worker, listed.__contains__, never_started=True, detail="its worker no longer has it")
    for allocation in worker.allocations.values():
        allocation.written_off = False
        allocation.stopping.clear()
        cluster.changed_allocations[allocation.id] = allocation
    worker.strays = set()
    for news in hello.running:
        if assignment := attempts.find(cluster, worker, news.key):
            attempts.started(cluster, assignment, news)
        else:
            worker.strays.add(news.key)
            cluster.send(worker, Recall(news.key[0], [(news.key[1], news.key[1] + 1)], stop=True))
    time_limits.send_all(cluster, worker)
    cluster.ledger.reconsider(worker)
    for key in hello.ended:
        if assignment := attempts.find(cluster, worker, key):
            attempts.awaited(cluster, assignment, key)
    return worker


def _under_earlier_name(cluster: ClusterState, hello: Hello, ownership: WorkerOwnership) -> Worker | None:
    """Find the absent worker whose journal this one has. Its name has changed with that of its host."""
    if hello.store_id is None or ownership.pool:  # the journal is new, and a pool knows its workers by name
        return None
    for worker in cluster.ledger.workers.values():
        record = worker.record
        if record.journal_id == hello.journal_id and record.ownership.user == ownership.user and not worker.connected:
            return worker
    return None


def _skip_used_ids(cluster: ClusterState, hello: Hello) -> None:
    """Never give a worker an assignment id that it has seen, which a store that went back in time would do."""
    if hello.last_assignment > cluster.last_assignment:
        cluster.last_assignment = hello.last_assignment
        cluster.saved_counters = replace(cluster.saved_counters, assignment=hello.last_assignment)  # these are not new


def _is_stopping(cluster: ClusterState, name: str) -> bool:
    return name in cluster.pools.members and cluster.pools.members[name].stage is Stage.STOPPING


def _has_served(cluster: ClusterState, name: str) -> bool:
    """Whether its pool has no further use for it, whatever the demand."""
    if (member := cluster.pools.members.get(name)) is None:
        return False
    is_current = starts_alike(member.settings, cluster.settings.pools.get(member.pool))
    return member.stage is Stage.STOPPING or not (is_current and member.settings.retain)


def enrol(cluster: ClusterState, record: WorkerRecord) -> Worker:
    return Worker(record.offer.name, record, record.offer, cluster.ledger.capacity(record.offer.capacity), cluster.now)


def _check_same_owner(worker: Worker, claim: WorkerOwnership) -> None:
    known = worker.record.ownership
    if known.user != claim.user:
        raise TaskyardError(
            f"the name {worker.name} belongs to a worker of {known.user}.\n"
            f"Choose another --name or, if that worker is gone, have its owner run `taskyard forget {worker.name}`."
        )
    if not claim.serves_all and any(
        allocation.group.job.config.user != claim.user for allocation in worker.allocations.values()
    ):
        raise TaskyardError(f"worker {worker.name} still holds other users' tasks. Start it as it was started before.")


def _check_same_worker(worker: Worker, hello: Hello, rebooted: bool) -> None:
    if worker.record.journal_id == hello.journal_id:
        return
    if worker.connected:
        raise TaskyardError(f"a worker named {worker.name} is already attached. Choose another --name.")
    if worker.allocations and not rebooted:
        raise TaskyardError(
            f"an earlier worker named {worker.name} may still be running tasks on {worker.offer.host}.\n"
            f"Choose another --name or, if that worker is dead, run `taskyard forget {worker.name}`."
        )


def _settle_neighbours(cluster: ClusterState, witness: Worker) -> None:
    """The boot that the witness last ran under is over, and so are the attempts of the workers that shared it.

    Another boot id alone proves nothing, since different machines can have the same host name.
    """
    boot = witness.offer.host, witness.record.boot_id
    neighbours = [
        each
        for each in cluster.ledger.workers.values()
        if each is not witness and (each.offer.host, each.record.boot_id) == boot
    ]
    if any(each.connected for each in neighbours):  # it may be the journal that has moved
        return
    says = witness.record.ownership
    for each in neighbours:
        theirs = each.record.ownership
        if says.serves_all or says.trusted or (theirs.user == says.user and not theirs.serves_all):
            _settle_all(cluster, each, lambda key: False, never_started=False, detail="its host was restarted")


def _settle_all(
    cluster: ClusterState, worker: Worker, kept: Callable[[Key], bool], *, never_started: bool, detail: str
) -> None:
    """Every attempt of the worker that is not `kept` is over."""
    for assignment in _assignments(worker):
        for position in positions(assignment.positions):
            key = assignment.id, position
            if kept(key):
                continue
            if never_started and key not in assignment.allocation.running:
                attempts.returned(cluster, assignment, [(position, position + 1)])
            else:
                attempts.died(cluster, assignment, position, detail)


def _assignments(worker: Worker) -> list[Assignment]:
    return [assignment for allocation in worker.allocations.values() for assignment in allocation.assignments.values()]


def report(cluster: ClusterState, worker: Worker, news: Report) -> None:
    worker.heard_at = cluster.now
    for start in news.started:
        if assignment := attempts.find(cluster, worker, start.key):
            attempts.started(cluster, assignment, start)
            quarantine.launched(cluster, assignment.allocation.group.job, worker)
    for end in news.ended:
        assignment = attempts.find(cluster, worker, end.key)
        if assignment and (end.count == 1 or _has_all(assignment, end.key[1], end.count)):
            attempts.ended(cluster, assignment, end)
        if worker.strays:
            _drop_strays(cluster, worker, end.key[0], [(end.key[1], end.key[1] + end.count)])
    for assignment_id, spans in news.returned:
        if (assignment := cluster.ledger.assignments.get(assignment_id)) and assignment.allocation.worker is worker:
            for position in handbacks.count(cluster, assignment, spans, news):
                attempts.give_up(cluster, assignment, position, handbacks.detail(worker))
            attempts.returned(cluster, assignment, spans)
        if worker.strays:
            _drop_strays(cluster, worker, assignment_id, spans)
    if news.load is not None:
        _measure(cluster, worker, news.load)
    if filters.lost_gpus(worker):
        _clear_lost_gpus(cluster, worker)
    cluster.reports += 1
    worker.report_number, worker.round_trip_seconds = cluster.reports, news.round_trip_seconds
    cluster.backlog_limit.note(worker, backlog.measure(cluster, worker) if worker.state is WorkerState.READY else None)
    cluster.rerank(worker)
    if news.leaving and not worker.leaving:
        worker.leaving = True
        cluster.ledger.reconsider(worker)
    if news.gone:
        _settle_all(cluster, worker, lambda key: False, never_started=True, detail="its worker left")
        disconnect(cluster, worker)
        # A worker that was drained stays drained when it comes back, which a pool's never does.
        if not worker.record.draining or worker.record.ownership.pool:
            _remove(cluster, worker)


def _drop_strays(cluster: ClusterState, worker: Worker, assignment_id: int, spans: list[Span]) -> None:
    """Note that the worker no longer holds these attempts, if they are ones that the ledger does not know."""
    over = {key for key in worker.strays if key[0] == assignment_id and any(a <= key[1] < b for a, b in spans)}
    if over:
        worker.strays -= over
        cluster.ledger.reconsider(worker)


def _has_all(assignment: Assignment, first: int, count: int) -> bool:
    """If not, ending them would free slots that were never charged."""
    return sum(stop - start for start, stop in assignment.positions.within(first, first + count)) == count


def _measure(cluster: ClusterState, worker: Worker, load: Load) -> None:
    """Most reports change nothing that placement looks at, and so wake nothing."""
    before = _as_placement_sees(cluster, worker)
    worker.load = load
    if load.found and (load.found.gpus, load.found.problem) != (worker.offer.gpus, worker.offer.problem):
        _revise_offer(cluster, worker, replace(worker.offer, gpus=load.found.gpus, problem=load.found.problem))
    elif before is None:
        cluster.ledger.reconsider(worker)
    elif before != _as_placement_sees(cluster, worker):
        cluster.ledger.touch(worker, opening=True)


def _revise_offer(cluster: ClusterState, worker: Worker, offer: Offer) -> None:
    _unlist(cluster, worker)
    worker.offer = worker.record.offer = offer
    cluster.ledger.add_worker(worker)
    cluster.effects.changes.workers[worker.name] = worker.record


def _clear_lost_gpus(cluster: ClusterState, worker: Worker) -> None:
    """Take away whatever would send more work to a withdrawn GPU: holds, backlogs and idle replicas.

    Running tasks are left alone, since a GPU that does not answer NVML may still be computing.
    """
    lost = filters.lost_gpus(worker).keys()
    for hold in list(cluster.ledger.nominations):
        if any(uuid in lost for place in hold.places for uuid, _ in place.gpus):
            cluster.drop_nomination(hold)
    for allocation in worker.allocations.values():
        if not filters.is_on_lost_gpu(cluster.ledger, allocation):
            continue
        if allocation.backlog:
            cluster.changed_allocations[allocation.id] = allocation
        if allocation.group.job.config.replicas:
            for replica in contexts.replicas(cluster, allocation.group.job):
                if replica.allocation is allocation and replica.is_idle:
                    contexts.retire(cluster, replica, "its GPU was withdrawn")


def _as_placement_sees(cluster: ClusterState, worker: Worker) -> object:
    if (load := worker.load) is None:
        return None
    limits = cluster.settings
    return (
        round(load.memory_percent),
        load.memory_percent >= limits.max_memory_percent,
        filters.is_short_of_disk(load, limits),
        filters.unavailable_gpus(worker, limits),
    )


def disconnect(cluster: ClusterState, worker: Worker) -> None:
    worker.connected = False
    cluster.backlog_limit.note(worker, None)
    cluster.ledger.reconsider(worker)


def watch_silence(cluster: ClusterState, worker: Worker) -> None:
    if cluster.ledger.workers.get(worker.name) is not worker:
        return
    if worker.connected and worker.has_unread:
        worker.heard_at = cluster.now
    unreachable_at = worker.heard_at + cluster.settings.unreachable_after
    lost_at = worker.heard_at + cluster.settings.lost_after
    if worker.connected and cluster.now >= min(unreachable_at, lost_at):
        disconnect(cluster, worker)  # whatever it has to say, it now says through `join`
        cluster.effects.hang_ups.append(worker.name)
    if cluster.now < lost_at:
        due = min(unreachable_at, lost_at) if worker.connected else lost_at
        cluster.timers.set(("silence", worker.name), due, partial(watch_silence, cluster, worker))
        return
    for allocation in worker.allocations.values():
        if not allocation.written_off:
            attempts.write_off(
                cluster, allocation, f"its worker was silent for {format_duration(cluster.settings.lost_after)}"
            )


def named(cluster: ClusterState, name: str) -> Worker:
    if name not in cluster.ledger.workers:
        raise NotFound(f"there is no worker named {quoted(name)}. `taskyard workers` lists them.")
    return cluster.ledger.workers[name]


def set_draining(cluster: ClusterState, name: str, draining: bool) -> None:
    worker = named(cluster, name)
    if not draining and worker.record.draining and _has_served(cluster, name):
        raise TaskyardError(f"the pool of worker {name} is stopping it, and starts another when work needs one.")
    worker.record.draining = draining
    cluster.effects.changes.workers[name] = worker.record
    cluster.ledger.reconsider(worker)
    if draining:
        cluster.backlog_limit.note(worker, None)
        for allocation in worker.allocations.values():
            backlog.recall(cluster, allocation, allocation.backlog)
    else:
        quarantine.lift(cluster, worker)
        rerouting.pardon(cluster, worker)


def forget(cluster: ClusterState, name: str, detail: str = "its worker was declared dead") -> None:
    worker = named(cluster, name)
    if worker.connected:
        raise TaskyardError(f"worker {name} is alive and attached. Stop it, or use `taskyard drain {name}`.")
    _settle_all(cluster, worker, lambda key: False, never_started=False, detail=detail)
    _remove(cluster, worker)


def _remove(cluster: ClusterState, worker: Worker) -> None:
    _unlist(cluster, worker)
    cluster.effects.changes.workers[worker.name] = None
    cluster.timers.cancel(("silence", worker.name))
    quarantine.cancel_timers(cluster, worker)
    if cluster.claim:
        cluster.claim.outlook.pop(worker, None)


def _unlist(cluster: ClusterState, worker: Worker) -> None:
    for hold in [hold for hold in cluster.ledger.nominations if any(place.worker is worker for place in hold.places)]:
        cluster.drop_nomination(hold)
    cluster.ledger.remove_worker(worker)


def configure(cluster: ClusterState, changes: Mapping[str, settings.Value]) -> None:
    metric = cluster.settings.backlog.metric
    cluster.apply_settings(settings.changed(cluster.chosen_settings, changes))
    queues.move_from_removed(cluster, list(cluster.jobs))
    for worker in cluster.ledger.workers.values():
        if cluster.settings.backlog.metric != metric:
            cluster.backlog_limit.note(worker, None)
        cluster.send(worker, _configuration(cluster))
        # It has been beating at the old pace, so the new limits count from now.
        worker.heard_at = cluster.now if worker.connected else worker.heard_at
        watch_silence(cluster, worker)


def _configuration(cluster: ClusterState) -> Configure:
    limits = cluster.settings
    heartbeat = min(limits.unreachable_after / 4, limits.lost_after / 4, _LONGEST_HEARTBEAT_SECONDS)
    return Configure(heartbeat, limits.kill_grace, limits.min_free_disk)
