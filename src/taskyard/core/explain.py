"""Why a task waits: the admission rules asked again, with their answers put into words. Nothing here changes state."""

from dataclasses import dataclass, field

from taskyard.core import admission, dispatch, reservation
from taskyard.core.admission import Refusal
from taskyard.core.job import Job, Lot
from taskyard.core.ledger import Worker
from taskyard.core.wording import refusal_reason
from taskyard.core.yard import Yard
from taskyard.model.reasons import Code, Reason
from taskyard.model.records import Standing, Verdict
from taskyard.model.resources import Shape
from taskyard.model.spans import Span
from taskyard.model.states import State
from taskyard.model.text import plural


@dataclass(slots=True)
class Explanation:
    waiting: int = 0
    shape: Shape | None = None
    reasons: list[Reason] = field(default_factory=list)
    expected_in_seconds: float | None = None
    can_fit: bool = True


class Explainer:
    """Good until the yard changes. It remembers what it has worked out, so that many jobs cost little more than one."""

    def __init__(self, yard: Yard) -> None:
        self.yard = yard
        self.reserved = reservation.find(yard, before=None)
        self._refusals: dict[Shape, tuple[dict[Refusal, list[Worker]], list[Worker], bool]] = {}

    def explain(self, job: Job, spans: list[Span]) -> Explanation:
        found = Explanation()
        own: dict[tuple[Code, str, str], int] = {}
        lots: dict[int, bool] = {}  # and whether any of its tasks waits only for a worker
        for span in spans:
            for start, stop, standing in job.tasks.runs(*span):
                if standing.state in (State.WAITING, State.HELD):
                    found.waiting += stop - start
                    causes = self._own_causes(job, standing)
                    lots[standing.terms] = lots.get(standing.terms, False) or not causes
                    for cause in causes:
                        own[cause] = own.get(cause, 0) + stop - start
        for number, ready in lots.items():
            self._add_refusals(found, job, number, ready)
        for (code, message, remedy), count in own.items():
            subject = f"{plural(count, 'task')}: " if job.tasks.size > 1 and count < found.waiting else ""
            found.reasons.append(Reason(code, subject + message, 0, remedy))
        return found

    def _own_causes(self, job: Job, standing: Standing) -> list[tuple[Code, str, str]]:
        if standing.out:
            worker = self.yard.ledger.assignments[standing.assignment].lane.worker
            if worker.connected:
                return [(Code.STARTING, f"sent to {worker.name}, and about to start", "")]
            remedy = f"Start that worker again or, if it is dead, run `taskyard forget {worker.name}`."
            return [(Code.STARTING, f"sent to {worker.name}, which has fallen silent", remedy)]
        causes = []
        if standing.held:
            causes.append((Code.HELD, "held", f"Run `taskyard release {job.id}`."))
        if job.awaits_others or standing.gate is Verdict.PENDING:
            causes.append((Code.DEPENDENCY, self._awaited(job, standing), ""))
        if standing.backing_off:
            causes.append((Code.BACK_OFF, "pausing after a failure, before the next retry", ""))
        if job.at_max_running:
            remedy = f"Run `taskyard update {job.id} --max-running N` to let more run."
            causes.append((Code.MAX_RUNNING, f"the job is at its --max-running of {job.plan.max_running}", remedy))
        return causes

    def _awaited(self, job: Job, standing: Standing) -> str:
        awaited = []
        for need in job.needs:
            if need.kind == "after-each":
                if standing.gate is Verdict.PENDING:
                    awaited.append(f"the same index of job {need.parent} to succeed")
            elif need.verdict is Verdict.PENDING:
                parent = self.yard.jobs[need.parent]
                task = f"task {parent.id}.{parent.indexes.index(need.position)}" if need.position >= 0 else ""
                awaited.append(f"{task or f'job {parent.id}'} to {'end' if need.kind == 'after-any' else 'succeed'}")
        more = f", and {len(awaited) - 3} more" if len(awaited) > 3 else ""
        return f"waiting for {', '.join(awaited[:3])}{more}"

    def _add_refusals(self, found: Explanation, job: Job, number: int, ready: bool) -> None:
        """A task that waits for something else is still told that it could never fit."""
        yard = self.yard
        found.shape = shape = job.plan.terms[number].shape
        refused, admitting, can_fit = self._ask(shape)
        found.can_fit &= can_fit
        if not ready and can_fit:
            return
        if not yard.ledger.workers:
            found.reasons.append(Reason(Code.NO_WORKERS, "no worker is attached", 0, "Start one: `taskyard worker`."))
            return
        lot = job.lots.get(number)
        if ready and lot:
            if reserved := [worker for worker in admitting if self._is_reserved(lot, worker)]:
                refused = refused | {admission.RESERVED: reserved}
            if len(reserved) < len(admitting):
                found.reasons.append(Reason(Code.STARTING, "next in line for room that is free", 0, ""))
            if self.reserved and self.reserved.claim.lot is lot and self.reserved.certain:
                found.expected_in_seconds = self.reserved.start - yard.now
        # What will pass comes first, since that is what the task is really waiting for.
        for refusal in sorted(refused, key=_PASSING_FIRST.index):
            found.reasons.append(refusal_reason(refusal, refused[refusal], job, shape, yard.settings, self.reserved))

    def _is_reserved(self, lot: Lot, worker: Worker) -> bool:
        if self.reserved is None or self.reserved.claim.lot is lot:
            return False
        # A lot that is not the head of its line waits for the head, whatever its own estimate would allow.
        head = self.yard.order.head_of(lot)
        return not reservation.allows(self.yard, self.reserved, head, worker, dispatch.gpus_for(self.yard, lot, worker))

    def _ask(self, shape: Shape) -> tuple[dict[Refusal, list[Worker]], list[Worker], bool]:
        """Who refuses and why, who admits, and whether anyone ever could."""
        if shape not in self._refusals:
            settings = self.yard.settings
            refused: dict[Refusal, list[Worker]] = {}
            admitting, can_fit = [], False
            for _, worker in sorted(self.yard.ledger.workers.items()):
                can_fit = can_fit or admission.passes(admission.PERMANENT, worker, shape, settings)
                answers = admission.refusals(admission.SUITABILITY, worker, shape, settings)[:1]
                for refusal in (answers := answers or admission.refusals(admission.ROOM, worker, shape, settings)):
                    refused.setdefault(refusal, []).append(worker)
                if not answers:
                    admitting.append(worker)
            self._refusals[shape] = refused, admitting, can_fit
        return self._refusals[shape]


def misfit(yard: Yard, job: Job) -> str | None:
    """A warning, if there are workers and none of them could ever take the job."""
    shape, workers = job.plan.terms[job.plan.shown_terms].shape, yard.ledger.workers.values()
    if not workers or any(admission.passes(admission.PERMANENT, worker, shape, yard.settings) for worker in workers):
        return None
    refused: dict[Refusal, list[Worker]] = {}
    for worker in workers:
        refused.setdefault(admission.refusals(admission.PERMANENT, worker, shape, yard.settings)[0], []).append(worker)
    refusal = min(refused, key=_PASSING_FIRST.index)
    reason = refusal_reason(refusal, refused[refusal], job, shape, yard.settings, None)
    return f"job {job.id} will wait, since no worker can ever fit it. {reason.message}.\n{reason.remedy}"


_PASSING_FIRST = [
    admission.RESERVED,
    admission.BUSY,
    admission.GPU_IN_USE,
    admission.TASK_LIMIT,
    admission.MEMORY_PRESSURE,
    admission.DISK_PRESSURE,
    admission.SETTLING,
    admission.QUARANTINED,
    admission.DRAINING,
    admission.UNREACHABLE,
    admission.EXCLUDED,
    admission.TOO_BIG,
    admission.UNKNOWN_RESOURCE,
    admission.LABELS,
    admission.NOT_NAMED,
    admission.AVOIDED,
]
