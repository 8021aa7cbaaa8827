"""Spans and indexes agree with plain sets and lists."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.addressing.spans import Spans, positions
from taskyard.model.errors import BadInput, TooLarge

SMALL = st.integers(0, 30)


@given(st.lists(st.tuples(st.booleans(), SMALL, SMALL)), SMALL, SMALL)
def test_spans_behave_as_a_set(steps, low, high):
    spans, plain = Spans(), set()
    for adding, start, stop in steps:
        (spans.add if adding else spans.remove)(start, stop)
        (plain.update if adding else plain.difference_update)(range(start, stop))
        assert (list(positions(spans)), spans.count, bool(spans)) == (sorted(plain), len(plain), bool(plain))
    assert {position for position in range(32) if position in spans} == plain
    assert list(positions(spans.within(low, high))) == sorted(plain.intersection(range(low, high)))
    edges = [edge for span in spans for edge in span]
    assert edges == sorted(set(edges)), "neighbours are merged, and no span is empty"


@given(st.lists(st.tuples(st.integers(0, 200), SMALL, st.integers(1, 5)), min_size=1, max_size=4))
def test_indexes_and_positions_map_to_each_other(parts):
    ranges = [range(first, first + length + 1, step) for first, length, step in parts]
    text = ",".join(f"{part.start}-{part.stop - 1}:{part.step}" for part in ranges)
    covered = [index for part in ranges for index in range(part[0], part[-1] + 1)]
    if len(covered) != len(set(covered)):
        with pytest.raises(BadInput, match="overlap"):
            parse_indexes(text)
        return
    indexes, plain = parse_indexes(text), sorted(index for part in ranges for index in part)
    assert list(indexes) == [indexes.index(position) for position in range(indexes.size)] == plain
    assert [indexes.position(index) for index in range(240)] == [
        plain.index(index) if index in plain else None for index in range(240)
    ]


@pytest.mark.parametrize("text", ["0-10000000", "1-6000000,7000001-13000000", f"0-{10**29}", str(2**53)])
def test_an_array_past_a_limit_names_it(text):
    with pytest.raises(TooLarge, match="past the limit of"):
        parse_indexes(text)
