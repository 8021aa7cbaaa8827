"""List the tasks of many jobs. An array's waiting tasks stay ranges, so its size costs nothing."""

from collections.abc import Generator
from contextlib import closing
from itertools import pairwise
from math import inf

import msgspec

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.command.spec import item_source
from taskyard.model.job_config import JobConfig
from taskyard.model.reporting.listing import JobDetails, JobTasks, ListingPage, ListingQuery, Submission, TaskGroup
from taskyard.model.states import UNFINISHED, YET_TO_RUN, Rerun, State
from taskyard.store import commands, loading, serials
from taskyard.store.database import Connection
from taskyard.store.views import queries


def page(db: Connection, query: ListingQuery) -> ListingPage:
    """Read one page of jobs with their tasks, and say at which job and position the next page begins."""
    listed: list[JobTasks] = []
    rows_left = query.limit
    for job_id in _ids(db, query):
        start = query.position if job_id == query.job else 0
        if rows_left <= 0:
            return ListingPage(listed, (job_id, start))
        config = loading.config(db, job_id)
        job = _job(db, config)
        job.details = _details(db, config, job) if query.details else None
        listed.append(job)
        with closing(_groups(db, config, start, query)) as groups:
            for position, group in groups:
                if len(job.groups) >= rows_left:
                    return ListingPage(listed, (job_id, position))
                job.groups.append(group)
        rows_left -= max(len(job.groups), 1)
    return ListingPage(listed, None)


def _ids(db: Connection, query: ListingQuery) -> list[int]:
    """Return the ids of the jobs that match, up to one more than a page can hold."""
    values = {"job": query.job, "user": query.user, "name": query.name, "since": query.since}
    matching = "pruned = 0 AND +id >= :job"
    matching += "".join(f" AND +{name} = :{name}" for name in ("user", "name") if values[name] is not None)
    if query.serial is not None:
        source = f"jobs WHERE id = {serials.job_with(db, query.serial)} AND"
    elif query.jobs:
        source = f"jobs WHERE id IN ({', '.join(str(int(job)) for job in query.jobs.split(','))}) AND"
    else:
        source = "jobs INDEXED BY jobs_by_end WHERE"
    ends = ["ended_at IS NULL"] + ([] if query.since is None else ["ended_at >= :since"])
    selects = (f"SELECT id FROM {source} {matching} AND {end} ORDER BY id LIMIT {query.limit + 1}" for end in ends)
    return sorted(job for select in selects for (job,) in db.execute(select, values))[: query.limit + 1]


def _job(db: Connection, config: JobConfig) -> JobTasks:
    """Build a job's entry in the listing, as yet without its tasks."""
    spec, indexes = commands.spec_of_job(db, config.id), parse_indexes(config.indexes)
    return JobTasks(
        **msgspec.structs.asdict(queries.summary(db, config.id)),
        asks=queries.task_config_view(config.task_configs[config.shown_config_index]),
        max_running=config.max_running,
        nodes=spec.nodes,
        indexed=bool(item_source(spec) or spec.parts),
        last_index=indexes.index(indexes.size - 1) if indexes.size else None,
        serials=serials.of_job(db, config),
        cwd=spec.cwd,
        groups=[],
    )


def _details(db: Connection, config: JobConfig, job: JobTasks) -> JobDetails:
    """Read how a job was submitted, and work out when it could first have started."""
    spec, dependencies = commands.spec_of_job(db, job.id), list(queries.dependencies(db, job.id))
    submission = Submission(
        command=spec.shell or " ".join(spec.command),
        has_script=spec.script is not None,
        reruns=spec.rerun is not Rerun.NEVER,
        labels=spec.labels or {},
        task_env=spec.task_env,
        output=spec.output,
        error=spec.error,
    )
    times = [job.submitted_at, config.begin_at]
    for each in dependencies:
        parent = queries.summary(db, each.job)
        times.append((each.kind == "after-start" and parent.started_at) or parent.ended_at or inf)
    eligible_at = min(max(times), job.started_at or inf)  # one task of a parent may have let it start
    return JobDetails(
        submission=submission, dependencies=dependencies, eligible_at=None if eligible_at == inf else eligible_at
    )


def _groups(
    db: Connection, config: JobConfig, start: int, query: ListingQuery
) -> Generator[tuple[int, TaskGroup], None, None]:
    """Yield a job's tasks from `start` on, with first positions: singly if they have run, or else as ranges."""
    if config.calls or config.replicas:
        return
    indexes = parse_indexes(config.indexes)
    span = start, indexes.size
    if query.index is not None:
        if (position := indexes.position(query.index)) is None:
            return
        span = position, position + 1
    for first, stop, status in queries.task_runs(db, config.id, span):
        if status.state not in UNFINISHED and query.since is None:
            continue
        has_attempt = status.attempts and status.state not in YET_TO_RUN
        parts = pairwise(range(first, stop + 1) if has_attempt else (first, stop))
        for begin, end in parts:
            attempts = queries.attempts_of_task(db, config, begin) if has_attempt else []
            group = TaskGroup(
                indexes=[(part[0], part[-1], part.step) for part in indexes.ranges(begin, end)],
                state=status.state,
                attempts=status.attempts,
                stopping=status.state is State.RUNNING and (status.cancel_requested or status.pending.requeues),
                attempt=attempts[-1] if attempts else None,
                asks=queries.differing_request(config, status),
            )
            yield begin, group
