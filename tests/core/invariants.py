"""Everything that the core derives, worked out again from scratch. Run after every step of every test."""

from collections import Counter

from taskyard.core.job import is_ready
from taskyard.model.records import Verdict
from taskyard.model.spans import Spans, positions
from taskyard.model.states import UNFINISHED, State


def validate(yard):
    _validate_ledger(yard)
    for job in yard.jobs.values():
        _validate_job(yard, job)


def all_lanes(yard):
    return [lane for worker in yard.ledger.workers.values() for lane in worker.lanes.values()]


def _validate_ledger(yard):
    ledger, lanes = yard.ledger, all_lanes(yard)
    gpus = Counter()
    for lane in lanes:
        assert 0 < lane.slots <= lane.attempts, "ledger: a lane has a slot that no attempt can use, or none"
        assert lane.attempts == sum(each.positions.count for each in lane.assignments.values()), "ledger: attempts"
        assert all(key[1] in lane.assignments[key[0]].positions for key in lane.running), "ledger: running"
        assert lane.room is ledger.rooms[lane.room.name] and lane.room.lanes[lane.id] is lane, "ledger: room of a lane"
        gpus.update({uuid: share * lane.slots for uuid, share in lane.gpus})
    assert ledger.gpu_use == gpus, "ledger: GPUs charged differ from the slots"
    assert all(share <= 1000 for share in gpus.values()), "ledger: a GPU is given away twice"
    assert ledger.assignments == {id: each for lane in lanes for id, each in lane.assignments.items()}
    for room in ledger.rooms.values():
        held = [(lane.lot.terms.shape, lane.slots) for lane in lanes if lane.room is room]
        assert room.use.cpus == sum(shape.cpus * n for shape, n in held), "ledger: CPUs charged differ from the slots"
        assert room.use.mem_bytes == sum(shape.mem_bytes * n for shape, n in held), "ledger: memory charged"
        resources = Counter()
        for shape, slots in held:
            resources.update({name: count * slots for name, count in shape.resources})
        assert room.use.resources == resources, "ledger: resources charged"
    for worker in ledger.workers.values():
        assert worker.slots == sum(lane.slots for lane in worker.lanes.values()), "ledger: slots of a worker"
        assert worker.room.workers[worker.name] is worker
    assert ledger.open == {w.name for w in ledger.workers.values() if w.connected and w.room.use.cpus < w.offer.cpus}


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
    assert (job.slots, job.lanes) == (sum(lane.slots for lane in lanes), len(lanes)), "ledger: slots of a job"
    assert job.doomed == job.is_doomed()
    for lot in job.lots.values():
        assert lot.queued == yard.wants_slot(lot), "order: a lot is missing from it, or should not be in it"
    for need in job.needs:
        if need.kind != "after-each" and need.verdict is Verdict.PENDING:
            assert not yard.jobs[need.parent].finished, "dependencies: waiting for what has ended"
