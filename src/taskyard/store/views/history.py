"""Query the tasks that have run, for `export`. The result holds nothing that is private to a job's owner."""

from taskyard.model.job_config import JobConfig
from taskyard.model.records import Dependency
from taskyard.model.reporting.history import HistoryPage, HistoryQuery, PastJob
from taskyard.model.units import amount, exact_size
from taskyard.store import loading
from taskyard.store.database import Connection
from taskyard.store.views.job_use import job_use

_MOST_JOBS = 500  # on a page
_MOST_TASKS = 10_000


def page(db: Connection, query: HistoryQuery) -> HistoryPage:
    """Return one page of past jobs, from the job and position that the query names."""
    jobs = db.execute(
        "SELECT id, submitted_at FROM jobs WHERE id >= ? AND submitted_at >= ? AND pruned = 0 ORDER BY id LIMIT ?",
        (query.job, query.since, _MOST_JOBS + 1),
    ).fetchall()
    found: list[PastJob] = []
    workers: set[str] = set()
    tasks_left = _MOST_TASKS
    for number, (job, submitted_at) in enumerate(jobs):
        position: int | None = query.position if job == query.job else 0
        if number < _MOST_JOBS and tasks_left > 0:
            config = loading.config(db, job)
            tasks, position = ([], None) if config.replicas else _tasks(db, job, position or 0, submitted_at, workers)
            if tasks:
                found.append(_past_job(config, loading.depends_on(db, job), submitted_at, tasks))
                found[-1].usage = used.use if (used := job_use(db, job)) else None
            tasks_left -= len(tasks)
        if position is not None:
            return HistoryPage(found, sorted(workers), HistoryQuery(since=query.since, job=job, position=position))
    return HistoryPage(found, sorted(workers), None)


def _tasks(
    db: Connection, job: int, first: int, submitted_at: float, workers: set[str]
) -> tuple[list[tuple[float, float]], int | None]:
    """Return the wait and run time of each task from `first` on, and the position to go on from if there are more.

    The times are those of the task's last attempt to have ended. Its worker is added to `workers`.
    """
    rows = db.execute(
        "SELECT position, count, started_at, ended_at, worker FROM attempts AS a"
        " WHERE job = ? AND position >= ? AND started_at IS NOT NULL AND ended_at IS NOT NULL AND NOT EXISTS"
        " (SELECT 1 FROM attempts AS b WHERE b.job = a.job AND b.position = a.position AND b.assignment > a.assignment"
        "  AND b.started_at IS NOT NULL AND b.ended_at IS NOT NULL)"
        " ORDER BY position LIMIT ?",
        (job, first, _MOST_TASKS + 1),
    ).fetchall()
    tasks: list[tuple[float, float]] = []
    for position, count, started_at, ended_at, worker in rows:
        if len(tasks) >= _MOST_TASKS:
            return tasks, position
        wait, seconds = max(started_at - submitted_at, 0), max(ended_at - started_at, 0) / count  # clocks differ
        tasks += [(round(wait + nth * seconds, 6), round(seconds, 6)) for nth in range(count)]
        workers.add(worker)
    return tasks, None


def _past_job(
    config: JobConfig, depends_on: list[Dependency], submitted_at: float, tasks: list[tuple[float, float]]
) -> PastJob:
    """Build the exported record of a job from its configuration and its tasks' times."""
    task_config = config.task_configs[config.shown_config_index]
    request = task_config.request
    limit = task_config.time_limit_seconds
    after = {each.parent for each in depends_on if each.kind not in ("after-each", "after-start")}
    return PastJob(
        id=config.id,
        user=config.user,
        submitted_at=submitted_at,
        queue=config.queue,
        cpus=None if config.total_cpus else amount(request.cpus),
        mem=exact_size(request.mem_bytes) if request.mem_bytes else None,
        gpus=amount(request.gpus) or None,
        gpu_mem=exact_size(request.gpu_mem_bytes) if request.gpu_mem_bytes else None,
        resources={name: amount(count) for name, count in request.resources} or None,
        time=f"{limit:f}".rstrip("0").rstrip(".") + "s" if limit else None,
        priority=task_config.priority or None,
        priority_by_admin=task_config.by_admin,
        labels=dict(request.labels) or None,
        tmp=exact_size(request.tmp_bytes) if request.tmp_bytes else None,
        on=list(request.on) or None,
        avoid=list(request.avoid) or None,
        prefer_host=list(request.prefer_hosts) or None,
        prefer_rack=list(request.prefer_racks) or None,
        nodes=request.nodes or None,
        total_cpus=config.total_cpus,
        preemptible=request.preemptible,
        max_running=config.max_running,
        after=tuple(sorted(after)),
        after_each=next((dependency.parent for dependency in depends_on if dependency.kind == "after-each"), None),
        after_start=tuple(sorted({each.parent for each in depends_on if each.kind == "after-start"})),
        begin_at=config.begin_at or None,
        retries=config.retries,
        max_fails=config.max_fails,
        rerun=config.rerun,
        tasks=tasks,
    )
