"""A test that takes `store` or `place` runs on SQLite and on PostgreSQL."""

import pytest

from tests.store.places import KINDS, new_place


@pytest.fixture(params=KINDS)
def place(request, tmp_path):
    with new_place(request, tmp_path) as made:
        yield made


@pytest.fixture
def store(place):
    return place.open()
