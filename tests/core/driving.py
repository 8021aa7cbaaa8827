"""Build the events that the server gives the scheduler, for tests that have no server."""

from taskyard.core import handlers
from taskyard.core.scheduler import Loader, events
from taskyard.model.command import spec as specs
from taskyard.model.command import spec_checks
from taskyard.model.command.spec import JobSpec
from taskyard.model.records import Dependency

_KINDS = {name: name.replace("_", "-") for name in ("after", "after_any", "after_fail", "after_start", "after_each")}


def submission(open_jobs, store, user="ann", submitter=None, begin_at=0.0, **options):
    """Return the event that submits a job. With `python`, it is a job of calls or a context.

    A dependency is a job's id, or an id and a position. `begin_at` is on the wall clock.
    """
    depends_on = []
    for option, kind in _KINDS.items():
        if parent := options.pop(option, None):
            job, position = parent if isinstance(parent, tuple) else (parent, -1)
            depends_on.append(Dependency(0, job, kind, position))
    spec = JobSpec(command=[] if "python" in options else ["true"], **options)
    spec_checks.check(spec)
    finished = [store.job_record(each.parent) for each in depends_on if each.parent not in open_jobs]
    config = specs.job_config_of(spec, user)
    config.begin_at, config.awaits_begin = begin_at, bool(begin_at)
    return events.Submit(spec, config, depends_on, finished, submitter=submitter)


def submit(cluster, store, **options):
    """Submit a job straight to the core's state, and return its id."""
    return handlers.handle(cluster, submission(cluster.jobs, store, **options), None).job


def selection(job_id, position=None):
    """Select a whole job, or one task of it."""
    return {job_id: None if position is None else [(position, position + 1)]}


def loader(store):
    """Return a loader that reads finished jobs from a `MemoryStore`."""
    return Loader(lambda jobs: sorted({each for job in jobs for each in store.with_dependents(job)}), store.job_record)
