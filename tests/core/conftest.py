import pytest

from tests.core.desk import Desk


@pytest.fixture
def desk():
    return Desk()
