"""What the fuzz tests share. They are seeded and brief. TASKYARD_TEST_EXAMPLES=50 makes them random, and 50 times
as long."""

import os
from contextlib import contextmanager

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from taskyard.model.errors import BadInput

ODD = [
    "",
    " ",
    "0",
    "-1",
    "0.0004",
    "1e9",
    "1e15",
    "1e999",
    "9" * 25,
    "9" * 5000,
    "nan",
    "²",
    "٣",
    "\0",
    "\x1b",
    '"',
    "\\",
]


def examples(count):
    times = int(os.environ.get("TASKYARD_TEST_EXAMPLES", 1))
    return settings(max_examples=count * times, derandomize=times == 1, suppress_health_check=list(HealthCheck))


def joined(*pieces, most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


@contextmanager
def a_value_or_a_clear_refusal():
    try:
        yield
    except BadInput as error:
        lines = str(error).split("\n")
        assert len(lines) <= 2 and all(line.isprintable() and len(line) < 600 for line in lines), repr(error)[:999]
        assert ". " in " ".join(lines), f"a cause, then a remedy: {error}"
