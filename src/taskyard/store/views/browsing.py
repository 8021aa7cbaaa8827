"""Query a job's tasks for the web pages, as a map and as pages, at a cost that does not grow with their number."""

from collections import Counter
from itertools import islice, pairwise

from taskyard.model.addressing.indexes import Indexes, parse_indexes
from taskyard.model.addressing.spans import Span
from taskyard.model.reporting.reports import FAILURES, Cell, Positions, TaskPage, TasksQuery
from taskyard.model.states import STATES, State
from taskyard.store import loading, task_rows
from taskyard.store.database import Connection
from taskyard.store.views import queries

MOST_CELLS = 400
_RUNS_READ = 3000  # a run is consecutive tasks with one status; a map of no more runs than this is exact
_RUNS_READ_IN_A_CELL = 16  # the sample that each cell gets otherwise
_FROM_START = "position >= (SELECT max(position) FROM tasks WHERE job = ?1 AND position <= ?2)"


def task_map(db: Connection, job: int, query: Positions) -> list[Cell]:
    """Divide a range of a job's tasks into at most MOST_CELLS equal cells, and count the states in each."""
    indexes = parse_indexes(loading.config(db, job).indexes)
    first, last = query.start, min(query.stop, indexes.size)
    if first >= last:
        return []
    size = _cell_size(last - first)
    spans = [(start, min(start + size, last)) for start in range(first, last, size)]
    runs = _first_runs(db, job, (first, last), _RUNS_READ)
    if runs[-1][1] < last:
        runs = [run for span in spans for run in _first_runs(db, job, span, _RUNS_READ_IN_A_CELL)]
    tallies: list[Counter[str]] = [Counter() for _ in spans]
    for start, stop, state in runs:
        for at in range((start - first) // size, (stop - 1 - first) // size + 1):
            tallies[at][state] += min(stop, spans[at][1]) - max(start, spans[at][0])
    return [_cell(start, stop, tally, indexes) for (start, stop), tally in zip(spans, tallies, strict=True)]


def _cell(start: int, stop: int, tally: Counter[str], indexes: Indexes) -> Cell:
    """Return the cell for a span of tasks. It is a sample if `tally` does not count them all."""
    counts = {State(state): count for state, count in tally.items()}
    is_sample = tally.total() < stop - start
    return Cell(start, stop, indexes.index(start), indexes.index(stop - 1), counts, sampled=is_sample)


def _cell_size(tasks: int) -> int:
    """Return how many tasks go into one cell. It is a round number, so that people can count in cells."""
    sizes = (digits * int(10**power) for power in range(18) for digits in (1, 2, 5))
    return next(size for size in sizes if size * MOST_CELLS >= tasks)


def _first_runs(db: Connection, job: int, span: Span, most: int) -> list[tuple[int, int, str]]:
    """Return the start, stop and state of the first `most` runs of tasks in the span."""
    rows = db.execute(
        f"SELECT position, state FROM tasks WHERE job = ?1 AND {_FROM_START} AND position < ?3"
        f" ORDER BY position LIMIT {most + 1}",
        (job, *span),
    ).fetchall()
    edges = rows if len(rows) > most else [*rows, (span[1], "")]
    return [(max(start, span[0]), stop, state) for (start, state), (stop, _) in pairwise(edges)]


def task_page(db: Connection, job: int, query: TasksQuery) -> TaskPage:
    """Return one page of the job's tasks that match the query."""
    config, present = loading.config(db, job), queries.summary(db, job).counts
    stop = min(query.stop, parse_indexes(config.indexes).size)
    wanted = [s for s in STATES if s in present and query.state in (None, s) and (s in FAILURES or not query.failed)]
    if not wanted:
        return TaskPage([], None)
    rows = db.execute(
        "SELECT position, (SELECT min(position) FROM tasks n WHERE n.job = ?1 AND n.position > t.position), standing"
        f" FROM tasks t WHERE job = ?1 AND {_FROM_START} AND position < ?3"
        f" AND state IN ({', '.join(repr(state.value) for state in wanted)}) ORDER BY position LIMIT {query.limit + 1}",
        (job, query.start, stop),
    ).fetchall()
    runs = ((start, min(end or stop, stop), task_rows.decode(text)) for start, end, text in rows)
    tasks = ((position, status) for start, end, status in runs for position in range(max(start, query.start), end))
    listed = list(islice(tasks, query.limit))
    return TaskPage(queries.task_views(db, config, listed), next((position for position, _ in tasks), None))
