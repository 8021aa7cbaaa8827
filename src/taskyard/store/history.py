"""The tasks that have run, as a workload. It holds nothing that is private to a job's owner."""

from taskyard.model.history import HistoryPage, HistoryQuery, PastJob
from taskyard.model.records import Need, Plan
from taskyard.model.units import amount, exact_size
from taskyard.store import loading
from taskyard.store.database import Connection

_MOST_JOBS = 500  # on a page
_MOST_TASKS = 10_000


def page(db: Connection, query: HistoryQuery) -> HistoryPage:
    jobs = db.execute(
        "SELECT id, submitted_at FROM jobs WHERE id >= ? AND submitted_at >= ? AND pruned = 0 ORDER BY id LIMIT ?",
        (query.job, query.since, _MOST_JOBS + 1),
    ).fetchall()
    found: list[PastJob] = []
    workers: set[str] = set()
    room = _MOST_TASKS
    for number, (job, submitted_at) in enumerate(jobs):
        position: int | None = query.position if job == query.job else 0
        if number < _MOST_JOBS and room > 0:
            plan = loading.plan(db, job)
            tasks, position = ([], None) if plan.replicas else _tasks(db, job, position or 0, submitted_at, workers)
            found += [_past_job(plan, loading.needs(db, job), submitted_at, tasks)] if tasks else []
            room -= len(tasks)
        if position is not None:
            return HistoryPage(found, sorted(workers), HistoryQuery(since=query.since, job=job, position=position))
    return HistoryPage(found, sorted(workers), None)


def _tasks(
    db: Connection, job: int, first: int, submitted_at: float, workers: set[str]
) -> tuple[list[tuple[float, float]], int | None]:
    """The last attempt to have ended of each task from `first` on, and where to go on from, if there are more."""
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


def _past_job(plan: Plan, needs: list[Need], submitted_at: float, tasks: list[tuple[float, float]]) -> PastJob:
    terms = plan.terms[plan.shown_terms]
    shape = terms.shape
    return PastJob(
        id=plan.id,
        user=plan.user,
        submitted_at=submitted_at,
        queue=plan.queue,
        cpus=None if plan.total_cpus else amount(shape.cpus),
        mem=exact_size(shape.mem_bytes) if shape.mem_bytes else None,
        gpus=amount(shape.gpus) or None,
        gpu_mem=exact_size(shape.gpu_mem_bytes) if shape.gpu_mem_bytes else None,
        resources={name: amount(count) for name, count in shape.resources} or None,
        time=f"{terms.time_limit_seconds:f}".rstrip("0").rstrip(".") + "s" if terms.time_limit_seconds else None,
        priority=terms.priority or None,
        priority_by_admin=terms.by_admin,
        labels=dict(shape.labels) or None,
        on=list(shape.on) or None,
        avoid=list(shape.avoid) or None,
        prefer_host=list(shape.prefer_hosts) or None,
        prefer_rack=list(shape.prefer_racks) or None,
        nodes=shape.nodes or None,
        total_cpus=plan.total_cpus,
        preemptible=shape.preemptible,
        max_running=plan.max_running,
        after=tuple(sorted({need.parent for need in needs if need.kind not in ("after-each", "after-start")})),
        after_each=next((need.parent for need in needs if need.kind == "after-each"), None),
        tasks=tasks,
    )
