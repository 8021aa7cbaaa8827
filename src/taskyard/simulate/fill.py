"""The packing experiment of Weng et al. (USENIX ATC 2023): tasks are offered one at a time, once, and never end."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.errors import BadInput, TaskyardError, TooLarge
from taskyard.model.limits import MAX_FILL_TASKS
from taskyard.model.messages import wire
from taskyard.model.resources import ResourceRequest
from taskyard.model.units import WHOLE
from taskyard.simulate.cluster import Divider
from taskyard.simulate.scenario import Progress, Scenario, start, submit
from taskyard.simulate.workload import Arrival, Workload


@dataclass(slots=True)
class Fill:
    """What happened in one packing experiment. GPUs and CPUs are in thousandths."""

    curve: list[tuple[int, int]]  # the GPUs asked for and those allocated, after each task
    offered: Counter[int]  # tasks, by their GPUs
    placed: Counter[int]  # likewise
    cpus: int  # allocated at the end
    idle_gpus: int  # devices that have no task


def fill(workload: Workload, scenario: Scenario, ratio: float, progress: Progress) -> Fill:
    """Offer tasks until they have asked for `ratio` times the cluster's GPUs. One that does not fit is dropped."""
    scheduler = start(scenario)
    tasks = _draw(_tasks(workload, scenario), ratio * scenario.cluster.gpus, scenario.seed)
    found = Fill([], Counter(), Counter(), 0, 0)
    asked = allocated = 0
    for number, task in enumerate(tasks, 1):
        request = task.task_config.request
        with suppress(TaskyardError):  # its queue refuses it
            job = submit(scheduler, task, task.task_config, request.nodes or 1)
            assignments = [each.id for _, each in scheduler.step().messages if isinstance(each, wire.Assign)]
            scheduler.advance(0.0)
            if not assignments:
                scheduler.handle(events.Cancel({job: None}, api.Cancel()))
            found.placed[_gpus(request)] += bool(assignments)
            allocated += sum(map(scheduler.workers.gpu_share, assignments))
        asked += _gpus(request)
        found.offered[_gpus(request)] += 1
        found.curve.append((asked, allocated))
        progress(number, len(tasks))
    found.cpus, _, _ = scheduler.usage.held()
    found.idle_gpus = scenario.cluster.gpus // WHOLE - scheduler.usage.gpus_in_use()
    return found


def _gpus(request: ResourceRequest) -> int:
    """Return the GPUs that a request takes over all its nodes."""
    return request.gpus * (request.nodes or 1)


def _tasks(workload: Workload, scenario: Scenario) -> list[Arrival]:
    """Return each task of the workload as a job of its own, which is never evicted."""
    divider, tasks = Divider(scenario.cluster), []
    for each in workload.arrivals:
        request = (each.hosts and divider.divide(each.task_config.request, each.hosts)) or each.task_config.request
        task_config = replace(each.task_config, request=replace(request, preemptible=False, is_unsized=False))
        tasks += [Arrival(0.0, each.user, task_config, (), queue=each.queue)] * each.count
    if not any(task.task_config.request.gpus for task in tasks):
        raise BadInput(f"--fill packs GPUs, and no task of {workload.name} asks for any. Drop --fill.")
    if not scenario.cluster.gpus:
        raise BadInput("--fill packs GPUs, and the cluster has none. Give a --cluster with some.")
    return tasks


def _draw(tasks: list[Arrival], wanted_gpus: float, seed: int) -> list[Arrival]:
    """Draw tasks until the next one would take their total past `wanted_gpus`.

    Every task is drawn once, in random order. After that, tasks are drawn at random with repetition.
    """
    random = Random(seed)
    drawn: list[Arrival] = []
    asked = 0
    shuffled = random.sample(tasks, len(tasks))
    while len(drawn) < MAX_FILL_TASKS:
        task = shuffled[len(drawn)] if len(drawn) < len(tasks) else random.choice(tasks)
        asked += _gpus(task.task_config.request)
        if asked > wanted_gpus:
            return drawn
        drawn.append(task)
    raise TooLarge(f"filling this cluster takes more than {MAX_FILL_TASKS:,} tasks. Use a smaller one, or less --fill.")
