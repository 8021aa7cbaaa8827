"""The tasks of many jobs at once."""

from taskyard.model.reporting.listing import ListingQuery
from taskyard.model.states import State
from taskyard.store.views import listing
from tests.store.history import add_jobs

MIXED = [State.CANCELLED, State.HELD, State.HELD, State.HELD, State.WAITING]


def listed(store, **matching):
    query, found = ListingQuery(limit=2, **matching), []
    with store.reading() as db:
        while True:
            page = listing.page(db, query)
            groups = [(job.id, each.indexes) for job in page.jobs for each in job.groups]
            assert len(groups) <= 2
            found += groups
            if page.next is None:
                return found
            query.job, query.position = page.next


def test_pages_add_up_to_the_tasks_that_match(store):
    add_jobs(store, [1], [State.CANCELLED], at=10.0)
    add_jobs(store, [2], MIXED, array="0-4:2,7-8", name="it's")
    add_jobs(store, [3], [State.CANCELLED], at=20.0, user="bob")
    add_jobs(store, [4, 5, 6], [State.HELD], user="bob")
    old, recent, *held = [(job, [(0, 0, 1)]) for job in (1, 3, 4, 5, 6)]
    cancelled, *unfinished = [(2, [(0, 0, 2)]), (2, [(2, 4, 2), (7, 7, 1)]), (2, [(8, 8, 1)])]

    assert listed(store) == [*unfinished, *held]
    assert listed(store, since=0) == [old, cancelled, *unfinished, recent, *held]
    assert listed(store, since=15.5, user="bob") == [recent, *held]
    assert listed(store, name="it's") == unfinished
    assert listed(store, jobs="1,4,99", since=0) == [old, held[0]]
    assert listed(store, index=4) == [(2, [(4, 4, 2)])]
