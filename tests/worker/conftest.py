import pytest


@pytest.fixture
def server(rig):
    """A rig with a server and no worker."""
    return rig.start(worker=False, max_memory_percent=100)


@pytest.fixture
def shared(_shared_yard, tmp_path):
    """Like `yard`, for tests that leave the worker and the settings alone. Its keepers go from test to test."""
    rig = _shared_yard
    rig.dir = tmp_path
    rig.env["PWD"] = str(tmp_path)
    yield rig
    for job in rig.client.jobs(state="running"):
        rig.client.cancel(job.id)
    assert "Traceback" not in rig.logs()
