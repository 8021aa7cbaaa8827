import pytest

from tests.sharing.team import Team


@pytest.fixture
def team(rig):
    """A server with no worker yet."""
    return Team(rig.start(worker=False, max_memory_percent=100))
