"""Changing a home's --store or --files moves its data or is refused. It never hides or mixes any."""

import shutil
import subprocess
from contextlib import closing

import pytest

from taskyard.model.errors import BadInput
from taskyard.model.states import State
from taskyard.store.backends import ownership
from tests.store.history import add_jobs, arrival, page, write
from tests.store.places import Place


@pytest.fixture
def place(tmp_path):
    """In SQLite, with one job that has output."""
    with closing(Place(tmp_path / "store")) as made:
        with closing(made.open()) as store:
            add_jobs(store, [1], [State.RUNNING])
            write(store, arrival(0, b"one"))
            made.id = store.id
        yield made


def test_jobs_move_into_an_empty_database_and_back_by_way_of_a_backup(place, postgresql):
    place.url = postgresql.new_database()
    with closing(place.open()) as store:
        assert store.id == place.id  # so workers carry on
        write(store, arrival(0, b" two", offset=3))
        assert page(store)[0] == b"one two"
        with pytest.raises(BadInput, match="server backup"):
            ownership.open_sqlite(place.folder)
        store.backup(str(place.folder / "taskyard.db"))
    with closing(ownership.open_sqlite(place.folder)) as store:
        write(store, arrival(0, b" three", offset=7))
        assert page(store)[0] == b"one two three"


def test_a_backup_restores_into_an_empty_database_and_the_standby_follows(place, postgresql, tmp_path):
    place.url = postgresql.new_database()
    with closing(place.open()) as store, closing(Place(tmp_path / "other", place.url, place.folder)) as other:
        assert other.candidate().try_to_lead() is None
        store.backup(str(tmp_path / "copy.db"))
        place.url = other.url = postgresql.new_database()
        with pytest.raises(BadInput, match="belongs to another store"):
            place.open()
        assert postgresql.ask("SELECT 1 FROM pg_namespace WHERE nspname = 'taskyard'", place.url) == []
        shutil.copy(tmp_path / "copy.db", place.folder / "taskyard.db")
        place.open().close()
        restored = other.open()
        assert restored.id != store.id and restored.epoch > store.epoch
        assert page(restored)[0] == b"one"


@pytest.mark.parametrize("is_led", [True, False])
def test_jobs_are_not_merged_into_another_store_nor_is_its_folder_taken(place, postgresql, tmp_path, is_led):
    with closing(Place(tmp_path / "other", postgresql.new_database())) as other:
        theirs = other.open()
        if not is_led:
            theirs.close()
        place.url = other.url
        with pytest.raises(BadInput, match="cannot be merged"):
            place.open()
    place.url, place.files = postgresql.new_database(), other.folder
    with pytest.raises(BadInput, match="give --files another folder"):
        place.open()
    with closing(ownership.open_sqlite(place.folder)) as store:
        assert page(store)[0] == b"one"


def test_files_that_would_be_left_behind_must_be_moved_first(place, postgresql, tmp_path):
    place.url, place.files = postgresql.new_database(), tmp_path / "shared folder"
    with pytest.raises(BadInput, match="would hide") as refusal:
        place.open()
    subprocess.run(str(refusal.value).splitlines()[1], shell=True, check=True)
    assert page(place.open())[0] == b"one"
