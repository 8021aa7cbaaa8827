"""What the scheduler would decide if it had no indexes, and looked at every task and worker each time."""

from taskyard.core import admission, dispatch, eviction, lifetime, queues, reservation
from taskyard.core.job import is_ready
from taskyard.core.policies import POLICIES, policy_for, spares_gpus


def waiting_lots(yard):
    """Those with a task that waits for nothing but a worker."""
    for job in yard.jobs.values():
        numbers = {standing.terms for *_, standing in job.tasks.runs(0, job.tasks.size) if is_ready(standing)}
        if not job.awaits_others and not job.at_max_running:
            yield from (job.lots[number] for number in sorted(numbers) if not job.lots[number].holds)


def refusals(yard, lot, worker):
    """The codes of all that keeps one task of the lot from this worker."""
    shape, settings = lot.shape, yard.settings
    found = admission.refusals(admission.SUITABILITY, worker, shape, settings)[:1]
    unsuitable, found = bool(found), found or admission.refusals(admission.ROOM, worker, shape, settings)
    codes = {refusal.code for refusal in found}
    if not codes and not lifetime.lasts(yard, worker, lot):
        return {"end-of-life"}
    place = None if codes else dispatch.place_on(yard, worker, shape)
    if codes and not unsuitable and not shape.preemptible and yard.ledger.preemptible_slots:
        if firm := admission.refusals(admission.ROOM_AFTER_EVICTION, worker, shape, settings):
            codes &= {"gpu-in-use", "gpu-lost", *(refusal.code for refusal in firm)}
        elif clearing := eviction.Planner(yard, shape).clear(worker):
            place = clearing.place
    gpus = sum(share for _, share in place.gpus) if place else queues.least_gpus(yard, shape)
    if queues.cap_passed(yard, shape, lot.job.plan.user, shape.cpus, gpus):
        return codes | {"quota"}
    reserved = place and yard.claim and reservation.forecast(yard, yard.claim)
    if reserved and yard.binds(reserved.claim, lot) and not reservation.allows(yard, reserved, lot, shape, [place]):
        return codes | {"reserved"}
    return codes


def startable(yard):
    """Each lot of plain tasks that could start now, with the workers that would take it."""
    lots = (lot for lot in waiting_lots(yard) if not lot.shape.nodes and not lot.shape.undealt)
    workers = yard.ledger.workers.values()
    found = ((lot, [worker for worker in workers if not refusals(yard, lot, worker)]) for lot in lots)
    return [(lot, takers) for lot, takers in found if takers]


def next_placement(yard, turns):
    """The lot that goes next, and the workers among which its policy may choose."""
    order = yard.order

    def turn(found):
        lot = found[0]
        return lot.shape.preemptible, order.queue_turn(lot), lot.shape.queue, order.user_turn(lot)[:3], lot.rank

    lot, takers = min(startable(yard), key=turn)
    shape, settings = lot.shape, yard.settings
    racks = {w.offer.rack for w in yard.ledger.workers.values() if w.offer.host in shape.prefer_hosts and w.offer.rack}
    on_host = [worker for worker in takers if worker.offer.host in shape.prefer_hosts]
    in_rack = [worker for worker in takers if worker.offer.rack in {*racks, *shape.prefer_racks}]
    policy = "least-load" if in_rack and not on_host else policy_for(shape, settings)
    mix = spares_gpus(shape, settings) and (on_host or not in_rack) and yard.gpu_shapes.mix

    def score(worker):
        stranded = mix.added(worker, shape, settings) if mix else 0
        sliced = admission.would_get_slices(worker, shape, settings)
        return sliced, stranded, POLICIES[policy](worker, shape, settings, turns), worker.name

    ranked = sorted(on_host or in_rack or takers, key=score)
    return lot, ranked[: settings.backlog.top_k if policy == "shortest-backlog" else 1]
