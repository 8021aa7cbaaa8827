"""Find jobs, newest first, at a cost that does not grow with the history."""

import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import islice

from taskyard.model.api import JobSummary
from taskyard.model.reports import JobPage, SearchQuery
from taskyard.model.text import to_bytes
from taskyard.store import queries
from taskyard.store.database import Connection

_NAMES_AT_ONCE = 10_000
IDS_AT_ONCE = 500


class Names:
    """Every job's name in one string, since no index that both databases have can find a part of a name.

    It is filled by the first search. A job's name never changes, and ids are committed in rising order.
    """

    def __init__(self) -> None:
        self._text = bytearray()
        self._ids, self._starts = array("q"), array("q", [0])
        self._lock = threading.Lock()

    def catch_up(self, db: Connection) -> None:
        query = f"SELECT id, name FROM jobs WHERE id > ? ORDER BY id LIMIT {_NAMES_AT_ONCE}"
        with self._lock:
            while rows := db.execute(query, (self._ids[-1] if self._ids else 0,)).fetchall():
                for job, name in rows:
                    self._text += to_bytes(name.casefold()) + b"\0"
                    self._starts.append(len(self._text))
                    self._ids.append(job)

    def holding(self, text: str, before: int) -> Iterator[int]:
        """The ids of the jobs with `text` in their name, falling."""
        wanted, at = to_bytes(text.casefold()), bisect_left(self._ids, before)
        while b"\0" not in wanted and (found := self._text.rfind(wanted, 0, self._starts[at])) >= 0:
            at = bisect_right(self._starts, found) - 1
            yield self._ids[at]


def search(db: Connection, names: Names, query: SearchQuery, unfinished: list[int] | None = None) -> JobPage:
    """`unfinished`, if given, holds every unfinished job in the query's state and queue."""
    given = {"state": query.state and query.state.value, "user": query.user, "queue": query.queue}
    filters = {column: value for column, value in given.items() if value is not None}
    condition = "pruned = 0 AND id < ?" + "".join(f" AND {column} = ?" for column in filters)
    values = [query.before, *filters.values()]

    def select(source: str, also: str, more: list[int]) -> list[JobSummary]:
        clauses = f"{source} WHERE {condition} AND {also} ORDER BY id DESC LIMIT {query.limit + 1}"
        return queries.summaries(db, clauses, [*values, *more])

    def among(ids: list[int]) -> list[JobSummary]:
        return select("", f"id IN ({', '.join('?' * len(ids))})", ids) if ids else []

    found: list[JobSummary] = []
    if query.text:
        names.catch_up(db)
        ids = names.holding(query.text, query.before)
        own_id = [int(query.text)] if query.text.isdecimal() and len(query.text) < 19 else []
        found += among(own_id)
        others = (job for job in ids if job not in own_id)
        while len(found) <= query.limit + len(own_id) and (batch := list(islice(others, IDS_AT_ONCE))):
            found += among(batch)
    elif "state" in filters or "queue" in filters:
        # Those two have an index only for finished jobs, so that it is written once for each.
        found += select("INDEXED BY jobs_by_end", "ended_at IS NULL", []) if unfinished is None else among(unfinished)
        index = "finished_by_state" if "state" in filters else "finished_by_queue"
        found += select(f"INDEXED BY {index}", "ended_at IS NOT NULL", [])
    else:
        found += select("", "id > 0", [])
    found = sorted({job.id: job for job in found}.values(), key=lambda job: -job.id)  # one may have just finished
    return JobPage(found[: query.limit], found[query.limit - 1].id if len(found) > query.limit else None)
