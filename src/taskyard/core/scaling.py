"""The size of each pool: which workers are wanted, drained and stopped.

The core only changes the stages of members. The server's driver reads those once they are saved, calls the providers,
and brings back what they say through the handlers at the end of this file.
"""

from collections.abc import Container, Mapping, Sequence

from taskyard.core import admission, filling, lifetime, membership
from taskyard.core.fleet import Fleet, Waiting
from taskyard.core.yard import Yard
from taskyard.model.members import Engine, Member, Stage, starts_alike
from taskyard.model.pool_settings import LOCAL, Pool

_FIRST_BACK_OFF_SECONDS = 2.0
_LONGEST_BACK_OFF_SECONDS = 300.0
_UNFIT_SECONDS = 60.0  # for which an idle worker may refuse all that waits, since a new one can be long in coming
_KILL_SECONDS = 3.0  # after the grace period, for an agent that has lost its job to have ended its tasks


def step(yard: Yard, *, due: bool) -> None:
    """After the pass, when what still waits has found no room."""
    pools, log = yard.pools, yard.ledger.room_changes
    if pools.settings_seen is not yard.settings:
        follow_settings(yard)
    if not pools.fleets or not (due or pools.is_stale or pools.waiting.stale or pools.changes_seen != log.version):
        return
    for name in reversed(log.since(pools.changes_seen)):
        if member := pools.members.get(name):
            _file(yard, member)
    pools.waiting.catch_up()
    for plan in filling.fill(yard):
        _resize(yard, plan)
    for fleet in list(pools.fleets.values()):
        _wake_for(yard, fleet)
        if not (fleet.settings or fleet.members):
            del pools.fleets[fleet.name]
    pools.changes_seen, pools.is_stale = log.version, False


def follow_settings(yard: Yard) -> None:
    pools = yard.pools
    pools.settings_seen, pools.is_stale, pools.waiting = yard.settings, True, Waiting()
    for name in yard.settings.pools:
        pools.fleet(name)
    if pools.fleets:
        pools.waiting.stale = dict(yard.jobs)
    for fleet in pools.fleets.values():
        before, pool = fleet.settings, yard.settings.pools.get(fleet.name)
        fleet.settings = pool
        if pool != before:  # it may be the cure
            fleet.failures, fleet.next_try, fleet.error, fleet.target = 0, 0.0, "", 0
        if not (before and starts_alike(before, pool)):
            fleet.sample = None
        engine = Engine.of(fleet.name, pool) if pool else None
        fleet.abandoned = {name for name, member in fleet.members.items() if member.engine != engine}
        for member in list(fleet.members.values()):
            _file(yard, member)
            if not starts_alike(member.settings, pool):
                _retire(yard, member)
            elif fleet.sample is None and (worker := yard.ledger.workers.get(member.name)):
                fleet.sample = worker.record


def _file(yard: Yard, member: Member) -> None:
    """Bring its stage and its group into line with its worker."""
    name, fleet = member.name, yard.pools.fleets[member.pool]
    worker = yard.ledger.workers.get(name)
    if worker and member.stage is Stage.ASKED:
        _set_stage(yard, member, Stage.ATTACHED)
        fleet.sample, fleet.failures = worker.record, 0
        yard.pools.waiting.open = dict(yard.pools.waiting.lines)
    is_busy = bool(worker and (worker.lanes or worker.slots))
    is_going = worker is None or worker.record.draining or worker.leaving
    if member.stage is Stage.ATTACHED and is_going and not is_busy:
        _stop(yard, member)
        return
    if member.stage is Stage.ATTACHED:
        fleet.file(name, fleet.busy if is_busy else fleet.idle, yard.now)
    else:
        fleet.file(name, fleet.stopping if member.stage is Stage.STOPPING else fleet.starting, yard.now)
    (fleet.draining.add if is_going and name in fleet.busy else fleet.draining.discard)(name)


def _set_stage(yard: Yard, member: Member, stage: Stage) -> None:
    member.stage = stage
    yard.effects.changes.members[member.name] = member
    yard.pools.is_stale = True


def _stop(yard: Yard, member: Member) -> None:
    if member.stage is Stage.WANTED:
        release(yard, member.name)
        return
    if (worker := yard.ledger.workers.get(member.name)) and not worker.record.draining:
        _drain(yard, member)
    _set_stage(yard, member, Stage.STOPPING)
    _file(yard, member)


def _drain(yard: Yard, member: Member) -> None:
    membership.set_draining(yard, member.name, True)
    yard.timers.set("pass", yard.now, yard.ask_for_pass)  # for its idle replicas, and any reservation that it had


def _retire(yard: Yard, member: Member) -> None:
    """It stops once it runs nothing."""
    if member.stage is Stage.ATTACHED:
        _drain(yard, member)
        _file(yard, member)
    elif member.stage is not Stage.STOPPING:
        _stop(yard, member)


def _resize(yard: Yard, plan: filling.Plan) -> None:
    fleet, pool, workers = plan.fleet, plan.pool, yard.ledger.workers
    if plan.longest and plan.life_seconds:
        for name in [name for name in fleet.idle if not lifetime.lasts(yard, workers[name], plan.longest)]:
            _stop(yard, fleet.members[name])
    _replace_the_unfit(yard, plan)

    if (excess := len(fleet.members) - len(fleet.stopping) - len(fleet.draining) - fleet.most) > 0:
        least_busy = sorted(fleet.busy.keys() - fleet.draining, key=lambda name: (workers[name].slots, name))
        for name in [*reversed(fleet.starting), *fleet.idle, *least_busy][:excess]:
            _retire(yard, fleet.members[name])

    fleet.target = min(max(len(fleet.busy) + plan.workers, pool.min), fleet.most)
    while _surplus(fleet) > 0 and (unused := _longest_unused(fleet, yard.now - pool.idle_timeout)):
        _stop(yard, fleet.members[unused])
    if yard.now >= fleet.next_try:
        for _ in range(min(-_surplus(fleet), fleet.most - fleet.size)):
            _want(yard, fleet, pool)


def _replace_the_unfit(yard: Yard, plan: filling.Plan) -> None:
    """An idle worker counts towards the target, so one that can take nothing would keep out one that can."""
    fleet, earlier, plan.fleet.unfit = plan.fleet, plan.fleet.unfit, {}
    for name in list(fleet.idle) if plan.shapes else ():
        worker, member = yard.ledger.workers[name], fleet.members[name]
        rules = (*admission.SUITABILITY, *admission.ROOM)
        if not worker.connected or any(admission.passes(rules, worker, each, yard.settings) for each in plan.shapes):
            continue
        if yard.now < (due := earlier.get(name, yard.now + _UNFIT_SECONDS)):
            fleet.unfit[name] = due
            continue
        refusal, *_ = admission.refusals(rules, worker, plan.shapes[0], yard.settings)
        fleet.error = f"worker {name} was stopped, since it could take no waiting task: {refusal.cause or refusal.code}"
        fleet.error_at = yard.now
        _stop(yard, member)


def _surplus(fleet: Fleet) -> int:
    """Of workers that run nothing. Negative while some are missing."""
    return len(fleet.starting) + len(fleet.idle) + min(len(fleet.busy), fleet.target) - fleet.target


def _longest_unused(fleet: Fleet, since: float) -> str | None:
    """One that has yet to start goes before one that could take a task at once."""
    firsts = (next(iter(group.items())) for group in (fleet.starting, fleet.idle) if group)
    return next((name for name, at in firsts if at <= since), None)


def _want(yard: Yard, fleet: Fleet, pool: Pool) -> None:
    while True:
        yard.last_member += 1
        if (name := f"{fleet.name}-{yard.last_member}") not in yard.ledger.workers:
            break
    member = Member(name, fleet.name, pool)
    yard.pools.add(member)
    _set_stage(yard, member, Stage.WANTED)
    _file(yard, member)


def _wake_for(yard: Yard, fleet: Fleet) -> None:
    times = [fleet.next_try] if fleet.next_try > yard.now else []
    times += fleet.unfit.values() if fleet.settings else ()
    if fleet.settings and _surplus(fleet) > 0:
        since = min(next(iter(group.values())) for group in (fleet.starting, fleet.idle) if group)
        times.append(since + fleet.settings.idle_timeout + 1e-6)  # whichever way the subtraction rounds
    timer = "pool", fleet.name
    if times and (min(times) != fleet.wake_at or timer not in yard.timers):
        fleet.wake_at = min(times)
        yard.timers.set(timer, fleet.wake_at, yard.ask_for_pass)


def ask(yard: Yard, name: str, server: str = "") -> Member | None:
    """The driver starts the worker once this is saved. None if it is no longer wanted."""
    member = yard.pools.members.get(name)
    if member is None or member.stage is not Stage.WANTED:
        return None
    member.asked_by = server
    _set_stage(yard, member, Stage.ASKED)
    return member


def refused(yard: Yard, name: str, words: str) -> None:
    """The engine may have made the worker all the same, so it is stopped like any other."""
    if (member := yard.pools.members.get(name)) and member.stage is Stage.ASKED:
        _stop(yard, member)
        failed(yard, member.engine, words)


def failed(yard: Yard, engine: Engine, words: str, *, unanswered: bool = False) -> None:
    fleet = yard.pools.fleets.get(engine.pool)
    if fleet is None or (fleet.settings and Engine.of(fleet.name, fleet.settings) != engine):
        return
    fleet.error, fleet.error_at, fleet.unanswered, yard.pools.is_stale = words, yard.now, unanswered, True
    if yard.now >= fleet.next_try:  # workers that were asked for together fail as one
        seconds = min(_FIRST_BACK_OFF_SECONDS * 2 ** min(fleet.failures, 20), _LONGEST_BACK_OFF_SECONDS)
        fleet.failures, fleet.next_try = fleet.failures + 1, yard.now + seconds * yard.random.uniform(0.5, 1)
    for name in [name for name in fleet.starting if fleet.members[name].stage is Stage.WANTED]:
        release(yard, name)


def listed(
    yard: Yard,
    engine: Engine,
    pending: Mapping[str, str],
    running: Container[str],
    ended: Mapping[str, str],
    addresses: Sequence[str] = (),
    lost: Mapping[str, str] | None = None,
) -> dict[str, bool]:
    """Take in a listing that was made after every start so far, with the engine's words on each worker.

    `addresses` are where its workers look for the server. A worker that is in no list counts as `lost`: the engine
    has given it up without seeing it end.

    Returns the members to stop, and for each whether it is over, so that it can be released after that.
    """
    if (fleet := yard.pools.fleets.get(engine.pool)) is None:
        return {}
    members = [each for each in fleet.members.values() if each.engine == engine and each.stage is not Stage.WANTED]
    if fleet.settings is None or Engine.of(fleet.name, fleet.settings) == engine:
        fleet.delay = next((pending[name] for name in fleet.starting if pending.get(name)), "")
        if addresses and (late := next((name for name in fleet.starting if name in running), None)):
            fleet.delay = (
                fleet.delay or f"{late} has started, and has yet to reach the server at {' or '.join(addresses)}"
            )
        if fleet.unanswered:
            fleet.failures, fleet.next_try, fleet.unanswered, yard.pools.is_stale = 0, 0.0, False, True
    to_stop = {}
    for member in members:
        name = member.name
        if name in ended or (engine.provider == LOCAL and name not in pending and name not in running):
            fleet.ended_at.setdefault(name, yard.now)
        words = ended.get(name) or (lost or {}).get(name, "")
        is_over = name not in pending and name not in running and _bury(yard, fleet, member, words)
        if name in fleet.idle and _is_given_up(yard, name):
            _stop(yard, member)
        if member.stage is Stage.STOPPING:
            to_stop[name] = is_over
            if name in pending and name not in fleet.abandoned:  # Ray cannot withdraw a job that waits
                fleet.abandoned.add(name)
                yard.pools.is_stale = True
    return to_stop


def _is_given_up(yard: Yard, name: str) -> bool:
    worker = yard.ledger.workers.get(name)
    return worker is not None and not worker.connected and yard.now >= worker.heard_at + yard.settings.lost_after


def _bury(yard: Yard, fleet: Fleet, member: Member, words: str) -> bool:
    """Deal with a member that its engine no longer runs. Return False while its tasks may still be running."""
    worker = yard.ledger.workers.get(member.name)
    if worker is None and member.stage is Stage.ASKED:
        failed(yard, member.engine, f"worker {member.name} ended before it attached{': ' if words else ''}{words}")
    if member.stage is not Stage.STOPPING:
        _stop(yard, member)
    if worker is None:
        return True
    if worker.connected:
        return False
    if worker.lanes and member.name not in fleet.ended_at:
        _replace_lost(yard, fleet, member.name, words)
        return False
    # Ray kills only a job's own process group. The agent, which is outside it, then ends the tasks.
    is_winding_up = member.settings.provider == "ray" and bool(worker.lanes)
    if is_winding_up and yard.now < fleet.ended_at[member.name] + yard.settings.kill_grace + _KILL_SECONDS:
        return False
    membership.forget(yard, member.name, f"its worker ended{': ' if words else ''}{words}")
    return True


def _replace_lost(yard: Yard, fleet: Fleet, name: str, words: str) -> None:
    """Stop counting a worker whose node may only be cut off. Its tasks are treated like those of any silent worker."""
    if name not in fleet.abandoned:
        fleet.abandoned.add(name)
        fleet.error = (
            f"the engine has lost worker {name}{f' ({words})' if words else ''}, whose tasks may still be running."
            f" If its node is dead, run `taskyard forget {name}`."
        )
        fleet.error_at, yard.pools.is_stale = yard.now, True


def release(yard: Yard, name: str) -> None:
    """Its engine has nothing left of it."""
    if name in yard.ledger.workers or (member := yard.pools.members.pop(name, None)) is None:
        return
    fleet = yard.pools.fleets[member.pool]
    del fleet.members[name]
    fleet.file(name, None, yard.now)
    fleet.abandoned.discard(name)
    fleet.ended_at.pop(name, None)
    yard.effects.changes.members[name], yard.pools.is_stale = None, True


def forget(yard: Yard, name: str) -> None:
    """`taskyard forget`. For a member that its engine will never account for, that is the only way out."""
    member = yard.pools.members.get(name)
    if member is None or name in yard.ledger.workers:
        membership.forget(yard, name)
    elif member.stage is Stage.STOPPING:
        release(yard, name)
    else:
        _stop(yard, member)


def stop_unused(yard: Yard) -> None:
    """For a server that is stopping. Workers with tasks stay, since their results must reach its next start."""
    for fleet in yard.pools.fleets.values():
        for name in [*fleet.starting, *fleet.idle, *fleet.busy]:
            worker = yard.ledger.workers.get(name)
            if worker is None or all(lane.lot.job.plan.replicas for lane in worker.lanes.values()):
                _stop(yard, fleet.members[name])
