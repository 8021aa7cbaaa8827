"""What pools and ends of life have to do with a task's waiting, in words."""

from typing import NamedTuple

from taskyard.core import admission, demand, filling, lifetime
from taskyard.core.admission import Refusal
from taskyard.core.filling import Plan
from taskyard.core.job import Lot
from taskyard.core.ledger import Worker
from taskyard.core.yard import Yard
from taskyard.model.limits import MAX_SIZE_BYTES
from taskyard.model.pool_settings import lacking
from taskyard.model.reasons import Code, Reason
from taskyard.model.resources import Shape
from taskyard.model.text import plural
from taskyard.model.units import amount, format_duration, format_size

_EXAMPLES = 3


class Answer(NamedTuple):
    can_fit: bool  # on a new worker of some pool
    reasons: list[Reason]  # how those pools stand or, if there is none, what is wrong with each


def of_pools(yard: Yard, lot: Lot) -> Answer:
    if not yard.settings.pools:
        return Answer(False, [])
    shape, suited, unsuited = demand.shape_on_a_new_worker(lot), [], []
    for plan in filling.plans(yard):
        if plan.pool.missing:
            remedy = "Set that with `taskyard config set`."
            unsuited.append(Reason(Code.NO_WORKERS, lacking(plan.fleet.name, plan.pool), 0, remedy))
        elif refusal := plan.refusal(yard, lot, shape):
            unsuited.append(_unsuited(yard, plan, refusal, lot, shape))
        else:
            suited.append(_progress(yard, plan))
    progress = sorted((each for found in suited for each in found), key=lambda each: each.code is not Code.POOL_ERROR)
    return Answer(True, progress) if suited else Answer(False, unsuited)


def _progress(yard: Yard, plan: Plan) -> list[Reason]:
    fleet, found = plan.fleet, []
    if fleet.failures:
        wait = fleet.next_try - yard.now
        when = f"It tries again in {format_duration(wait)}" if wait > 0 else "It is trying again"
        remedy = f"{when}, and at once when a setting of pools.{fleet.name} changes."
        found.append(Reason(Code.POOL_ERROR, f"pool {fleet.name} cannot start a worker: {fleet.error}", 0, remedy))
    if count := len(fleet.starting):
        message = f"pool {fleet.name} is starting {plural(count, 'worker')}{': ' if fleet.delay else ''}{fleet.delay}"
        found.append(Reason(Code.POOL_STARTING, message, count, ""))
    if fleet.size >= fleet.most and len(fleet.starting) < max(fleet.most, 1):
        message = f"pool {fleet.name} is at its max of {plural(fleet.most, 'worker')}"
        found.append(Reason(Code.POOL_FULL, message, fleet.size, f"Wait, or raise pools.{fleet.name}.max."))
    return found


def _unsuited(yard: Yard, plan: Plan, refusal: Refusal, lot: Lot, shape: Shape) -> Reason:
    name, offer, update = plan.fleet.name, plan.model.offer, f"`taskyard update {lot.job.id}`"
    labels = ", ".join(f"{key}={value}" for key, value in admission.wanted_labels(shape, yard.settings))
    memory = f", {format_size(offer.mem_bytes)} of memory" if offer.mem_bytes < MAX_SIZE_BYTES else ""
    gpu_bytes = max((gpu.mem_bytes for gpu in offer.gpus), default=0)
    gpus = plural(len(offer.gpus), "GPU") + (f" of {format_size(gpu_bytes)}" if 0 < gpu_bytes < MAX_SIZE_BYTES else "")
    state, remedy = {
        admission.TOO_BIG: (
            f"are too small: each has {plural(amount(offer.cpus), 'CPU')}{memory} and {gpus}",
            f"Ask for less with {update}, or raise the cpus, mem or gpus of pools.{name}.",
        ),
        admission.OVER_SPLIT: (
            f"are too small in the part that strict sharing gives queue {shape.queue}",
            f"Raise pools.{name}.cpus or the queue's weight, or submit with --preemptible.",
        ),
        filling.SHORT_LIVED: (
            f"live for {format_duration(plan.life_seconds or 0)}, and {_needs(lot)}",
            f"Give it a shorter --time with {update}, or raise pools.{name}.time.",
        ),
        filling.TOO_FEW: (
            f"are {plan.fleet.most} at most, and it needs {shape.nodes} at once",
            f"Raise pools.{name}.max.",
        ),
        admission.UNKNOWN_RESOURCE: ("have no named resources", "Start a worker with --resource NAME=N."),
        admission.LABELS: (f"are not labelled {labels}", f"Set pools.{name}.labels, or use {update} --label."),
        admission.NOT_NAMED: (f"would not be among --on {', '.join(shape.on)}", f"Use {update} --on."),
        admission.OTHER_PYTHON: (
            f"have Python {offer.python}, and its calls need {shape.python}",
            "Give the pool that Python, or submit under the pool's.",
        ),
    }.get(
        refusal,
        (
            f"take only the tasks of {plan.pool.owner}",
            f"An admin who trusts you with its account can set pools.{name}.shared.",
        ),
    )
    return Reason(refusal.code, f"the workers of pool {name} {state}", 0, remedy)


def _needs(lot: Lot) -> str:
    what = "its time limit is" if lot.terms.time_limit_seconds else "it is expected to take"
    return f"{what} {format_duration(lifetime.needed_seconds(lot))}"


def too_old(yard: Yard, lot: Lot, workers: list[Worker]) -> Reason:
    examples = (
        f"{each.name} has {format_duration((each.ends_at or 0) - yard.now)} left" for each in workers[:_EXAMPLES]
    )
    message = f"{plural(len(workers), 'worker')} would end too soon, as {_needs(lot)}: {'; '.join(examples)}"
    remedy = f"Wait for a new worker, or give it a shorter --time with `taskyard update {lot.job.id}`."
    return Reason(Code.END_OF_LIFE, message, len(workers), remedy)
