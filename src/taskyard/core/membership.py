"""Workers that join, report, fall silent and leave."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from taskyard.core import (
    admission,
    attempts,
    backlog,
    contexts,
    handbacks,
    lifetime,
    quarantine,
    queues,
    rerouting,
    time_limits,
)
from taskyard.core.ledger import Assignment, Worker
from taskyard.core.yard import Yard
from taskyard.model import settings
from taskyard.model.errors import NotFound, TaskyardError
from taskyard.model.members import Stage, starts_alike
from taskyard.model.records import ANYONES, Belonging, WorkerRecord
from taskyard.model.resources import Load, Offer
from taskyard.model.spans import Span, positions
from taskyard.model.states import WorkerState
from taskyard.model.text import quoted
from taskyard.model.units import format_duration
from taskyard.model.wire import Configure, Hello, Key, Recall, Report, Welcome

_LONGEST_HEARTBEAT_SECONDS = 2.0


def join(yard: Yard, hello: Hello, welcome: Welcome, belonging: Belonging = ANYONES) -> Worker:
    """Take a worker in, and settle every attempt that it was thought to have."""
    name = hello.offer.name
    record = WorkerRecord(offer=hello.offer, journal_id=hello.journal_id, boot_id=hello.boot_id, belonging=belonging)
    member = yard.pools.members.get(name)
    if member and member.pool != belonging.pool:
        raise TaskyardError(f"the name {name} is kept for a worker of pool {member.pool}. Choose another --name.")
    if belonging.pool and not member:
        raise TaskyardError(f"pool {belonging.pool} no longer wants the worker {name}. It starts others as it needs.")
    record.draining, record.life = _is_stopping(yard, name), lifetime.life_of(yard, hello)
    worker = yard.ledger.workers.get(name) or _under_earlier_name(yard, hello, belonging)
    if worker is None:
        worker, rebooted = enrol(yard, record), False
    else:
        rebooted = worker.offer.host == hello.offer.host and worker.record.boot_id != hello.boot_id
        _check_same_owner(worker, belonging)
        _check_same_worker(worker, hello, rebooted)
        if rebooted and worker.record.journal_id == hello.journal_id:
            _settle_neighbours(yard, worker)
        _unlist(yard, worker)
        if worker.name != name:
            yard.effects.changes.workers[worker.name], worker.name = None, name
        record.draining = worker.record.draining
        worker.record, worker.offer = record, hello.offer
        # What this step had for the earlier link, such as an Ack, would mean something else on the new one.
        yard.effects.messages = [message for message in yard.effects.messages if message[0] != name]
    worker.connected, worker.leaving, worker.load, worker.heard_at = True, hello.leaving, hello.load, yard.now
    worker.has_unread = False
    worker.ends_at = yard.now + hello.life_left_seconds if record.life else None
    yard.ledger.add_worker(worker)
    yard.effects.changes.workers[name] = record
    yard.send(worker, welcome)
    yard.send(worker, _configuration(yard))
    watch_silence(yard, worker)
    _skip_used_ids(yard, hello)

    listed = {news.key for news in hello.running} | set(hello.ended)
    if rebooted or not hello.journal_whole:
        cause = "its host was restarted" if rebooted else "its worker has no complete record of it"
        _settle_all(yard, worker, listed.__contains__, never_started=False, detail=cause)
    else:
        _settle_all(yard, worker, listed.__contains__, never_started=True, detail="its worker no longer has it")
    for lane in worker.lanes.values():
        lane.written_off = False
        lane.stopping.clear()
        yard.changed_lanes[lane.id] = lane
    worker.strays = set()
    for news in hello.running:
        if assignment := attempts.find(yard, worker, news.key):
            attempts.started(yard, assignment, news)
        else:
            worker.strays.add(news.key)
            yard.send(worker, Recall(news.key[0], [(news.key[1], news.key[1] + 1)], stop=True))
    time_limits.send_all(yard, worker)
    yard.ledger.reconsider(worker)
    for key in hello.ended:
        if assignment := attempts.find(yard, worker, key):
            attempts.awaited(yard, assignment, key)
    return worker


def _under_earlier_name(yard: Yard, hello: Hello, belonging: Belonging) -> Worker | None:
    """Find the absent worker whose journal this one has. Its name has changed with that of its host."""
    if hello.store_id is None or belonging.pool:  # the journal is new, and a pool knows its workers by name
        return None
    for worker in yard.ledger.workers.values():
        record = worker.record
        if record.journal_id == hello.journal_id and record.belonging.user == belonging.user and not worker.connected:
            return worker
    return None


def _skip_used_ids(yard: Yard, hello: Hello) -> None:
    """Never give a worker an assignment id that it has seen, which a store that went back in time would do."""
    if hello.last_assignment > yard.last_assignment:
        yard.last_assignment = hello.last_assignment
        yard.saved_counters = replace(yard.saved_counters, assignment=hello.last_assignment)  # these are not new


def _is_stopping(yard: Yard, name: str) -> bool:
    return name in yard.pools.members and yard.pools.members[name].stage is Stage.STOPPING


def _has_served(yard: Yard, name: str) -> bool:
    """Whether its pool has no further use for it, whatever the demand."""
    if (member := yard.pools.members.get(name)) is None:
        return False
    is_current = starts_alike(member.settings, yard.settings.pools.get(member.pool))
    return member.stage is Stage.STOPPING or not (is_current and member.settings.retain)


def enrol(yard: Yard, record: WorkerRecord) -> Worker:
    return Worker(record.offer.name, record, record.offer, yard.ledger.room(record.offer.room), yard.now)


def _check_same_owner(worker: Worker, claim: Belonging) -> None:
    known = worker.record.belonging
    if known.user != claim.user:
        raise TaskyardError(
            f"the name {worker.name} belongs to a worker of {known.user}.\n"
            f"Choose another --name or, if that worker is gone, have its owner run `taskyard forget {worker.name}`."
        )
    if not claim.serves_all and any(lane.lot.job.plan.user != claim.user for lane in worker.lanes.values()):
        raise TaskyardError(f"worker {worker.name} still holds other users' tasks. Start it as it was started before.")


def _check_same_worker(worker: Worker, hello: Hello, rebooted: bool) -> None:
    if worker.record.journal_id == hello.journal_id:
        return
    if worker.connected:
        raise TaskyardError(f"a worker named {worker.name} is already attached. Choose another --name.")
    if worker.lanes and not rebooted:
        raise TaskyardError(
            f"an earlier worker named {worker.name} may still be running tasks on {worker.offer.host}.\n"
            f"Choose another --name or, if that worker is dead, run `taskyard forget {worker.name}`."
        )


def _settle_neighbours(yard: Yard, witness: Worker) -> None:
    """The boot that the witness last ran under is over, and so are the attempts of the workers that shared it.

    Another boot id alone proves nothing, since different machines can have the same host name.
    """
    boot = witness.offer.host, witness.record.boot_id
    neighbours = [
        each
        for each in yard.ledger.workers.values()
        if each is not witness and (each.offer.host, each.record.boot_id) == boot
    ]
    if any(each.connected for each in neighbours):  # it may be the journal that has moved
        return
    says = witness.record.belonging
    for each in neighbours:
        theirs = each.record.belonging
        if says.serves_all or says.trusted or (theirs.user == says.user and not theirs.serves_all):
            _settle_all(yard, each, lambda key: False, never_started=False, detail="its host was restarted")


def _settle_all(yard: Yard, worker: Worker, kept: Callable[[Key], bool], *, never_started: bool, detail: str) -> None:
    """Every attempt of the worker that is not `kept` is over."""
    for assignment in _assignments(worker):
        for position in positions(assignment.positions):
            key = assignment.id, position
            if kept(key):
                continue
            if never_started and key not in assignment.lane.running:
                attempts.returned(yard, assignment, [(position, position + 1)])
            else:
                attempts.died(yard, assignment, position, detail)


def _assignments(worker: Worker) -> list[Assignment]:
    return [assignment for lane in worker.lanes.values() for assignment in lane.assignments.values()]


def report(yard: Yard, worker: Worker, news: Report) -> None:
    worker.heard_at = yard.now
    for start in news.started:
        if assignment := attempts.find(yard, worker, start.key):
            attempts.started(yard, assignment, start)
            quarantine.launched(yard, assignment.lane.lot.job, worker)
    for end in news.ended:
        assignment = attempts.find(yard, worker, end.key)
        if assignment and (end.count == 1 or _has_all(assignment, end.key[1], end.count)):
            attempts.ended(yard, assignment, end)
        if worker.strays:
            _drop_strays(yard, worker, end.key[0], [(end.key[1], end.key[1] + end.count)])
    for assignment_id, spans in news.returned:
        if (assignment := yard.ledger.assignments.get(assignment_id)) and assignment.lane.worker is worker:
            for position in handbacks.count(yard, assignment, spans, news):
                attempts.give_up(yard, assignment, position, handbacks.detail(worker))
            attempts.returned(yard, assignment, spans)
        if worker.strays:
            _drop_strays(yard, worker, assignment_id, spans)
    if news.load is not None:
        _measure(yard, worker, news.load)
    if admission.lost_gpus(worker):
        _clear_lost_gpus(yard, worker)
    yard.reports += 1
    worker.report_number, worker.round_trip_seconds = yard.reports, news.round_trip_seconds
    yard.backlog_limit.note(worker, backlog.measure(yard, worker) if worker.state is WorkerState.READY else None)
    yard.rerank(worker)
    if news.leaving and not worker.leaving:
        worker.leaving = True
        yard.ledger.reconsider(worker)
    if news.gone:
        _settle_all(yard, worker, lambda key: False, never_started=True, detail="its worker left")
        disconnect(yard, worker)
        # A worker that was drained stays drained when it comes back, which a pool's never does.
        if not worker.record.draining or worker.record.belonging.pool:
            _remove(yard, worker)


def _drop_strays(yard: Yard, worker: Worker, assignment_id: int, spans: list[Span]) -> None:
    """Note that the worker no longer holds these attempts, if they are ones that the ledger does not know."""
    over = {key for key in worker.strays if key[0] == assignment_id and any(a <= key[1] < b for a, b in spans)}
    if over:
        worker.strays -= over
        yard.ledger.reconsider(worker)


def _has_all(assignment: Assignment, first: int, count: int) -> bool:
    """If not, ending them would free slots that were never charged."""
    return sum(stop - start for start, stop in assignment.positions.within(first, first + count)) == count


def _measure(yard: Yard, worker: Worker, load: Load) -> None:
    """Most reports change nothing that placement looks at, and so wake nothing."""
    before = _as_placement_sees(yard, worker)
    worker.load = load
    if load.found and (load.found.gpus, load.found.problem) != (worker.offer.gpus, worker.offer.problem):
        _revise_offer(yard, worker, replace(worker.offer, gpus=load.found.gpus, problem=load.found.problem))
    elif before is None:
        yard.ledger.reconsider(worker)
    elif before != _as_placement_sees(yard, worker):
        yard.ledger.touch(worker, opening=True)


def _revise_offer(yard: Yard, worker: Worker, offer: Offer) -> None:
    _unlist(yard, worker)
    worker.offer = worker.record.offer = offer
    yard.ledger.add_worker(worker)
    yard.effects.changes.workers[worker.name] = worker.record


def _clear_lost_gpus(yard: Yard, worker: Worker) -> None:
    """Take away whatever would send more work to a withdrawn GPU: holds, backlogs and idle replicas.

    Running tasks are left alone, since a GPU that does not answer NVML may still be computing.
    """
    lost = admission.lost_gpus(worker).keys()
    for hold in list(yard.ledger.holds):
        if any(uuid in lost for place in hold.places for uuid, _ in place.gpus):
            yard.drop_hold(hold)
    for lane in worker.lanes.values():
        if not admission.is_on_lost_gpu(yard.ledger, lane):
            continue
        if lane.backlog:
            yard.changed_lanes[lane.id] = lane
        if lane.lot.job.plan.replicas:
            for replica in contexts.replicas(yard, lane.lot.job):
                if replica.lane is lane and replica.is_idle:
                    contexts.retire(yard, replica, "its GPU was withdrawn")


def _as_placement_sees(yard: Yard, worker: Worker) -> object:
    if (load := worker.load) is None:
        return None
    limits = yard.settings
    return (
        round(load.memory_percent),
        load.memory_percent >= limits.max_memory_percent,
        admission.is_short_of_disk(load, limits),
        admission.unavailable_gpus(worker, limits),
    )


def disconnect(yard: Yard, worker: Worker) -> None:
    worker.connected = False
    yard.backlog_limit.note(worker, None)
    yard.ledger.reconsider(worker)


def watch_silence(yard: Yard, worker: Worker) -> None:
    if yard.ledger.workers.get(worker.name) is not worker:
        return
    if worker.connected and worker.has_unread:
        worker.heard_at = yard.now
    unreachable_at = worker.heard_at + yard.settings.unreachable_after
    lost_at = worker.heard_at + yard.settings.lost_after
    if worker.connected and yard.now >= min(unreachable_at, lost_at):
        disconnect(yard, worker)  # whatever it has to say, it now says through `join`
        yard.effects.hang_ups.append(worker.name)
    if yard.now < lost_at:
        due = min(unreachable_at, lost_at) if worker.connected else lost_at
        yard.timers.set(("silence", worker.name), due, partial(watch_silence, yard, worker))
        return
    for lane in worker.lanes.values():
        if not lane.written_off:
            attempts.write_off(yard, lane, f"its worker was silent for {format_duration(yard.settings.lost_after)}")


def named(yard: Yard, name: str) -> Worker:
    if name not in yard.ledger.workers:
        raise NotFound(f"there is no worker named {quoted(name)}. `taskyard workers` lists them.")
    return yard.ledger.workers[name]


def set_draining(yard: Yard, name: str, draining: bool) -> None:
    worker = named(yard, name)
    if not draining and worker.record.draining and _has_served(yard, name):
        raise TaskyardError(f"the pool of worker {name} is stopping it, and starts another when work needs one.")
    worker.record.draining = draining
    yard.effects.changes.workers[name] = worker.record
    yard.ledger.reconsider(worker)
    if draining:
        yard.backlog_limit.note(worker, None)
        for lane in worker.lanes.values():
            backlog.recall(yard, lane, lane.backlog)
    else:
        quarantine.lift(yard, worker)
        rerouting.pardon(yard, worker)


def forget(yard: Yard, name: str, detail: str = "its worker was declared dead") -> None:
    worker = named(yard, name)
    if worker.connected:
        raise TaskyardError(f"worker {name} is alive and attached. Stop it, or use `taskyard drain {name}`.")
    _settle_all(yard, worker, lambda key: False, never_started=False, detail=detail)
    _remove(yard, worker)


def _remove(yard: Yard, worker: Worker) -> None:
    _unlist(yard, worker)
    yard.effects.changes.workers[worker.name] = None
    yard.timers.cancel(("silence", worker.name))
    quarantine.cancel_timers(yard, worker)
    if yard.claim:
        yard.claim.outlook.pop(worker, None)


def _unlist(yard: Yard, worker: Worker) -> None:
    for hold in [hold for hold in yard.ledger.holds if any(place.worker is worker for place in hold.places)]:
        yard.drop_hold(hold)
    yard.ledger.remove_worker(worker)


def configure(yard: Yard, changes: Mapping[str, settings.Value]) -> None:
    metric = yard.settings.backlog.metric
    yard.apply_settings(settings.changed(yard.chosen_settings, changes))
    queues.move_from_removed(yard, list(yard.jobs))
    for worker in yard.ledger.workers.values():
        if yard.settings.backlog.metric != metric:
            yard.backlog_limit.note(worker, None)
        yard.send(worker, _configuration(yard))
        # It has been beating at the old pace, so the new limits count from now.
        worker.heard_at = yard.now if worker.connected else worker.heard_at
        watch_silence(yard, worker)


def _configuration(yard: Yard) -> Configure:
    limits = yard.settings
    heartbeat = min(limits.unreachable_after / 4, limits.lost_after / 4, _LONGEST_HEARTBEAT_SECONDS)
    return Configure(heartbeat, limits.kill_grace, limits.min_free_disk)
