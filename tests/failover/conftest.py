import pytest

from tests.failover.pair import Pair


@pytest.fixture
def pair(rig, postgresql):
    made = Pair(rig, postgresql.new_database())
    yield made
    made.site.close()
