import pytest

from tests.server.proxy import Proxy


@pytest.fixture
def proxy(rig, tmp_path):
    made = Proxy(tmp_path / "proxy.sock", rig.home.socket)
    yield made
    made.close()


@pytest.fixture
def far(rig, proxy):
    """A rig with a server and one worker, `far`, of 1 CPU, whose link goes through the proxy."""
    rig.start(worker=False, max_memory_percent=100)
    rig.add_worker("far", "--cpus", 1, "--gpus", "none", env={"TASKYARD_SERVER": proxy.address})
    return rig
