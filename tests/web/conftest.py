import pytest

from tests.web.browsing import Web, chromium, new_tab


@pytest.fixture(scope="module")
def browser():
    with chromium() as made:
        yield made


@pytest.fixture
def tab(browser):
    """An error in its console fails the test."""
    with new_tab(browser) as made:
        yield made
        assert made.errors == []


@pytest.fixture(scope="module")
def _shared_web(_shared_yard):
    return Web(_shared_yard)


@pytest.fixture
def shared(_shared_yard, _shared_web):
    """One server, worker and `taskyard web` for a module's tests. The last is its `web`."""
    _shared_yard.web = _shared_web
    yield _shared_yard
    _shared_yard.client.wait(_shared_yard.client.cancel("all").jobs or "all")
    _shared_yard.client.resume("w")
    assert "Traceback" not in _shared_yard.logs()
