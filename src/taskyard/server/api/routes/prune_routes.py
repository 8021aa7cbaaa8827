"""The API for deleting finished jobs."""

import time

from taskyard.core.scheduler import Scheduler
from taskyard.model import api
from taskyard.model.addressing.selectors import parse_selection
from taskyard.model.command.spec import about
from taskyard.model.errors import BadInput
from taskyard.model.reporting.outcomes import first_few
from taskyard.model.units import parse_duration
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.server.commit import housekeeping
from taskyard.store import pruning, schedules
from taskyard.store.database import Connection
from taskyard.store.views import footprint, queries

_MOST_LISTED = 1000
operations = Operations()


@operations.add("POST", "/prune", Rule.ADMIN)
async def prune(call: Call, body: api.Prune) -> api.Pruned:
    """Delete the jobs that finished longer ago than `older_than`, with their environment and output."""
    ended_before = _ended_before(body.older_than)
    due = await call.loop.query(lambda db: pruning.due(db, ended_before))
    result = await _preview(call, due, dry_run=body.dry_run)
    if not body.dry_run:
        result.jobs = await housekeeping.prune(call.loop, ended_before)
    return result


@operations.add("POST", "/jobs/{ids}/prune", Rule.JOB_OWNER)
async def prune_jobs(call: Call, ids: str, body: api.PruneJobs) -> api.Pruned:
    """Delete these jobs with their environment and output. Those that have not finished are kept."""
    selectors, _ = parse_selection(ids)
    if any(selector.jobs == "all" for selector in selectors):
        raise BadInput(
            "`all` names your unfinished jobs, which cannot be pruned. Give ids such as 12-20, or use --name or --user."
        )
    ended_before = None if body.older_than is None else _ended_before(body.older_than)
    chosen = await call.selection(ids)
    if any(chosen.values()):
        raise BadInput("a job is pruned as a whole. Name the job, and not one of its tasks.")
    due = await call.loop.query(lambda db: pruning.due_among(db, chosen, ended_before))
    result = await _preview(call, due, dry_run=body.dry_run)
    if not body.dry_run:
        due = await housekeeping.prune_jobs(call.loop, due)
        result.jobs = len(due)

    def kept(db: Connection) -> list[int]:
        return [job for job in sorted(chosen.keys() - due) if not queries.summary(db, job).pruned]

    if selectors and ended_before is None:  # a filter or an age is expected to leave some jobs out
        first_runs = await call.loop.query(schedules.ids)
        result.problems = first_few([_why_kept(call.scheduler, job, first_runs) for job in await call.loop.query(kept)])
    return result


def _ended_before(older_than: str) -> float:
    """Return the Unix time before which a job must have ended to be this old."""
    with about("--older-than"):
        return time.time() - parse_duration(older_than)


async def _preview(call: Call, jobs: list[int], *, dry_run: bool) -> api.Pruned:
    """Say what pruning these jobs frees. For a dry run, also list the first of them."""

    def read(db: Connection) -> api.Pruned:
        listed = [queries.summary(db, job) for job in jobs[:_MOST_LISTED]] if dry_run else []
        return api.Pruned(len(jobs), freed_bytes=footprint.freed_bytes(call.loop.store, db, jobs), would_prune=listed)

    return await call.loop.query(read)


def _why_kept(scheduler: Scheduler, job_id: int, first_runs: set[int]) -> str:
    """Say why a job could not be pruned."""
    if job_id in first_runs:
        return f"job {job_id} is kept as long as its schedule. To end that, run `taskyard schedules remove {job_id}`."
    job = scheduler.jobs.info(job_id)
    if job and job.is_accepting and not job.is_service:
        return f"job {job_id} is kept, since it is an executor or a context that is still open."
    if job is None or not job.is_finished:
        return f"job {job_id} had not finished, so it is kept. To end it, run `taskyard cancel {job_id}`."
    if worker := next(iter(scheduler.jobs.workers(job_id)), None):
        return (
            f"job {job_id} is kept, since worker {worker} may still be running it. "
            f"If that worker is dead, its owner or an admin can run `taskyard forget {worker}`."
        )
    return f"job {job_id} is kept until the jobs that it depends on have finished."
