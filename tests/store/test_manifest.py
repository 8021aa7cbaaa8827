"""Generated manifests of backups are read or refused clearly, and name no file outside their folder."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskyard.model.errors import BadInput
from taskyard.store.backups import manifest
from tests.fuzzing import a_value_or_a_clear_refusal, examples, joined

ENTRY = [3, "0" * 64]
FILES = {"taskyard.db": ENTRY, "server.json": ENTRY, "output/0/1": ENTRY}
SOUND = {"format": manifest.FORMAT, "version": "0.2.0", "host": "box", "made_at": 1.5, "files": FILES}


def read_or_refuse(folder, data):
    (folder / manifest.MANIFEST_NAME).write_bytes(data)
    with a_value_or_a_clear_refusal():
        files = manifest.read(folder).files
        assert {"taskyard.db", "server.json"} <= files.keys()
        for name in files:
            assert name.isprintable() and folder in Path(os.path.normpath(folder / name)).parents


@examples(200)
@given(at=st.integers(0, 350), cut=st.integers(0, 3), noise=st.binary(max_size=3))
def test_a_damaged_manifest_is_read_or_refused(tmp_path, at, cut, noise):
    data = json.dumps(SOUND).encode()
    read_or_refuse(tmp_path, data[:at] + noise + data[at + cut :])


@examples(200)
@given(start=st.sampled_from(["", "/", "output/", "code/0/"]), rest=joined(*"0a./\n\0\udcff", "..", "../..", most=4))
def test_no_file_of_a_manifest_lies_outside_its_folder(tmp_path, start, rest):
    read_or_refuse(tmp_path, json.dumps(SOUND | {"files": FILES | {start + rest: ENTRY}}).encode())


def test_deep_nesting_and_control_characters_get_a_clear_refusal(tmp_path):
    for data in ('{"x":' + "[" * 100_000, json.dumps(SOUND | {"format": manifest.FORMAT + 1, "version": "\x1b[2J"})):
        (tmp_path / manifest.MANIFEST_NAME).write_text(data)
        with pytest.raises(BadInput) as refusal:
            manifest.read(tmp_path)
        assert "\x1b" not in str(refusal.value)
