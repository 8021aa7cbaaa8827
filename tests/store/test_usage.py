"""The sums of what attempts held, and the levels of the last day."""

import pytest

from taskyard.model.messages.wire import Ended
from taskyard.model.records import Attempt, Changes, Charge
from taskyard.model.reporting.reports import Level
from taskyard.model.states import Cause, State
from taskyard.store import pruning, saving
from taskyard.store.accounting import levels, usage
from taskyard.store.accounting.usage import HOUR, Sums
from tests.store.history import add_jobs, arrival, page, write

ANN = Charge("ann", "gpu", cpus=2000, mem_bytes=1000, gpus=500, time_limit_seconds=8 * HOUR)


def end(store, position, ended_at, seconds, charge=ANN, now=100 * HOUR, **measured):
    ended = Ended((1, position), Cause.EXITED, None, ended_at, 0, seconds=seconds, **measured)
    attempt = Attempt(1, ended.key, 1, "w", 0, (), None, ended, charge=charge)
    saving.commit(store, saving.Batch(Changes(attempts=[attempt])), now)


def since(store, hour):
    with store.reading() as db:
        return usage.since(db, hour)


def test_an_attempt_counts_in_the_hours_in_which_it_ran_and_outlasts_its_job(store):
    add_jobs(store, [1], [State.SUCCEEDED] * 2)
    end(store, 0, 12.5 * HOUR, 2 * HOUR, cpu_seconds=HOUR, peak_mem_bytes=250)
    whole = Sums(1, 4 * HOUR, HOUR, 4 * HOUR, HOUR, 2000 * HOUR, 500 * HOUR, 8 * HOUR, 2 * HOUR)
    assert since(store, 0) == {("ann", "gpu"): whole}
    assert [since(store, hour)["ann", "gpu"].cpu_held / HOUR for hour in (10, 11, 12)] == [4, 3, 1]
    assert since(store, 13) == {}
    pruning.mark(store, 10)
    while pruning.sweep(store):
        pass
    assert since(store, 0) == {("ann", "gpu"): whole}


def test_what_was_not_asked_for_or_not_measured_is_left_out_of_the_fractions(store):
    end(store, 0, HOUR + 10, 10, Charge("bob", "default", 1000, 0, 0, None), peak_mem_bytes=5, count=4)
    assert since(store, 0) == {("bob", "default"): Sums(attempts=4, cpu_held=10)}


def test_a_workers_wrong_clock_neither_books_the_future_nor_holds_the_commit_up(store):
    end(store, 0, 1e12, 10)
    end(store, 1, 50 * HOUR, 1e12)
    assert since(store, 101) == {}
    assert since(store, 0)["ann", "gpu"].attempts == 2


def test_the_peaks_of_levels_are_kept_for_a_day(store):
    def peaks(*arguments):
        with store.reading() as db:
            return levels.peaks(db, *arguments)

    saving.commit(store, saving.Batch(levels={9: Level(cpus=9), 10: Level(cpus=4), 11: Level(2, waiting=6)}), 0)
    assert peaks(10, 2, 3) == [Level(cpus=4, waiting=6), Level()]
    saving.commit(store, saving.Batch(levels={11 + 1440: Level(gpus=1)}), 0)
    assert peaks(9, 3, 1) == [Level(), Level(), Level(2, waiting=6)]


@pytest.mark.parametrize(("most", "tail"), [(0, b""), (2, b"fg"), (5, b"c\nefg"), (7, b"bbc\nefg"), (99, b"bbc\nefg")])
def test_a_tail_ends_at_its_lines_or_its_bytes_whichever_come_first(store, most, tail):
    write(store, arrival(0, b"a\nbb"), arrival(0, b"c\nefg", offset=4))
    assert page(store, order="written", tail=2, tail_bytes=most)[0] == tail
