"""Add live use to the views that the API gives of jobs, tasks and workers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from taskyard.model import api
from taskyard.model.reporting.use import Use, UseSum
from taskyard.model.reporting.use_words import describe_idle
from taskyard.model.states import STARTED
from taskyard.model.units import format_duration
from taskyard.server.streams.live_use import LiveTask, LiveUse, count_idle_gpus, sum_of

_MOST_NOTES = 5


def add_to_summaries(live: LiveUse, jobs: Iterable[api.JobSummary]) -> None:
    """Fill in how many idle GPUs each job holds."""
    idle: defaultdict[int, list[LiveTask]] = defaultdict(list)
    for task in live.with_idle_gpus():
        idle[task.holding.job].append(task)
    for job in jobs:
        job.idle_gpus = count_idle_gpus(idle[job.id]) if job.id in idle else 0


def add_to_job(live: LiveUse, view: api.JobView) -> None:
    """Fill in the present use of a job and of its listed tasks, and the notes on its idle GPUs."""
    tasks = list(live.of_job(view.id))
    _add_to_attempts(tasks, view.tasks)
    if total := sum_of(tasks):
        view.usage, view.allocated = total.use(), total.asked()
    if idle := [task for task in tasks if task.holding.gpus and task.idle_gpus]:
        view.idle_gpus = count_idle_gpus(idle)
        view.usage_notes += (note for task in idle[:_MOST_NOTES] for note in _idle_notes(task))


def add_to_tasks(live: LiveUse, job: int, views: list[api.TaskView]) -> None:
    """Fill in the present use of the running attempts of these tasks of a job."""
    _add_to_attempts(live.of_job(job), views)


def _add_to_attempts(tasks: Iterable[LiveTask], views: list[api.TaskView]) -> None:
    workers = {attempt.worker for view in views for attempt in view.attempts}
    measured = (task for task in tasks if task.sample and task.holding.worker in workers)
    by_index = {(task.index, task.holding.worker): task for task in measured}
    for view in views:
        for attempt in view.attempts:
            if attempt.state in STARTED and (task := by_index.get((view.index, attempt.worker))):
                attempt.usage, attempt.idle_gpus = task.usage, list(task.idle_gpus)


def _idle_notes(task: LiveTask) -> Iterator[str]:
    """Yield the sentences on a task's idle GPUs."""
    holding, idle = task.holding, task.idle_gpus
    name, gpus = f"Task {holding.job}.{task.index}", f"GPU{'s' * (len(idle) > 1)} {','.join(idle)}"
    yield f"{name} holds {gpus} of {holding.worker}, {describe_idle(min(idle.values()))}."
    if (limit := holding.idle_gpu_after) and task.all_idle_seconds >= limit and holding.kind != "replica":
        setting = f"the idle_gpu_after of queue {holding.queue}, {format_duration(limit)}"
        yield f"{name} is past {setting}, so it will be stopped if another task waits for a GPU."


def _use_on(live: LiveUse, worker: str) -> Use | None:
    """Return what a worker's tasks use together, or None if none of them has been measured."""
    total, measured = UseSum(), list(live.samples_on(worker))
    for holding, samples in measured:
        total.add((sample.now for sample in samples), holding.asked)
    return total.use() if measured else None


def add_to_workers(live: LiveUse, workers: Iterable[api.WorkerView]) -> None:
    """Fill in what each worker's tasks use, and flag the GPUs that are held but idle.

    A GPU is flagged on every worker that offers it, and only if it is idle for all of its holders.
    """
    workers = list(workers)
    idle: dict[str, float | None] = {}  # by UUID
    for worker in workers:
        worker.usage = _use_on(live, worker.name)
        if not (uuids := {gpu.id: gpu.uuid for gpu in worker.gpus}):
            continue
        for task in live.on_worker(worker.name):
            for gpu in uuids.keys() & task.holding.gpus:
                seconds, others = task.idle_gpus.get(gpu), idle.get(uuids[gpu], float("inf"))
                idle[uuids[gpu]] = min(seconds, others) if seconds and others else None
    for view in (each for worker in workers for each in worker.gpus):
        view.idle_seconds = idle.get(view.uuid)
