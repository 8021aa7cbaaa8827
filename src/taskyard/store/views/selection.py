"""Resolve selectors, such as `12.3`, `last` or `name=train-*`, to the jobs and tasks that they name."""

from msgspec.structs import replace

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.addressing.selectors import EVERYONE, Filters, Selector, parse_dependency, parse_selection
from taskyard.model.addressing.spans import Span, Spans
from taskyard.model.errors import BadInput, NotFound
from taskyard.store import loading
from taskyard.store.database import Connection
from taskyard.store.views import matching

Selection = dict[int, list[Span] | None]  # by rising job id; None is the whole job


def resolve(db: Connection, text: str, user: str) -> Selection:
    """Return the jobs and tasks that the selectors name, or raise NotFound if their filters let none pass.

    `user` is whose jobs are meant by `all`, by `last` and by filters without ids, unless a filter names a user.
    """
    selectors, filters = parse_selection(text)
    whole: set[int] = set() if selectors else set(_matching(db, None, filters, user))
    parts: dict[int, Spans] = {}
    for selector in selectors:
        jobs = _matching(db, selector, filters, user) if filters else _jobs(db, selector, user)
        if selector.index is None:
            whole.update(jobs)
        elif jobs:
            position = _position(db, jobs[0], selector.index)
            parts.setdefault(jobs[0], Spans()).add(position, position + 1)
    if filters and not (whole or parts):
        raise _no_match(selectors, filters)
    return {job: None if job in whole else list(parts[job]) for job in sorted(whole | parts.keys())}


def resolve_dependency(db: Connection, values: list[str], user: str) -> tuple[Selection, list[int]]:
    """Return what the values of an option such as `--after` name, and which of those jobs were found by a filter."""
    ids: list[str] = []
    found: list[int] = []
    for text in (text for value in values for text in parse_dependency(value)):
        selectors, filters = parse_selection(text)
        if not filters:
            ids.append(text)
        elif selectors:
            ids += [f"{job}{_task_suffix(selectors)}" for job in resolve(db, text, user)]
        elif jobs := matching.current(db, replace(filters, user=filters.user or (user,))):
            found += jobs
        else:
            raise _no_match(selectors, filters)
    return resolve(db, ",".join([*ids, *map(str, found)]), user), sorted(set(found))


def _task_suffix(selectors: list[Selector]) -> str:
    """Return the part such as `.3` with which these ids name a task, or nothing if they name whole jobs."""
    indexes = {selector.index for selector in selectors}
    if len(indexes) > 1:
        raise BadInput("a filter cannot choose among different tasks here. Give their ids alone.")
    return "" if (index := indexes.pop()) is None else f".{index}"


def pinned(db: Connection, text: str, user: str) -> str:
    """Return the plain id of the one job or task that the selectors name now."""
    job, span = resolve_one(db, text, user)
    return str(job) if span is None else f"{job}.{parse_indexes(loading.config(db, job).indexes).index(span[0])}"


def _matching(db: Connection, selector: Selector | None, filters: Filters, user: str) -> list[int]:
    """Return the jobs that pass the filters. Those are the user's own, unless they are named by number or by user."""
    is_by_number = selector is not None and not isinstance(selector.jobs, str)
    return matching.jobs(db, selector, replace(filters, user=filters.user or (EVERYONE if is_by_number else user,)))


def _no_match(selectors: list[Selector], filters: Filters) -> NotFound:
    """Return the error for filters that no job passes."""
    kinds = {selector.jobs if isinstance(selector.jobs, str) else "numbers" for selector in selectors}
    subject = "no unfinished job" if kinds == {"all"} else "no job"
    subject = "none of those jobs" if "numbers" in kinds else subject if filters.user else f"{subject} of yours"
    return NotFound(f"{subject} matches {filters.describe()[:300]}. `taskyard ls --all` lists the jobs.")


def resolve_one(db: Connection, text: str, user: str) -> tuple[int, Span | None]:
    """Resolve a selector that must name exactly one job or one task. The span is None for a whole job."""
    selection = resolve(db, text, user)
    job, spans = next(iter(selection.items()), (0, None))
    if len(selection) > 1 and "=" in text:
        latest = ", ".join(map(str, list(selection)[-5:]))
        raise BadInput(
            f"{len(selection):,} jobs match ({'..., ' * (len(selection) > 5)}{latest}), and this takes one."
            " Give its id, or add `last` for the latest of them."
        )
    if len(selection) != 1 or (spans and (len(spans) > 1 or spans[0][1] - spans[0][0] > 1)):
        raise BadInput("this takes exactly one job or one task. Name it like 12 or 12.3.")
    return job, spans[0] if spans else None


def resolve_unpruned(db: Connection, text: str, user: str) -> int:
    """Return the id of the one job that a selector names, or raise NotFound if that job was pruned."""
    job, _ = resolve_one(db, text, user)
    check_not_pruned(db, job)
    return job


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
