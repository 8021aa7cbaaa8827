import pytest

from tests.calls.bench import Bench


def _bench_at(rig, monkeypatch):
    """Calls take this process's surroundings, and the rig knows its processes by the home in theirs."""
    monkeypatch.setenv("TASKYARD_HOME", rig.home.path)
    monkeypatch.chdir(rig.dir)
    bench = Bench(rig)
    yield bench
    bench.close()


@pytest.fixture
def shared(_shared_yard, tmp_path, monkeypatch):
    """A worker of 2 CPUs, for tests that leave it and the settings alone."""
    _shared_yard.dir = tmp_path
    _shared_yard.env["PWD"] = str(tmp_path)
    yield from _bench_at(_shared_yard, monkeypatch)
    assert "Traceback" not in _shared_yard.logs()


@pytest.fixture
def own(yard, monkeypatch):
    """A server and a worker of 2 CPUs that no other test uses."""
    yield from _bench_at(yard, monkeypatch)


@pytest.fixture
def bare(rig, monkeypatch):
    """A server with no worker."""
    yield from _bench_at(rig.start(worker=False, max_memory_percent=100), monkeypatch)
