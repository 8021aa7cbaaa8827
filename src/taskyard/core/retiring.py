"""Replicas that are not deployed give way to waiting work that needs their room, or their part of a cap."""

from msgspec.structs import replace

from taskyard.core import admission, contexts, queues
from taskyard.core.contexts import Replica
from taskyard.core.job import Lot
from taskyard.core.ledger import Place, Worker
from taskyard.core.sketch import Sketch
from taskyard.core.yard import Yard
from taskyard.model.resources import Shape


def _spare(yard: Yard, lot: Lot) -> list[Replica]:
    """Longest idle first, and busy ones last. A context that has a replica takes none that is in demand."""
    own = lot.job.context
    is_served = own is not None and any(each.lane.worker.connected for each in contexts.replicas(yard, own))
    found = [
        replica
        for context in yard.contexts.values()
        if context is not own and context is not lot.job
        if not (is_served and any(each.queued for job in context.users.values() for each in job.lots.values()))
        for replica in contexts.replicas(yard, context)
        if not replica.is_pinned and replica.lane.worker.connected and (replica.is_idle or not is_served)
    ]
    return sorted(found, key=lambda each: (not each.is_idle, yard.idle_since.get(each.key, yard.now)))


def make_room(yard: Yard, lot: Lot, shape: Shape, *, borrows: bool = False) -> Worker | None:
    """Retire idle replicas if that lets a blocked task fit. Returns the worker whose replicas it still waits for."""
    if not (shape.mem_bytes or shape.gpu_count):
        return None
    spare = _spare(yard, lot)
    leaving = [lane for context in yard.contexts.values() for lane in context.lanes.values() for _ in lane.stopping]
    if not (spare or leaving):
        return None
    present, without_cpus = Sketch(yard.ledger, yard.settings, borrows=borrows), replace(shape, cpus=0)
    workers = _sharers(yard, shape, [each.lane.worker for each in spare] + [lane.worker for lane in leaving])
    peers = _place_peers(present, workers, without_cpus)
    plans = []
    for worker in workers:
        is_kept_out = worker not in peers and not present.place(worker, without_cpus)
        if not is_kept_out or admission.disk_pressure(worker, shape, yard.settings):
            continue  # replicas are not what it waits for there
        sketch = Sketch(yard.ledger, yard.settings, borrows=borrows)
        for place in peers.values():
            sketch.charge(without_cpus, place, +1)
        for lane in leaving:
            sketch.charge(lane.shape, lane, -1)
        if (taken := _enough(yard, sketch, worker, shape, spare)) is not None:
            plans.append((not all(each.is_idle for each in taken), len(taken), worker.name, worker, taken))
    if not plans:
        return None
    any_busy, _, _, worker, taken = min(plans)
    for replica in () if any_busy else taken:
        contexts.retire(yard, replica, f"job {lot.job.id} needed its room")
    return worker


def _place_peers(sketch: Sketch, workers: list[Worker], shape: Shape) -> dict[Worker, Place]:
    """Charge the other tasks of a --nodes job where they fit, since workers may offer the same memory or devices."""
    places: dict[Worker, Place] = {}
    for worker in workers:
        if len(places) < shape.nodes - 1 and (place := sketch.place(worker, shape)):
            sketch.charge(shape, place, +1)
            places[worker] = place
    return places


def _sharers(yard: Yard, shape: Shape, holders: list[Worker]) -> list[Worker]:
    """The suitable workers that draw on the same memory or devices as these."""
    suitable, found = yard.candidates(shape).suitable(), {}
    for holder in dict.fromkeys(holders):
        for worker in yard.ledger.sharers(holder.room, (gpu.uuid for gpu in holder.offer.gpus)):
            found[worker] = worker.name in suitable
    return [worker for worker, suits in found.items() if suits]


def _enough(yard: Yard, sketch: Sketch, worker: Worker, shape: Shape, spare: list[Replica]) -> list[Replica] | None:
    """Take replicas, with the calls that they are running, until the shape fits. Then spare any that is not needed."""
    in_the_way = set(yard.ledger.lanes_in_the_way(worker))

    def charge(replica: Replica, sign: int) -> None:
        sketch.charge(replica.lane.shape, replica.lane, sign)
        for lane in replica.lane.worker.lanes.values():
            if lane.replica == replica.key:
                sketch.charge(lane.shape, lane, sign * lane.slots)

    taken = []
    for replica in (each for each in spare if each.lane in in_the_way):
        if sketch.place(worker, shape):
            break
        charge(replica, -1)
        taken.append(replica)
    if not sketch.place(worker, shape):
        return None
    needed = []
    for replica in reversed(taken):
        charge(replica, +1)
        if not sketch.place(worker, shape):
            charge(replica, -1)
            needed.append(replica)
    return needed


def free_cap(yard: Yard, lot: Lot, shape: Shape) -> None:
    """Retire idle replicas if only their GPUs keep a task of this shape past a cap of its queue."""
    user = lot.job.plan.user
    cap = queues.cap_in_the_way(yard, shape, user)
    if cap not in ("max_gpus", "max_gpus_per_user"):
        return

    def counts(held: Lot) -> bool:
        return held.shape.queue == shape.queue and (cap == "max_gpus" or held.job.plan.user == user)

    lanes = (lane for context in yard.contexts.values() for lane in context.lanes.values() if counts(lane.lot))
    wanted = queues.least_gpus(yard, shape) * (shape.nodes or 1)
    wanted -= sum(share * len(lane.stopping) for lane in lanes for _, share in lane.gpus)
    idle = [each for each in _spare(yard, lot) if each.is_idle and each.lane.gpus and counts(each.lane.lot)]
    for count in range(len(idle) + 1):
        freed = sum(share for each in idle[:count] for _, share in each.lane.gpus)
        if not queues.cap_passed(yard, shape, user, 0, wanted - freed):
            for replica in idle[:count]:
                contexts.retire(yard, replica, f"job {lot.job.id} needed its part of {cap}")
            return


def move_for(yard: Yard, lot: Lot) -> None:
    """Where a context is at max_replicas, and all are where the lot's calls may not run, one makes way."""
    live = contexts.replicas(yard, lot.job.context) if lot.job.context else []
    suitable = yard.candidates(lot.shape).suitable()
    if not any(each.lane.worker.name in suitable for each in live):
        for replica in [each for each in live if each.is_idle and not each.is_pinned and each.lane.worker.connected][
            :1
        ]:
            contexts.retire(yard, replica, f"job {lot.job.id} needed it on another worker")
            yard.timers.set("pass", yard.now, yard.ask_for_pass)
