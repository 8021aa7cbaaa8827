"""A collector finds every change to a work folder, with and without inotify."""

import os
import random
import shutil
from contextlib import suppress

import pytest

from taskyard.worker.work_folder import events
from taskyard.worker.work_folder.layout import Known, Ledger, mark_of
from taskyard.worker.work_folder.scanning import Scanner


@pytest.mark.parametrize("has_watches", [True, False])
def test_the_ledger_follows_random_changes(tmp_path, monkeypatch, has_watches):
    if not has_watches:
        monkeypatch.setattr(events, "_WANTED", 0)  # which the kernel refuses, as it does when none are left
    chance, ledger = random.Random(1), Ledger("", {}, set())
    scanner = Scanner(os.fsencode(tmp_path), b"", ledger)

    def somewhere():
        return tmp_path.joinpath(*chance.choices("abc", k=chance.randint(1, 3)))

    steps = [
        lambda: somewhere().write_bytes(bytes(chance.randrange(10**4))),
        lambda: somewhere().mkdir(parents=True),
        lambda: somewhere().unlink(),
        lambda: somewhere().rename(somewhere()),
        lambda: chance.random() < 0.3 and shutil.rmtree(somewhere()),
    ]
    for _ in range(400):
        for step in chance.choices(steps, k=chance.randint(1, 6)):
            with suppress(OSError):
                step()
        changes = scanner.scan()
        if chance.random() < 0.2:  # a delivery that failed
            continue
        ledger.files |= {path: Known(mark_of(status)) for path, status in changes.written.items()}
        for path in changes.deleted:
            del ledger.files[path]
        found = {b"/" + os.fsencode(path.relative_to(tmp_path)): path for path in tmp_path.rglob("*")}
        files = {name: mark_of(path.stat()) for name, path in found.items() if path.is_file()}
        assert {path: known.mark for path, known in ledger.files.items()} == files
        assert ledger.folders == {b"", *found} - files.keys()
