"""Give each job that asks for them a block of serial numbers, and find the job that has a number."""

from taskyard.model.addressing.serials import SERIALS, Serials
from taskyard.model.job_config import JobConfig
from taskyard.store.database import Connection


def allocate(db: Connection, job: int, count: int) -> None:
    """Give a new job the next `count` numbers. Once they run out, they begin again from the lowest."""
    latest = db.execute("SELECT stop_serial FROM serials ORDER BY job DESC LIMIT 1").fetchone()
    first = latest[0] if latest and latest[0] + count <= SERIALS.stop else SERIALS.start
    db.execute("INSERT INTO serials VALUES (?, ?, ?)", (job, first, first + count))


def first_of(db: Connection, job: int) -> int:
    """Return the serial number of a job's first task, or 0 if its tasks have none."""
    row = db.execute("SELECT first_serial FROM serials WHERE job = ?", (job,)).fetchone()
    return int(row[0]) if row else 0


def of_job(db: Connection, config: JobConfig) -> Serials | None:
    """Return the serial numbers of a job's tasks, if they have any."""
    first = first_of(db, config.id)
    return Serials(first, config.indexes) if first else None


def job_with(db: Connection, serial: int) -> int:
    """Return the id of the latest job that was given this number, or 0 if none was."""
    query = "SELECT job FROM serials WHERE first_serial <= ?1 AND stop_serial > ?1 ORDER BY job DESC LIMIT 1"
    row = db.execute(query, (serial,)).fetchone()
    return int(row[0]) if row else 0
