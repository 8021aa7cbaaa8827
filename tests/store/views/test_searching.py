"""Searches and maps, against plain scans of what was stored."""

import random
from collections import Counter
from contextlib import closing
from itertools import product

import pytest

from taskyard.model.reporting.reports import FAILURES, Positions, SearchQuery, TasksQuery
from taskyard.model.states import State
from taskyard.store import pruning
from taskyard.store.backends.sqlite import SqliteStore
from taskyard.store.views import browsing, searching
from tests.store.history import add_jobs

NAMES = ["Straße", "train-7", "TRAIN_100%", "7", "a"]


def every_page(store, names, **query):
    found, before = [], 2**62
    while before:
        with store.reading() as db:
            page = searching.search(db, names, SearchQuery(before=before, limit=4, **query))
        assert page.jobs or not found
        found, before = found + [job.id for job in page.jobs], page.before
    return found


def test_a_search_finds_what_a_scan_would_as_jobs_come_and_are_pruned(store):
    chance, names, jobs = random.Random(1), searching.Names(), {}
    for first in (1, 21):
        for job in range(first, first + 20):
            options = NAMES, [State.FAILED, State.WAITING, State.SUCCEEDED], ["ann", "bob"], ["default", "gpu"]
            name, state, user, queue = jobs[job] = tuple(map(chance.choice, options))
            add_jobs(store, [job], [state], name=name, user=user, queue=queue, at=job)
        texts = ["", "train", "STRASSE", "7", "12", "_", "%", "a", "7\0", "²", "absent"]
        for text, *filters in product(texts, [None, State.FAILED, State.WAITING], [None, "bob"], [None, "gpu"]):
            expected = [
                job
                for job, (name, *facts) in sorted(jobs.items(), reverse=True)
                if (text.casefold() in name.casefold() or text == str(job))
                and all(wanted in (None, fact) for wanted, fact in zip(filters, facts, strict=True))
            ]
            expected.sort(key=lambda job, text=text: text != str(job))
            query = dict(zip(("state", "user", "queue"), filters, strict=True))
            assert every_page(store, names, text=text, **query) == expected, (text, query)
        pruning.mark(store, 6)
        jobs = {job: facts for job, facts in jobs.items() if job > 6 or facts[1] is State.WAITING}


@pytest.mark.parametrize("pruned", [False, True])
def test_a_search_does_no_more_work_in_a_longer_history(tmp_path, pruned):
    searches = [
        {},
        {"user": "ann"},
        {"state": State.FAILED},
        {"text": "train", "state": State.RUNNING},
        {"text": "train", "user": "bob"},
        {"text": "rare", "user": "ann", "queue": "default"},
        {"state": State.SUCCEEDED, "user": "bob"},
        {"state": State.SUCCEEDED, "queue": "gpu"},
        {"user": "ann", "queue": "gpu"},
    ]

    def instructions(store, query):
        counted = []
        with store.reading() as db:
            searching.search(db, names, query)
            db.set_progress_handler(lambda: counted.append(1), 1)
            searching.search(db, names, query)
            db.set_progress_handler(None, 0)
        return len(counted)

    with closing(SqliteStore(tmp_path)) as store:
        names, work = searching.Names(), []
        add_jobs(store, [1], [State.FAILED], name="rare", user="bob", queue="gpu", at=9)
        for ids in (range(2, 100), range(100, 1000)):
            add_jobs(store, ids, [State.SUCCEEDED], name="train")
            while pruned and pruning.mark(store, 5):
                pass
            work.append([instructions(store, SearchQuery(**query)) for query in searches])
    assert [query for query, short, long in zip(searches, *work, strict=True) if long > 1.5 * short] == []


def mixed(count, odds):
    chance = random.Random(count)
    return [chance.choice(list(State)) if chance.random() < odds else State.SUCCEEDED for _ in range(count)]


@pytest.mark.parametrize(("count", "odds"), [(1, 0), (400, 0.5), (401, 0.5), (30_001, 0.001), (30_001, 0.2)])
def test_a_map_counts_each_cell_or_says_that_it_took_a_sample(store, count, odds):
    add_jobs(store, [1], states := mixed(count, odds), array=f"5-{3 + 2 * count}:2")
    for start, stop in ((0, count), (count // 3, count // 3 + 100)):
        with store.reading() as db:
            cells = browsing.task_map(db, 1, Positions(start=start, stop=stop))
        assert len(cells) <= browsing.MOST_CELLS
        assert [at for cell in cells for at in range(cell.start, cell.stop)] == list(range(start, min(stop, count)))
        for cell in cells:
            counted = sum(cell.counts.values())
            assert cell.counts == Counter(states[cell.start : cell.start + counted])
            assert cell.sampled == (counted < cell.stop - cell.start)
            assert (cell.first_index, cell.last_index) == (5 + 2 * cell.start, 3 + 2 * cell.stop)
        assert any(cell.sampled for cell in cells) == (odds == 0.2 and stop == count)


@pytest.mark.parametrize("query", [{}, {"failed": True}, {"state": State.SUCCEEDED}, {"state": State.HELD}])
def test_pages_of_tasks_list_each_that_matches_once(store, query):
    add_jobs(store, [1], states := mixed(300, 0.3), each=[f"item {n}" for n in range(300)])
    wanted = FAILURES if "failed" in query else {query["state"]} if query else set(State)
    listed, start = [], 7
    while start is not None:
        with store.reading() as db:
            page = browsing.task_page(db, 1, TasksQuery(start=start, stop=290, limit=9, **query))
        listed, start = listed + [(task.index, task.item, task.state) for task in page.tasks], page.next_position
    assert listed == [(at, f"item {at}", states[at]) for at in range(7, 290) if states[at] in wanted]
