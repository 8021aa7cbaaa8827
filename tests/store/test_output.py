"""Appending output, and reading it back in pages."""

import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from taskyard.model.api import OutputQuery
from taskyard.model.errors import TaskyardError
from taskyard.model.messages.wire import STDERR
from taskyard.model.records import Changes, JobChange
from taskyard.model.states import State
from taskyard.model.task_status import Finished, Queued
from taskyard.store import output, saving
from taskyard.store.database import StoreFailure
from taskyard.store.views import output_pages
from tests.store.history import add_jobs, arrival, end, page, write


@pytest.fixture
def mixed(store):
    """Task 0 ran twice, task 1 still runs, and task 2 ended first."""
    add_jobs(store, [1], [State.SUCCEEDED, State.RUNNING, State.SUCCEEDED])
    write(store, arrival(1, b"b\n"), arrival(0, b"old\n"), arrival(2, b"c\n"), arrival(2, b"C\n", stream=STDERR))
    end(store, 2, 0)
    write(store, arrival(0, b"a\n", number=2), arrival(1, b"bb", offset=2))
    end(store, 0, number=2)
    return store


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, b"a\nb\nbbc\nC\n"),
        ({"order": "written"}, b"b\nc\nC\na\nbb"),
        ({"order": "ended"}, b"c\nC\na\n"),
        ({"order": "ended", "attempt": "all"}, b"c\nC\nold\na\n"),
        ({"finished_first": True}, b"a\nb\nbb"),
        ({"stream": "stderr"}, b"C\n"),
        ({"attempt": "all", "span": (0, 1)}, b"old\na\n"),
        ({"attempt": 1, "span": (0, 1)}, b"old\n"),
        ({"tail": 2}, b"bbc\nC\n"),
        ({"tail": 1, "span": (1, 2)}, b"bb"),
        ({"tail": 2, "order": "written"}, b"a\nbb"),
        ({"tail": 0}, b""),
        ({"tail": 99}, b"a\nb\nbbc\nC\n"),
        ({"tail": 1, "each_task": True}, b"a\nbbC\n"),
        ({"tail": 0, "each_task": True}, b""),
        ({"failed": True}, b""),
    ],
)
def test_output_is_chosen_and_ordered_as_asked(mixed, query, expected):
    assert page(mixed, **query)[0] == expected


def test_a_cursor_passes_a_task_only_once_that_has_finished(mixed):
    _, cursor, _ = page(mixed, finished_first=True)
    write(mixed, arrival(1, b"b\n", offset=4))
    finished = JobChange(1, {State.SUCCEEDED: 3}, False, None, [(1, Finished(state=State.SUCCEEDED))], finished=True)
    saving.commit(mixed, saving.Batch(Changes(jobs=[finished])), 1.0)
    assert page(mixed, finished_first=True, cursor=cursor)[0] == b"b\nc\nC\n"


def test_a_tail_of_no_lines_is_followed_by_what_comes_later(mixed):
    _, cursor, _ = page(mixed, order="written", tail=0)
    write(mixed, arrival(1, b"new", offset=4))
    assert page(mixed, order="written", tail=0, cursor=cursor)[0] == b"new"


@pytest.mark.parametrize("order", ["task", "written", "ended"])
@pytest.mark.parametrize(("tasks", "size"), [(4500, 1), (5, 2**20)])
def test_pages_are_bounded_and_add_up_to_the_whole(store, order, tasks, size):
    pieces = [b"%d," % position * size for position in range(tasks)]
    write(store, *(arrival(position, data) for position, data in enumerate(pieces)))
    end(store, *range(tasks))
    pages, cursor, more = [], "", True
    while more:
        data, cursor, more = page(store, order=order, cursor=cursor)
        pages.append(data)
    assert len(pages) > 2
    assert b"".join(pages) == b"".join(pieces)


@pytest.mark.parametrize("tail", [None, 2])
@pytest.mark.parametrize("seed", range(2))
def test_each_failed_task_is_named_once_and_before_its_output_wherever_pages_end(store, monkeypatch, seed, tail):
    monkeypatch.setattr(output, "_PAGE_CHUNKS", 3)
    chance = random.Random(seed)
    states = chance.choices([State.SUCCEEDED, State.FAILED, State.CANCELLED], [2, 4, 1], k=30)
    lines = [[b"%d.%d\n" % (task, n) for n in range(chance.choice([0, 0, 1, 5]))] for task in range(len(states))]
    add_jobs(store, [1], states)
    write(
        store,
        *(arrival(task, line, offset=n * len(line)) for task, own in enumerate(lines) for n, line in enumerate(own)),
    )
    query, found, more = OutputQuery(failed=True, tail=tail, each_task=True), {}, True
    while more:
        with store.reading() as db:
            ((located, chunks),) = output_pages.locate(store, db, 1, None, query, most_pages=1)
        for task in located.failures:
            assert (task.index in found, task.state) == (False, states[task.index])
            found[task.index] = []
        for piece, data in zip(located.pieces, output.read(store, 1, chunks), strict=True):
            found[piece.index] += data.splitlines(keepends=True)
        query.cursor, more = located.cursor, located.more
    wanted = [(task, lines[task][-(tail or 0) :]) for task, state in enumerate(states) if state is not State.SUCCEEDED]
    assert list(found.items()) == wanted


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.text("a\n", max_size=5), st.integers(0, 6)), max_size=6), st.integers(0, 6))
def test_however_output_is_cut_and_repeated_it_reads_back_once_and_tail_counts_its_lines(store, writes, lines):
    with store.writing() as db:
        db.execute("DELETE FROM chunks")
    whole = b""
    for text, repeated in writes:
        offset = max(len(whole) - repeated, 0)
        whole += text.encode()
        write(store, arrival(0, whole[offset:], offset=offset))
    assert page(store)[0] == whole
    assert page(store, tail=lines)[0] == b"".join(whole.splitlines(keepends=True)[::-1][:lines][::-1])


def test_the_bytes_of_a_failed_commit_are_taken_back(store):
    write(store, arrival(0, b"kept"))
    unsavable = JobChange(1, {State.HELD: 1}, True, None, [(None, Queued(held=True))])
    with pytest.raises(StoreFailure, match=r"(?i)not.null"):
        saving.commit(store, saving.Batch(Changes(jobs=[unsavable]), output=[arrival(0, b" again", offset=4)]), 1.0)
    assert output.path_of(store, 1).read_bytes() == page(store)[0] == b"kept"


def test_a_damaged_output_file_is_an_error_and_never_a_short_answer(store):
    write(store, arrival(0, b"whole"))
    output.path_of(store, 1).write_bytes(b"who")
    with pytest.raises(TaskyardError, match="missing"):
        page(store)


def test_what_is_appended_after_the_file_was_lost_is_never_shown_as_older_output(store):
    write(store, arrival(0, b"zero"))
    output.path_of(store, 1).unlink()
    write(store, arrival(1, b"one, at length"))
    assert page(store, span=(1, 2))[0] == b"one, at length"
    with pytest.raises(TaskyardError, match="missing"):
        page(store, span=(0, 1))


def test_pieces_that_overlap_within_one_commit_are_stored_once(mixed):
    write(mixed, arrival(1, b"12", offset=4), arrival(1, b"bb1234", offset=2), arrival(1, b"34", offset=6))
    assert page(mixed, span=(1, 2))[0] == b"b\nbb1234"
