from contextlib import closing

import pytest

from taskyard.store.database import Store


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "store")) as opened:
        yield opened
