"""Read back what the core saved."""

import time

from msgspec import json

from taskyard.model import records
from taskyard.model.configuration.members import Member
from taskyard.model.configuration.settings import Value
from taskyard.model.job_config import JobConfig
from taskyard.model.records import CalendarRecord, Counters, Dependency, JobRecord, LearnedStats, RecentUse, Snapshot
from taskyard.model.task_status import DependencyState
from taskyard.store import call_links, task_rows
from taskyard.store.database import Connection, fact


def snapshot(db: Connection) -> Snapshot:
    """Read all that the core needs at start-up."""
    unstarted = db.execute("SELECT id, submitted_at FROM jobs WHERE open = 1 AND started_at IS NULL").fetchall()
    now = time.time()
    return Snapshot(
        jobs=_open_jobs(db),
        allocations=[json.decode(row, type=records.AllocationRecord) for row in _records(db, "lanes", "id")],
        workers=[json.decode(row, type=records.WorkerRecord) for row in _records(db, "workers", "1")],
        members=[json.decode(row, type=Member) for row in _records(db, "members", "name")],
        settings=fact(db, "settings", dict[str, Value]) or {},
        counters=fact(db, "counters", Counters) or Counters(),
        recent_use=fact(db, "recent use", list[RecentUse]) or [],
        learned_stats=fact(db, "lessons", LearnedStats) or LearnedStats(),
        waited_seconds={job: now - submitted_at for job, submitted_at in unstarted},
        graph=call_links.load(db),
        calendar=fact(db, "calendar", CalendarRecord) or CalendarRecord(),
    )


def _records(db: Connection, table: str, order: str) -> list[str]:
    """Read the JSON records of a table, sorted by the column `order`."""
    return [record for (record,) in db.execute(f"SELECT record FROM {table} ORDER BY {order}")]


def _open_jobs(db: Connection) -> list[JobRecord]:
    """Read every open job in three queries. Three for each job would hold up a takeover over a network."""
    of_open = "WHERE job IN (SELECT id FROM jobs WHERE open = 1) ORDER BY job"
    configs = db.scan(f"SELECT job, plan FROM plans {of_open}")
    jobs = {job: JobRecord(json.decode(text, type=JobConfig), [], []) for job, text in configs}
    for job, position, status in db.scan(f"SELECT job, position, standing FROM tasks {of_open}, position"):
        jobs[job].runs.append((position, task_rows.decode(status)))
    for job, parent, kind, position, state in db.scan(
        f"SELECT job, parent, kind, position, verdict FROM needs {of_open}, parent, kind, position"
    ):
        jobs[job].depends_on.append(Dependency(job, parent, kind, position, DependencyState(state)))
    return list(jobs.values())


def config(db: Connection, job: int) -> JobConfig:
    """Read the config of a job that has not been pruned."""
    return json.decode(db.execute("SELECT plan FROM plans WHERE job = ?", (job,)).fetchone()[0], type=JobConfig)


def depends_on(db: Connection, job: int) -> list[Dependency]:
    """Read a job's dependencies."""
    rows = db.execute("SELECT parent, kind, position, verdict FROM needs WHERE job = ? ORDER BY 1, 2, 3", (job,))
    return [Dependency(job, parent, kind, position, DependencyState(state)) for parent, kind, position, state in rows]


def job_record(db: Connection, job: int) -> JobRecord:
    """Read all that the core needs to take one job back into memory."""
    rows = db.execute("SELECT position, standing FROM tasks WHERE job = ? ORDER BY position", (job,))
    runs = [(position, task_rows.decode(status)) for position, status in rows]
    return JobRecord(config(db, job), runs, depends_on(db, job))


def with_dependents(db: Connection, jobs: list[int]) -> list[int]:
    """Return these jobs, and all that depend on them, however indirectly, and have not succeeded."""
    of_parent = "SELECT DISTINCT job FROM needs JOIN jobs ON id = job WHERE parent = ? AND pruned = 0 AND state != ?"
    found, unvisited = set(jobs), list(jobs)
    while unvisited:
        children = [child for (child,) in db.execute(of_parent, (unvisited.pop(), "succeeded")) if child not in found]
        found.update(children)
        unvisited += children
    return sorted(found)
