"""Say what pools, and the lifetimes of workers, have to do with a task's waiting."""

from typing import NamedTuple

from taskyard.core.autoscale import sizing
from taskyard.core.autoscale.sizing import PoolPlan
from taskyard.core.explain import advice
from taskyard.core.lifecycle import lifetime
from taskyard.core.policy import filters
from taskyard.core.policy.filters import FilterReason
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.workers import Worker
from taskyard.model.configuration.pool_settings import lacking
from taskyard.model.limits import MAX_SIZE_BYTES
from taskyard.model.reasons import Code, Reason
from taskyard.model.resources import ResourceRequest
from taskyard.model.text import plural
from taskyard.model.units import amount, format_duration, format_size

_EXAMPLES = 3


class Answer(NamedTuple):
    """What the pools can do for one task group."""

    can_fit: bool  # on a new worker of some pool
    reasons: list[Reason]  # how those pools stand or, if there is none, what is wrong with each


def of_pools(cluster: ClusterState, group: TaskGroup) -> Answer:
    """Return whether a new worker of any pool could run the group's next task, and what to tell the user."""
    if not cluster.settings.pools:
        return Answer(False, [])
    request = group.job.kind.request_on_new_worker(group.request)
    suited, unsuited = [], []
    for plan in sizing.plans(cluster):
        if plan.pool.missing:
            remedy = "An admin can set that with `taskyard config set`."
            unsuited.append(Reason(Code.NO_WORKERS, lacking(plan.state.name, plan.pool), 0, remedy))
        elif refusal := plan.refusal(cluster, group, request):
            unsuited.append(_unsuited(cluster, plan, refusal, group, request))
        else:
            suited.append(_progress(cluster, plan))
    progress = sorted((each for found in suited for each in found), key=lambda each: each.code is not Code.POOL_ERROR)
    return Answer(True, progress) if suited else Answer(False, unsuited)


def _progress(cluster: ClusterState, plan: PoolPlan) -> list[Reason]:
    """Say whether a pool that suits the task is failing, is starting workers, or is at its max."""
    state, found = plan.state, []
    if state.failures or state.next_try > cluster.now:  # a worker that attaches clears the count, but not the pause
        wait = state.next_try - cluster.now
        when = f"It tries again in {format_duration(wait)}" if wait > 0 else "It is trying again"
        remedy = f"{when}, and at once when a setting of pools.{state.name} changes."
        found.append(Reason(Code.POOL_ERROR, f"pool {state.name} cannot start a worker: {state.error}", 0, remedy))
    if count := len(state.starting):
        delay = f": {state.delay}" if state.delay else ""
        message = f"pool {state.name} is starting {plural(count, 'worker')}{delay}"
        found.append(Reason(Code.POOL_STARTING, message, count, ""))
    if state.size >= state.most and len(state.starting) < max(state.most, 1):
        message = f"pool {state.name} is at its max of {plural(state.most, 'worker')}"
        found.append(Reason(Code.POOL_FULL, message, state.size, f"Wait, or raise pools.{state.name}.max."))
    return found


def _unsuited(
    cluster: ClusterState, plan: PoolPlan, refusal: FilterReason, group: TaskGroup, request: ResourceRequest
) -> Reason:
    """Say why a pool's workers could never run the task, and what would change that."""
    name, offer, job = plan.state.name, plan.model.offer, group.job
    less = advice.ask_for_less(job, request, [plan.model], cluster.settings) if refusal is filters.TOO_BIG else ""
    labels = ", ".join(f"{key}={value}" for key, value in filters.wanted_labels(request, cluster.settings))
    memory = f", {format_size(offer.mem_bytes)} of memory" if offer.mem_bytes < MAX_SIZE_BYTES else ""
    gpu_bytes = max((gpu.mem_bytes for gpu in offer.gpus), default=0)
    gpus = plural(len(offer.gpus), "GPU") + (f" of {format_size(gpu_bytes)}" if 0 < gpu_bytes < MAX_SIZE_BYTES else "")
    not_theirs = (
        f"take only the tasks of {plan.pool.owner}",
        f"An admin who trusts you with its account can set pools.{name}.shared.",
    )
    state, remedy = {
        filters.TOO_BIG: (
            f"are too small: each has {plural(amount(offer.cpus), 'CPU')}{memory} and {gpus}",
            f"{less}, or raise the cpus, mem or gpus of pools.{name}.",
        ),
        filters.OVER_SPLIT: (
            f"are too small in the part that strict sharing gives queue {request.queue}",
            f"Raise pools.{name}.cpus or the queue's weight, or submit with --preemptible.",
        ),
        sizing.SHORT_LIVED: (
            f"live for {format_duration(plan.lifetime_seconds or 0)}, and {_needs(group)}",
            f"Shorten it with {advice.shorter_time(job, plan.lifetime_seconds or 0)}, or raise pools.{name}.time.",
        ),
        sizing.TOO_FEW: (
            f"are {plan.state.most} at most, and it needs {request.nodes} at once",
            f"Raise pools.{name}.max.",
        ),
        filters.SMALL_TMP: (
            f"have only {format_size(offer.tmp_bytes)} of temporary disk",
            f"Drop that need with `taskyard update {job.id} --tmp 0B`.",
        ),
        filters.UNKNOWN_RESOURCE: ("have no named resources", "Start a worker with --resource NAME=N."),
        filters.LABELS: (f"are not labelled {labels}", f"Set pools.{name}.labels, or submit it again without --label."),
        filters.NOT_NAMED: (f"would not be among --on {', '.join(request.on)}", "Submit it again without --on."),
        filters.OTHER_PYTHON: (
            f"have Python {offer.python}, and its calls need {request.python}",
            "Give the pool that Python, or submit under the pool's.",
        ),
    }.get(refusal, not_theirs)
    return Reason(refusal.code, f"the workers of pool {name} {state}", 0, remedy)


def _needs(group: TaskGroup) -> str:
    """Say how long a task of the group needs a worker to last."""
    what = "its time limit is" if group.task_config.time_limit_seconds else "it is expected to take"
    return f"{what} {format_duration(lifetime.needed_seconds(group))}"


def too_old(cluster: ClusterState, group: TaskGroup, workers: list[Worker]) -> Reason:
    """Say that these workers will reach the end of their lifetime before a task of the group could finish."""
    shown = workers[:_EXAMPLES]
    examples = (f"{each.name} has {format_duration((each.ends_at or 0) - cluster.now)} left" for each in shown)
    message = f"{plural(len(workers), 'worker')} would end too soon, as {_needs(group)}: {'; '.join(examples)}"
    most_seconds = max((each.ends_at or 0) - cluster.now for each in workers)
    remedy = f"Wait for a new worker, or shorten it with {advice.shorter_time(group.job, most_seconds)}."
    return Reason(Code.END_OF_LIFE, message, len(workers), remedy)
