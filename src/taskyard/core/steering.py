"""What an owner does to tasks after submitting them. A count that is returned is of the tasks affected."""

from collections.abc import Callable, Container
from functools import partial

from msgspec.structs import replace

from taskyard.core import queues
from taskyard.core.job import Job
from taskyard.core.yard import Yard
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.records import Standing
from taskyard.model.resources import Terms
from taskyard.model.signals import Whom
from taskyard.model.spans import Span
from taskyard.model.spec import Ask, terms_of
from taskyard.model.states import UNFINISHED, UNSTARTED, UNSUCCESSFUL, YET_TO_RUN, Cause, State
from taskyard.model.wire import Recall, Signal

Revise = Callable[[Terms], Terms]


def cancel(yard: Yard, job: Job, spans: list[Span], *, only_waiting: bool = False) -> int:
    def rule(old: Standing) -> Standing:
        in_doubt = old.state is State.LOST and old.assignment  # it may yet be found running, or be run again
        if old.state not in (UNSTARTED if only_waiting else UNFINISHED) and (only_waiting or not in_doubt):
            return old
        if old.out and only_waiting and job.nodes:
            return old
        if old.out:
            return replace(old, cancel_unstarted=True) if only_waiting else replace(old, cancel=True)
        return Standing(
            State.CANCELLED,
            old.terms,
            old.attempts,
            assignment=old.assignment,
            gate=old.gate,
            cancel=old.assignment > 0,
        )

    changed = yard.change(job, spans, rule)
    if changed and job.plan.replicas:  # or else a deployed replica would be loaded again at once
        job.plan.replicas.pinned = 0
        yard.touch_plan(job)
    _recall(yard, job, spans, stop=not only_waiting)
    return changed


def hold(yard: Yard, job: Job, spans: list[Span]) -> int:
    changed = yard.change(job, spans, partial(_set_held, job, True))
    _recall(yard, job, spans)
    return changed


def release(yard: Yard, job: Job, spans: list[Span]) -> int:
    return yard.change(job, spans, partial(_set_held, job, False))


def _set_held(job: Job, held: bool, old: Standing) -> Standing:
    """A skipped task is released too, or it would be held again once it is restored."""
    if old.cancel or old.cancel_unstarted:
        return old
    applies = _can_change(job, old) or old.requeue or (old.state is State.SKIPPED and not held)
    return job.reconsidered(replace(old, held=held)) if applies else old


def _can_change(job: Job, standing: Standing) -> bool:
    """A --nodes job counts as started once it has been sent out."""
    return standing.state in UNSTARTED and not (job.nodes and standing.out)


def is_starting(job: Job) -> bool:
    """Whether a task has a slot on a connected worker, which has yet to say that it has started."""
    return any(lane.worker.connected and len(lane.running) < lane.attempts <= lane.slots for lane in job.lanes.values())


def _recall(yard: Yard, job: Job, spans: list[Span], *, stop: bool = False) -> None:
    wanted: dict[int, list[Span]] = {}
    for start, end, standing in job.tasks.runs_in(spans):
        if standing.out and (stop or _can_change(job, standing)):
            wanted.setdefault(standing.assignment, []).append((start, end))
    for assignment, parts in wanted.items():
        yard.send(yard.ledger.assignments[assignment].lane.worker, Recall(assignment, parts, stop))


def signal(yard: Yard, job: Job, spans: list[Span], number: int, to: Whom = "all") -> int:
    sent = 0
    for start, stop, standing in job.tasks.runs_in(spans):
        if standing.state is State.RUNNING:
            worker = yard.ledger.assignments[standing.assignment].lane.worker
            for position in range(start, stop) if worker.connected else ():
                yard.send(worker, Signal((standing.assignment, position), number, to))
                sent += 1
    return sent


def update(yard: Yard, job: Job, spans: list[Span], revise: Revise) -> int:
    """Give new terms to the tasks that have not started."""
    spans, applies = extent(job, spans), takes_new_terms(job)
    if not (job.plan.accepting or any(applies(standing) for *_, standing in job.tasks.runs_in(spans))):
        return 0
    revised = _reviser(yard, job, spans, revise)
    changed = yard.change(job, spans, lambda old: revised(old) if applies(old) else old)
    if changed:
        _recall(yard, job, spans)
    return changed


def takes_new_terms(job: Job) -> Callable[[Standing], bool]:
    """A test of whether a task of the job is going to start, or start over, under the terms that it is given now."""
    if job.nodes and any(each.out and not each.requeue for *_, each in job.tasks.runs(0, job.tasks.size)):
        return lambda standing: False
    return lambda each: (each.state in YET_TO_RUN or each.requeue) and not (each.cancel or each.cancel_unstarted)


def revision(yard: Yard, job: Job, ask: Ask, *, by_admin: bool) -> Revise:
    """What `ask` makes of the job's terms. Tried on them all here, so that a change is never refused halfway."""
    queue = job.plan.queue if ask.queue is None else ask.queue
    if queue != job.plan.queue:
        queues.admit(yard, queue, job.plan.user)
    if job.plan.replicas or (job.context and (ask.gpus or ask.gpu_mem)):
        raise BadInput(f"job {job.id} is or uses a context, whose size is set where it is defined. Change it there.")
    if ask.cpus is not None and job.plan.total_cpus:
        raise BadInput(f"the CPUs of job {job.id} are dealt from its --total-cpus. Submit it again to change them.")

    def revise(terms: Terms) -> Terms:
        revised = terms_of(ask, terms)
        if ask.time is not None or ask.queue is not None:
            revised = queues.under_rules(yard, queue, revised)
        return revised if ask.priority is None else replace(revised, by_admin=by_admin)

    for number in {job.plan.shown_terms, *(standing.terms for *_, standing in job.tasks.runs(0, job.tasks.size))}:
        revise(job.plan.terms[number])
    return revise


def extent(job: Job, spans: list[Span]) -> list[Span]:
    """The tasks of a --nodes job keep equal terms, and run again together."""
    return [(0, job.tasks.size)] if job.nodes else spans


def set_max_running(yard: Yard, job: Job, limit: int) -> int:
    job.plan.max_running = limit
    yard.touch_plan(job)
    yard.ask_for_pass()  # its backlogs may be let into idle room
    return sum(job.counts.get(state, 0) for state in UNSTARTED)


def check_retry(yard: Yard, job: Job, spans: list[Span], *, force: bool) -> None:
    for start, _, standing in job.tasks.runs_in(extent(job, spans)):
        if standing.state not in UNSUCCESSFUL:
            continue
        if job.plan.replicas or (job.plan.calls and (job.plan.calls.context or not job.plan.calls.detach)):
            raise TaskyardError(
                f"job {job.id} is one of Python calls, whose arguments are not kept. Submit them again."
            )
        if job.plan.sent_input:
            raise TaskyardError(f"job {job.id} was sent input, which is not kept. Run the command again.")
        if standing.assignment and not force:
            worker = yard.ledger.assignments[standing.assignment].lane.worker.name
            raise TaskyardError(
                f"task {job.id}.{job.indexes.index(start)} may still be running on the silent worker {worker}.\n"
                f"If that is dead, run `taskyard forget {worker}`. To risk two copies at once, add --force."
            )


def retry(yard: Yard, job: Job, spans: list[Span], revise: Revise) -> None:
    """Let the tasks that did not succeed run again, with a fresh count of retries and reruns."""
    spans = extent(job, spans)
    revised = _reviser(yard, job, spans, revise)

    def rule(old: Standing) -> Standing:
        if old.state not in UNSUCCESSFUL:
            return old
        held = old.held and old.state is State.SKIPPED
        return job.at_rest(revised(Standing(State.WAITING, old.terms, old.attempts, held=held, gate=old.gate)))

    yard.change(job, spans, rule)


def check_requeue(yard: Yard, job: Job, spans: list[Span]) -> None:
    if job.plan.calls or job.plan.replicas:
        raise TaskyardError(f"job {job.id} is one of Python calls, which cannot be requeued. Submit them again.")
    if job.plan.sent_input:
        raise TaskyardError(f"job {job.id} was sent input, which is not kept. Run the command again.")
    check_retry(yard, job, spans, force=False)


def requeue(yard: Yard, job: Job, spans: list[Span], *, held: bool = False) -> int:
    """Let tasks wait again, whether they run or have ended. That uses up no retry and no rerun."""
    spans = extent(job, spans)

    def rule(old: Standing) -> Standing:
        if old.state is State.RUNNING:
            return old if old.cancel else replace(old, requeue=True, held=held)
        if old.state in YET_TO_RUN:
            return _set_held(job, True, old) if held else old
        return job.at_rest(Standing(State.WAITING, old.terms, old.attempts, held=held, gate=old.gate))

    changed = yard.change(job, spans, rule)
    for start, stop, standing in job.tasks.runs_in(spans):
        if standing.requeue and standing.out:
            worker = yard.ledger.assignments[standing.assignment].lane.worker
            yard.send(worker, Recall(standing.assignment, [(start, stop)], True, Cause.REQUEUED))
    if held:
        _recall(yard, job, spans)
    return changed


def count(job: Job, spans: list[Span], states: Container[State]) -> int:
    """How many of these tasks are in one of the states."""
    return sum(stop - start for start, stop, standing in job.tasks.runs_in(spans) if standing.state in states)


def _reviser(yard: Yard, job: Job, spans: list[Span], revise: Revise) -> Callable[[Standing], Standing]:
    plan = job.plan
    numbers: dict[int, int] = {}

    def number_after(number: int) -> int:
        if number not in numbers:
            numbers[number] = job.number_of(revise(plan.terms[number]))
            yard.touch(job)
        return numbers[number]

    if spans == [(0, job.tasks.size)] and (shown := number_after(plan.shown_terms)) != plan.shown_terms:
        plan.shown_terms = shown
        yard.touch_plan(job)
    return lambda standing: replace(standing, terms=number_after(standing.terms))
