from contextlib import closing

import pytest

from tests.access.site import Site
from tests.rig import Rig
from tests.web.browsing import Web, chromium, new_tab
from tests.web.puppets import Theatre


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


@pytest.fixture(scope="module")
def _shared_theatre(tmp_path_factory):
    with closing(Rig(tmp_path_factory.mktemp("theatre"))) as rig, closing(Site(rig)) as site:
        site.start(unreachable_after="1h", lost_after="2h")
        made = Theatre(site)
        made.rig, made.web = rig, Web(rig)
        yield made


@pytest.fixture
def theatre(_shared_theatre):
    """One listening server and `taskyard web` for a module's tests, which attach puppets as workers."""
    yield _shared_theatre
    _shared_theatre.clear()
