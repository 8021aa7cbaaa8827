"""Carry out the requests that bring work in: a submission, more calls for a job, and the end of a client.

Each function here is the core's whole part of one request, so the server and the fault simulation run the same code.
"""

from collections.abc import Iterable, Mapping

from taskyard.core import calls, contexts, nesting, steering, submission
from taskyard.core.job import Job
from taskyard.core.yard import Yard
from taskyard.model.calls import Append
from taskyard.model.errors import BadInput
from taskyard.model.records import Need, Plan
from taskyard.model.spec import JobSpec


def submit(
    yard: Yard,
    spec: JobSpec,
    plan: Plan,
    *,
    needs: Iterable[Need] = (),
    closed: Mapping[int, Job] | None = None,
    submitter: int | None = None,
) -> Job:
    """Make a job of the plan, or return the open context that equals it.

    `closed` has the dependencies that have left memory. `submitter` is the job whose task made the request, if any.
    """
    nesting.inherit(yard, spec, plan, submitter)
    if context := _same_context(yard, plan):
        contexts.keep_open(yard, context)
        nesting.share(yard, context, plan)
        return context
    return submission.submit(yard, plan, hold=spec.hold, needs=needs, closed=closed)


def _same_context(yard: Yard, plan: Plan) -> Job | None:
    """Find the open context that the plan's client may share.

    A deployed one serves every client. Any other serves only clients of the same origin, since its loader may have
    read their arguments or variables, and only while one of them is alive.
    """
    if not (wanted := plan.replicas):
        return None
    for job in yard.contexts.values():
        rules = contexts.rules(job)
        # After a restart, its own client may submit calls before it has taken up its lease again.
        has_client = job.id not in yard.unattended or (bool(rules.client) and rules.client == wanted.client)
        is_shared = rules.pin_lasts or (has_client and (rules.pinned or rules.origin == wanted.origin))
        if is_shared and (rules.key, job.plan.user) == (wanted.key, plan.user):
            return job
    return None


def job_for(yard: Yard, append: Append) -> Job | None:
    """The job that these calls belong to. None if it has been closed, or if earlier calls are missing."""
    job = yard.jobs.get(append.job)
    return job if job and job.plan.calls and job.plan.accepting and append.start <= job.tasks.size else None


def add_calls(yard: Yard, job: Job, append: Append) -> None:
    """Add the calls that the job does not have yet. Afterwards `append` holds only those, for the caller to save."""
    append.items, append.start = append.items[job.tasks.size - append.start :], job.tasks.size
    if append.items:
        calls.grow(yard, job, len(append.items))
    if b"" in append.items:
        steering.cancel(yard, job, [(at, at + 1) for at, item in enumerate(append.items, append.start) if not item])


def deploy(yard: Yard, context: Job, count: int, *, detach: bool) -> None:
    """Pin this many replicas of a context, within its max_replicas."""
    if count > (most := contexts.rules(context).max_replicas or count):
        raise BadInput(f"{count} replicas are past the context's max_replicas of {most}. Ask for fewer.")
    contexts.deploy(yard, context, count, detach=detach)


def release(yard: Yard, job_id: int) -> None:
    """Close a job of calls, or unpin a context, because its client has finished with it or has gone."""
    job = yard.jobs.get(job_id)
    if job and job.plan.calls:
        calls.close(yard, job)
    elif job and job.plan.replicas and job.plan.replicas.pinned and not job.plan.replicas.pin_lasts:
        contexts.deploy(yard, job, 0, detach=False)
