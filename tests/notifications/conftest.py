import os

import pytest

from tests.notifications.receivers import MailServer, Webhook


@pytest.fixture(autouse=True)
def _without_proxies(monkeypatch):
    """A proxy would take a message somewhere other than to the mock receivers."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def hook():
    with Webhook() as made:
        yield made


@pytest.fixture
def mail():
    with MailServer() as made:
        yield made
