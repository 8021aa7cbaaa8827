"""Find jobs, newest first. A search reads no further than the jobs that match its rarest filter."""

import re
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from functools import partial

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.api import JobSummary, TaskView
from taskyard.model.reporting.reports import JobPage, SearchQuery, TasksQuery
from taskyard.model.states import STATES, UNFINISHED
from taskyard.model.text import to_bytes
from taskyard.store import loading
from taskyard.store.database import Connection
from taskyard.store.views import browsing, queries

_NAMES_AT_ONCE = 10_000
IDS_AT_ONCE = 500
_Source = Callable[[int, int], list[int]]  # given `before` and `most`, returns the highest ids that may match


class Names:
    """An in-memory index that finds jobs by a part of their name, which no index that both databases have can do.

    It holds every name in one string, and is filled by the first search. A job's name never changes, and ids are
    committed in rising order.
    """

    def __init__(self) -> None:
        self._text = bytearray()  # the names in order of id, case-folded, each ended by NUL
        self._ids, self._starts = array("q"), array("q", [0])
        self._lock = threading.Lock()

    def catch_up(self, db: Connection) -> None:
        """Add the jobs that have been submitted since the last call."""
        query = f"SELECT id, name FROM jobs WHERE id > ? ORDER BY id LIMIT {_NAMES_AT_ONCE}"
        with self._lock:
            while rows := db.execute(query, (self._ids[-1] if self._ids else 0,)).fetchall():
                for job, name in rows:
                    self._text += to_bytes(name.casefold()) + b"\0"
                    self._starts.append(len(self._text))
                    self._ids.append(job)

    def containing(self, text: str, before: int, most: int) -> list[int]:
        """Return the highest `most` ids below `before` of the jobs whose name contains the text, in falling order."""
        wanted, at = to_bytes(text.casefold()), bisect_left(self._ids, before)
        ids: list[int] = []
        while len(ids) < most and b"\0" not in wanted and (found := self._text.rfind(wanted, 0, self._starts[at])) >= 0:
            at = bisect_right(self._starts, found) - 1
            ids.append(self._ids[at])
        return ids


def search(db: Connection, names: Names, query: SearchQuery, unfinished: list[int] | None = None) -> JobPage:
    """Return one page of the jobs that match the query, newest first.

    A job or task that the text names by its id comes before the others on the first page, and is on no other page.
    `unfinished`, if given, holds every unfinished job in the query's state and queue.
    """
    if query.text:
        names.catch_up(db)
    sources = _sources(db, names, query, unfinished)
    before, most = query.before, query.limit + 1
    named, task = _named(db, query)
    found: dict[int, JobSummary] = {}
    while sum(job >= before for job in found) <= query.limit and before:
        # Each source holds every match, so the one that gets furthest back in as many ids is enough.
        before, ids = min((ids[-1] if len(ids) == most else 0, ids) for ids in (each(before, most) for each in sources))
        found |= {job.id: job for job in _matching(db, query, ids) if query.text.casefold() in job.name.casefold()}
        if named:
            found.pop(named.id, None)
        most = min(2 * most, IDS_AT_ONCE)
    jobs = [found[job] for job in sorted(found, reverse=True)]
    page = JobPage(jobs[: query.limit], jobs[query.limit - 1].id if len(jobs) > query.limit else None)
    if named and query.before == SearchQuery().before:
        page.jobs, page.task = [named, *page.jobs], task
    return page


def _named(db: Connection, query: SearchQuery) -> tuple[JobSummary | None, TaskView | None]:
    """Return the job that the text names, as `12`, `#12` or `job 12` do, and the task that one like `12.3` names."""
    match = re.fullmatch(r"(?:job|task)? ?#?([0-9]{1,18})(?:[._]([0-9]{1,18}))?", query.text.strip().lower())
    if not (match and (jobs := _matching(db, query, [int(match[1])]))):
        return None, None
    job = jobs[0]
    if match[2] is None:
        return job, None
    if (position := parse_indexes(loading.config(db, job.id).indexes).position(int(match[2]))) is None:
        return None, None
    return job, next(iter(browsing.task_page(db, job.id, TasksQuery(start=position, stop=position + 1)).tasks), None)


def _sources(db: Connection, names: Names, query: SearchQuery, unfinished: list[int] | None) -> list[_Source]:
    """Return a source of candidate ids for each of the query's filters.

    State and queue have an index only for finished jobs, so that it is written once for each job.
    """

    def stored(index: str, condition: str, wanted: dict[str, str], before: int, most: int) -> list[int]:
        rows = db.execute(
            f"SELECT id FROM jobs INDEXED BY {index} WHERE {condition}id < ?{_equal(wanted)}"
            f" ORDER BY id DESC LIMIT {most}",
            [before, *wanted.values()],
        )
        return [job for (job,) in rows]

    def unpruned(column: str, values: list[str], before: int, most: int) -> list[int]:
        if unfinished is None:
            ids = set(stored("jobs_by_end", "pruned = 0 AND ended_at IS NULL AND ", _filters(query), before, most))
        else:
            ids = {job for job in unfinished if job < before}
        for value in values:
            finished = "pruned = 0 AND ended_at IS NOT NULL AND "
            ids.update(stored(f"finished_by_{column}", finished, {column: value}, before, most))
        return sorted(ids, reverse=True)[:most]

    states = [query.state.value] if query.state else [state.value for state in STATES if state not in UNFINISHED]
    sources: list[_Source] = [partial(unpruned, "state", states)]
    if query.queue is not None:
        sources.append(partial(unpruned, "queue", [query.queue]))
    if query.user is not None:
        sources.append(partial(stored, "jobs_by_user", "", {"user": query.user}))
    if query.text:
        sources.append(partial(names.containing, query.text))
    return sources


def _matching(db: Connection, query: SearchQuery, ids: list[int]) -> list[JobSummary]:
    """Return the summaries of those of these jobs that are not pruned, and match the query's state, user and queue."""
    filters = _filters(query)
    clauses = f"WHERE id IN ({', '.join('?' * len(ids))}) AND +pruned = 0{_equal(filters, '+')}"
    return queries.summaries(db, clauses, [*ids, *filters.values()]) if ids else []


def _filters(query: SearchQuery) -> dict[str, str]:
    """Return the value that the query requires of each column."""
    given = {"state": query.state and query.state.value, "user": query.user, "queue": query.queue}
    return {column: value for column, value in given.items() if value is not None}


def _equal(columns: Iterable[str], hint: str = "") -> str:
    """Return SQL that requires each column to equal a parameter. A `hint` of + keeps SQLite from using its index."""
    return "".join(f" AND {hint}{column} = ?" for column in columns)
