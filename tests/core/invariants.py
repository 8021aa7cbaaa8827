"""Everything that the core derives, worked out again from scratch. Run after every step of every test."""

from collections import Counter

from taskyard.core import admission
from taskyard.core.job import is_ready
from taskyard.core.ledger import Use
from taskyard.model.records import Verdict
from taskyard.model.spans import Spans, positions
from taskyard.model.states import UNFINISHED, State


def validate(yard):
    _validate_ledger(yard)
    _validate_calls(yard)
    _validate_pools(yard)
    for job in yard.jobs.values():
        _validate_job(yard, job)


def all_lanes(yard):
    return [lane for worker in yard.ledger.workers.values() for lane in worker.lanes.values()]


def charges_of(yard):
    """The lot, place and number of every slot, granted or held."""
    granted = [(lane.lot, lane, lane.slots) for lane in all_lanes(yard)]
    return granted + [(hold.lot, place, 1) for hold in yard.ledger.holds for place in hold.places]


def cpus_charged(lot, where):
    return where.unlent_cpus if where.borrowed else lot.shape.cpus


def _use(charges):
    use = Use({})
    for lot, where, slots in charges:
        use.cpus += cpus_charged(lot, where) * slots
        use.mem_bytes += lot.shape.mem_bytes * slots
        for totals, amounts in ((use.resources, lot.shape.resources), (use.gpus, where.gpus)):
            for name, amount in amounts:
                totals[name] = totals.get(name, 0) + amount * slots
    return use


def _validate_ledger(yard):
    ledger, lanes, charges = yard.ledger, all_lanes(yard), charges_of(yard)
    firm = [charge for charge in charges if not charge[0].shape.preemptible]
    for lane in lanes:
        assert 0 < lane.slots <= lane.attempts, "ledger: a lane has a slot that no attempt can use, or none"
        assert lane.attempts == sum(each.positions.count for each in lane.assignments.values()), "ledger: attempts"
        assert {*lane.running, *lane.stopping} <= set(lane.attempt_keys()), "ledger: a lane remembers what has ended"
        assert lane.room is ledger.rooms[lane.room.name] and lane.room.lanes[lane.id] is lane, "ledger: room of a lane"
    assert (ledger.gpu_use, ledger.firm_gpu_use) == (_use(charges).gpus, _use(firm).gpus), "ledger: GPUs charged"
    granted = _use(charges[: len(lanes)]).gpus
    assert all(share <= 1000 for share in [*granted.values(), *ledger.firm_gpu_use.values()]), "ledger: a GPU twice"
    assert ledger.preemptible_slots == sum(slots for lot, _, slots in charges if lot.shape.preemptible)
    assert ledger.assignments == {id: each for lane in lanes for id, each in lane.assignments.items()}
    assert yard.backlogged == {lane.id: lane for lane in lanes if lane.backlog}
    assert all(lane in lanes for hungry in yard.hungry.values() for lane in hungry.values())
    for room in ledger.rooms.values():
        for kept, among in ((room.use, charges), (room.firm, firm)):
            use = _use(charge for charge in among if charge[1].room is room)
            found = kept.cpus, kept.mem_bytes, kept.resources
            assert found == (use.cpus, use.mem_bytes, use.resources), "ledger: a room's use differs from its slots"
        by_queue = Counter()
        for lot, where, slots in firm:
            by_queue[lot.shape.queue] += cpus_charged(lot, where) * slots * (where.room is room)
        assert room.queue_cpus == +by_queue, "ledger: a queue's CPUs in a room"
    for (preemptible, queue, user), usage in ledger.shares.users.items():
        own = [
            c
            for c in charges
            if (c[0].shape.preemptible, c[0].shape.queue, c[0].job.plan.user) == (preemptible, queue, user)
        ]
        use = _use(own)
        assert usage.held == [use.cpus, use.mem_bytes, sum(use.gpus.values())], "ledger: a user's share"
    for worker in ledger.workers.values():
        tasks = sum(n for lot, where, n in charges if where.worker is worker and not lot.job.plan.replicas)
        assert worker.slots == tasks, "ledger: slots of a worker"
        glance = worker.free
        assert glance in (None, admission.free_of(worker, yard.settings)), "ledger: a stale glance at free room"
        assert worker.room.workers[worker.name] is worker
    assert ledger.open == {w.name for w in ledger.workers.values() if w.connected and w.room.use.cpus < w.offer.cpus}


def _validate_calls(yard):
    lanes = all_lanes(yard)
    calls = Counter(lane.replica for lane in lanes if lane.replica for _ in range(lane.slots))
    assert yard.ledger.replica_slots == calls and set(calls.values()) <= {1}, "contexts: a replica runs one call"
    for lane in lanes:
        job = lane.lot.job
        assert bool(lane.replica) == bool(job.context), "contexts: a call without its replica"
        assert not job.context or job.context.id in yard.contexts, "contexts: closed under a call"
        if lane.replica and (holder := yard.ledger.assignments.get(lane.replica[0])):
            assert (holder.lane.worker, holder.lane.lot.job) == (lane.worker, job.context), (
                "contexts: another's replica"
            )
        assert 0 <= lane.unlent_cpus <= lane.lot.shape.cpus * lane.borrowed, "loans: a charge past what a call needs"
        if lane.borrowed and lane.unlent_cpus < lane.lot.shape.cpus:
            lineage = {job.plan.calls.parent, *job.plan.calls.elders}
            lenders = [
                other
                for other in lane.worker.lanes.values()
                if any((other.lot.job.id, position) in lineage for _, position in other.attempt_keys()) or other.replica
            ]
            assert any(not each.backlog for each in lenders), "loans: CPUs are on loan from nobody"
    assert all(yard.jobs[id] is job for id, job in (yard.contexts | yard.borrowers).items()), "contexts: a leak"


def _validate_pools(yard):
    pools, workers = yard.pools, yard.ledger.workers
    assert {name for name, worker in workers.items() if worker.record.belonging.pool} <= pools.members.keys()
    assert pools.members == {name: member for fleet in pools.fleets.values() for name, member in fleet.members.items()}
    for fleet in pools.fleets.values():
        assert sorted([*fleet.starting, *fleet.idle, *fleet.busy, *fleet.stopping]) == sorted(fleet.members)
        assert all(workers[name].slots or workers[name].lanes for name in fleet.busy), "pools: busy with nothing"
        assert not any(workers[name].lanes for name in fleet.idle), "pools: an idle worker runs something"
        assert all(workers[name].record.draining for name in fleet.stopping if name in workers), "pools: not drained"
        assert len(fleet.members) - len(fleet.stopping) - len(fleet.draining) <= fleet.most, "pools: past max"
    if pools.fleets:
        queued = {
            lot: lot.ready.count - lot.holds for job in yard.jobs.values() for lot in job.lots.values() if lot.queued
        }
        lines = pools.waiting.lines.values()
        assert queued == {lot: count for line in lines for lot, count in line.lots.items()}, "pools: waiting tasks"
        assert all(line.count == sum(line.lots.values()) for line in lines)


def _validate_job(yard, job):
    runs = job.tasks.runs(0, job.tasks.size)
    counts, ready = Counter(), {}
    for at, (start, stop, standing) in enumerate(runs):
        assert at == 0 or runs[at - 1][2] != standing, "tasks: equal neighbours were not merged"
        counts[standing.state] += stop - start
        if is_ready(standing):
            ready.setdefault(standing.terms, Spans()).add(start, stop)
        if standing.assignment:
            assignment = yard.ledger.assignments[standing.assignment]
            assert all(each in assignment.positions for each in positions([(start, stop)])), "tasks: stale assignment"
        assert standing.out or standing.state is not State.RUNNING, "tasks: running on no worker"
        assert not standing.out or standing.state in UNFINISHED, "tasks: finished, and still out"
        if standing.state is State.SKIPPED:
            assert job.doomed or standing.gate is Verdict.BROKEN, "tasks: skipped for no reason"
    assert job.counts == counts, "tasks: counts"
    assert {n: list(lot.ready) for n, lot in job.lots.items() if lot.ready} == {n: list(s) for n, s in ready.items()}
    lanes = [lane for lane in all_lanes(yard) if lane.lot.job is job]
    slots = sum(lane.slots for lane in lanes) + sum(lot.holds for lot in job.lots.values())
    assert (job.slots, job.lanes) == (slots, {lane.id: lane for lane in lanes}), "ledger: slots of a job"
    assert job.doomed == job.is_doomed()
    for lot in job.lots.values():
        assert lot.queued == yard.wants_slot(lot), "order: a lot is missing from it, or should not be in it"
    for need in job.needs:
        if need.kind != "after-each" and need.verdict is Verdict.PENDING:
            assert not yard.jobs[need.parent].finished, "dependencies: waiting for what has ended"
