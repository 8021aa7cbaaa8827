"""Carry out the requests that bring work in: a submission, more calls for a job, and the deployment of a context.

Each function here is the core's whole part of one request, so the server and the fault simulation run the same code.
"""

from collections.abc import Iterable, Mapping

from taskyard.core.kinds import call_inputs, calls, contexts, nesting, replicas
from taskyard.core.lifecycle import submission, task_control
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.call_graph import Ending, Task
from taskyard.model.calls import Append
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput
from taskyard.model.job_config import JobConfig
from taskyard.model.records import Dependency


def submit(
    cluster: ClusterState,
    spec: JobSpec,
    config: JobConfig,
    depends_on: Iterable[Dependency] = (),
    closed: Mapping[int, Job] | None = None,
    submitter: int | None = None,
) -> Job:
    """Make a job of the config, or return the open context that equals it.

    `closed` has the dependencies that have left memory. `submitter` is the job whose task made the request, if any.
    """
    nesting.inherit(cluster, spec, config, submitter)
    if context := contexts.reuse(cluster, config):
        return context
    return submission.submit(cluster, config, hold=spec.hold, depends_on=depends_on, closed=closed)


def job_for(cluster: ClusterState, append: Append) -> Job | None:
    """Return the job that these calls belong to, or None if it has been closed or earlier calls are missing."""
    job = cluster.jobs.get(append.job)
    is_open = job and job.kind.runs_as == "call" and job.config.accepting and append.start <= job.tasks.size
    return job if is_open else None


def add_calls(cluster: ClusterState, job: Job, append: Append, endings: Mapping[Task, Ending] | None = None) -> None:
    """Add the calls that the job does not have yet. Afterwards `append` holds only those, for the caller to save.

    `endings` has those of their sources that ended before this step.
    """
    if append.keys:
        append.keys = append.keys[job.tasks.size - append.start :]
    append.items = append.items[job.tasks.size - append.start :]
    append.start = job.tasks.size
    if append.items:
        calls.grow(cluster, job, len(append.items))
    if b"" in append.items:  # an empty item stands for a call that was cancelled before it was sent
        cancelled = [(at, at + 1) for at, item in enumerate(append.items, append.start) if not item]
        task_control.cancel(cluster, job, cancelled)
    if append.links:
        call_inputs.link(cluster, job, [each for each in append.links if each.position >= append.start], endings or {})


def deploy(cluster: ClusterState, context: Job, count: int, *, detach: bool) -> None:
    """Pin this many replicas of a context, within its max_replicas."""
    most = replicas.rules(context).max_replicas
    if most and count > most:
        raise BadInput(f"{count} replicas are past the context's max_replicas of {most}. Ask for fewer.")
    contexts.kind_of(context).deploy(count, detach=detach)
