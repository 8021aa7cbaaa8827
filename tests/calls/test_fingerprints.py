"""The hashes of resumable calls are the same in every run of a program, and differ for different values."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import collections, dataclasses, enum, functools, pathlib, re, typing
import numpy, pandas
from taskyard.client.calls.resuming.fingerprints import of_value

class Colour(enum.Enum):
    RED = 1

@dataclasses.dataclass(frozen=True)
class Options:
    names: frozenset = frozenset("abc")
    colour: Colour = Colour.RED

    def size(self):
        return len(self.names) * FACTOR

class Row(typing.NamedTuple):
    name: str

@functools.cache
def cached(number):
    return cached(number - 1) + FACTOR if number else 0

def by_name():
    return globals()["FACTOR"]

def closure(factor):
    return lambda: factor

FACTOR = {factor}
loop = [FACTOR]
loop.append(loop)
frame = pandas.DataFrame({{"word": ["x", "y"], "number": [1, FACTOR]}})
for value in (
    Options(), cached, by_name, closure(FACTOR), functools.partial(max, FACTOR), loop, frame,
    numpy.full(99_999, FACTOR),
    numpy.random.default_rng(FACTOR), {{Row(str(FACTOR)), Row("b"), ("c", "d")}}, pathlib.Path(str(FACTOR)),
    re.compile(str(FACTOR)), collections.Counter("abc" * FACTOR),
):
    print(of_value(value).hex())
"""


@pytest.mark.slow
def test_a_hash_depends_on_the_value_and_not_on_the_run(tmp_path):
    def hashes(factor, seed, blank_lines):
        (tmp_path / "script.py").write_text("\n" * blank_lines + PROGRAM.format(factor=factor))
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        return subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=environment).split()

    first = hashes(2, 1, 0)
    assert hashes(2, 2, 5) == first and len(first) == 13
    assert not set(hashes(3, 1, 0)) & set(first)
