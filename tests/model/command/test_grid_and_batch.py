"""The commands that `--grid`, `--batch` and `{//}` make, and what they refuse."""

from itertools import product

import pytest

from taskyard import BadInput
from taskyard.client.submission.specs import job_spec
from taskyard.model.command.placeholders import command_lines
from taskyard.model.command.spec import indexes_of
from taskyard.model.command.spec_checks import check
from taskyard.store import commands


def lines(command=None, **options):
    check(spec := job_spec(command, options))
    return list(command_lines(spec))


def test_a_grid_is_the_product_with_the_last_parameter_changing_fastest():
    grid = {"lr": r"1e-3, a\,b,2024\-01", "seed": "-1-1,08-12:2", "width": [0.5, "1-3"], "fold": range(0, 4, 2)}
    values = ["1e-3", "a,b", "2024-01"], ["-1", "0", "1", "08", "10", "12"], ["0.5", "1-3"], ["0", "2"]
    expected = [f"f {at} {' '.join(row)}" for at, row in enumerate(product(*values))]
    assert lines(["f", "{index}", "{lr}", "{seed}", "{width}", "{fold}"], grid=grid) == expected


@pytest.mark.parametrize(
    "options",
    [{"grid": {"a": "1-1000", "b": range(10_000)}}, {"grid": {"a": "1-10000000"}}, {"array": "1-10000000", "batch": 1}],
)
def test_ten_million_combinations_are_stored_in_a_few_bytes(options):
    spec = job_spec(["f", "{a}" if "grid" in options else "{}"], options | {"clean_env": True})
    stored = commands.encode(spec)
    assert indexes_of(spec) == "0-9999999"
    assert not stored.items and len(stored.spec) + len(stored.item_rule) < 3000


def test_a_batch_repeats_each_argument_that_has_the_item():
    command = ["f", "--in={/}", "{index}", "{//}"]
    assert lines(command, each=["a/b/c", "d", "/e"], batch=2) == ["f --in=c --in=d 0 a/b .", "f --in=e 1 /"]
    assert lines(["f", "{}"], array="1-5:2,10-11", batch=4) == ["f 1 3 5 10", "f 11"]
    assert lines(shell="f {}", each=["a b", "c"], batch=5) == ["""bash -c 'f "${@}"' bash 'a b' c"""]


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        (["f", "{a}"], {"grid": {"a": "1-4000", "b": "1-4000"}}, "past the limit of 10,000,000"),
        (["f", "{a}"], {"grid": {"a": "3-1"}}, "holds no number"),
        (["f", "{a}"], {"grid": {"a": "0.1-0.5"}}, "no range of whole numbers"),
        (["f", "{a}"], {"grid": {"a": "1,,2"}}, "a value is empty"),
        (["f", "{a}"], {"grid": {"a": []}}, "has no values"),
        (["f", "{a}"], {"grid": {"a": ["x" * 40_000, "y"], "b": ["y", "x" * 40_000]}}, "64K"),
        (["f", "{b}"], {"grid": {"a": "1"}}, "the grid has no parameter 'b'"),
        (["f"], {"grid": {"index": "1"}}, "cannot name a parameter"),
        (["f"], {"grid": {"a": "1"}, "array": "1"}, "Give only one"),
        (["python", "-c", "f({b})"], {"grid": {"a": "1", "b": "1-9,long-name,;"}}, "';' would be read as code"),
        (["f", "{a}"], {"grid": {"a": "1"}, "batch": 2}, "--batch groups"),
        (["f", "{}"], {"array": "1-9", "batch": 0}, "--batch"),
        (["f", "{}"], {"array": "1-100000", "batch": 50_000}, "smaller --batch"),
        (["f", "{}"], {"each": ["x" * 40_000] * 2, "batch": 2}, "smaller --batch"),
        (["sh", "-c", "f {}"], {"array": "1-2", "batch": 2}, "cannot have one"),
        (["ssh", "{}"], {"each": ["host", "a;b"], "batch": 2}, "would be read as code by ssh"),
        (None, {"shell": 'eval "$1"', "each": ["a;b"], "batch": 2}, "would be read as code"),
        (None, {"shell": "cp {} {}.bak", "each": ["a"], "batch": 2}, "no text can touch it"),
        (None, {"shell": "f {.}", "each": ["a"], "batch": 2}, "only {} stands for the items"),
    ],
)
def test_a_mistake_is_refused(command, options, words):
    with pytest.raises(BadInput, match=words.replace("{", r"\{")):
        lines(command, **options)
