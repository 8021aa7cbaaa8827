"""Where a test's store lies, in either kind of database."""

from contextlib import closing

from taskyard.store.backends.election import Candidate
from taskyard.store.backends.sqlite import SqliteStore
from tests.rig import until

KINDS = ["sqlite", "postgresql"]


class Place:
    def __init__(self, folder, url=None, files=None):
        self.folder, self.url, self.files = folder, url, files or folder
        self._opened = []

    def candidate(self, scripts=None):
        self._opened.append(Candidate(self.url, self.folder, self.files, scripts))
        return self._opened[-1]

    def open(self, scripts=None):
        """On PostgreSQL, once the last leader's lock is free."""
        store = until(self.candidate(scripts).try_to_lead) if self.url else SqliteStore(self.folder, scripts)
        self._opened.append(store)
        return store

    def close(self):
        while self._opened:
            self._opened.pop().close()


def new_place(request, folder):
    url = request.getfixturevalue("postgresql").new_database() if request.param == "postgresql" else None
    return closing(Place(folder / "store", url))
