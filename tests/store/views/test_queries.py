"""Paging, and the cost of queries in a large history."""

import sqlite3
from contextlib import nullcontext

import pytest

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.api import ListQuery, OutputQuery, ShowQuery
from taskyard.model.states import State
from taskyard.store import loading, output, pruning
from taskyard.store.views import queries, selection
from tests.store.history import add_jobs, arrival, end, write
from tests.store.places import KINDS, new_place

SIZE = 4000


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ({}, [*range(11, 31), 31, 32, 33]),
        ({"all": True}, list(range(1, 34))),
        ({"state": State.HELD}, [31, 32]),
        ({"user": "bob"}, [33]),
    ],
)
def test_pages_of_jobs_add_up_to_the_whole(store, query, ids):
    add_jobs(store, range(1, 31), [State.SUCCEEDED])
    add_jobs(store, [31, 32], [State.HELD])
    add_jobs(store, [33], [State.WAITING], user="bob")
    found = []
    with store.reading() as db:
        while page := queries.jobs(db, ListQuery(after=max(found, default=0), limit=7, **query)):
            assert len(page) <= 7
            found += [job.id for job in page]
    assert found == ids


@pytest.mark.parametrize("query", [{}, {"failed": True}, {"state": State.SUCCEEDED}])
def test_pages_of_tasks_add_up_to_the_whole(store, query):
    states = [State.FAILED if position % 10 < 3 else State.SUCCEEDED for position in range(700)]
    add_jobs(store, [1], states, each=[f"item {position}" for position in range(700)])
    wanted = [State.FAILED] if "failed" in query else [query["state"]] if query else states
    expected = [(at, f"item {at}", state) for at, state in enumerate(states) if state in wanted]
    found, start = [], 0
    with store.reading() as db:
        while start is not None:
            view = queries.job_view(db, 1, None, ShowQuery(start=start, limit=64, **query))
            found += [(task.index, task.item, task.state) for task in view.tasks]
            assert view.more_tasks == len(expected) - len(view.tasks)
            start = view.next_position
    assert found == expected


@pytest.fixture(scope="module", params=KINDS)
def large(request, tmp_path_factory):
    """Job 1 has many tasks, each unlike its neighbours and with output. Many other jobs have finished."""
    with new_place(request, tmp_path_factory.mktemp("large")) as place:
        store = place.open()
        add_jobs(store, [1], [State.SUCCEEDED, State.FAILED] * (SIZE // 2))
        write(store, *(arrival(position, b"x\n") for position in range(SIZE)))
        end(store, *range(SIZE))
        add_jobs(store, range(2, SIZE // 2), [State.SUCCEEDED], at=2.0)
        add_jobs(store, [SIZE], [State.HELD], user="bob")
        if place.url:  # as it does by itself within a minute
            request.getfixturevalue("postgresql").ask("VACUUM ANALYZE", place.url)
        yield store


def steps(db, work):
    """How many instructions SQLite runs, of which a scan takes several for each row, or rows PostgreSQL reads."""
    if not isinstance(db, sqlite3.Connection):
        read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class"
        read += " WHERE relnamespace = 'taskyard'::regnamespace"
        (before,) = db.execute(read).fetchone()
        work()
        return db.execute(read).fetchone()[0] - before
    hundreds = []
    db.set_progress_handler(lambda: hundreds.append(None), 100)
    try:
        work()
    finally:
        db.set_progress_handler(None, 0)
    return 100 * len(hundreds)


def output_page(span=(0, SIZE), **query):
    def read(store, db):
        return output.Reader(store, db, 1, span, OutputQuery(**query)).page(parse_indexes(f"0-{SIZE}"))

    return read


MIDDLE = (SIZE // 2, SIZE // 2 + 1)
READS = {
    "start-up": lambda store, db: loading.snapshot(db),
    "ls": lambda store, db: queries.jobs(db, ListQuery()),
    "ls of a state that waits": lambda store, db: queries.jobs(db, ListQuery(state=State.HELD)),
    "a page of all jobs": lambda store, db: queries.jobs(db, ListQuery(all=True, after=SIZE // 4, limit=10)),
    "selectors": lambda store, db: selection.resolve(db, "last,all,1.500,70-80", "ann"),
    "a key": lambda store, db: queries.earlier_submission(db, "ann", "key", "k"),
    "a repeated request": lambda store, db: queries.earlier_submission(db, "ann", "request", "r"),
    "dependents": lambda store, db: loading.with_dependents(db, [1]),
    "progress": lambda store, db: queries.progress(db, {1: [MIDDLE], 2: None}),
    "one task": lambda store, db: queries.job_view(db, 1, MIDDLE, ShowQuery()),
    "the first tasks": lambda store, db: queries.job_view(db, 1, None, ShowQuery(limit=10)),
    "a later page of tasks": lambda store, db: queries.job_view(db, 1, None, ShowQuery(start=10, limit=10)),
    "the first failed tasks": lambda store, db: queries.job_view(db, 1, None, ShowQuery(limit=10, failed=True)),
    "whether to prune": lambda store, db: pruning.has_work(db, 0.5),
    "output in order": output_page(finished_first=True, cursor=f"{SIZE - 9}.0.0"),
    **{f"tail by {order}": output_page(order=order, tail=3) for order in ("task", "written", "ended")},
    **{f"one task's output by {order}": output_page(MIDDLE, order=order) for order in ("task", "written", "ended")},
}


@pytest.mark.parametrize("name", READS)
def test_a_small_answer_scans_no_table(large, name):
    with large.reading() as db:
        assert steps(db, lambda: READS[name](large, db)) < SIZE // 3


def test_saving_output_and_an_end_scans_no_table(store, monkeypatch):
    """Also by the plans that PostgreSQL made while the tables were empty."""
    add_jobs(store, [1], [State.SUCCEEDED, State.FAILED] * 500)
    write(store, *(arrival(position, b"x\n") for position in range(1000)))
    end(store, *range(1000))
    with store.writing() as db:
        monkeypatch.setattr(store, "writing", lambda is_routine: nullcontext(db))
        assert steps(db, lambda: (write(store, arrival(5, b"y", offset=2)), end(store, 5))) < 900
