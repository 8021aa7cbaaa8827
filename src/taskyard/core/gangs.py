"""--nodes: tasks that start together, and stop together when one of them does not last."""

from msgspec.structs import replace

from taskyard.core.job import Job
from taskyard.core.yard import Yard
from taskyard.model.records import Standing
from taskyard.model.spans import positions
from taskyard.model.states import UNSTARTED, UNSUCCESSFUL, Cause, Rerun, State
from taskyard.model.wire import Recall


def settle(yard: Yard, job: Job) -> None:
    """Bring all the tasks into line with whichever has ended without success, or must run again."""
    whole = [(0, job.tasks.size)]
    runs = job.tasks.runs(*whole[0])
    fallen = [start for start, _, each in runs if not each.out and each.state is not State.SUCCEEDED]
    if not fallen:
        return
    ranks = [each for _, _, each in runs]
    if any(each.out for each in ranks):
        _stop_the_rest(yard, job, fallen[0])
    elif any(_is_final(each) for each in ranks):
        restorable = job.plan.rerun is not Rerun.NEVER
        yard.change(job, whole, lambda each: _cancelled(each, restorable) if each.state in UNSTARTED else each)
    elif not job.doomed:
        failures, deaths = max(each.failures for each in ranks), max(each.deaths for each in ranks)
        terms = job.plan.shown_terms
        yard.change(
            job,
            whole,
            lambda each: job.at_rest(replace(each, terms=terms, failures=failures, deaths=deaths, with_peers=False)),
        )


def _is_final(standing: Standing) -> bool:
    return standing.state in UNSUCCESSFUL and standing.state is not State.SKIPPED and not standing.with_peers


def _cancelled(standing: Standing, restorable: bool) -> Standing:
    """If the task that was lost turns out to be dead, and so may run again, its peers must come back too."""
    return replace(standing, state=State.CANCELLED, backing_off=False, with_peers=restorable)


def _stop_the_rest(yard: Yard, job: Job, fallen: int) -> None:
    detail = f"it was stopped with task {job.id}.{fallen}"
    for start, stop, standing in job.tasks.runs(0, job.tasks.size):
        for position in positions([(start, stop)] if standing.out else []):
            lane, key = yard.ledger.assignments[standing.assignment].lane, (standing.assignment, position)
            if key not in lane.stopping:
                lane.stopping.add(key)
                yard.send(lane.worker, Recall(key[0], [(position, position + 1)], True, Cause.PEER_ENDED, detail))
