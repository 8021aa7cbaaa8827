"""Items in pages, and the body in which they travel."""

import hashlib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from taskyard.cli.items import itemfiles
from taskyard.model.command import items, paging
from taskyard.model.command.spec import JobSpec, Table, job_config_of, listed_items
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.text import encode_json
from taskyard.server.api.submitting import prepare
from tests.fuzzing import examples

LINES = [f'é"\udcff {number}' for number in range(700)]
SPECS = [
    JobSpec(command=["echo", "{}"], each=LINES),
    JobSpec(command=["echo", "{}"], each=LINES, batch=3),
    JobSpec(commands=LINES),
    JobSpec(command=["echo", "{a}"], table=Table(["a", "b"], [[line, ""] for line in LINES])),
]
HEAD = b'{"command": ["echo"], "each": []}'


def received(body, piece_bytes=1000):
    reader = paging.PartReader()
    for first in range(0, len(body), piece_bytes):
        reader.feed(body[first : first + piece_bytes])
    return reader.spec()


def parts(*each):
    return b"".join(len(part).to_bytes(4) + part for part in each)


@pytest.mark.parametrize("spec", SPECS)
def test_a_spec_in_pages_is_stored_and_fingerprinted_as_one_in_json_is(spec):
    arrived = received(paging.encode_in_parts(spec), piece_bytes=7)
    assert paging.with_plain_list(arrived) == spec
    assert listed_items(arrived)[255:258] == listed_items(spec)[255:258]
    arrived.key = key = "k"
    plain = paging.with_plain_list(arrived)
    one, other = prepare(arrived, "ann", None).new_job, prepare(plain, "ann", None).new_job
    assert list(one.command.items) == list(other.command.items) == one.command.items[:]
    config = job_config_of(plain, "ann")
    whole = hashlib.sha256(encode_json([plain, config.task_configs, config.queue])).digest()
    assert (one.key, one.fingerprint, other.fingerprint) == (key, whole, whole)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b"", "ends within a part"),
        (parts(HEAD, msgpack.encode([b"a"]))[:-1], "ends within a part"),
        (b"\xff\xff\xff\xff", "past the limit of 128M"),
        (parts(b'{"command": ["echo"]}'), "must have an empty list"),
        (parts(HEAD, msgpack.encode([])), "malformed"),
        (parts(HEAD, msgpack.encode([b"a"] * 257)), "malformed"),
        (parts(HEAD, msgpack.encode([1])), "malformed"),
        (parts(HEAD, msgpack.encode([b"a"]), msgpack.encode([b"a"])), "only the last page"),
        (parts(HEAD, msgpack.encode([b"a\0b"])), "NUL"),
        (parts(b'{"table": {"columns": ["a", "b"], "rows": []}}', msgpack.encode([b"a"])), "NUL"),
        (parts(HEAD, msgpack.encode([b"a", b"b" * 65537])), "item 1 is past the limit of 64K"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_refused(body, complaint):
    with pytest.raises(BadInput, match=complaint):
        received(body)


@examples(200)
@given(at=st.integers(0, 60), cut=st.integers(0, 3), noise=st.binary(max_size=3), piece_bytes=st.integers(1, 70))
def test_a_damaged_body_gives_sound_items_or_a_refusal(at, cut, noise, piece_bytes):
    body = parts(HEAD, msgpack.encode([b"one", b"two", b"\xff"]))
    with suppress(BadInput):
        lines = listed_items(received(body[:at] + noise + body[at + cut :], piece_bytes))
        assert all("\0" not in line for line in lines)


@pytest.mark.parametrize("limit", ["MAX_BODY_BYTES", "MAX_TASKS"])
def test_items_are_accepted_up_to_the_limits_of_their_file(limit, monkeypatch):
    lines = [b"\xc3\xa9\1"] * 600
    monkeypatch.setattr(items, limit, len(lines) if limit == "MAX_TASKS" else len(b"\n".join(lines)))
    assert list(items.Items(lines)) == lines
    with pytest.raises(TooLarge):
        items.Items([*lines, b""])


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r", b"\0"])
def test_a_file_is_split_alike_wherever_its_chunks_end(end, tmp_path, monkeypatch):
    monkeypatch.setattr(itemfiles, "_CHUNK_BYTES", 3)
    lines = [b"x" * (number % 7) for number in range(700)]
    (path := tmp_path / "list").write_bytes(end.join(lines))
    assert list(itemfiles.read_lines(str(path), null=end == b"\0")) == [line.decode() for line in lines if line]
    path.write_bytes(end.join([*lines, b"x" * 70_000]))
    with pytest.raises(TooLarge, match="line 701,"):
        itemfiles.read_lines(str(path), null=end == b"\0")


def test_jobs_with_many_items_are_estimated_submitted_scheduled_and_read_back(rig):
    rig.start(worker=False)
    for spec in SPECS:
        assert rig.client.estimate_spec(spec).needs == "1 CPU"
        again = rig.client.resubmit(rig.client.submit_spec(spec))
        assert list(listed_items(rig.client.submission(again).spec)) == listed_items(spec)
    schedule = received(paging.encode_in_parts(SPECS[0]))
    schedule.every = "@yearly"
    assert list(rig.client.submission(rig.client.submit_spec(schedule)).spec.each) == LINES
