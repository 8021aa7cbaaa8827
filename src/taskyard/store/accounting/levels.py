"""Store the cluster's highest load in each minute of the last day. An idle minute has no row."""

from msgspec.structs import astuple

from taskyard.model.reporting.reports import HISTORY_HOURS, Level
from taskyard.store.database import Connection


def save(db: Connection, levels: dict[int, Level]) -> None:
    """Add the load of these minutes, and delete those that are over a day old."""
    if levels:
        rows = [(minute, *astuple(level)) for minute, level in levels.items()]
        db.executemany("INSERT INTO levels VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", rows)
        db.execute("DELETE FROM levels WHERE minute < ?", (max(levels) - 60 * HISTORY_HOURS,))


def peaks(db: Connection, first_minute: int, steps: int, minutes_each: int) -> list[Level]:
    """Return the highest load in each of `steps` consecutive periods, of `minutes_each` minutes."""
    rows = db.execute(
        "SELECT step, max(cpus), max(mem), max(gpus), max(running), max(waiting) FROM"
        " (SELECT (minute - ?1) / ?2 AS step, cpus, mem, gpus, running, waiting FROM levels WHERE minute >= ?1) AS l"
        " GROUP BY step",
        (first_minute, minutes_each),
    )
    found = {step: Level(*highest) for step, *highest in rows}
    return [found.get(step, Level()) for step in range(steps)]
