from contextlib import closing

import pytest

from taskyard.store.sqlite import SqliteStore


@pytest.fixture
def store(tmp_path):
    with closing(SqliteStore(tmp_path / "store")) as opened:
        yield opened
