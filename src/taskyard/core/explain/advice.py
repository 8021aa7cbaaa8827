"""Word the remedies that change a job. Each `taskyard update` in them is complete, and the job would accept it."""

import re
from collections.abc import Iterable, Iterator

from taskyard.core.policy import filters
from taskyard.core.state.job import Job
from taskyard.core.state.workers import Worker
from taskyard.model.command.spec import Ask, task_config_of
from taskyard.model.configuration.settings import Settings
from taskyard.model.errors import TaskyardError
from taskyard.model.resources import ResourceRequest, TaskConfig, has_labels
from taskyard.model.units import WHOLE, amount, exact_size, format_duration

_PART_OF_A_LIFETIME = 0.8  # the rest is for the worker to start and stop, and for the time until the user acts


def ask_for_less(job: Job, request: ResourceRequest, workers: list[Worker], settings: Settings) -> str:
    """Say how to shrink a request until it fits the one of these workers that comes closest."""

    def closeness(worker: Worker) -> tuple[bool, float]:
        offer = worker.offer
        pairs = (offer.cpus, request.cpus), (offer.mem_bytes, request.mem_bytes), (len(offer.gpus), request.gpu_count)
        return worker.connected, sum(min(has / wanted, 1) for has, wanted in pairs if wanted)

    worker = max(workers, key=closeness)
    ask = _within(worker, request, settings)
    revised = _revised(job, request, ask)
    return _less(job, ask, works=revised is not None and filters.fits(worker, filters.NOTHING_USED, revised))


def _within(worker: Worker, request: ResourceRequest, settings: Settings) -> Ask:
    """Return the changes that cut each part of a request down to what the worker has."""
    offer, ask = worker.offer, Ask()
    if request.cpus > (cpus := min(filters.split_cpus(worker, request, settings) or offer.cpus, offer.cpus)):
        ask.cpus = amount(cpus)
    if request.mem_bytes > offer.mem_bytes:
        ask.mem = _at_most(offer.mem_bytes)
    gpu_bytes = min(request.gpu_mem_bytes, max((gpu.mem_bytes for gpu in offer.gpus), default=0))
    if gpu_bytes < request.gpu_mem_bytes:
        ask.gpu_mem = _at_most(gpu_bytes)
    if request.gpu_count > (gpus := sum(gpu.mem_bytes >= gpu_bytes for gpu in offer.gpus)):
        ask.gpus = gpus
    if any(count > offer.resources.get(name, 0) for name, count in request.resources):
        ask.resources = {name: amount(min(count, offer.resources.get(name, 0))) for name, count in request.resources}
    return ask


def _at_most(size_bytes: int) -> str:
    """Format a size as a round number that is not larger."""
    unit = next((unit for unit in (2**30, 2**20) if size_bytes >= 4 * unit), 1)
    return exact_size(size_bytes // unit * unit)


def stay_under_cap(job: Job, request: ResourceRequest, *, cpus: bool, limit: int) -> str:
    """Say how to shrink a request until it is within a queue's cap on CPUs or GPUs, which is in thousandths."""
    each = limit // (request.nodes or 1)
    ask = Ask(cpus=amount(each)) if cpus else Ask(gpus=amount(each if each < WHOLE else each - each % WHOLE))
    is_by_memory = not cpus and each < WHOLE and request.gpu_mem_bytes  # its share then follows from --gpu-mem
    return _less(job, ask, works=not is_by_memory and _revised(job, request, ask) is not None)


def _less(job: Job, ask: Ask, *, works: bool) -> str:
    """Say how to ask for less: with these changes if an update with them `works`, and otherwise with a new job."""
    if ask.cpus is not None and job.kind.advice_for_fewer_cpus:
        return job.kind.advice_for_fewer_cpus
    return f"Ask for less with {_command(job, ask)}" if works else "Submit it again with a smaller request"


def other_labels(job: Job, request: ResourceRequest, workers: list[Worker], settings: Settings) -> str:
    """Say how to replace the job's labels by those of one of these workers, where an update can do that."""
    of_queue = settings.queues[request.queue].labels
    suitable = [each.offer.labels for each in workers if has_labels(each.offer.labels, of_queue)]
    for labels in suitable:
        ask = Ask(labels={key: labels[key] for key, _ in request.labels if key in labels})
        if ask.labels and all(re.fullmatch(r"\w[\w@.:+/=-]*", "=".join(pair)) for pair in ask.labels.items()):
            return _run_or_resubmit(job, request, ask, "--label")
    return "submit it again without --label" if suitable else "use another queue"


def other_worker(job: Job, request: ResourceRequest, workers: list[Worker]) -> str:
    """Say how to let a job that --on keeps from these workers run on one of them."""
    names = [each.name for each in workers if each.name not in request.avoid]
    return _run_or_resubmit(job, request, Ask(on=names[:1]), "--on")


def avoid_fewer(job: Job, request: ResourceRequest, workers: list[Worker]) -> str:
    """Say how to let a job that --avoid keeps from these workers run on one of them."""
    return _run_or_resubmit(job, request, Ask(avoid=[n for n in request.avoid if n != workers[0].name]), "--avoid")


def _run_or_resubmit(job: Job, request: ResourceRequest, ask: Ask, option: str) -> str:
    """Advise an update that replaces an option's values. An update cannot remove them all, so that takes a new job."""
    if any(_options(ask)) and _revised(job, request, ask):
        return f"run {_command(job, ask)}"
    return f"submit it again without {option}"


def shorter_time(job: Job, lifetime_seconds: float) -> str:
    """Return the command that gives a job a time limit which a worker with this much time left can serve."""
    return _command(job, Ask(time=format_duration(max(lifetime_seconds * _PART_OF_A_LIFETIME, 1))))


def _revised(job: Job, request: ResourceRequest, ask: Ask) -> ResourceRequest | None:
    """Return the request as an update would leave it, or None if that update would be refused or change nothing."""
    try:
        job.kind.check_update(ask)
        revised = task_config_of(ask, TaskConfig(request)).request
    except TaskyardError:
        return None
    return None if revised == request else revised


def _command(job: Job, ask: Ask) -> str:
    return f"`taskyard update {job.id} {' '.join(_options(ask))}`"


def _options(ask: Ask) -> Iterator[str]:
    """Yield the options of `taskyard update` that make these changes."""
    single = {"--cpus": ask.cpus, "--mem": ask.mem, "--gpus": ask.gpus, "--gpu-mem": ask.gpu_mem, "--time": ask.time}
    yield from (f"{option} {value}" for option, value in single.items() if value is not None)
    repeated: dict[str, Iterable[str]] = {
        "--resource": (f"{name}={count}" for name, count in (ask.resources or {}).items()),
        "--label": (f"{key}={value}" for key, value in (ask.labels or {}).items()),
        "--on": ask.on or (),
        "--avoid": ask.avoid or (),
    }
    yield from (f"{option} {value}" for option, values in repeated.items() for value in values)
