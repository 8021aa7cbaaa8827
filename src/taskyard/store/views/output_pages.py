"""Build the pages in which the API gives a job's output, with what they say about its tasks."""

from typing import NamedTuple

from taskyard.model import api
from taskyard.model.addressing.indexes import Indexes, parse_indexes
from taskyard.model.addressing.spans import Span
from taskyard.model.job_config import JobConfig
from taskyard.model.reporting.describing import last_outcome
from taskyard.model.states import State
from taskyard.store import commands, loading, output
from taskyard.store.database import Connection, Store
from taskyard.store.views import queries, remarks, selection

_ITEM_CHARACTERS = 1000
_MOST_PIECES = 2000  # of many small pieces, the client had better get a page at once than wait for several


class LocatedPage(NamedTuple):
    """A page whose pieces have no data yet, and the chunks that hold that data."""

    page: api.OutputPage
    chunks: list[output.Chunk]


def locate(
    store: Store, db: Connection, job: int, span: Span | None, query: api.OutputQuery, most_pages: int
) -> list[LocatedPage]:
    """Return the next pages of a job's or a task's output. There is always at least one."""
    selection.check_not_pruned(db, job)
    config = loading.config(db, job)
    indexes = parse_indexes(config.indexes)
    reader = output.Reader(store, db, job, span or (0, indexes.size), query)
    chosen: selection.Selection = {job: [span] if span else None}
    progress = queries.progress(db, chosen)
    pages: list[LocatedPage] = []
    count = 0
    while len(pages) < most_pages and count < _MOST_PIECES:
        found = reader.locate()
        pieces = output.empty_pieces(found.chunks, indexes)
        page = api.OutputPage(
            pieces=pieces, cursor=found.cursor, more=found.more, progress=progress, skipped=found.skipped
        )
        if query.items:
            items = _items(db, job, indexes, sorted({chunk.position for chunk in found.chunks}))
            for piece in pieces:
                piece.item = items.get(piece.index)
        page.unfinished = reader.unfinished(indexes, pieces)
        page.failures = _failures(db, config, indexes, found.failed)
        pages.append(LocatedPage(page, found.chunks))
        count += len(pieces) + len(found.failed)
        if not page.more:
            if query.wait and progress.finished:
                page.progress = remarks.progress(db, chosen, has_waited=True)
                page.reruns = reader.reruns(indexes)
            break
    return pages


def _items(db: Connection, job: int, indexes: Indexes, positions: list[int]) -> dict[int, str]:
    """Return the start of the item of the task at each of these rising positions, by index. A job may have none."""
    tasks = map(indexes.index, positions)
    if items := commands.items_at(db, job, positions):
        text_of = commands.recipe_of_job(db, job).item_text
        return {index: text_of(index, item)[:_ITEM_CHARACTERS] for index, item in zip(tasks, items, strict=True)}
    return {index: str(index) for index in tasks} if positions and commands.spec_of_job(db, job).array else {}


def _failures(db: Connection, config: JobConfig, indexes: Indexes, states: dict[int, State]) -> list[api.TaskOutcome]:
    """Describe the tasks that have these states, by rising position."""
    if not states:
        return []
    positions = list(states)
    rows = db.execute(
        "SELECT position, cause, exit_code, signal, detail FROM attempts"
        f" WHERE job = ? AND {output.among(positions)} ORDER BY position, assignment",
        (config.id,),
    )
    ends = {row[0]: tuple(row[1:]) for row in rows}  # of each task's last attempt
    told: dict[object, str] = {}  # by state and end, since many tasks usually fail alike
    items = _items(db, config.id, indexes, positions)
    failures = []
    for position, state in states.items():
        if (key := (state, ends.get(position))) not in told:
            told[key] = last_outcome(queries.attempts_of_task(db, config, position), state)
        index = indexes.index(position)
        failures.append(api.TaskOutcome(index, items.get(index), state, told[key]))
    return failures
