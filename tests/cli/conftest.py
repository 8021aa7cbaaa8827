import pytest


@pytest.fixture(autouse=True)
def _buffered_as_for_users(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


@pytest.fixture
def shared(_shared_yard, tmp_path):
    """One server and worker for a module's tests, each of which has a folder of its own."""
    _shared_yard.dir, _shared_yard.env["PWD"] = tmp_path, str(tmp_path)
    yield _shared_yard
    _shared_yard.client.wait(_shared_yard.client.cancel("all").jobs or "all")
