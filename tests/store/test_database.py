"""The format, its migrations, and transactions."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from taskyard.model.errors import TaskyardError
from taskyard.model.states import State
from taskyard.store import queries
from taskyard.store.database import migrations
from taskyard.store.sqlite import SqliteStore
from tests.store.history import add_jobs

ADD = "CREATE TABLE notes (note TEXT); INSERT INTO notes SELECT name FROM jobs;"
CHANGE = "UPDATE notes SET note = note || '!';"


def read(store, query):
    with store.reading() as db:
        return db.execute(query).fetchall()


def test_a_new_store_has_the_latest_format_and_syncs_every_commit(store):
    assert read(store, "PRAGMA user_version") == [(len(migrations()),)]
    with store.writing() as db:
        assert db.execute("SELECT * FROM pragma_journal_mode, pragma_synchronous").fetchall() == [("wal", 2)]
    assert not list(store.folder.glob("*-shm"))  # which would not work on NFS


def test_migrations_run_once_and_in_order_and_keep_the_data(store):
    add_jobs(store, [1], [State.HELD], name="old")
    store.close()
    for _ in range(2):
        with closing(SqliteStore(store.folder, [*migrations(), ADD, CHANGE])) as upgraded, upgraded.reading() as db:
            assert db.execute("SELECT note FROM notes").fetchall() == [("old!",)]
            assert queries.summary(db, 1).name == "old"
            assert upgraded.id == store.id


def test_a_migration_that_fails_leaves_the_format_before_it(store):
    add_jobs(store, [1], [State.HELD], name="old")
    store.close()
    with pytest.raises(TaskyardError, match="cannot open the store"):
        SqliteStore(store.folder, [*migrations(), ADD, f"{CHANGE} DELETE FROM jobs; DROP TABLE missing;"])
    with closing(SqliteStore(store.folder, [*migrations(), ADD])) as reopened:
        assert read(reopened, "SELECT note, name FROM notes, jobs") == [("old", "old")]


def test_a_transaction_that_raises_leaves_nothing(store):
    with pytest.raises(ZeroDivisionError), store.writing() as db:
        db.execute("DELETE FROM facts")
        raise ZeroDivisionError
    assert read(store, "SELECT name FROM facts") == [("store_id",)]


def test_a_reader_is_not_held_up_by_a_write_and_does_not_see_it(store):
    with store.writing() as db:
        db.execute("DELETE FROM facts")
        assert read(store, "SELECT name FROM facts") == [("store_id",)]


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
