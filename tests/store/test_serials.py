"""Blocks of serial numbers."""

from taskyard.model.addressing.serials import SERIALS
from taskyard.model.limits import MAX_TASKS
from taskyard.store import serials


def test_serial_numbers_begin_again_once_they_run_out_and_then_name_the_latest_job(store):
    last = len(SERIALS) // MAX_TASKS + 1
    with store.writing() as db:
        for job in range(1, last + 1):
            serials.allocate(db, job, MAX_TASKS)
    with store.reading() as db:
        firsts = [serials.first_of(db, job) for job in (1, 2, last, last + 1)]
        assert firsts == [SERIALS.start, SERIALS.start + MAX_TASKS, SERIALS.start, 0]
        edges = (-1, 0, MAX_TASKS - 1, MAX_TASKS, len(SERIALS) - 1)
        assert [serials.job_with(db, SERIALS.start + offset) for offset in edges] == [0, last, last, 2, 0]
