"""The requests that the server makes of the core, for tests that have no server."""

from taskyard.core import control, intake
from taskyard.core.job import Job
from taskyard.model import api
from taskyard.model import spec as specs
from taskyard.model.records import Need
from taskyard.model.spec import JobSpec

_KINDS = {name: name.replace("_", "-") for name in ("after", "after_any", "after_fail", "after_start", "after_each")}


def submit(yard, store, user="ann", submitter=None, **options):
    """A dependency is a job's id, or an id and a position. With `python`, it is a job of calls or a context."""
    needs = []
    for option, kind in _KINDS.items():
        if parent := options.pop(option, None):
            job, position = parent if isinstance(parent, tuple) else (parent, -1)
            needs.append(Need(0, job, kind, position))
    spec = JobSpec(command=[] if "python" in options else ["true"], **options)
    specs.check(spec)
    plan = specs.plan_of(spec, user)
    closed = {n.parent: Job(store.job_record(n.parent), saved=True) for n in needs if n.parent not in yard.jobs}
    return intake.submit(yard, spec, plan, needs=needs, closed=closed, submitter=submitter).id


def _selection(job_id, position):
    return {job_id: None if position is None else [(position, position + 1)]}


def _loader(store):
    return control.Loader(
        lambda jobs: sorted({each for job in jobs for each in store.with_dependents(job)}), store.job_record
    )


def steer(yard, action, job_id, position=None, **options):
    return control.on_each(yard, _selection(job_id, position), lambda *task: action(*task, **options)).changed


def update(yard, job_id, position=None, by_admin=False, **ask):
    control.update(yard, _selection(job_id, position), api.Update(**ask), by_admin=by_admin)


def requeue(yard, store, job_id, position=None, held=False):
    control.requeue(yard, _selection(job_id, position), api.Requeue(hold=held), _loader(store))


def retry(yard, store, job_id, position=None, **options):
    control.retry(yard, _selection(job_id, position), api.Retry(**options), _loader(store))
