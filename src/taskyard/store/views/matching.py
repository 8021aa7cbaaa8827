"""Find the jobs that pass the filters of a list of selectors, such as `name=train-*` and `state=failed`."""

import fnmatch
import re
from contextlib import closing
from itertools import islice

from taskyard.model.addressing.selectors import EVERYONE, Filters, Selector
from taskyard.store.database import Connection


def conditions(filters: Filters) -> tuple[str, dict[str, object]]:
    """Return the SQL conditions for the filters, and their parameters. Names with wildcards are left to the caller."""
    exact = {
        "name": () if re.search(r"[*?[]", "".join(filters.name)) else filters.name,
        "user": () if EVERYONE in filters.user else filters.user,
        "state": filters.state,
        "queue": filters.queue,
    }
    clauses = ["pruned = 0"]
    values: dict[str, object] = {}
    for column, wanted in exact.items():
        # The name of a parameter may have no digit, so its position is spelled in letters.
        named: dict[str, object] = {f"{column}_{_in_letters(at)}": str(value) for at, value in enumerate(wanted)}
        if named:
            clauses.append(f"{column} IN ({', '.join(f':{name}' for name in named)})")
            values |= named
    return " AND ".join(clauses), values


def _in_letters(number: int) -> str:
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def _name_pattern(filters: Filters) -> re.Pattern[str]:
    """Return a pattern that matches the names which pass the filter `name`, or any name if there is no such filter."""
    return re.compile("|".join(map(fnmatch.translate, filters.name)))


def jobs(db: Connection, selector: Selector | None, filters: Filters) -> list[int]:
    """Return the ids of the unpruned jobs that pass the filters, from those that `selector` names, or from all."""
    where, values = conditions(filters)
    is_last = selector is not None and selector.jobs == "last"
    match selector and selector.jobs:
        case "all":
            where += " AND ended_at IS NULL"
        case range(start=first, stop=stop):
            where += f" AND id >= {first} AND id < {stop}"
        case int(job):
            where += f" AND id = {job}"
    has_name = _name_pattern(filters).match
    order = " ORDER BY id DESC" if is_last else ""
    with closing(db.scan(f"SELECT id, name FROM jobs WHERE {where}{order}", values)) as rows:
        return sorted(islice((job for job, name in rows if has_name(name)), 1 if is_last else None))


def current(db: Connection, filters: Filters) -> list[int]:
    """Return the jobs that a dependency on a name means: the unfinished matches, and the latest of each name."""
    has_name, latest, unfinished = _name_pattern(filters).match, {}, set()
    where, values = conditions(filters)
    for job, name, ended_at in db.execute(f"SELECT id, name, ended_at FROM jobs WHERE {where} ORDER BY id", values):
        if has_name(name):
            latest[name] = job
            if ended_at is None:
                unfinished.add(job)
    return sorted(unfinished | set(latest.values()))
