"""The frame around the handlers of events: start-up, the passing of time, and the work at the end of each step."""

from taskyard.core.autoscale import scaling
from taskyard.core.kinds import call_inputs, catalog
from taskyard.core.lifecycle import dependencies, membership, rerouting, submission, worker_loss
from taskyard.core.policy import ageing
from taskyard.core.scheduling import assigning, backlog, cycle, idle_gpus, loans, preemption
from taskyard.core.state.cluster import ClusterState, Effects
from taskyard.core.state.workers import Allocation, Assignment
from taskyard.model.addressing.spans import Spans, positions
from taskyard.model.records import AllocationRecord, Changes, Counters, JobChange, LearnedStats, Snapshot

_SAVE_USE_SECONDS = 60.0  # a crash forgets at most this much of the shares
_SAVE_LEARNED_STATS_SECONDS = 5.0


def restore(snapshot: Snapshot, now: float, seed: int = 0) -> ClusterState:
    """Return the cluster's state as the last commit left it, with no worker connected."""
    cluster = ClusterState(now, snapshot, seed)
    jobs = submission.reopen(cluster, snapshot.jobs)
    call_inputs.restore(cluster, snapshot.graph)
    for record in snapshot.workers:
        cluster.ledger.add_worker(membership.enrol(cluster, record))
    for allocation in snapshot.allocations:
        _restore_allocation(cluster, allocation)
    for worker in cluster.ledger.workers.values():
        worker.awaited = not worker.record.departure
        worker_loss.watch_silence(cluster, worker)
    for job in jobs:
        cluster.requeue(job)
    cluster.rerouted = {job.id: job for job in jobs if job.has_detours}
    ageing.resume(cluster, snapshot.waited_seconds)
    scaling.follow_settings(cluster)
    return cluster


def _restore_allocation(cluster: ClusterState, record: AllocationRecord) -> None:
    """Put a stored allocation back into the ledger, with its slots and its assignments."""
    ledger, job = cluster.ledger, cluster.jobs[record.job]
    group, worker = job.group(record.task_config_index), ledger.workers[record.worker]
    allocation = Allocation(record.id, job, group, worker, ledger.capacity(record.capacity), record.gpus, cluster.now)
    allocation.replica, allocation.borrowed = record.replica, record.borrowed
    allocation.written_off = record.written_off
    ledger.add_allocation(allocation)
    ledger.charge(allocation, record.slots)
    for assignment_id, number, spans in record.assignments:
        assignment = Assignment(assignment_id, allocation, number, Spans(spans))
        allocation.assignments[assignment_id] = ledger.assignments[assignment_id] = assignment
        allocation.attempts += assignment.positions.count
        for position in positions(spans):
            status = job.tasks.at(position)
            if status.assignment == assignment_id and status.is_with_worker and status.attempts == number:
                allocation.running[assignment_id, position] = cluster.now
    if allocation.backlog:
        cluster.backlogs.allocations[allocation.id] = allocation


def advance(cluster: ClusterState, now: float) -> None:
    """Begin a turn: drop the jobs that have closed, set the clock, and run the timers that are due.

    The effects of the last step must be on disk.
    """
    for job in cluster.closed_jobs:
        submission.close(cluster, job)
    cluster.closed_jobs = []
    cluster.now = cluster.ledger.shares.now = now
    cluster.timers.run_until(now)


def step(cluster: ClusterState) -> Effects:
    """End a step: place what can be placed, and return all that has happened since the last one."""
    catalog.before_cycle(cluster)
    dependencies.settle(cluster)
    lent = loans.settle(cluster)
    rerouting.settle(cluster)
    ageing.watch(cluster)
    newcomers, openings = bool(cluster.order.fresh), cycle.has_openings(cluster)
    cycle.place(cluster, lent)
    if cluster.idle_gpus.is_due:
        idle_gpus.reclaim(cluster)
    claim = cluster.reservations.claim
    catalog.after_cycle(cluster)
    if cluster.cycle.making_way:
        preemption.end_making_way(cluster)
    backlog.adjust(cluster, newcomers=newcomers, openings=openings)
    _save_allocations(cluster)
    assigning.send_new(cluster)
    dependencies.settle(cluster)
    scaling.step(cluster, due=openings)
    cluster.indexes.drop_departed()
    cluster.effects.messages += cluster.early_recalls
    cluster.early_recalls = []

    _save_jobs(cluster)
    _save_counters_and_stats(cluster)
    # A backlog or a loan may have taken the last tasks of a group that stood before others, or that kept them out.
    if cluster.order.fresh or (claim and not claim.group.queued):
        cluster.ask_for_next_pass()
    cluster.changed_jobs, cluster.changed_allocations = {}, {}
    effects, cluster.effects = cluster.effects, Effects(Changes(), [], [])
    return effects


def _save_allocations(cluster: ClusterState) -> None:
    """Add the allocations that have changed to this step's changes, and remove those that have no attempts left."""
    changes = cluster.effects.changes
    for allocation in cluster.changed_allocations.values():
        if allocation.attempts:
            changes.allocations[allocation.id] = allocation.record()
        else:
            cluster.ledger.remove_allocation(allocation)
            cluster.touch(allocation.job)
            changes.allocations[allocation.id] = None


def _save_jobs(cluster: ClusterState) -> None:
    """Add the jobs that have changed to this step's changes, and note those that can now leave memory."""
    closing = submission.closable(cluster)
    for job in (cluster.changed_jobs | closing).values():
        config = None if job.config_saved else job.config
        is_open = job.id not in closing
        change = JobChange(job.id, dict(job.counts), is_open, config, job.tasks.take_changes(), job.finished)
        change.notifies = job.config.notifies
        change.discard_values = not is_open and job.kind.discards_values
        cluster.effects.changes.jobs.append(change)
        job.config_saved = True
    cluster.closed_jobs = list(closing.values())
    for job in cluster.closed_jobs:
        cluster.run_history.learn(job)


def _save_counters_and_stats(cluster: ClusterState) -> None:
    """Add the last ids to this step's changes if they have moved, and the statistics if they are due."""
    changes = cluster.effects.changes
    if (counters := Counters(cluster.last_job, cluster.last_assignment, cluster.last_member)) != cluster.saved_counters:
        cluster.saved_counters = changes.counters = counters
    if changes.allocations and cluster.now >= cluster.stats.use_saved_at + _SAVE_USE_SECONDS:
        cluster.stats.use_saved_at = cluster.now
        changes.recent_use = cluster.ledger.shares.records()
    if cluster.stats.has_learnt and "learned stats" not in cluster.timers:
        _save_learned_stats(cluster)


def _save_learned_stats(cluster: ClusterState) -> None:
    """Add what the policies have learnt to this step's changes or, if it is too soon, set a timer."""
    if cluster.now < (due := cluster.stats.learned_saved_at + _SAVE_LEARNED_STATS_SECONDS):
        cluster.timers.set("learned stats", due, lambda: None)  # it only brings on a step
        return
    run_times = {user: dict(jobs) for user, jobs in cluster.order.run_times.recent.items()}
    gpu_requests = list(cluster.indexes.gpu_requests.counts.items())
    cluster.effects.changes.learned_stats = LearnedStats(run_times, gpu_requests, dict(cluster.run_history.by_user))
    cluster.stats.has_learnt = False
    cluster.stats.learned_saved_at = cluster.now
