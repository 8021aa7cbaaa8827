"""Everything that the core derives, worked out again from scratch. Run after every step of every test."""

from collections import Counter

from taskyard.core.policy import filters, lines
from taskyard.core.state.workers import Use
from taskyard.model.addressing.spans import Spans, positions
from taskyard.model.states import State
from taskyard.model.task_status import DependencyState
from taskyard.store import task_rows


def validate(cluster):
    assert cluster.waiting_jobs == {job.id: job.user for job in cluster.jobs.values() if "waiting" in job.counts}
    _validate_ledger(cluster)
    _validate_calls(cluster)
    _validate_pools(cluster)
    _validate_order(cluster)
    for job in cluster.jobs.values():
        _validate_job(cluster, job)


def all_allocations(cluster):
    return [allocation for worker in cluster.ledger.workers.values() for allocation in worker.allocations.values()]


def charges_of(cluster):
    """The group, place and number of every slot, granted or nominated."""
    granted = [(allocation.group, allocation, allocation.slots) for allocation in all_allocations(cluster)]
    return granted + [
        (nomination.group, place, 1) for nomination in cluster.ledger.nominations for place in nomination.places
    ]


def cpus_charged(group, where):
    return where.unlent_cpus if where.borrowed else group.request.cpus


def _use(charges):
    use = Use({})
    for group, where, slots in charges:
        use.cpus += cpus_charged(group, where) * slots
        use.mem_bytes += group.request.mem_bytes * slots
        for totals, amounts in ((use.resources, group.request.resources), (use.gpus, where.gpus)):
            for name, amount in amounts:
                totals[name] = totals.get(name, 0) + amount * slots
    return use


def _validate_totals(ledger):
    present = [worker.offer for worker in ledger.workers.values() if not worker.record.departure]
    cpus = {offer.capacity: offer.cpus for offer in sorted(present, key=lambda offer: offer.cpus)}
    sizes = {offer.capacity: offer.mem_bytes for offer in sorted(present, key=lambda offer: offer.mem_bytes)}
    gpus = {gpu.uuid for offer in present for gpu in offer.gpus}
    assert ledger.totals() == (sum(cpus.values()), sum(sizes.values()), 1000 * len(gpus))


def _validate_ledger(cluster):
    _validate_totals(cluster.ledger)
    ledger, allocations, charges = cluster.ledger, all_allocations(cluster), charges_of(cluster)
    guaranteed = [charge for charge in charges if not charge[0].request.preemptible]
    for allocation in allocations:
        assert 0 < allocation.slots <= allocation.attempts, (
            "ledger: an allocation has a slot that no attempt can use, or none"
        )
        assert allocation.attempts == sum(each.positions.count for each in allocation.assignments.values()), (
            "ledger: attempts"
        )
        assert {*allocation.running, *allocation.stopping} <= set(allocation.attempt_keys()), (
            "ledger: an allocation remembers what has ended"
        )
        assert (
            allocation.capacity is ledger.capacities[allocation.capacity.name]
            and allocation.capacity.allocations[allocation.id] is allocation
        ), "ledger: capacity of an allocation"
    assert (ledger.gpu_use, ledger.guaranteed_gpu_use) == (_use(charges).gpus, _use(guaranteed).gpus), (
        "ledger: GPUs charged"
    )
    granted = _use(charges[: len(allocations)]).gpus
    # A guaranteed task that is being stopped for its idle GPU is charged beside the nomination that will replace it.
    # So is a service's replica that makes way for its replacement.
    leaving = [
        (each.group, each, -len(each.stopping))
        for each in allocations
        if (each.job.id in cluster.idle_gpus.offenders or each.job.config.service)
        and not each.group.request.preemptible
    ]
    assert all(share <= 1000 for share in [*granted.values(), *_use(guaranteed + leaving).gpus.values()]), (
        "ledger: a GPU twice"
    )
    assert ledger.preemptible_slots == sum(slots for group, _, slots in charges if group.request.preemptible)
    assert ledger.assignments == {id: each for allocation in allocations for id, each in allocation.assignments.items()}
    assert cluster.backlogs.allocations == {
        allocation.id: allocation for allocation in allocations if allocation.backlog
    }
    assert all(
        allocation in allocations for hungry in cluster.backlogs.refillable.values() for allocation in hungry.values()
    )
    for capacity in ledger.capacities.values():
        for kept, among in ((capacity.use, charges), (capacity.guaranteed, guaranteed)):
            use = _use(charge for charge in among if charge[1].capacity is capacity)
            found = kept.cpus, kept.mem_bytes, kept.resources
            assert found == (use.cpus, use.mem_bytes, use.resources), "ledger: a capacity's use differs from its slots"
        by_queue = Counter()
        for group, where, slots in guaranteed:
            by_queue[group.request.queue] += cpus_charged(group, where) * slots * (where.capacity is capacity)
        assert capacity.queue_cpus == +by_queue, "ledger: a queue's CPUs in a capacity"
    for (preemptible, queue, user), usage in ledger.shares.users.items():
        own = [
            c
            for c in charges
            if (c[0].request.preemptible, c[0].request.queue, c[0].job.config.user) == (preemptible, queue, user)
        ]
        use = _use(own)
        assert usage.held == [use.cpus, use.mem_bytes, sum(use.gpus.values())], "ledger: a user's share"
    for worker in ledger.workers.values():
        tasks = sum(n for group, where, n in charges if where.worker is worker and not group.job.config.replicas)
        assert worker.slots == tasks, "ledger: slots of a worker"
        glance = worker.free
        assert glance in (None, filters.free_of(worker, cluster.settings)), "ledger: a stale glance at free capacity"
        assert worker.capacity.workers[worker.name] is worker
    assert ledger.open == {
        w.name for w in ledger.workers.values() if w.connected and w.capacity.use.cpus < w.offer.cpus
    }


def _validate_calls(cluster):
    allocations = all_allocations(cluster)
    calls = Counter(
        allocation.replica for allocation in allocations if allocation.replica for _ in range(allocation.slots)
    )
    assert cluster.ledger.replica_slots == calls and set(calls.values()) <= {1}, "contexts: a replica runs one call"
    for allocation in allocations:
        job = allocation.group.job
        assert bool(allocation.replica) == bool(job.kind.served_by), "contexts: a call without its replica"
        context = job.kind.served_by
        assert not context or context in cluster.replicas.contexts, "contexts: closed under a call"
        if allocation.replica and (holder := cluster.ledger.assignments.get(allocation.replica[0])):
            found = holder.allocation.worker, holder.allocation.group.job.id
            assert found == (allocation.worker, context), "contexts: another's replica"
        assert 0 <= allocation.unlent_cpus <= allocation.group.request.cpus * allocation.borrowed, (
            "loans: a charge past what a call needs"
        )
        if allocation.borrowed and allocation.unlent_cpus < allocation.group.request.cpus:
            lineage = {job.config.calls.parent, *job.config.calls.elders}
            lenders = [
                other
                for other in allocation.worker.allocations.values()
                if any((other.group.job.id, position) in lineage for _, position in other.attempt_keys())
                or other.replica
            ]
            assert any(not each.backlog for each in lenders), "loans: CPUs are on loan from nobody"
    assert all(cluster.jobs[id] is job for id, job in (cluster.replicas.contexts | cluster.loans.borrowers).items()), (
        "contexts: a leak"
    )


def _validate_pools(cluster):
    pools, workers = cluster.pools, cluster.ledger.workers
    assert {name for name, worker in workers.items() if worker.record.ownership.pool} <= pools.members.keys()
    assert pools.members == {
        name: member for pool_state in pools.pool_states.values() for name, member in pool_state.members.items()
    }
    for pool_state in pools.pool_states.values():
        assert sorted([*pool_state.starting, *pool_state.idle, *pool_state.busy, *pool_state.stopping]) == sorted(
            pool_state.members
        )
        assert all(workers[name].slots or workers[name].allocations for name in pool_state.busy), (
            "pools: busy with nothing"
        )
        assert not any(workers[name].allocations for name in pool_state.idle), "pools: an idle worker runs something"
        assert all(workers[name].record.draining for name in pool_state.stopping if name in workers), (
            "pools: not drained"
        )
        assert len(pool_state.members) - len(pool_state.stopping) - len(pool_state.draining) <= pool_state.most, (
            "pools: past max"
        )
    if pools.pool_states:
        queued = {
            group: group.ready.count - group.nominations
            for job in cluster.jobs.values()
            for group in job.groups.values()
            if group.queued
        }
        lines = pools.waiting.lines.values()
        assert queued == {group: count for line in lines for group, count in line.groups.items()}, (
            "pools: waiting tasks"
        )
        assert all(line.count == sum(line.groups.values()) for line in lines)


def _validate_order(cluster):
    def heads_below(node):
        if isinstance(node, lines.Line):
            heads = [node.groups[0]]
        else:
            assert all(child.parent is node for child in node.children), "order: a broken tree"
            heads = [head for child in node.children for head in heads_below(child)]
        least = tuple(map(min, zip(*map(lines.least_of, heads), strict=True)))
        assert node.least == least, "order: a stale minimum"
        return heads

    order = cluster.order
    seated = [head for each in order._accounts.values() for *_, root in each.seats for head in heads_below(root)]
    queued = (group for job in cluster.jobs.values() for group in job.groups.values() if group.queued)
    wanted = {order.head_of(group) for group in queued if not order.is_parked(group)}
    assert len(seated) == len(wanted) and set(seated) == wanted, "order: a line is missing from its tree"


def _validate_job(cluster, job):
    runs = job.tasks.runs(0, job.tasks.size)
    counts, ready = Counter(), {}
    for at, (start, stop, status) in enumerate(runs):
        assert at == 0 or runs[at - 1][2] != status, "tasks: equal neighbours were not merged"
        counts[status.state] += stop - start
        if status.is_ready:
            ready.setdefault(status.task_config_index, Spans()).add(start, stop)
        if status.assignment:
            assignment = cluster.ledger.assignments[status.assignment]
            assert all(each in assignment.positions for each in positions([(start, stop)])), "tasks: stale assignment"
        assert task_rows.decode(task_rows.encode(status)) == status, "tasks: a status that the store cannot hold"
        delays = bool(status.assignment), status.backing_off, status.gate is not DependencyState.MET
        assert sum(delays) <= 1, "tasks: waiting for two things that exclude each other"
        if status.state is State.SKIPPED:
            assert job.doomed or status.gate is DependencyState.BROKEN, "tasks: skipped for no reason"
    assert job.counts == counts, "tasks: counts"
    assert {n: list(group.ready) for n, group in job.groups.items() if group.ready} == {
        n: list(s) for n, s in ready.items()
    }
    allocations = [allocation for allocation in all_allocations(cluster) if allocation.group.job is job]
    slots = sum(allocation.slots for allocation in allocations) + sum(
        group.nominations for group in job.groups.values()
    )
    assert (job.slots, cluster.ledger.allocations_of(job)) == (
        slots,
        {allocation.id: allocation for allocation in allocations},
    ), "ledger: slots of a job"
    assert job.doomed == job.is_doomed()
    for group in job.groups.values():
        assert group.queued == cluster.wants_slot(group), "order: a group is missing from it, or should not be in it"
    for dependency in job.depends_on:
        if dependency.kind != "after-each" and dependency.dependency_state is DependencyState.PENDING:
            assert not cluster.jobs[dependency.parent].finished, "dependencies: waiting for what has ended"
