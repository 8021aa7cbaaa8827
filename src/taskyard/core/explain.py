"""Why a task waits: the admission rules asked again, with their answers put into words. Nothing here changes state."""

from dataclasses import dataclass, field
from functools import cached_property

from taskyard.core import (
    admission,
    deadlocks,
    demand,
    dispatch,
    eviction,
    lifetime,
    parts,
    pool_reasons,
    queues,
    reservation,
    wording,
)
from taskyard.core.admission import Refusal
from taskyard.core.job import Job, Lot
from taskyard.core.ledger import Room, Use, Worker
from taskyard.core.reservation import Reservation
from taskyard.core.yard import Yard
from taskyard.model.reasons import Code, Reason
from taskyard.model.records import Standing, Verdict
from taskyard.model.resources import Shape
from taskyard.model.spans import Span
from taskyard.model.states import UNSTARTED
from taskyard.model.text import plural
from taskyard.model.wire import Key


@dataclass(slots=True)
class Explanation:
    waiting: int = 0
    shape: Shape | None = None
    reasons: list[Reason] = field(default_factory=list)
    expected_in_seconds: float | None = None
    expected_because: str = ""
    can_fit: bool = True


class Explainer:
    """Good until the yard changes. It remembers what it has worked out, so that many jobs cost little more than one."""

    def __init__(self, yard: Yard) -> None:
        self.yard = yard
        self.reserved = reservation.standing(yard) or reservation.first_of(yard, yard.order.heads())
        self._surveys: dict[Shape, _Survey] = {}
        self._near_the_claim = {
            sharer
            for worker in (self.reserved.claim.workers if self.reserved else ())
            for sharer in yard.ledger.sharers(worker.room, (gpu.uuid for gpu in worker.offer.gpus))
        }

    def explain(self, job: Job, spans: list[Span]) -> Explanation:
        found = Explanation()
        own: dict[tuple[Code, str, str], int] = {}
        lots: dict[int, bool] = {}  # and whether any of its tasks waits only for a worker
        for span in spans:
            for start, stop, standing in job.tasks.runs(*span):
                if standing.state in UNSTARTED:
                    found.waiting += stop - start
                    causes = self._own_causes(job, standing)
                    lots[standing.terms] = lots.get(standing.terms, False) or not causes
                    for cause in causes:
                        own[cause] = own.get(cause, 0) + stop - start
        for number, ready in lots.items():
            if job.id in self.yard.borrowers and (reason := self._deadlocks.get(job.lot(number))):
                found.reasons.append(reason)
            self._add_refusals(found, job.lot(number), ready)
        for (code, message, remedy), count in own.items():
            subject = f"{plural(count, 'task')}: " if job.tasks.size > 1 and count < found.waiting else ""
            found.reasons.append(Reason(code, subject + message, 0, remedy))
        return found

    @cached_property
    def _deadlocks(self) -> dict[Lot, Reason]:
        return deadlocks.reasons(self.yard)

    def _own_causes(self, job: Job, standing: Standing) -> list[tuple[Code, str, str]]:
        if standing.out:
            lane = self.yard.ledger.assignments[standing.assignment].lane
            worker = lane.worker
            if worker.connected and lane.replica and self._is_loading(lane.replica):
                return [(Code.CONTEXT, f"its context (job {lane.lot.shape.context}) is loading on {worker.name}", "")]
            if worker.connected and lane.backlog and len(lane.running) >= lane.slots:
                return [(Code.STARTING, f"in the backlog of {worker.name}, behind others of its job", "")]
            if worker.connected:
                return [(Code.STARTING, f"sent to {worker.name}, and about to start", "")]
            remedy = f"Start that worker again or, if it is dead, run `taskyard forget {worker.name}`."
            return [(Code.STARTING, f"sent to {worker.name}, which has fallen silent", remedy)]
        causes = []
        if standing.held:
            causes.append((Code.HELD, "it is held until it is released", f"Run `taskyard release {job.id}`."))
        if job.awaits_others or standing.gate is Verdict.PENDING:
            causes.append((Code.DEPENDENCY, self._awaited(job, standing), ""))
        if standing.backing_off:
            causes.append((Code.BACK_OFF, "pausing after a failure, before the next retry", ""))
        if job.nodes and not causes and job.lot(standing.terms).ready.count < job.nodes:
            causes.append((Code.STARTING, "waiting to start together with the job's other tasks", ""))
        if job.at_max_running and not job.lot(standing.terms).holds:
            remedy = f"Run `taskyard update {job.id} --max-running N` to let more run."
            causes.append((Code.MAX_RUNNING, f"the job is at its --max-running of {job.plan.max_running}", remedy))
        return causes

    def _is_loading(self, replica: Key) -> bool:
        assignment = self.yard.ledger.assignments.get(replica[0])
        return assignment is not None and replica not in assignment.lane.running

    def _awaited(self, job: Job, standing: Standing) -> str:
        awaited = []
        for need in job.needs:
            if need.kind == "after-each":
                if standing.gate is Verdict.PENDING:
                    awaited.append(f"the same index of job {need.parent} to succeed")
            elif need.verdict is Verdict.PENDING:
                parent = self.yard.jobs[need.parent]
                task = f"task {parent.id}.{parent.indexes.index(need.position)}" if need.position >= 0 else ""
                event = "end" if need.kind == "after-any" else need.kind.partition("-")[2] or "succeed"
                awaited.append(f"{task or f'job {parent.id}'} to {event}")
        more = f", and {len(awaited) - 3} more" if len(awaited) > 3 else ""
        return f"waiting for {', '.join(awaited[:3])}{more}"

    def _add_refusals(self, found: Explanation, lot: Lot, ready: bool) -> None:
        """A task that waits for something else is still told that it could never fit."""
        yard, job = self.yard, lot.job
        if (shape := demand.next_shape(yard, lot)) is None:
            found.shape = lot.shape
            message = f"every replica of its context (job {lot.shape.context}) is busy, or is where it may not run"
            if ready:
                found.reasons.append(Reason(Code.CONTEXT, message, 0, "Wait, or raise the context's max_replicas."))
            return
        found.shape = shape
        if shape not in self._surveys:
            self._surveys[shape] = _Survey(yard, shape)
        survey = self._surveys[shape]
        pools = pool_reasons.of_pools(yard, lot)
        can_fit = (survey.can_fit or pools.can_fit) and not queues.cap_never_met(yard, shape)
        found.can_fit &= can_fit
        if not ready and can_fit:
            return
        cap = queues.cap_in_the_way(yard, shape, job.plan.user)
        pools_answer = (pools.can_fit and not cap) or not (pools.can_fit or survey.can_fit)
        if pools_answer:
            found.reasons += pools.reasons
        if not yard.ledger.workers:
            if cap and pools.can_fit:
                found.reasons.append(wording.cap_reason(yard, cap, job, shape))
            elif not yard.settings.pools:
                found.reasons.append(_NO_WORKERS)
            return
        if lot.holds:
            names = {place.worker.name for hold in yard.ledger.holds if hold.lot is lot for place in hold.places}
            message = f"room is held for it on {', '.join(sorted(names)[:3])}, while preemptible tasks stop"
            found.reasons.append(Reason(Code.EVICTING, message, len(names), "That takes kill_grace at most."))
            if not lot.queued:
                return
        refused = _beside_pools(yard, survey.refused, shape) if pools_answer and pools.reasons else dict(survey.refused)
        free = [each for each in survey.admitting if lifetime.lasts(yard, each, lot)]
        if old := [each for each in (*survey.admitting, *survey.evictable) if not lifetime.lasts(yard, each, lot)]:
            found.reasons.append(pool_reasons.too_old(yard, lot, old))
        if job.context and shape.on != lot.shape.on and (others := refused.pop(admission.NOT_NAMED, None)):
            message = f"its context (job {lot.shape.context}) is idle only on {', '.join(shape.on[:3])}"
            found.reasons.append(Reason(Code.CONTEXT, message, len(others), ""))
        if cap := self._cap(lot, shape, free):
            found.reasons.append(wording.cap_reason(yard, cap, job, shape))
        elif ready and self.reserved and yard.binds(self.reserved.claim, lot):
            takers = [worker for worker in (*free, *survey.evictable) if worker in self._near_the_claim]
            if reserved := [worker for worker in takers if self._is_reserved(self.reserved, lot, shape, worker)]:
                refused[admission.RESERVED] = reserved
            free = [worker for worker in free if worker not in reserved] if reserved else free
        if shape.nodes and (not cap or not survey.can_fit):
            found.reasons.append(wording.nodes_reason(job, shape, survey.ever, len(free)))
        elif ready and free and not cap:
            found.reasons.append(wording.round_reason(*parts.left(job), free) if lot.shape.undealt else _NEXT)
        if ready and self.reserved and self.reserved.claim.lot is lot:
            found.expected_in_seconds = self.reserved.start - yard.now
            found.expected_because = wording.basis(self.reserved)
        # What will pass comes first, since that is what the task is really waiting for.
        for refusal in sorted(refused, key=_PASSING_FIRST.index):
            if refusal is admission.BARRED:
                found.reasons.append(wording.barred_reason(yard, lot, refused[refusal]))
            else:
                found.reasons.append(wording.refusal_reason(yard, refusal, refused[refusal], job, shape, self.reserved))

    def _cap(self, lot: Lot, shape: Shape, admitting: list[Worker]) -> str | None:
        yard, user = self.yard, lot.job.plan.user
        if (cap := queues.cap_in_the_way(yard, shape, user)) or not (shape.gpu_mem_bytes and admitting):
            return cap
        least = min(sum(share for _, share in dispatch.place_on(yard, each, shape).gpus) for each in admitting)
        return queues.cap_passed(yard, shape, user, shape.cpus, least)

    def _is_reserved(self, reserved: Reservation, lot: Lot, shape: Shape, worker: Worker) -> bool:
        yard = self.yard
        if admission.passes(admission.ROOM, worker, shape, yard.settings):
            return not reservation.allows(yard, reserved, lot, shape, [dispatch.place_on(yard, worker, shape)])
        clearing = eviction.Planner(yard, shape).clear(worker)
        return clearing is not None and not reservation.allows(yard, reserved, lot, shape, [clearing.place])


class _Survey:
    """Every worker's answer to one shape."""

    def __init__(self, yard: Yard, shape: Shape) -> None:
        self.refused: dict[Refusal, list[Worker]] = {}
        self.admitting: list[Worker] = []
        self.evictable: list[Worker] = []
        for _, worker in sorted(yard.ledger.workers.items()):
            answers = admission.refusals(admission.SUITABILITY, worker, shape, yard.settings)[:1]
            for refusal in (answers := answers or self._lack_of_room(yard, worker, shape)):
                self.refused.setdefault(refusal, []).append(worker)
            if not answers:
                self.admitting.append(worker)
        self.ever = _could_ever_take(yard, shape)
        self.can_fit = self.ever >= (shape.nodes or 1)

    def _lack_of_room(self, yard: Yard, worker: Worker, shape: Shape) -> list[Refusal]:
        """Tasks that it could evict are no reason, where something else stands in the way."""
        answers = admission.refusals(admission.ROOM, worker, shape, yard.settings)
        if not answers or shape.preemptible or not yard.ledger.preemptible_slots:
            return answers
        if firm := admission.refusals(admission.ROOM_AFTER_EVICTION, worker, shape, yard.settings):
            return [each for each in answers if each in firm or each in (admission.GPU_IN_USE, admission.GPU_LOST)]
        self.evictable.append(worker)
        return answers


def _beside_pools(yard: Yard, refused: dict[Refusal, list[Worker]], shape: Shape) -> dict[Refusal, list[Worker]]:
    """Less what the pools' own reasons say better: that their workers do not suit, or are on their way out."""
    lasting = _PASSING_FIRST[_PASSING_FIRST.index(admission.OVER_SPLIT) :]
    kept = dict(refused)
    for refusal in refused.keys() & {admission.DRAINING, *lasting}:
        kept[refusal] = [each for each in refused[refusal] if not _is_left_to_pools(yard, each, shape)]
    return {refusal: workers for refusal, workers in kept.items() if workers}


def _could_ever_take(yard: Yard, shape: Shape) -> int:
    """How many workers could each take one at the same time if all were idle, counted up to as many as it needs."""
    uses: dict[Room, Use] = {}
    gpus: dict[str, int] = {}
    count = 0
    for worker in yard.ledger.workers.values():
        if not _is_left_to_pools(yard, worker, shape) and admission.passes(
            admission.PERMANENT, worker, shape, yard.settings
        ):
            use = uses.setdefault(worker.room, Use(gpus))
            split = admission.split_cpus(worker, shape, yard.settings)
            if admission.fits(worker, use, shape) and (split is None or use.cpus + shape.cpus <= split):
                use.charge(shape, admission.pick_gpus(worker, use, shape) or (), +1)
                if (count := count + 1) >= shape.nodes:
                    break
    return count


def _is_left_to_pools(yard: Yard, worker: Worker, shape: Shape) -> bool:
    """A pool's workers come and go, so it is the pool that says what they could ever take."""
    if worker.offer.automatic:
        return bool(yard.settings.pools)
    return worker.record.belonging.pool in yard.settings.pools and not (shape.on or shape.nodes)


def misfit(yard: Yard, job: Job) -> str | None:
    """A warning, if there are workers and the job could never start on them."""
    lot = job.lot(job.plan.shown_terms)
    shape = demand.shape_on_a_new_worker(lot)
    pools, ever = pool_reasons.of_pools(yard, lot), _could_ever_take(yard, shape)
    if not (yard.ledger.workers or yard.settings.pools):
        return None
    if pools.can_fit:
        ever = shape.nodes or 1
    if ever == 0 and pools.reasons:
        reason = pools.reasons[0]
    elif ever == 0:
        refused: dict[Refusal, list[Worker]] = {}
        for worker in yard.ledger.workers.values():
            refused.setdefault(admission.refusals(admission.PERMANENT, worker, shape, yard.settings)[0], []).append(
                worker
            )
        refusal = min(refused, key=_PASSING_FIRST.index)
        reason = wording.refusal_reason(yard, refusal, refused[refusal], job, shape, None)
    elif ever < shape.nodes:
        reason = wording.nodes_reason(job, shape, ever, 0)
    elif cap := queues.cap_never_met(yard, shape):
        reason = wording.cap_reason(yard, cap, job, shape)
    else:
        return None
    return f"job {job.id} will wait, since no worker can ever fit it: {reason.message}.\n{reason.remedy}"


_NO_WORKERS = Reason(Code.NO_WORKERS, "no worker is attached", 0, "Start one: `taskyard worker`.")
_NEXT = Reason(Code.STARTING, "next in line for room that is free", 0, "")
_PASSING_FIRST = [
    admission.RESERVED,
    admission.SPLIT_IN_USE,
    admission.BUSY,
    admission.GPU_IN_USE,
    admission.GPU_LOST,
    admission.TASK_LIMIT,
    admission.MEMORY_PRESSURE,
    admission.DISK_PRESSURE,
    admission.SETTLING,
    admission.UPGRADING,
    admission.QUARANTINED,
    admission.BARRED,
    admission.DRAINING,
    admission.UNREACHABLE,
    admission.EXCLUDED,
    admission.OVER_SPLIT,
    admission.TOO_BIG,
    admission.UNKNOWN_RESOURCE,
    admission.OTHER_PYTHON,
    admission.LABELS,
    admission.NOT_NAMED,
    admission.AVOIDED,
    admission.NOT_THEIRS,
]
