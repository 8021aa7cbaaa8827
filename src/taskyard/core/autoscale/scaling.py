"""Autoscaling: decide which workers each pool wants, drains and stops.

The core only changes the stages of members. The server's driver reads those once they are saved, calls the providers,
and brings back what they say through the handlers at the end of this file.
"""

from collections.abc import Container, Mapping, Sequence

from taskyard.core.autoscale import sizing
from taskyard.core.autoscale.pool_state import PoolState, Waiting
from taskyard.core.lifecycle import lifetime, membership
from taskyard.core.policy import filters
from taskyard.core.state.cluster import ClusterState
from taskyard.model.back_off import BackOff
from taskyard.model.configuration.members import Engine, Member, Stage, starts_alike
from taskyard.model.configuration.pool_settings import LOCAL, Pool

_BACK_OFF = BackOff(2.0, 300.0)
# How long an idle worker may refuse every waiting task before it is stopped. A new worker can take long to start.
_UNFIT_SECONDS = 60.0
# How long after the grace period an agent whose Ray job has ended may still be ending its tasks.
_KILL_SECONDS = 3.0


def step(cluster: ClusterState, *, due: bool) -> None:
    """Size each pool for the tasks that the scheduling cycle could not place, if anything has changed."""
    pools, log = cluster.pools, cluster.ledger.capacity_changes
    if pools.settings_seen is not cluster.settings:
        follow_settings(cluster)
    if not pools.pool_states or not (due or pools.is_stale or pools.waiting.stale or pools.changes_seen != log.version):
        return
    for name in reversed(log.since(pools.changes_seen)):
        if member := pools.members.get(name):
            _classify(cluster, member)
    pools.waiting.catch_up()
    for plan in sizing.fill(cluster):
        _resize(cluster, plan)
    for state in list(pools.pool_states.values()):
        _wake_for(cluster, state)
        if not (state.settings or state.members):
            del pools.pool_states[state.name]
    pools.changes_seen = log.version
    pools.is_stale = False


def follow_settings(cluster: ClusterState) -> None:
    """Bring the pools into line with new settings, and retire the members that were started differently."""
    pools = cluster.pools
    pools.settings_seen = cluster.settings
    pools.waiting = Waiting()
    pools.is_stale = True
    for name in cluster.settings.pools:
        pools.pool_state(name)
    if pools.pool_states:
        pools.waiting.stale = dict(cluster.jobs)
    for state in pools.pool_states.values():
        before, pool = state.settings, cluster.settings.pools.get(state.name)
        state.settings = pool
        if pool != before:  # the change may have fixed what was failing
            state.failures, state.next_try, state.error = 0, 0.0, ""
            state.target = 0
        if not (before and starts_alike(before, pool)):
            state.sample = None
        engine = Engine.of(state.name, pool) if pool else None
        state.abandoned = {name for name, member in state.members.items() if member.engine != engine}
        for member in list(state.members.values()):
            _classify(cluster, member)
            if not starts_alike(member.settings, pool):
                _retire(cluster, member)
            elif state.sample is None and (worker := cluster.ledger.workers.get(member.name)):
                state.sample = worker.record


def _classify(cluster: ClusterState, member: Member) -> None:
    """Bring a member's stage into line with its worker, and count it as starting, idle, busy or stopping."""
    name, state = member.name, cluster.pools.pool_states[member.pool]
    worker = cluster.ledger.workers.get(name)
    if worker and member.stage is Stage.ASKED:
        _set_stage(cluster, member, Stage.ATTACHED)
        state.sample = worker.record
        state.failures = 0
        cluster.pools.waiting.open = dict(cluster.pools.waiting.lines)
    is_busy = bool(worker and (worker.allocations or worker.slots))
    is_going = worker is None or worker.record.draining or worker.leaving
    if member.stage is Stage.ATTACHED and is_going and not is_busy:
        _stop(cluster, member)
        return
    if member.stage is Stage.ATTACHED:
        table = state.busy if is_busy else state.idle
    else:
        table = state.stopping if member.stage is Stage.STOPPING else state.starting
    state.classify(name, table, cluster.now)
    if is_going and name in state.busy:
        state.draining.add(name)
    else:
        state.draining.discard(name)


def _set_stage(cluster: ClusterState, member: Member, stage: Stage) -> None:
    """Change a member's stage, and have that saved."""
    member.stage = stage
    cluster.effects.changes.members[member.name] = member
    cluster.pools.is_stale = True


def _stop(cluster: ClusterState, member: Member) -> None:
    """Have the driver stop a member. One that was never asked for is simply dropped."""
    if member.stage is Stage.WANTED:
        release(cluster, member.name)
        return
    if (worker := cluster.ledger.workers.get(member.name)) and not worker.record.draining:
        _drain(cluster, member)
    _set_stage(cluster, member, Stage.STOPPING)
    _classify(cluster, member)


def _drain(cluster: ClusterState, member: Member) -> None:
    """Keep new tasks from a member's worker."""
    membership.set_draining(cluster, member.name, True)
    cluster.ask_for_next_pass()  # to stop its idle replicas, and to move any reservation that it had


def _retire(cluster: ClusterState, member: Member) -> None:
    """Have a member stop as soon as it runs nothing."""
    if member.stage is Stage.ATTACHED:
        _drain(cluster, member)
        _classify(cluster, member)
    elif member.stage is not Stage.STOPPING:
        _stop(cluster, member)


def _resize(cluster: ClusterState, plan: sizing.PoolPlan) -> None:
    """Set the pool's target from its plan, and then stop or add members to reach that."""
    state, pool, workers = plan.state, plan.pool, cluster.ledger.workers
    if plan.longest and plan.lifetime_seconds:
        for name in [name for name in state.idle if not lifetime.lasts(cluster, workers[name], plan.longest)]:
            _stop(cluster, state.members[name])
    _replace_the_unfit(cluster, plan)

    if (excess := len(state.members) - len(state.stopping) - len(state.draining) - state.most) > 0:
        least_busy = sorted(state.busy.keys() - state.draining, key=lambda name: (workers[name].slots, name))
        for name in [*reversed(state.starting), *state.idle, *least_busy][:excess]:
            _retire(cluster, state.members[name])

    state.target = min(max(len(state.busy) + plan.workers, pool.min), state.most)
    while _surplus(state) > 0 and (unused := _longest_unused(state, cluster.now - pool.idle_timeout)):
        _stop(cluster, state.members[unused])
    if cluster.now >= state.next_try:
        for _ in range(min(-_surplus(state), state.most - state.size)):
            _add_member(cluster, state, pool)


def _replace_the_unfit(cluster: ClusterState, plan: sizing.PoolPlan) -> None:
    """Stop idle workers that have refused every waiting task for a while.

    An idle worker counts towards the target, so one that can take nothing would keep out one that can.
    """
    state = plan.state
    earlier, state.unfit = state.unfit, {}
    if not plan.requests:
        return
    for name in list(state.idle):
        worker, member = cluster.ledger.workers[name], state.members[name]
        rules = (*filters.SUITABILITY, *filters.CAPACITY)
        if not worker.connected or any(filters.passes(rules, worker, each, cluster.settings) for each in plan.requests):
            continue
        if cluster.now < (due := earlier.get(name, cluster.now + _UNFIT_SECONDS)):
            state.unfit[name] = due
            continue
        refusal, *_ = filters.refusals(rules, worker, plan.requests[0], cluster.settings)
        cause = refusal.cause or refusal.code
        state.error = f"worker {name} was stopped, since it could take no waiting task: {cause}"
        state.error_at = cluster.now
        _stop(cluster, member)


def _surplus(state: PoolState) -> int:
    """Return how many of the members that run nothing are beyond the target. It is negative while some are missing."""
    missing = max(state.target - len(state.busy), 0)
    return len(state.starting) + len(state.idle) - missing


def _longest_unused(state: PoolState, since: float) -> str | None:
    """Return a member that has been unused since this time. One that has yet to start goes before an idle one."""
    firsts = (next(iter(table.items())) for table in (state.starting, state.idle) if table)
    return next((name for name, at in firsts if at <= since), None)


def _add_member(cluster: ClusterState, state: PoolState, pool: Pool) -> None:
    """Add a new member to the pool, for the driver to start."""
    while True:
        cluster.last_member += 1
        if (name := f"{state.name}-{cluster.last_member}") not in cluster.ledger.workers:
            break
    member = Member(name, state.name, pool)
    cluster.pools.add(member)
    _set_stage(cluster, member, Stage.WANTED)
    _classify(cluster, member)


def _wake_for(cluster: ClusterState, state: PoolState) -> None:
    """Set the pool's timer for its next try after a failure, or for when an idle member is next to be stopped."""
    times = [state.next_try] if state.next_try > cluster.now else []
    if state.settings:
        times += state.unfit.values()
    if state.settings and _surplus(state) > 0:
        since = min(next(iter(table.values())) for table in (state.starting, state.idle) if table)
        times.append(since + state.settings.idle_timeout + 1e-6)  # whichever way the subtraction rounds
    timer = "pool", state.name
    if times and (min(times) != state.wake_at or timer not in cluster.timers):
        state.wake_at = min(times)
        cluster.timers.set(timer, state.wake_at, cluster.ask_for_pass)


def ask(cluster: ClusterState, name: str, server: str = "") -> Member | None:
    """Mark a member as asked for and return it, or None if it is no longer wanted.

    The driver starts it once that is saved.
    """
    member = cluster.pools.members.get(name)
    if member is None or member.stage is not Stage.WANTED:
        return None
    member.asked_by = server
    _set_stage(cluster, member, Stage.ASKED)
    return member


def refused(cluster: ClusterState, name: str, words: str) -> None:
    """Handle an engine's refusal to start a member. It may exist all the same, so it is stopped like any other."""
    if (member := cluster.pools.members.get(name)) and member.stage is Stage.ASKED:
        _stop(cluster, member)
        failed(cluster, member.engine, words)


def failed(cluster: ClusterState, engine: Engine, words: str, *, unanswered: bool = False) -> None:
    """Record an engine's error, and have its pool back off. `unanswered` says that it was a listing that failed."""
    state = cluster.pools.pool_states.get(engine.pool)
    if state is None or (state.settings and Engine.of(state.name, state.settings) != engine):
        return
    state.error, state.error_at = words, cluster.now
    state.unanswered = unanswered
    cluster.pools.is_stale = True
    if cluster.now >= state.next_try:  # workers that were asked for together fail as one
        state.next_try = cluster.now + _BACK_OFF.seconds(state.failures) * cluster.random.uniform(0.5, 1)
        state.failures += 1
    for name in [name for name in state.starting if state.members[name].stage is Stage.WANTED]:
        release(cluster, name)


def listed(
    cluster: ClusterState,
    engine: Engine,
    pending: Mapping[str, str],
    running: Container[str],
    ended: Mapping[str, str],
    addresses: Sequence[str] = (),
    lost: Mapping[str, str] | None = None,
) -> dict[str, bool]:
    """Take in an engine's listing of its workers, which was made after every start so far.

    `pending`, `ended` and `lost` hold the engine's words on each worker. One that is in no list counts as lost: the
    engine has given it up without seeing it end. `addresses` are where its workers look for the server.

    Return the members to stop, and for each whether it is over, so that it can be released after that.
    """
    if (state := cluster.pools.pool_states.get(engine.pool)) is None:
        return {}
    members = [each for each in state.members.values() if each.engine == engine and each.stage is not Stage.WANTED]
    if state.settings is None or Engine.of(state.name, state.settings) == engine:
        state.delay = next((pending[name] for name in state.starting if pending.get(name)), "")
        if addresses and (late := next((name for name in state.starting if name in running), None)):
            unreached = f"{late} has started, and has yet to reach the server at {' or '.join(addresses)}"
            state.delay = state.delay or unreached
        if state.unanswered:
            state.failures, state.next_try = 0, 0.0
            state.unanswered = False
            cluster.pools.is_stale = True
    to_stop = {}
    for member in members:
        name = member.name
        if name in ended or (engine.provider == LOCAL and name not in pending and name not in running):
            state.ended_at.setdefault(name, cluster.now)
        words = ended.get(name) or (lost or {}).get(name, "")
        is_over = name not in pending and name not in running and _handle_ended(cluster, state, member, words)
        if name in state.idle and _is_given_up(cluster, name):
            _stop(cluster, member)
        if member.stage is Stage.STOPPING:
            to_stop[name] = is_over
            if name in pending and name not in state.abandoned:  # Ray cannot withdraw a job that waits
                state.abandoned.add(name)
                cluster.pools.is_stale = True
    return to_stop


def _is_given_up(cluster: ClusterState, name: str) -> bool:
    """Return whether this worker has been silent for `lost_after`."""
    worker = cluster.ledger.workers.get(name)
    return worker is not None and not worker.connected and cluster.now >= worker.heard_at + cluster.settings.lost_after


def _handle_ended(cluster: ClusterState, state: PoolState, member: Member, words: str) -> bool:
    """Deal with a member that its engine no longer runs. Return False while its tasks may still be running."""
    worker = cluster.ledger.workers.get(member.name)
    if worker is None and member.stage is Stage.ASKED:
        failed(cluster, member.engine, f"worker {member.name} ended before it attached{': ' if words else ''}{words}")
    if member.stage is not Stage.STOPPING:
        _stop(cluster, member)
    if worker is None:
        return True
    if worker.connected:
        return False
    if worker.allocations and member.name not in state.ended_at:
        _replace_lost(cluster, state, member.name, words)
        return False
    # Ray kills only a job's own process group. The agent, which is outside it, then ends the tasks.
    is_winding_up = member.settings.provider == "ray" and bool(worker.allocations)
    if is_winding_up and cluster.now < state.ended_at[member.name] + cluster.settings.kill_grace + _KILL_SECONDS:
        return False
    membership.forget(cluster, member.name, f"its worker ended{': ' if words else ''}{words}")
    return True


def _replace_lost(cluster: ClusterState, state: PoolState, name: str, words: str) -> None:
    """Stop counting a worker whose node may only be cut off. Its tasks are treated like those of any silent worker."""
    if name not in state.abandoned:
        state.abandoned.add(name)
        state.error = (
            f"the engine has lost worker {name}{f' ({words})' if words else ''}, whose tasks may still be running."
            f" If its node is dead, an admin can run `taskyard forget {name}`."
        )
        state.error_at = cluster.now
        cluster.pools.is_stale = True


def release(cluster: ClusterState, name: str) -> None:
    """Drop a member of which its engine has nothing left."""
    if name in cluster.ledger.workers or (member := cluster.pools.members.pop(name, None)) is None:
        return
    state = cluster.pools.pool_states[member.pool]
    del state.members[name]
    state.classify(name, None, cluster.now)
    state.abandoned.discard(name)
    state.ended_at.pop(name, None)
    cluster.effects.changes.members[name] = None
    cluster.pools.is_stale = True


def forget(cluster: ClusterState, name: str) -> None:
    """Carry out `taskyard forget`. For a member that its engine will never account for, that is the only way out."""
    member = cluster.pools.members.get(name)
    if member is None or name in cluster.ledger.workers:
        membership.forget(cluster, name)
    elif member.stage is Stage.STOPPING:
        release(cluster, name)
    else:
        _stop(cluster, member)


def stop_unused(cluster: ClusterState) -> None:
    """Stop the members that run no tasks, because the server is stopping.

    Workers with tasks stay, since their results must reach the server's next start.
    """
    for state in cluster.pools.pool_states.values():
        for name in [*state.starting, *state.idle, *state.busy]:
            worker = cluster.ledger.workers.get(name)
            if worker is None or all(each.job.kind.is_long_running for each in worker.allocations.values()):
                _stop(cluster, state.members[name])
