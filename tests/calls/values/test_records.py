"""The records in which values are stored, without a server."""

import gc
import os

import numpy
import pandas
import psutil
import pytest

from taskyard.pickling import Purpose, mappings, stored
from taskyard.pickling.memmaps import as_inherited
from taskyard.pickling.stored import ALONE_BYTES, APART_BYTES, Pickled, Reference, ValueLost


@pytest.fixture
def segment(tmp_path):
    with open(tmp_path / "segment", "w+b") as file:
        yield file.fileno()


def store(segment, value):
    parts, size = Pickled(value, Purpose.CALL, APART_BYTES).record()
    offset = stored.aligned(os.fstat(segment).st_size)
    stored.write(segment, parts, offset)
    return Reference("0" * 64, offset, size, stored.checksum_of(parts))


def load(segment, reference):
    return stored.loads(*stored.read(segment, [reference]))


@pytest.mark.parametrize("count", [300, ALONE_BYTES])
def test_arrays_of_any_layout_come_back_equal_aligned_and_writable(segment, count):
    square = numpy.arange(2.0 * count).reshape(2, count)
    store(segment, b"odd")
    arrays = [square, square.T, square[:, ::2], square.astype("i1"), square.astype("M8[s]"), square.astype(">f4")]
    for sent, got in zip(arrays, load(segment, store(segment, arrays)), strict=True):
        numpy.testing.assert_array_equal(got, sent, strict=True)
        assert got.flags.writeable and got.flags.aligned


def test_a_value_may_have_more_buffers_than_one_write_takes(segment):
    arrays = [numpy.full(APART_BYTES, number % 256, "u1") for number in range(3000)]
    assert numpy.array_equal(load(segment, store(segment, arrays)), arrays)


def test_a_short_write_is_continued(segment, monkeypatch):
    whole_write = os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda file, parts, at: whole_write(file, [b"".join(parts)[:5000]], at))
    frame = pandas.DataFrame({"x": numpy.arange(9000.0), "n": range(9000), "text": "a"})
    assert load(segment, store(segment, frame)).equals(frame)


@pytest.mark.parametrize("size", [APART_BYTES, 2 * ALONE_BYTES])
@pytest.mark.parametrize("harm", ["zeros", "cut", "empty"])
def test_what_a_power_cut_does_to_a_file_is_noticed(segment, size, harm):
    reference = store(segment, numpy.ones(size, "u1"))
    if harm == "zeros":
        os.pwrite(segment, bytes(512), 1024)
    else:
        os.ftruncate(segment, 1024 if harm == "cut" else 0)
    with pytest.raises(ValueLost, match="is damaged"):
        load(segment, reference)


@pytest.mark.parametrize("most_mappings", [0, 1000])
def test_mapped_values_are_private_and_use_no_descriptors(segment, monkeypatch, most_mappings):
    monkeypatch.setattr(mappings, "_MOST_MAPPINGS", most_mappings)
    reference = store(segment, numpy.zeros(ALONE_BYTES, "u1"))
    gc.collect()
    descriptors = psutil.Process().num_fds()
    copies = [load(segment, reference) for _ in range(50)]
    assert psutil.Process().num_fds() <= descriptors
    copies[0] += 1
    assert not copies[1].any() and not load(segment, reference).any()
    assert as_inherited(copies[0]) is copies[0]  # as a global it stays writable, unlike shared memory


def test_a_read_only_global_stays_read_only(segment):
    assert not load(segment, store(segment, as_inherited(numpy.frombuffer(bytes(80_000))))).flags.writeable


def test_a_mapping_lasts_exactly_as_long_as_a_view_of_its_value(segment, tmp_path):
    def is_mapped():
        return str(tmp_path / "segment") in {each.path for each in psutil.Process().memory_maps()}

    tail = load(segment, store(segment, numpy.ones(ALONE_BYTES)))[-5:]
    assert is_mapped() and tail.sum() == 5
    del tail
    assert not is_mapped()
