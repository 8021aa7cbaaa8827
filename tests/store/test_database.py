"""The format, its migrations, and transactions."""

import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from taskyard.model.api import ShowQuery
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.states import State
from taskyard.store.backends.sqlite import SqliteStore
from taskyard.store.database import DatabaseError, fact, migrations, set_fact
from taskyard.store.views import queries
from tests.store.history import add_jobs

ADD = "CREATE TABLE notes (note TEXT); INSERT INTO notes SELECT name FROM jobs;"
CHANGE = "UPDATE notes SET note = note || '!';"


def read(store, query):
    with store.reading() as db:
        return db.execute(query).fetchall()


@pytest.mark.parametrize("place", ["sqlite"], indirect=True)
def test_a_new_store_has_the_latest_format_and_syncs_every_commit(store):
    assert read(store, "PRAGMA user_version") == [(len(migrations()),)]
    with store.writing() as db:
        assert db.execute("SELECT * FROM pragma_journal_mode, pragma_synchronous").fetchall() == [("wal", 2)]
    assert not list(store.folder.glob("*-shm"))  # which would not work on NFS


def test_migrations_run_once_and_in_order_and_keep_the_data(place, store):
    add_jobs(store, [1], [State.HELD], name="old")
    store.close()
    for _ in range(2):
        with closing(place.open([*migrations(), ADD, CHANGE])) as upgraded, upgraded.reading() as db:
            assert db.execute("SELECT note FROM notes").fetchall() == [("old!",)]
            assert queries.summary(db, 1).name == "old"
            assert upgraded.id == store.id


def test_a_migration_that_fails_leaves_the_format_before_it(place, store):
    add_jobs(store, [1], [State.HELD], name="old")
    store.close()
    with pytest.raises((TaskyardError, DatabaseError), match="missing"):
        place.open([*migrations(), ADD, f"{CHANGE} DELETE FROM jobs; DROP TABLE missing;"])
    with closing(place.open([*migrations(), ADD])) as reopened:
        assert read(reopened, "SELECT note, name FROM notes, jobs") == [("old", "old")]


def test_a_transaction_that_raises_leaves_nothing(store):
    with pytest.raises(ZeroDivisionError), store.writing() as db:
        db.execute("DELETE FROM facts")
        raise ZeroDivisionError
    assert ("store_id",) in read(store, "SELECT name FROM facts")


def test_a_reader_is_not_held_up_by_a_write_and_does_not_see_it(store):
    with store.writing() as db:
        db.execute("DELETE FROM facts")
        assert ("store_id",) in read(store, "SELECT name FROM facts")


def test_a_reader_sees_one_moment_throughout(store):
    with store.reading() as db:
        assert fact(db, "answer", int) is None
        with ThreadPoolExecutor(1) as thread:
            thread.submit(add_jobs, store, [1], [State.HELD]).result()
        assert db.execute("SELECT id FROM jobs").fetchall() == []


def test_a_newer_format_is_refused_and_left_as_it_is(place):
    place.open([*migrations(), ADD]).close()
    with pytest.raises(TaskyardError, match=f"has format {len(migrations()) + 1}.*\nUpgrade Taskyard"):
        place.open()
    assert read(place.open([*migrations(), ADD]), "SELECT note FROM notes") == []


def test_any_bytes_and_any_text_read_back_as_they_were_and_in_order(store):
    texts = sorted(["", "a\0b", "a\1\1b", "a\1", "a\0", "a", "B", "%s ? $1 :name '", "\\x00", "é", "\U0001f600"])
    with store.writing() as db:
        db.executemany("INSERT INTO workers VALUES (?, ?)", [(text, text) for text in reversed(texts)])
        db.execute("INSERT INTO items VALUES (?, ?, ?)", (2**62, True, bytes(range(256))))
        set_fact(db, "answer", "\0")
    with store.reading() as db:
        assert list(db.scan("SELECT name, record FROM workers ORDER BY name")) == [(text, text) for text in texts]
        assert db.execute("SELECT count(*) FROM workers WHERE name = :it", {"it": "a\0"}).fetchone() == (1,)
        assert db.execute("SELECT * FROM items").fetchall() == [(2**62, 1, bytes(range(256)))]
        assert repr(db.execute("SELECT sum(page), 'user ? :a +b' FROM items").fetchone()) == "(1, 'user ? :a +b')"
        assert fact(db, "answer", str) == "\0"


def test_a_backup_is_a_store_with_the_same_jobs_and_another_id(store, tmp_path):
    add_jobs(store, [1, 2], [State.FAILED, State.HELD], each=["\udcff", "b"])
    (tmp_path / "copy").mkdir()
    store.backup(str(tmp_path / "copy/taskyard.db"))
    with closing(SqliteStore(tmp_path / "copy")) as copy, copy.reading() as theirs, store.reading() as ours:
        assert copy.id != store.id
        assert queries.job_view(theirs, 2, None, ShowQuery()) == queries.job_view(ours, 2, None, ShowQuery())
    with pytest.raises(BadInput, match="File exists"):
        store.backup(str(tmp_path / "copy/taskyard.db"))


@pytest.mark.parametrize("place", ["sqlite"], indirect=True)
def test_other_processes_stay_locked_out_after_a_backup(store, tmp_path):
    store.backup(str(tmp_path / "copy.db"))
    probe = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('SELECT * FROM jobs')"
    assert b"locked" in subprocess.run([sys.executable, "-c", probe, store.path], capture_output=True).stderr


@pytest.mark.parametrize(("foreign", "remedy"), [(True, "another program"), (False, "Restore a backup")])
def test_a_file_that_is_not_a_store_is_refused_and_left_as_it_is(tmp_path, foreign, remedy):
    path = tmp_path / "taskyard.db"
    if foreign:
        with closing(sqlite3.connect(path)) as db:
            db.execute("CREATE TABLE recipes (name)")
    else:
        path.write_bytes(b"not a database" * 100)
    before = path.read_bytes()
    with pytest.raises(TaskyardError, match=remedy):
        SqliteStore(tmp_path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("count", [0, 1, 5, 6, 47, 200])
def test_rows_that_are_inserted_together_take_effect_in_their_order(store, count):
    rows = [(f"w{number % 30}", str(number)) for number in range(count)]
    with store.writing() as db:
        db.insert_rows("workers (name, record)", rows, "(name) DO UPDATE SET record = excluded.record")
    assert dict(read(store, "SELECT name, record FROM workers")) == dict(rows)
