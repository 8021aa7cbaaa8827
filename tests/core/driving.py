"""The requests that the server makes of the core, for tests that have no server."""

from taskyard.core.lifecycle import control, intake
from taskyard.core.state.job import Job
from taskyard.model import api
from taskyard.model.command import spec as specs
from taskyard.model.command.spec import JobSpec
from taskyard.model.records import Dependency

_KINDS = {name: name.replace("_", "-") for name in ("after", "after_any", "after_fail", "after_start", "after_each")}


def submit(cluster, store, user="ann", submitter=None, **options):
    """A dependency is a job's id, or an id and a position. With `python`, it is a job of calls or a context."""
    depends_on = []
    for option, kind in _KINDS.items():
        if parent := options.pop(option, None):
            job, position = parent if isinstance(parent, tuple) else (parent, -1)
            depends_on.append(Dependency(0, job, kind, position))
    spec = JobSpec(command=[] if "python" in options else ["true"], **options)
    specs.check(spec)
    config = specs.job_config_of(spec, user)
    closed = {n.parent: Job(store.job_record(n.parent), saved=True) for n in depends_on if n.parent not in cluster.jobs}
    return intake.submit(cluster, spec, config, depends_on=depends_on, closed=closed, submitter=submitter).id


def _selection(job_id, position):
    return {job_id: None if position is None else [(position, position + 1)]}


def _loader(store):
    return control.Loader(
        lambda jobs: sorted({each for job in jobs for each in store.with_dependents(job)}), store.job_record
    )


def steer(cluster, action, job_id, position=None, **options):
    return control.on_each(cluster, _selection(job_id, position), lambda *task: action(*task, **options)).changed


def update(cluster, job_id, position=None, by_admin=False, **ask):
    control.update(cluster, _selection(job_id, position), api.Update(**ask), by_admin=by_admin)


def requeue(cluster, store, job_id, position=None, held=False):
    control.requeue(cluster, _selection(job_id, position), api.Requeue(hold=held), _loader(store))


def retry(cluster, store, job_id, position=None, **options):
    control.retry(cluster, _selection(job_id, position), api.Retry(**options), _loader(store))
