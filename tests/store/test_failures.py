"""Real errors of both databases are told apart, and only a full disk advises freeing disk."""

import os
import resource
import sqlite3
from contextlib import closing

import pytest

from taskyard.model.errors import StandingBy, Unavailable
from taskyard.store.database import StoreFailure
from taskyard.store.failures import diagnose


def diagnosis(store, *statements):
    with pytest.raises(StoreFailure) as caught, store.writing() as db:
        for statement in statements:
            db.execute(statement)
    return diagnose(caught.value)


@pytest.mark.parametrize("statement", ["SELEKT 1", "SELECT * FROM absent", "INSERT INTO facts VALUES ('name', NULL)"])
def test_a_wrong_statement_is_a_bug(store, statement):
    found = diagnosis(store, statement)
    assert found.is_bug
    assert "internal error" in str(found.refusal()) and "disk" not in str(found.refusal())


def test_a_full_disk_is_no_bug_and_advises_freeing_disk():
    with closing(sqlite3.connect(":memory:")) as db, pytest.raises(sqlite3.Error) as full:
        db.executescript("PRAGMA max_page_count = 1; CREATE TABLE a (b)")
    with open("/dev/full", "wb") as file, pytest.raises(OSError) as no_space:
        os.write(file.fileno(), b"x")
    for found in map(diagnose, (full.value, no_space.value)):
        assert not found.is_bug and "Free some disk" in str(found.refusal())


def test_a_read_only_database_is_no_bug_and_no_full_disk(place, store):
    read_only = "SET TRANSACTION READ ONLY" if place.url else "PRAGMA query_only = ON"
    found = diagnosis(store, read_only, "DELETE FROM facts")
    assert not found.is_bug and "writ" in found.remedy and "Free" not in found.remedy


@pytest.mark.parametrize("place", ["postgresql"], indirect=True)
def test_a_lost_connection_sends_the_client_to_another_server(store):
    assert isinstance(diagnosis(store, "SELECT pg_terminate_backend(pg_backend_pid())").refusal(), StandingBy)


def test_a_server_that_may_not_grow_its_files_does_not_advise_freeing_disk(rig):
    rig.start(worker=False)
    resource.prlimit(rig.server_pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    with pytest.raises(Unavailable, match="cannot save") as refusal:
        rig.submit(["true"])
    assert "Free some disk" not in str(refusal.value)
