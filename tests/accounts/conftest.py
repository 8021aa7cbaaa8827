from contextlib import closing

import pytest

from tests.machines import Machine


@pytest.fixture
def box():
    with closing(Machine("box")) as made:
        yield made
