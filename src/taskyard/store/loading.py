"""Read back what the core saved."""

import time

from msgspec import json

from taskyard.model.members import Member
from taskyard.model.records import (
    Counters,
    JobRecord,
    LaneRecord,
    Lessons,
    Need,
    Plan,
    RecentUse,
    Snapshot,
    Standing,
    Verdict,
    WorkerRecord,
)
from taskyard.model.settings import Value
from taskyard.store.database import Connection, fact


def snapshot(db: Connection) -> Snapshot:
    unstarted = db.execute("SELECT id, submitted_at FROM jobs WHERE open = 1 AND started_at IS NULL").fetchall()
    now = time.time()
    return Snapshot(
        jobs=_open_jobs(db),
        lanes=[json.decode(row, type=LaneRecord) for (row,) in db.execute("SELECT record FROM lanes ORDER BY id")],
        workers=[json.decode(row, type=WorkerRecord) for (row,) in db.execute("SELECT record FROM workers ORDER BY 1")],
        members=[json.decode(row, type=Member) for (row,) in db.execute("SELECT record FROM members ORDER BY name")],
        settings=fact(db, "settings", dict[str, Value]) or {},
        counters=fact(db, "counters", Counters) or Counters(),
        recent_use=fact(db, "recent use", list[RecentUse]) or [],
        lessons=fact(db, "lessons", Lessons) or Lessons(),
        waited_seconds={job: now - submitted_at for job, submitted_at in unstarted},
    )


def _open_jobs(db: Connection) -> list[JobRecord]:
    """In three queries and not three for each job, which over a network would hold up a takeover."""
    of_open = "WHERE job IN (SELECT id FROM jobs WHERE open = 1) ORDER BY job"
    plans = db.scan(f"SELECT job, plan FROM plans {of_open}")
    jobs = {job: JobRecord(json.decode(text, type=Plan), [], []) for job, text in plans}
    for job, position, standing in db.scan(f"SELECT job, position, standing FROM tasks {of_open}, position"):
        jobs[job].runs.append((position, json.decode(standing, type=Standing)))
    for job, parent, kind, position, verdict in db.scan(
        f"SELECT job, parent, kind, position, verdict FROM needs {of_open}, parent, kind, position"
    ):
        jobs[job].needs.append(Need(job, parent, kind, position, Verdict(verdict)))
    return list(jobs.values())


def plan(db: Connection, job: int) -> Plan:
    return json.decode(db.execute("SELECT plan FROM plans WHERE job = ?", (job,)).fetchone()[0], type=Plan)


def needs(db: Connection, job: int) -> list[Need]:
    rows = db.execute("SELECT parent, kind, position, verdict FROM needs WHERE job = ? ORDER BY 1, 2, 3", (job,))
    return [Need(job, parent, kind, position, Verdict(verdict)) for parent, kind, position, verdict in rows]


def job_record(db: Connection, job: int) -> JobRecord:
    rows = db.execute("SELECT position, standing FROM tasks WHERE job = ? ORDER BY position", (job,))
    runs = [(position, json.decode(standing, type=Standing)) for position, standing in rows]
    return JobRecord(plan(db, job), runs, needs(db, job))


def with_dependents(db: Connection, jobs: list[int]) -> list[int]:
    """These jobs, and all that depend on them, however indirectly, and have not succeeded."""
    found, unvisited = set(jobs), list(jobs)
    while unvisited:
        rows = db.execute(
            "SELECT DISTINCT job FROM needs JOIN jobs ON id = job WHERE parent = ? AND pruned = 0 AND state != ?",
            (unvisited.pop(), "succeeded"),
        )
        children = [child for (child,) in rows if child not in found]
        found.update(children)
        unvisited += children
    return sorted(found)
