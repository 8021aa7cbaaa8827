"""Tell a submitter which of their priorities, limits and groups the attached workers cannot give their tasks."""

from functools import lru_cache

from taskyard.core.scheduler import JobInfo, Scheduler
from taskyard.model.process_state import ProcessState, shortfalls
from taskyard.model.text import plural

_MOST_NOTICES = 3


def notices(scheduler: Scheduler, job: JobInfo, submitter: ProcessState | None, *, is_from_a_task: bool) -> list[str]:
    """Return one notice for each group of workers that could run the job and that fall short in the same way."""
    if submitter is None:
        return []
    names_by_difference: dict[str, list[str]] = {}
    for offer in scheduler.workers.connected_offers():
        cores_count = offer.automatic and not is_from_a_task
        difference = _difference(submitter, offer.process, cores_count) if offer.process else ""
        if difference and scheduler.workers.could_ever_run(offer.name, job.request):
            names_by_difference.setdefault(difference, []).append(offer.name)
    return [_notice(job, names, text) for text, names in list(names_by_difference.items())[:_MOST_NOTICES]]


@lru_cache(maxsize=4096)
def _difference(submitter: ProcessState, worker: ProcessState, cores_count: bool) -> str:
    """Say what a worker cannot give a submitter's tasks, or return an empty string.

    CPU affinity counts only for the automatic worker, since that of a worker which someone started is a choice. It
    does not count for a submitter that is a task, whose worker may have confined it.
    """
    found = shortfalls(submitter, worker)
    if cores_count and submitter.host == worker.host and submitter.cores != worker.cores:
        found.append(f"the CPU affinity mask {worker.cores} (yours is {submitter.cores})")
    return ", ".join(found)


def _notice(job: JobInfo, names: list[str], difference: str) -> str:
    """Word the notice for workers that fall short in the same way."""
    others = f" and {plural(len(names) - 1, 'other')}" if len(names) > 1 else ""
    return (
        f"on worker {names[0]}{others}, the tasks of job {job.id} get {difference}.\n"
        "A worker keeps these from the command that started it. To change them, stop it and start it from this shell."
    )
