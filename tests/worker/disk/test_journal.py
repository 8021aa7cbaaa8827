import os
from contextlib import closing

import pytest

from taskyard.model.messages.wire import Ended
from taskyard.model.states import Cause
from taskyard.worker.disk.journal import Annex, End, Journal, Start


def end_of(key, cause=Cause.EXITED):
    return Ended(key, cause, 1.0, 2.0, 0, detail="naïve")


@pytest.fixture
def path(tmp_path):
    """Of a journal in which two attempts have started, and the first has ended."""
    with closing(Journal(str(tmp_path / "journal"), "boot")) as journal:
        journal.write()
        journal.note_start(Start((1, 0), 1.0))
        journal.note_start(Start((1, 1), 1.0))
        journal.note_end(end_of((1, 0)))
        journal.write()
    return tmp_path / "journal"


def test_a_journal_cut_at_any_byte_keeps_its_complete_lines_and_takes_more(path):
    content = path.read_bytes()
    for size in range(content.index(b"\n") + 1, len(content) + 1):
        path.write_bytes(content[:size])
        records = content[:size].count(b"\n") - 1
        with closing(Journal(str(path), "boot")) as journal:
            journal.note_start(Start((2, 0), 1.0))
            journal.write()
        again = Journal(str(path), "boot")
        assert list(again.starts) == [*[(1, 0), (1, 1)][:records], (2, 0)]
        assert list(again.ends.values()) == [end_of((1, 0))] * (records == 3)
        assert again.header.whole


@pytest.mark.parametrize("damage", [b"\0" * 30, b"\xff{", b'{"type":"start"}', b"[" * 10000], ids=range(4))
def test_damage_in_the_middle_spares_the_other_lines_but_the_journal_is_not_whole(path, damage):
    lines = path.read_bytes().split(b"\n")
    lines[2] = damage
    path.write_bytes(b"\n".join(lines))
    journal = Journal(str(path), "boot")
    assert (list(journal.ends), journal.header.whole) == ([(1, 0)], False)


def test_a_journal_from_another_boot_is_not_whole_until_the_server_has_heard_of_it(path):
    with closing(Journal(str(path), "next boot")) as journal:
        assert not journal.same_boot
        journal.write()
        assert not Journal(str(path), "next boot").header.whole
        journal.set_header(store_id="store", whole=True)
    assert Journal(str(path), "next boot").header.whole


def add_as_keeper(path, *records):
    annex = Annex(str(path))
    assert annex.add(*records)
    os.close(annex.open())


def test_a_successor_has_begun_only_once_its_keeper_says_so_and_a_rewrite_cannot_lose_that(path):
    with closing(Journal(str(path), "boot")) as journal:
        journal.write()
        journal.expect(Start((2, 0), 1.0))
        journal.write()
        assert (2, 0) not in Journal(str(path), "boot").starts
        add_as_keeper(path, Start((2, 0), 2.0))
        assert (2, 0) in Journal(str(path), "boot").starts
        journal.note_start(with_pid := Start((2, 0), 2.0, pid=7))
        journal.write()
        assert Journal(str(path), "boot").starts[2, 0] == with_pid

        journal.expect(Start((2, 1), 3.0))
        add_as_keeper(path, Start((2, 1), 3.0))
        journal.set_header(store_id="another, for which it is rewritten", whole=True)
        assert (2, 1) in Journal(str(path), "boot").starts


def test_a_keeper_can_add_an_end_but_cannot_change_one_or_bring_an_attempt_back(path):
    add_as_keeper(path, *(End(end_of(key, Cause.DIED)) for key in [(1, 0), (1, 1), (9, 9)]))
    assert Journal(str(path), "boot").ends == {(1, 0): end_of((1, 0)), (1, 1): end_of((1, 1), Cause.DIED)}


def test_a_journal_stays_small_and_keeps_what_is_not_committed(path):
    with closing(Journal(str(path), "boot")) as journal:
        for position in range(40_000):
            journal.note_start(Start((2, position), 1.0))
            journal.note_end(end_of((2, position)))
            journal.write()
            journal.drop((2, position))
    assert path.stat().st_size < 1.1 * 2**20
    assert Journal(str(path), "boot").starts.keys() >= {(1, 0), (1, 1)}


def test_brief_output_survives_a_rewrite_which_waits_for_the_successors(path):
    brief = b"\xff\n" * 300, b"error"
    with closing(Journal(str(path), "boot")) as journal:
        journal.write()
        journal.expect(successor := Start((3, 0), 1.0))
        for position in range(1500):
            journal.note_start(Start((2, position), 1.0))
            journal.note_end(end_of((2, position)), brief)
            journal.write()
            if position:
                journal.drop((2, position))
        assert journal.is_overgrown and (3, 0) not in Journal(str(path), "boot").starts
        journal.note_start(successor)
        journal.write()
    assert Journal(str(path), "boot").briefs == {(2, 0): brief}


def test_what_the_disk_refused_is_written_by_the_next_try(path):
    (obstacle := path.with_suffix(".new")).mkdir()
    with closing(Journal(str(path), "boot")) as journal:
        journal.note_end(end_of((1, 1)))
        assert not journal.write()
        obstacle.rmdir()
        assert journal.write()
    assert list(Journal(str(path), "boot").ends) == [(1, 0), (1, 1)]
