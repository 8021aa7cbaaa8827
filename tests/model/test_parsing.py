"""Whatever is typed gives a value or a clear refusal."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskyard.model import limits
from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.addressing.selectors import Selector, parse_selectors
from taskyard.model.command import grid, shell_syntax
from taskyard.model.errors import BadInput
from taskyard.model.machines import NewMachine
from taskyard.model.signals import signal_number
from taskyard.model.text import decode_json, encode_json, from_bytes, printable, to_bytes
from taskyard.model.timing.calendar import MAX_REASON_LENGTH, check_reason
from taskyard.model.units import format_duration, format_size, parse_duration, parse_priority, parse_size, thousandths

PIECES = [*"0159.,:-+% kKgGbBisdhm\n\0²٣\udcff", "last", "all", "9" * 25, "1e9", "nan"]
NEAR_MISSES = st.lists(st.sampled_from(PIECES), max_size=7).map("".join) | st.text()


@pytest.mark.parametrize(
    ("parse", "is_sound"),
    [
        (parse_size, lambda size: 0 <= size <= limits.MAX_SIZE_BYTES),
        (parse_duration, lambda seconds: 0 <= seconds <= limits.MAX_DURATION_SECONDS),
        (parse_priority, lambda priority: abs(priority) <= limits.MAX_AMOUNT),
        (parse_indexes, lambda indexes: 0 < indexes.size <= limits.MAX_TASKS),
        (parse_selectors, lambda found: found and all(each.jobs != range(0) for each in found)),
        (signal_number, lambda number: 0 < number <= 64),
    ],
)
@given(text=NEAR_MISSES)
def test_any_text_gives_a_value_or_one_printable_line(parse, is_sound, text):
    try:
        assert is_sound(parse(text))
    except BadInput as error:
        assert str(error).isprintable()
        assert ". " in str(error), "a cause, then a remedy"


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_size, "512M", 512 * 2**20),
        (parse_size, "4g", 4 * 2**30),
        (parse_size, "4GB", 4 * 2**30),
        (parse_size, "1.5GiB", 3 * 2**29),
        (parse_size, "100 b", 100),
        (parse_duration, "90s", 90),
        (parse_duration, "1H30m", 5400),
        (parse_duration, "1d", 86400),
        (parse_duration, "01:30:00", 5400),
        (parse_duration, "250ms", 0.25),
        (parse_priority, "Low", -100),
        (parse_priority, "-7", -7),
        (parse_selectors, "12.0, last.3", [Selector(12, 0), Selector("last", 3)]),
        (parse_selectors, "12-20", [Selector(range(12, 21))]),
        (signal_number, "-sigterm", 15),
    ],
)
def test_the_usual_spellings_are_read(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@given(number=st.integers(0, 10**12))
def test_a_bare_number_is_ambiguous(parse, number):
    with pytest.raises(BadInput, match="has no unit"):
        parse(str(number))


@given(st.integers(0, limits.MAX_SIZE_BYTES))
def test_a_size_reads_back_as_it_is_shown(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


@given(st.floats(0, limits.MAX_DURATION_SECONDS))
def test_a_duration_reads_back_as_it_is_shown(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05, abs=0.001)


@given(st.floats())
def test_an_amount_is_never_rounded_to_nothing(number):
    try:
        assert thousandths(number) == pytest.approx(number * 1000, abs=0.5)
        assert thousandths(number) >= 1
    except BadInput:
        assert not 0.001 <= number <= limits.MAX_AMOUNT


@given(st.binary())
def test_any_bytes_survive_json_and_can_be_shown(data):
    text = from_bytes(data)
    assert to_bytes(decode_json(encode_json(text), str)) == data
    assert printable(text).isprintable()


@pytest.mark.parametrize(
    ("parse", "text_of", "most", "complaint"),
    [
        (check_reason, lambda n: "x" * n, MAX_REASON_LENGTH, "up to 200"),
        (grid.parse_values, lambda n: f"1-{'9' * n}", 18, "limit of 18 digits"),
        (shell_syntax.parse, lambda n: "$(" * (n - 1), 60, "more than 60 deep"),
    ],
)
def test_just_past_a_small_limit_is_refused(parse, text_of, most, complaint):
    parse(text_of(most))
    with pytest.raises(BadInput, match=complaint):
        parse(text_of(most + 1))


SSH_WORDS = st.lists(st.sampled_from([*"a1@-.:/~ ;$'`\n\0é\udcff", "-oProxyCommand="]), max_size=5).map("".join)


@given(destination=SSH_WORDS, python=SSH_WORDS)
def test_no_accepted_machine_looks_like_an_option_or_shell_code(destination, python):
    for machine in (NewMachine(destination=destination), NewMachine(destination="box", python=python)):
        try:
            machine.check()
        except BadInput as error:
            assert str(error).isprintable()
        else:
            for word in (machine.destination, machine.name, machine.python):
                assert not word.startswith("-") and set(word).isdisjoint(" ;$'`\n\0")
