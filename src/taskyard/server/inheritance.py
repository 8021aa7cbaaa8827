"""Tell a submitter which of their priorities, limits and groups the attached workers cannot give their tasks."""

from functools import lru_cache

from taskyard.core import admission
from taskyard.core.job import Job
from taskyard.core.yard import Yard
from taskyard.model.process_state import ProcessState, shortfalls
from taskyard.model.text import plural

_MOST_NOTICES = 3


def notices(yard: Yard, job: Job, submitter: ProcessState | None) -> list[str]:
    """Return one notice for each group of workers that could run the job and that fall short in the same way."""
    if submitter is None:
        return []
    shape = job.plan.terms[0].shape
    names_by_difference: dict[str, list[str]] = {}
    for worker in yard.ledger.workers.values():
        offer = worker.offer
        if not (offer.process and (difference := _difference(submitter, offer.process, offer.automatic))):
            continue
        if worker.connected and not admission.refusals(admission.PERMANENT, worker, shape, yard.settings):
            names_by_difference.setdefault(difference, []).append(worker.name)
    return [_notice(job, names, text) for text, names in list(names_by_difference.items())[:_MOST_NOTICES]]


@lru_cache(maxsize=4096)
def _difference(submitter: ProcessState, worker: ProcessState, is_automatic: bool) -> str:
    """The cores of a worker that someone started are a choice. Those of the automatic worker are an accident."""
    found = shortfalls(submitter, worker)
    if is_automatic and submitter.host == worker.host and submitter.cores != worker.cores:
        found.append(f"the CPU affinity mask {worker.cores} (yours is {submitter.cores})")
    return ", ".join(found)


def _notice(job: Job, names: list[str], difference: str) -> str:
    others = f" and {plural(len(names) - 1, 'other')}" if len(names) > 1 else ""
    return (
        f"on worker {names[0]}{others}, the tasks of job {job.id} get {difference}.\n"
        "A worker keeps these from the command that started it. To change them, stop it and start it from this shell."
    )
