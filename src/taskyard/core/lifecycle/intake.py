"""Carry out the requests that bring work in: a submission, more calls for a job, and the end of a client.

Each function here is the core's whole part of one request, so the server and the fault simulation run the same code.
"""

from collections.abc import Iterable, Mapping

from taskyard.core.kinds import calls, contexts, nesting
from taskyard.core.lifecycle import submission, task_control
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.calls import Append
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput
from taskyard.model.records import Dependency, JobConfig


def submit(
    cluster: ClusterState,
    spec: JobSpec,
    config: JobConfig,
    *,
    depends_on: Iterable[Dependency] = (),
    closed: Mapping[int, Job] | None = None,
    submitter: int | None = None,
) -> Job:
    """Make a job of the config, or return the open context that equals it.

    `closed` has the dependencies that have left memory. `submitter` is the job whose task made the request, if any.
    """
    nesting.inherit(cluster, spec, config, submitter)
    if context := _same_context(cluster, config):
        contexts.keep_open(cluster, context)
        nesting.share(cluster, context, config)
        return context
    return submission.submit(cluster, config, hold=spec.hold, depends_on=depends_on, closed=closed)


def _same_context(cluster: ClusterState, config: JobConfig) -> Job | None:
    """Find the open context that the submitting client may share.

    A deployed one serves every client. Any other serves only clients of the same origin, since its loader may have
    read their arguments or variables, and only while one of them is alive.
    """
    if not (wanted := config.replicas):
        return None
    for job in cluster.replicas.contexts.values():
        rules = contexts.rules(job)
        # After a restart, its own client may submit calls before it has taken up its lease again.
        has_client = job.id not in cluster.replicas.unattended or (bool(rules.client) and rules.client == wanted.client)
        is_shared = rules.pin_lasts or (has_client and (rules.pinned or rules.origin == wanted.origin))
        if is_shared and (rules.key, job.config.user) == (wanted.key, config.user):
            return job
    return None


def job_for(cluster: ClusterState, append: Append) -> Job | None:
    """Return the job that these calls belong to, or None if it has been closed or earlier calls are missing."""
    job = cluster.jobs.get(append.job)
    return job if job and job.config.calls and job.config.accepting and append.start <= job.tasks.size else None


def add_calls(cluster: ClusterState, job: Job, append: Append) -> None:
    """Add the calls that the job does not have yet. Afterwards `append` holds only those, for the caller to save."""
    append.items = append.items[job.tasks.size - append.start :]
    append.start = job.tasks.size
    if append.items:
        calls.grow(cluster, job, len(append.items))
    if b"" in append.items:  # an empty item stands for a call that was cancelled before it was sent
        cancelled = [(at, at + 1) for at, item in enumerate(append.items, append.start) if not item]
        task_control.cancel(cluster, job, cancelled)


def deploy(cluster: ClusterState, context: Job, count: int, *, detach: bool) -> None:
    """Pin this many replicas of a context, within its max_replicas."""
    most = contexts.rules(context).max_replicas
    if most and count > most:
        raise BadInput(f"{count} replicas are past the context's max_replicas of {most}. Ask for fewer.")
    contexts.deploy(cluster, context, count, detach=detach)


def release(cluster: ClusterState, job_id: int) -> None:
    """Close a job of calls, or unpin a context, because its client has finished with it or has gone."""
    job = cluster.jobs.get(job_id)
    if job and job.config.calls:
        calls.close(cluster, job)
    elif job and job.config.replicas and job.config.replicas.pinned and not job.config.replicas.pin_lasts:
        contexts.deploy(cluster, job, 0, detach=False)
