"""Handle workers that join, report, are drained and leave. `worker_loss.py` handles those that die."""

from collections.abc import Mapping

from msgspec.structs import replace

from taskyard.core.lifecycle import (
    attempts,
    handbacks,
    lifetime,
    pausing,
    quarantine,
    rerouting,
    time_limits,
    worker_loss,
)
from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import backlog
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.workers import Assignment, Worker
from taskyard.model.addressing.spans import Span
from taskyard.model.configuration import settings
from taskyard.model.configuration.members import Stage, starts_alike
from taskyard.model.errors import NotFound, TaskyardError
from taskyard.model.messages.wire import Configure, Hello, Recall, Report, Welcome
from taskyard.model.records import ANYONES, Drain, WorkerOwnership, WorkerRecord
from taskyard.model.reporting.worker_words import can_forget
from taskyard.model.resources import Load, Offer
from taskyard.model.states import Cause, WorkerState
from taskyard.model.text import quoted

_USUAL_HEARTBEAT_SECONDS = 2.0
_HEARTBEATS_A_SECOND = 500  # from all workers together, beyond which they beat more slowly


def join(cluster: ClusterState, hello: Hello, welcome: Welcome, ownership: WorkerOwnership = ANYONES) -> Worker:
    """Take in a new or returning worker, and settle every attempt that it was thought to have."""
    name = hello.offer.name
    record = WorkerRecord(offer=hello.offer, journal_id=hello.journal_id, boot_id=hello.boot_id, ownership=ownership)
    member = cluster.pools.members.get(name)
    if member and member.pool != ownership.pool:
        raise TaskyardError(f"the name {name} is kept for a worker of pool {member.pool}. Choose another --name.")
    if ownership.pool and not member:
        raise TaskyardError(f"pool {ownership.pool} no longer wants the worker {name}. It starts others as it needs.")
    record.draining = member is not None and member.stage is Stage.STOPPING
    record.lifetime = lifetime.lifetime_of(cluster, hello)
    worker = cluster.ledger.workers.get(name) or _find_under_earlier_name(cluster, hello, ownership)
    rebooted = False
    if worker is None:
        worker = enrol(cluster, record)
        if inherited := _drain_to_inherit(cluster, record):
            record.draining, record.drain = True, inherited
    else:
        rebooted = worker.offer.host == hello.offer.host and worker.record.boot_id != hello.boot_id
        _check_same_owner(worker, ownership)
        _check_same_worker(worker, hello, rebooted)
        if rebooted and worker.record.journal_id == hello.journal_id:
            worker_loss.settle_after_reboot(cluster, worker)
        _unlist(cluster, worker)
        if worker.name != name:
            cluster.effects.changes.workers[worker.name] = None
            worker.name = name
        record.draining, record.drain = worker.record.draining, worker.record.drain
        worker.record, worker.offer = record, hello.offer
        # What this step had for the earlier link, such as an Ack, would mean something else on the new one.
        if worker.connected or worker.disconnected_at == cluster.now:
            cluster.effects.messages = [message for message in cluster.effects.messages if message[0] != name]
    worker.connected, worker.awaited = True, False
    worker.heard_at = cluster.now
    worker.leaving, worker.load = hello.leaving, hello.load
    worker.has_unread = False
    worker.ends_at = cluster.now + hello.life_left_seconds if record.lifetime else None
    cluster.ledger.add_worker(worker)
    cluster.effects.changes.workers[name] = record
    cluster.send(worker, welcome)
    _send_settings(cluster, worker)
    worker_loss.watch_silence(cluster, worker)
    _skip_used_ids(cluster, hello)
    _reconcile_attempts(cluster, worker, hello, rebooted)
    return worker


def _drain_to_inherit(cluster: ClusterState, new: WorkerRecord) -> Drain | None:
    """Return the admin's drain of another worker that a new worker's owner has on the same machine, if there is one.

    Otherwise a user could undo that drain by starting the worker under another name.
    """
    if (user := new.ownership.manager) is None or new.ownership.trusted:
        return None
    others = (each.record for each in cluster.ledger.workers_on(new.offer.host) if each.record.ownership.user == user)
    return next((each.drain for each in others if each.drain and each.drain.by_admin), None)


def _reconcile_attempts(cluster: ClusterState, worker: Worker, hello: Hello, rebooted: bool) -> None:
    """Bring the attempts that a joining worker was thought to have into line with those that it lists."""
    listed = {start.key for start in hello.running} | set(hello.ended)
    if rebooted:
        worker_loss.settle_attempts(cluster, worker, "its host was restarted", kept=listed)
    elif not hello.journal_whole:
        worker_loss.settle_attempts(cluster, worker, "its worker has no complete record of it", kept=listed)
    else:
        worker_loss.settle_attempts(cluster, worker, "its worker no longer has it", kept=listed, knows_all_starts=True)
    for allocation in worker.allocations.values():
        allocation.written_off = False
        allocation.stopping.clear()
        cluster.changed_allocations[allocation.id] = allocation
    worker.strays = set()
    for start in hello.running:
        if assignment := attempts.find(cluster, worker, start.key):
            attempts.started(cluster, assignment, start)
        else:
            worker.strays.add(start.key)
            cluster.send(worker, Recall(start.key[0], [(start.key[1], start.key[1] + 1)], stop=True))
    time_limits.send_all(cluster, worker)
    pausing.reconcile(cluster, worker, hello.paused)
    cluster.ledger.reconsider(worker)
    for key in hello.ended:
        if assignment := attempts.find(cluster, worker, key):
            attempts.result_awaited(cluster, assignment, key)


def _find_under_earlier_name(cluster: ClusterState, hello: Hello, ownership: WorkerOwnership) -> Worker | None:
    """Find the absent worker whose journal this one has. Its name has changed with that of its host."""
    if hello.store_id is None or ownership.pool:  # the journal is new, and a pool knows its workers by name
        return None
    for worker in cluster.ledger.workers_with_journal(hello.journal_id):
        if worker.record.ownership.user == ownership.user and not worker.connected:
            return worker
    return None


def _skip_used_ids(cluster: ClusterState, hello: Hello) -> None:
    """Never give a worker an assignment id that it has seen, which a store that went back in time would do."""
    if hello.last_assignment > cluster.last_assignment:
        cluster.last_assignment = hello.last_assignment
        cluster.saved_counters = replace(cluster.saved_counters, assignment=hello.last_assignment)  # these are not new


def _is_retired_by_pool(cluster: ClusterState, name: str) -> bool:
    """Whether this worker belongs to a pool that has no further use for it, whatever the demand."""
    if (member := cluster.pools.members.get(name)) is None:
        return False
    is_current = starts_alike(member.settings, cluster.settings.pools.get(member.pool))
    return member.stage is Stage.STOPPING or not (is_current and member.settings.retain)


def is_leaving(cluster: ClusterState, worker: Worker) -> bool:
    """Whether a worker exits once its tasks have ended, so that it cannot be resumed."""
    return worker.leaving or (worker.record.draining and _is_retired_by_pool(cluster, worker.name))


def enrol(cluster: ClusterState, record: WorkerRecord) -> Worker:
    """Build the in-memory worker for a record. It is not connected, and not yet in the ledger."""
    return Worker(record.offer.name, record, record.offer, cluster.ledger.capacity(record.offer.capacity), cluster.now)


def _check_same_owner(worker: Worker, ownership: WorkerOwnership) -> None:
    """Refuse a worker that takes the name of another user's, or may no longer run the tasks that it has."""
    known = worker.record.ownership
    if known.user != ownership.user:
        raise TaskyardError(
            f"the name {worker.name} belongs to a worker of {known.user}.\n"
            f"Choose another --name. If that worker is gone, {can_forget(worker.name, worker.manager)}."
        )
    if not ownership.serves_all and any(each.job.user != ownership.user for each in worker.allocations.values()):
        raise TaskyardError(f"worker {worker.name} still holds other users' tasks. Start it as it was started before.")


def _check_same_worker(worker: Worker, hello: Hello, rebooted: bool) -> None:
    """Refuse a different worker under a known name, while the known one is attached or may be running tasks."""
    if worker.record.journal_id == hello.journal_id:
        return
    if worker.connected:
        raise TaskyardError(f"a worker named {worker.name} is already attached. Choose another --name.")
    if worker.allocations and not rebooted:
        raise TaskyardError(
            f"an earlier worker named {worker.name} may still be running tasks on {worker.offer.host}.\n"
            f"Choose another --name. If that worker is dead, {can_forget(worker.name, worker.manager)}."
        )


def report(cluster: ClusterState, worker: Worker, message: Report) -> None:
    """Apply a worker's report: the attempts that started, ended or were handed back, its load, and its leaving."""
    worker.heard_at = cluster.now
    for start in message.started:
        if assignment := attempts.find(cluster, worker, start.key):
            attempts.started(cluster, assignment, start)
            quarantine.launched(cluster, assignment.allocation.job, worker)
    for end in message.ended:
        assignment = attempts.find(cluster, worker, end.key)
        if assignment and (end.count == 1 or _has_all(assignment, end.key[1], end.count)):
            attempts.ended(cluster, assignment, end)
        if worker.strays:
            _drop_strays(cluster, worker, end.key[0], [(end.key[1], end.key[1] + end.count)])
    for assignment_id, spans in message.returned:
        assignment = cluster.ledger.assignments.get(assignment_id)
        if assignment and assignment.allocation.worker is worker:
            for position in handbacks.count_refusals(cluster, assignment, spans, message):
                attempts.died(cluster, assignment, position, handbacks.error_message(worker), Cause.INTERNAL_ERROR)
            attempts.returned(cluster, assignment, spans)
        if worker.strays:
            _drop_strays(cluster, worker, assignment_id, spans)
    if message.load is not None:
        update_load(cluster, worker, message.load)
        if worker.heartbeat_seconds != _heartbeat_seconds(cluster):
            _send_settings(cluster, worker)
    if filters.lost_gpus(worker):
        _clear_lost_gpus(cluster, worker)
    cluster.backlogs.reports += 1
    worker.report_number = cluster.backlogs.reports
    worker.round_trip_seconds = message.round_trip_seconds
    cluster.backlogs.limit.note(worker, backlog.measure(cluster, worker) if worker.state is WorkerState.READY else None)
    cluster.indexes.rerank(worker)
    if message.leaving and not worker.leaving:
        worker.leaving = True
        cluster.ledger.reconsider(worker)
    if message.gone:
        _depart(cluster, worker, was_killed=message.killed)


def _depart(cluster: ClusterState, worker: Worker, *, was_killed: bool) -> None:
    """Let go of a worker that has sent its last report.

    One that was killed stays listed, so that people notice. So does one that was drained, which stays drained when it
    comes back. A pool's worker never comes back.
    """
    worker_loss.settle_attempts(cluster, worker, "its worker left", knows_all_starts=True)
    is_kept = (was_killed or worker.record.draining) and not worker.record.ownership.pool
    if is_kept:
        worker.record.departure = WorkerState.DEAD if was_killed else WorkerState.STOPPED
        cluster.effects.changes.workers[worker.name] = worker.record
    worker_loss.disconnect(cluster, worker)
    if not is_kept:
        _remove(cluster, worker)


def _drop_strays(cluster: ClusterState, worker: Worker, assignment_id: int, spans: list[Span]) -> None:
    """Note that the worker no longer holds these attempts, if they are ones that the ledger does not know."""
    over = {key for key in worker.strays if key[0] == assignment_id and any(a <= key[1] < b for a, b in spans)}
    if over:
        worker.strays -= over
        cluster.ledger.reconsider(worker)


def _has_all(assignment: Assignment, first: int, count: int) -> bool:
    """Whether all these positions are in the assignment. If not, ending them would free slots never charged."""
    return sum(stop - start for start, stop in assignment.positions.within(first, first + count)) == count


def update_load(cluster: ClusterState, worker: Worker, load: Load) -> None:
    """Record a worker's load, and wake placement only if it would see a difference, which it mostly would not."""
    earlier, worker.load = worker.load, load
    if load.found and (load.found.gpus, load.found.problem) != (worker.offer.gpus, worker.offer.problem):
        _revise_offer(cluster, worker, replace(worker.offer, gpus=load.found.gpus, problem=load.found.problem))
    elif earlier is None:
        cluster.ledger.reconsider(worker)
    elif _load_seen_by_placement(cluster, worker, earlier) != _load_seen_by_placement(cluster, worker, load):
        cluster.ledger.touch(worker, opening=True)


def _revise_offer(cluster: ClusterState, worker: Worker, offer: Offer) -> None:
    """Replace what a worker offers, such as when it has found its GPUs, and save that."""
    _unlist(cluster, worker)
    worker.offer = worker.record.offer = offer
    cluster.ledger.add_worker(worker)
    cluster.effects.changes.workers[worker.name] = worker.record


def _clear_lost_gpus(cluster: ClusterState, worker: Worker) -> None:
    """Take away whatever would send more work to a withdrawn GPU: nominations, backlogs and idle replicas.

    Running tasks are left alone, since a GPU that does not answer NVML may still be computing.
    """
    lost = filters.lost_gpus(worker).keys()
    cluster.drop_nominations_at(lambda place: any(uuid in lost for uuid, _ in place.gpus))
    for allocation in worker.allocations.values():
        if filters.is_on_lost_gpu(cluster.ledger, allocation):
            if allocation.backlog:
                cluster.changed_allocations[allocation.id] = allocation
            allocation.job.kind.on_gpu_lost(set(allocation.attempt_keys()))


def _load_seen_by_placement(cluster: ClusterState, worker: Worker, load: Load) -> object:
    """Return the parts of a load of this worker that placement looks at, as a value to compare."""
    limits, percent = cluster.settings, load.memory_percent
    gpus = filters.unavailable_gpus_under(load, worker, limits)
    return round(percent), percent >= limits.max_memory_percent, filters.is_short_of_disk(load, limits), gpus


def named(cluster: ClusterState, name: str) -> Worker:
    """Return the worker with this name, or raise NotFound."""
    if name not in cluster.ledger.workers:
        raise NotFound(f"there is no worker named {quoted(name)}. `taskyard workers` lists them.")
    return cluster.ledger.workers[name]


def set_draining(cluster: ClusterState, name: str, draining: bool) -> None:
    """Drain a worker, which recalls its backlogs, or resume it, which also lifts its quarantine and bars."""
    worker = named(cluster, name)
    if not draining and worker.record.draining and _is_retired_by_pool(cluster, name):
        raise TaskyardError(f"the pool of worker {name} is stopping it, and starts another when work needs one.")
    worker.record.draining = draining
    if not draining:
        worker.record.drain = None
    cluster.effects.changes.workers[name] = worker.record
    cluster.ledger.reconsider(worker)
    if draining:
        recall_backlogs(cluster, worker)
    else:
        quarantine.lift(cluster, worker)
        rerouting.pardon(cluster, worker)


def recall_backlogs(cluster: ClusterState, worker: Worker) -> None:
    """Ask a worker that has begun to drain for the tasks that it has yet to start."""
    cluster.backlogs.limit.note(worker, None)
    for allocation in worker.allocations.values():
        backlog.recall(cluster, allocation, allocation.backlog)


def forget(cluster: ClusterState, name: str, detail: str = "its worker was declared dead") -> None:
    """Declare an absent worker dead: end its attempts, so that their tasks can run again, and remove it."""
    worker = named(cluster, name)
    if worker.connected:
        raise TaskyardError(f"worker {name} is alive and attached. Stop it, or use `taskyard drain {name}`.")
    worker_loss.settle_attempts(cluster, worker, detail)
    _remove(cluster, worker)


def _remove(cluster: ClusterState, worker: Worker) -> None:
    """Remove a worker for good, from memory and from the store."""
    _unlist(cluster, worker)
    cluster.effects.changes.workers[worker.name] = None
    cluster.timers.cancel(("silence", worker.name))
    quarantine.cancel_timers(cluster, worker)
    if cluster.reservations.claim:
        cluster.reservations.claim.outlook.pop(worker, None)


def _unlist(cluster: ClusterState, worker: Worker) -> None:
    """Take a worker out of the ledger, and drop the nominations that count on it."""
    cluster.drop_nominations_at(lambda place: place.worker is worker)
    cluster.ledger.remove_worker(worker)


def configure(cluster: ClusterState, changes: Mapping[str, settings.Value], wall_now: float = 0.0) -> None:
    """Change the cluster's settings, and tell every worker those that concern it."""
    metric = cluster.settings.backlog.metric
    cluster.apply_settings(settings.changed(cluster.chosen_settings, changes))
    queues.move_from_removed(cluster, list(cluster.jobs), wall_now)
    for worker in cluster.ledger.workers.values():
        if cluster.settings.backlog.metric != metric:
            cluster.backlogs.limit.note(worker, None)
        _send_settings(cluster, worker)
        # It has been beating at the old pace, so the new limits count from now.
        if worker.connected:
            worker.heard_at = cluster.now
        worker_loss.watch_silence(cluster, worker)


def _send_settings(cluster: ClusterState, worker: Worker) -> None:
    """Give a worker its heartbeat interval and the settings that it enforces."""
    worker.heartbeat_seconds, limits = _heartbeat_seconds(cluster), cluster.settings
    cluster.send(worker, Configure(worker.heartbeat_seconds, limits.kill_grace, limits.min_free_disk))


def _heartbeat_seconds(cluster: ClusterState) -> float:
    """Return the interval of heartbeats. It grows with a large cluster, as long as two in a row may still be missed."""
    limits = cluster.settings
    patience_seconds = min(limits.unreachable_after, limits.lost_after)
    spread_seconds = len(cluster.ledger.workers) // _HEARTBEATS_A_SECOND
    if spread_seconds > _USUAL_HEARTBEAT_SECONDS:
        return min(float(spread_seconds), patience_seconds / 3)
    return min(_USUAL_HEARTBEAT_SECONDS, patience_seconds / 4)
