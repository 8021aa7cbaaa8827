import pytest


@pytest.fixture(autouse=True)
def _buffered_as_for_users(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
