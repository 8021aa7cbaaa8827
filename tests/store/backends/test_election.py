"""Who leads a PostgreSQL database, and what a leader that was replaced can still do."""

import threading
from contextlib import closing, suppress

import pytest

from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.states import State
from taskyard.store import output, pruning, values
from taskyard.store.backends import election, postgres
from taskyard.store.backends.driver import Database
from taskyard.store.database import DatabaseError, DatabaseLost, StoreFailure, fact, migrations, set_fact
from taskyard.store.inputs import InputFiles
from tests.postgresql import PASSWORD
from tests.rig import until
from tests.store.history import add_jobs, arrival, page, write
from tests.store.places import Place


@pytest.fixture
def place(postgresql, tmp_path):
    with closing(Place(tmp_path / "store", postgresql.new_database())) as made:
        yield made


@pytest.fixture
def other(place, tmp_path):
    """A second server's, with the first one's folder for files."""
    with closing(Place(tmp_path / "other", place.url, place.folder)) as made:
        yield made


@pytest.fixture
def impatient(monkeypatch):
    """A leader then counts as frozen between two beats of its pulse."""
    monkeypatch.setattr(election, "FROZEN_SECONDS", 0.2)


def test_one_leads_at_a_time_and_each_with_a_higher_epoch(store, other):
    standby = other.candidate()
    assert standby.try_to_lead() is None
    assert standby.handicap is None
    store.close()
    successor = other.open()
    assert (successor.id, successor.epoch) == (store.id, store.epoch + 1)


def test_leaders_of_two_databases_leave_each_other_alone(store, postgresql, tmp_path, impatient):
    second = Place(tmp_path / "second", postgresql.new_database())
    leader = second.open()
    second.open()
    second.close()
    assert leader.id != store.id
    add_jobs(store, [1], [State.HELD])


def test_a_leader_in_a_long_statement_is_not_taken_for_frozen(store, other, postgresql, impatient):
    def slow():
        with suppress(DatabaseError), store.writing() as db:
            db.execute("SELECT pg_sleep(60)")

    (thread := threading.Thread(target=slow)).start()
    sleeping = "FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    until(lambda: postgresql.ask(f"SELECT 1 {sleeping} AND state_change < now() - interval '0.3s'"))
    assert other.candidate().try_to_lead() is None
    postgresql.ask(f"SELECT pg_cancel_backend(pid) {sleeping}")
    thread.join()
    add_jobs(store, [1], [State.HELD])


def test_a_leader_that_froze_in_a_transaction_commits_nothing_more(store, other, impatient):
    with pytest.raises(DatabaseLost), store.writing() as db:
        set_fact(db, "late", 1)
        successor = other.open()
    assert "administrator" in store.lost.result(0)
    with pytest.raises(DatabaseLost):
        add_jobs(store, [1], [State.HELD])
    with successor.reading() as db:
        assert fact(db, "late", int) is None


def test_an_idle_leader_notices_that_it_was_replaced(store, other, impatient):
    other.open()
    assert store.lost.result(60)


def test_a_leader_that_was_replaced_reads_nothing_more_even_before_its_pulse(place, other, impatient, monkeypatch):
    monkeypatch.setattr(postgres, "PULSE_SECONDS", 3600)
    old = place.open()
    other.open()
    with pytest.raises(DatabaseLost, match="taken over"), old.reading():
        pass
    assert old.lost.done()


def test_a_leader_that_was_replaced_cannot_damage_the_files(store, other, impatient):
    add_jobs(store, [1], [State.RUNNING])
    write(store, arrival(0, b"first "))
    blob = values.blob_path(store, "a" * 64)
    blob.parent.mkdir()
    blob.write_bytes(b"large")
    with pytest.raises(DatabaseLost), output.Appender(store) as appender, store.writing() as db:
        appender.append(db, [arrival(0, b"lost", offset=6)])
        successor = other.open()
        write(successor, arrival(0, b"second", offset=6))
        InputFiles(successor).add(1, 0, b"piped")
    assert output.path_of(store, 1).read_bytes() == b"first "

    values.delete_blobs(store, [blob.name])
    output.delete(store, {1})
    InputFiles(store).delete(1)
    with pytest.raises(StoreFailure):
        InputFiles(store).add(1, 0, b"stale")
    assert page(successor)[0] == b"first second"
    assert (blob.read_bytes(), InputFiles(successor).take(1, 0)) == (b"large", b"piped")


def test_pruning_deletes_the_files_of_every_leader(store, other):
    add_jobs(store, [1], [State.SUCCEEDED])
    add_jobs(store, [11], [State.HELD])
    write(store, arrival(0, b"a"), arrival(0, b"kept", job=11))
    store.close()
    write(successor := other.open(), arrival(0, b"b", offset=1))
    pruning.mark(successor, 20)
    pruning.sweep(successor)
    assert [path.name for path in store.folder.glob("output/*/*")] == ["11.1"]


def test_a_standby_without_the_folder_says_so_and_never_serves_wrong_bytes(place, store, other):
    add_jobs(store, [1], [State.RUNNING] * 2)
    write(store, arrival(0, b"zero"))
    other.files = other.folder
    standby = other.candidate()
    standby.try_to_lead()
    assert "--files" in standby.handicap
    store.close()
    write(successor := other.open(), arrival(1, b"one, at length"))
    assert page(successor, span=(1, 2))[0] == b"one, at length"
    with pytest.raises(TaskyardError, match=r"missing from .*/1\.1\. Copy that file"):
        page(successor)
    output.path_of(successor, 1, 1).write_bytes(output.path_of(store, 1).read_bytes())
    assert page(successor)[0] == b"zeroone, at length"


def test_a_standby_refuses_a_newer_format_and_another_role(place, other, postgresql):
    place.open([*migrations(), "CREATE TABLE notes (note TEXT)"])
    with pytest.raises(TaskyardError, match="Upgrade Taskyard"):
        other.candidate().try_to_lead()
    other.url = other.url.replace("//taskyard:", "//other:")
    with pytest.raises(TaskyardError, match="connects as taskyard"):
        other.candidate().try_to_lead()


def test_a_database_that_cannot_hold_every_name_is_refused(place, postgresql):
    place.url = postgresql.new_database("ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(TaskyardError, match="UTF8"):
        place.open()


def test_commits_are_synced_and_never_timed_out_whatever_the_database_prefers(place, postgresql):
    name = postgresql.ask("SELECT current_database()", place.url)[0][0]
    postgresql.ask(f"ALTER DATABASE {name} SET synchronous_commit = off; ALTER DATABASE {name} SET lock_timeout = 1")
    with place.open().writing() as db:
        shown = db.execute("SELECT current_setting('synchronous_commit'), current_setting('lock_timeout')")
        assert shown.fetchone() == ("on", "0")


def test_a_failed_statement_that_was_overlooked_is_no_commit(store):
    with pytest.raises(DatabaseError, match="failed"), store.writing() as db, pytest.raises(DatabaseError):
        db.execute("SELECT * FROM missing")
    add_jobs(store, [1], [State.HELD])


@pytest.mark.parametrize("url", ["//u:{}@x@/d", "//u:x/{}@/d", "//u:{}%zz@/d", "//u:{}@[::/d", "///d?no={}"])
def test_a_malformed_url_is_refused_without_repeating_it(url):
    with pytest.raises(BadInput) as refusal:
        Database("postgresql:" + url.format(PASSWORD))
    assert PASSWORD not in str(refusal.value)
