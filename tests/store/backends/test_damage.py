"""A damaged store is noticed and named, and a sound one is never taken for damaged."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from taskyard.model.errors import TaskyardError, Unavailable
from taskyard.model.states import State
from taskyard.store import pruning
from taskyard.store.backends.sqlite import SqliteStore
from tests.rig import kill, until
from tests.store.history import add_jobs

DATABASE, LOG, RECORD = "taskyard.db", "taskyard.db-wal", "last-commit"


def job_ids(folder):
    with closing(SqliteStore(folder)) as store, store.reading() as db:
        return [job for (job,) in db.execute("SELECT id FROM jobs ORDER BY id")]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("taskyard.db*") if path.stat().st_size}


def cut(path, to):
    os.truncate(path, to(path.stat().st_size))


def overwrite_the_middle(path):
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\xff" * 8192)


@pytest.fixture
def stopped(tmp_path):
    """The folder of a store with three jobs, which was closed properly."""
    with closing(SqliteStore(tmp_path / "stopped")) as store:
        add_jobs(store, [1, 2, 3], [State.HELD])
    return store.folder


@pytest.fixture
def crashed(stopped, tmp_path):
    """The same as `kill -9` leaves it, after two more commits that are only in the log."""
    with closing(SqliteStore(stopped)) as store:
        for job in (4, 5):
            add_jobs(store, [job], [State.HELD])
        return Path(shutil.copytree(stopped, tmp_path / "crashed"))


def test_a_server_refuses_an_empty_database(rig):
    rig.start(worker=False).submit(["true"])
    rig.cli("server", "stop")
    Path(rig.home.store, DATABASE).write_bytes(b"")
    complaint = rig.cli("ls", status=1).stderr
    assert "the file is empty" in complaint and "Restore a backup" in complaint


def test_a_server_refuses_a_database_whose_log_is_missing_until_told_to_go_on(rig):
    rig.start(worker=False).submit(["true"])
    rig.cli("server", "restart")
    rig.submit(["true"])
    kill(rig.server_pid)
    Path(rig.home.store, LOG).unlink()
    complaint = rig.cli("ls", status=1).stderr
    assert "write-ahead log" in complaint
    Path(complaint.rpartition("delete ")[2].strip().removesuffix(".")).unlink()
    assert [job.id for job in rig.start(worker=False).client.jobs(all=True)] == [1]


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_no_job_is_acknowledged_once_the_database_is_gone_and_a_backup_saves_the_rest(rig, fate):
    rig.start(worker=False).submit(["true"])
    store = Path(rig.home.store)
    (store / DATABASE).unlink()
    if fate == "replaced":
        (store / DATABASE).write_bytes(b"")
    with pytest.raises(Unavailable, match=f"was {fate} while it was open.\n.*server backup"):
        rig.submit(["true"])
    assert fate in rig.client.status().problem
    assert [job.id for job in rig.client.jobs(all=True)] == [1]

    (rig.dir / "backup").mkdir()
    rig.cli("server", "backup", f"backup/{DATABASE}")
    rig.cli("server", "stop")
    assert "Restore a backup" in rig.cli("ls", status=1).stderr
    shutil.rmtree(store)
    shutil.copytree(rig.dir / "backup", store)
    assert [job.id for job in rig.start(worker=False).client.jobs(all=True)] == [1]


@pytest.mark.slow
def test_an_idle_server_reports_a_deleted_log_and_a_restart_saves_what_it_held(rig):
    rig.start(worker=False).submit(["true"])
    Path(rig.home.store, LOG).unlink()
    until(lambda: "server restart" in (rig.client.status().problem or ""), "the server to notice", seconds=20)
    rig.cli("server", "restart")
    assert rig.submit(["true"]).id == 2


@pytest.mark.parametrize(
    ("harm", "named"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: cut(path, lambda size: size // 4096 * 2048), "damaged"),
        (lambda path: cut(path, lambda size: size - 100), "cut short"),
        (lambda path: cut(path, lambda size: 10), "damaged"),
        (overwrite_the_middle, "damaged"),
    ],
    ids=["deleted", "halved", "last page cut", "header cut", "overwritten"],
)
def test_a_harmed_database_is_refused_and_left_as_it_is(stopped, harm, named):
    harm(stopped / DATABASE)
    before = contents(stopped)
    with pytest.raises(TaskyardError, match=f"{named}.*\nRestore a backup"):
        job_ids(stopped)
    assert contents(stopped) == before


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: cut(path, lambda size: size - 3000), overwrite_the_middle], ids=range(3)
)
def test_commits_that_a_harmed_log_has_lost_are_missed_at_every_start(crashed, harm):
    harm(crashed / LOG)
    for _ in range(2):
        with pytest.raises(TaskyardError, match="latest changes are gone"):
            job_ids(crashed)


def test_a_missing_log_can_be_put_back(crashed, tmp_path):
    (crashed / LOG).rename(tmp_path / "log")
    with pytest.raises(TaskyardError, match="Put that file back"):
        job_ids(crashed)
    (tmp_path / "log").rename(crashed / LOG)
    assert job_ids(crashed) == [1, 2, 3, 4, 5]


def test_the_log_of_an_emptied_database_is_kept(crashed):
    (crashed / DATABASE).write_bytes(b"")
    before = contents(crashed)
    with pytest.raises(TaskyardError, match="empty"):
        job_ids(crashed)
    assert contents(crashed) == before


@pytest.mark.parametrize("name", [DATABASE, LOG])
def test_a_file_that_is_cut_under_an_open_store_stops_its_commits(stopped, name):
    with closing(SqliteStore(stopped)) as store:
        for job in (4, 5):
            add_jobs(store, [job], [State.HELD])
        cut(stopped / name, lambda size: size // 4)
        with pytest.raises(Exception, match="cut short while it was open"):
            add_jobs(store, [6], [State.HELD])


@pytest.mark.parametrize(
    "record",
    [lambda now: now, lambda now: None, lambda now: b"", lambda now: bytes(len(now)), lambda now: now[:-1] + b"0"],
    ids=["current", "absent", "empty", "zeroed", "behind"],
)
def test_whatever_a_crash_or_a_power_cut_leaves_of_the_record_is_no_damage(crashed, record):
    left = record((crashed / RECORD).read_bytes())
    (crashed / RECORD).unlink()
    if left is not None:
        (crashed / RECORD).write_bytes(left)
    assert job_ids(crashed) == [1, 2, 3, 4, 5]


def test_a_log_that_another_program_has_moved_into_the_database_is_not_missed(crashed):
    with closing(sqlite3.connect(crashed / DATABASE)) as db:
        db.execute("SELECT * FROM jobs").fetchall()
    assert not (crashed / LOG).exists()
    assert job_ids(crashed) == [1, 2, 3, 4, 5]


def test_a_copy_from_a_stopped_server_can_be_restored_after_a_stop(stopped, tmp_path):
    shutil.copy(stopped / DATABASE, tmp_path / "copy")
    with closing(SqliteStore(stopped)) as store:
        add_jobs(store, [4], [State.HELD])
    shutil.copy(tmp_path / "copy", stopped / DATABASE)
    assert job_ids(stopped) == [1, 2, 3]


def test_one_backup_can_be_restored_after_each_crash_but_not_beside_the_old_log(stopped, tmp_path):
    with closing(SqliteStore(stopped)) as store:
        store.backup(str(tmp_path / "backup"))
    folder = stopped
    for number in range(3):
        with closing(SqliteStore(folder)) as store:
            add_jobs(store, [4], [State.HELD])
            folder = Path(shutil.copytree(folder, tmp_path / f"crash-{number}"))
        shutil.copy(tmp_path / "backup", folder / DATABASE)
        with pytest.raises(TaskyardError, match=f"has been replaced.*\nDelete .*{LOG}"):
            job_ids(folder)
        (folder / LOG).unlink()
        assert job_ids(folder) == [1, 2, 3]


def test_a_first_start_that_was_cut_off_is_no_damage(tmp_path):
    (tmp_path / f"{DATABASE}.new").write_bytes(b"SQLite")
    with pytest.raises(TaskyardError):
        SqliteStore(tmp_path, ["a script that fails"])
    assert job_ids(tmp_path) == []


def test_files_that_shrink_through_pruning_are_no_damage(stopped):
    with closing(SqliteStore(stopped)) as store:
        for job in (4, 5):
            add_jobs(store, [job], [State.SUCCEEDED], each=["x" * 50_000] * 400)
            pruning.mark(store, float("inf"))
            while pruning.sweep(store):
                pass
        add_jobs(store, [6], [State.HELD])
        assert (stopped / DATABASE).stat().st_size < 1_000_000


def test_a_crash_between_a_vacuum_and_its_checkpoint_is_no_damage(stopped, tmp_path):
    with closing(SqliteStore(stopped)) as store:
        add_jobs(store, [4], [State.SUCCEEDED], each=["x" * 50_000] * 20)
        store.forget_deleted()
        with store.writing() as db:
            db.execute("DELETE FROM items")
        db.executescript("PRAGMA incremental_vacuum")
        crashed = Path(shutil.copytree(stopped, tmp_path / "crashed"))
    with closing(SqliteStore(crashed)) as store:
        store.forget_deleted()
        add_jobs(store, [5], [State.HELD])
        assert (crashed / DATABASE).stat().st_size < 500_000
