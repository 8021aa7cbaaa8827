"""Deleting finished jobs."""

import re
from contextlib import closing

from taskyard.model.states import State
from taskyard.store import commands, output, pruning
from taskyard.store.database import migrations
from taskyard.store.views import queries
from tests.store.history import add_jobs, arrival, end, write


def sweep_all(store):
    while pruning.sweep(store):
        pass


def size_on_disk(store):
    return sum(path.stat().st_size for path in store.folder.glob("taskyard.db*"))


def test_only_jobs_that_finished_in_time_are_pruned_and_a_shared_environment_stays(store):
    for job, state, at in [(1, State.FAILED, 10), (2, State.FAILED, 30), (3, State.HELD, 10)]:
        add_jobs(store, [job], [state], at=at, env={"A": "b"})
    assert pruning.mark(store, 20) == 1
    sweep_all(store)
    with store.reading() as db:
        assert [queries.summary(db, job).pruned for job in (1, 2, 3)] == [True, False, False]
        assert queries.summary(db, 1).state == "failed"
        assert commands.recipe_of_job(db, 2).env == [(b"A", b"b")]


def test_a_prune_that_was_cut_short_is_finished_later_and_gives_the_disk_back(place, store):
    add_jobs(store, [1], [State.SUCCEEDED, State.FAILED] * 2500, each=["x" * 1000] * 5000)
    write(store, *(arrival(position, b"x") for position in range(5000)))
    end(store, *range(5000))
    assert place.url or size_on_disk(store) > 5_000_000
    pruning.mark(store, 20)
    assert pruning.sweep(store)
    store.close()

    with closing(place.open()) as reopened:
        with reopened.reading() as db:
            assert pruning.has_work(db, None)
        sweep_all(reopened)
        with reopened.reading() as db:
            tables = re.findall(r"CREATE TABLE (\w+)", "".join(migrations()))
            assert {name for name in tables if db.execute(f"SELECT 1 FROM {name}").fetchone()} == {"facts", "jobs"}
        assert size_on_disk(reopened) < 500_000
    assert not output.path_of(store, 1).exists()
