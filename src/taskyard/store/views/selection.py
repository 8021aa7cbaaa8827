"""Resolve selectors, such as `12.3` or `last`, to the jobs and tasks that they name."""

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.addressing.selectors import Selector, parse_selectors
from taskyard.model.addressing.spans import Span, Spans
from taskyard.model.errors import BadInput, NotFound
from taskyard.store import loading
from taskyard.store.database import Connection

Selection = dict[int, list[Span] | None]  # by rising job id; None is the whole job


def resolve(db: Connection, text: str, user: str) -> Selection:
    """Return the jobs and tasks that the selectors name. `user` is whose jobs `all` and `last` mean."""
    whole: set[int] = set()
    parts: dict[int, Spans] = {}
    for selector in parse_selectors(text):
        jobs = _jobs(db, selector, user)
        if selector.index is None:
            whole.update(jobs)
        else:
            position = _position(db, jobs[0], selector.index)
            parts.setdefault(jobs[0], Spans()).add(position, position + 1)
    return {job: None if job in whole else list(parts[job]) for job in sorted(whole | parts.keys())}


def resolve_one(db: Connection, text: str, user: str) -> tuple[int, Span | None]:
    """Resolve a selector that must name exactly one job or one task. The span is None for a whole job."""
    selection = resolve(db, text, user)
    job, spans = next(iter(selection.items()), (0, None))
    if len(selection) != 1 or (spans and (len(spans) > 1 or spans[0][1] - spans[0][0] > 1)):
        raise BadInput("this takes exactly one job or one task. Name it like 12 or 12.3.")
    return job, spans[0] if spans else None


def _jobs(db: Connection, selector: Selector, user: str) -> list[int]:
    """Return the ids of the jobs that one selector names. Except for `all`, raise NotFound if there is none."""
    match selector.jobs:
        case "all":
            rows = db.execute("SELECT id FROM jobs WHERE pruned = 0 AND ended_at IS NULL AND +user = ?", (user,))
            return sorted(job for (job,) in rows)
        case "last":
            rows = db.execute("SELECT id FROM jobs WHERE user = ? ORDER BY id DESC LIMIT 1", (user,))
            missing = "you have no job yet. Submit one with `taskyard submit -- COMMAND`."
        case range(start=first, stop=stop):
            rows = db.execute("SELECT id FROM jobs WHERE id >= ? AND id < ?", (first, stop))
            missing = f"there is no job from {first} to {stop - 1}. `taskyard ls --all` lists the jobs."
        case job:
            rows = db.execute("SELECT id FROM jobs WHERE id = ?", (job,))
            missing = f"there is no job {job}. `taskyard ls --all` lists the jobs."
    if jobs := [job for (job,) in rows]:
        return jobs
    raise NotFound(missing)


def check_not_pruned(db: Connection, job: int) -> None:
    """Raise NotFound if `prune` has deleted all but the outcome of this job."""
    if db.execute("SELECT pruned FROM jobs WHERE id = ?", (job,)).fetchone()[0]:
        raise NotFound(f"job {job} was pruned, and only its outcome is kept. `taskyard show {job}` gives that.")


def _position(db: Connection, job: int, index: int) -> int:
    """Return the position of the task with this index, or raise NotFound."""
    check_not_pruned(db, job)
    indexes = loading.config(db, job).indexes
    if (position := parse_indexes(indexes).position(index)) is None:
        raise NotFound(f"job {job} has no task {index}. Its indexes are {indexes[:100]}.")
    return position
