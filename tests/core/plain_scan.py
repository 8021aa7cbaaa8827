"""What the scheduler would decide if it had no indexes, and looked at every task and worker each time."""

from taskyard.core.lifecycle import lifetime
from taskyard.core.policy import filters, queues
from taskyard.core.policy.scoring import POLICIES, policy_for, spares_gpus
from taskyard.core.scheduling import bookings, decision, preemption, reservation


def waiting_groups(cluster):
    """Those with a task that waits for nothing but a worker."""
    for job in cluster.jobs.values():
        numbers = {status.task_config_index for *_, status in job.tasks.runs(0, job.tasks.size) if status.is_ready}
        if not (job.awaits_others or job.at_max_running or job.config.awaits_begin):
            yield from (job.groups[number] for number in sorted(numbers) if not job.groups[number].nominations)


def refusals(cluster, group, worker):
    """The codes of all that keeps one task of the group from this worker."""
    request, settings = group.request, cluster.settings
    found = filters.refusals(filters.SUITABILITY, worker, request, settings)[:1]
    unsuitable, found = bool(found), found or filters.refusals(filters.CAPACITY, worker, request, settings)
    codes = {refusal.code for refusal in found}
    if not codes and not lifetime.lasts(cluster, worker, group):
        return {"end-of-life"}
    place = None if codes else decision.place_on(cluster, worker, request)
    if codes and not unsuitable and not request.preemptible and cluster.ledger.preemptible_slots:
        if guaranteed := filters.refusals(filters.CAPACITY_AFTER_EVICTION, worker, request, settings):
            codes &= {"gpu-in-use", "gpu-lost", *(refusal.code for refusal in guaranteed)}
        elif clearing := preemption.Planner(cluster, request).avoiding_bookings(group).clear(worker):
            place = clearing.place
    if place and bookings.in_the_way(cluster, group, place):
        return codes | {"booked"}
    gpus = sum(share for _, share in place.gpus) if place else queues.least_gpus(cluster, request)
    if queues.cap_passed(cluster, request, group.job.config.user, request.cpus, gpus):
        return codes | {"quota"}
    reserved = place and cluster.reservations.claim and reservation.forecast(cluster, cluster.reservations.claim)
    if (
        reserved
        and cluster.binds(reserved.claim, group)
        and not reservation.allows(cluster, reserved, group, request, [place])
    ):
        return codes | {"reserved"}
    return codes


def startable(cluster):
    """Each group of plain tasks that could start now, with the workers that would take it."""
    groups = (group for group in waiting_groups(cluster) if not group.request.nodes and not group.request.is_unsized)
    workers = cluster.ledger.workers.values()
    found = ((group, [worker for worker in workers if not refusals(cluster, group, worker)]) for group in groups)
    return [(group, takers) for group, takers in found if takers]


def next_groups(cluster):
    """The groups that may go next. It is just one, unless a group is blocked and so may have changed the order."""
    order, settings = cluster.order, cluster.settings

    def account(group):
        return group.request.preemptible, group.request.queue, group.job.user

    def queue_turn(group):
        return group.request.preemptible, order.queue_turn(group), group.request.queue

    groups = sorted((group for group, _ in startable(cluster)), key=order.turn_of)
    groups = [group for group in groups if queue_turn(group) == min(map(queue_turn, groups))]
    if cluster.reservations.claim and settings.backfill and settings.order != "fifo":
        return groups
    firsts = {account(group): group for group in reversed(groups)}
    is_behind_a_blocked_one = any(
        account(other) in firsts and order.turn_of(other) < order.turn_of(firsts[account(other)])
        for other in waiting_groups(cluster)
    )
    if settings.order == "fair" and is_behind_a_blocked_one:
        return list(firsts.values())
    return [min(firsts.values(), key=order.user_turn)]


def best_workers(cluster, group, turns):
    """The workers among which the group's policy may choose."""
    takers = dict(startable(cluster))[group]
    request, settings = group.request, cluster.settings
    racks = {
        w.offer.rack for w in cluster.ledger.workers.values() if w.offer.host in request.prefer_hosts and w.offer.rack
    }
    on_host = [worker for worker in takers if worker.offer.host in request.prefer_hosts]
    in_rack = [worker for worker in takers if worker.offer.rack in {*racks, *request.prefer_racks}]
    policy = "least-load" if in_rack and not on_host else policy_for(request, settings)
    mix = spares_gpus(request, settings) and (on_host or not in_rack) and cluster.indexes.gpu_requests.mix

    def score(worker):
        stranded = mix.added(worker, request, settings) if mix else 0
        sliced = filters.would_get_slices(worker, request, settings)
        return sliced, stranded, POLICIES[policy](worker, request, settings, turns), worker.name

    ranked = sorted(on_host or in_rack or takers, key=score)
    return ranked[: settings.backlog.top_k if policy == "shortest-backlog" else 1]
