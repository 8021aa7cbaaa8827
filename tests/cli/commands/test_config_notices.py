"""A change of settings says what it made, and points out names that may be misspelt."""

import re

import pytest


@pytest.fixture
def shared(_shared_yard):
    _shared_yard.client.config({"pools.burst.max": 1})
    before = _shared_yard.client.config()
    yield _shared_yard
    made = {".".join(key.split(".")[:2]) for key in _shared_yard.client.config().keys() - before.keys()}
    _shared_yard.client.config(dict.fromkeys([*made, "exclude_workers"]))


def test_a_misspelt_queue_is_reported_with_the_similar_one(shared):
    said = shared.cli("config", "set", "queues.defualt.max_gpus", 1).stderr
    assert "made a new queue defualt, with a share of 50%" in said
    assert "also a queue named default" in said and "`taskyard config unset queues.defualt`" in said
    assert "made" not in shared.cli("config", "set", "queues.defualt.max_gpus", 2).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["queues.DEFAULT.max_gpus", "none"], "also a queue named default"),
        (["queues.defaul.weight", 2, "--json"], "also a queue named default"),
        (["pools.brust.max", 4], "also a pool named burst"),
        (["exclude_workers", "W"], "no worker 'W' yet. Did you mean w?"),
        (["queues.default.users", "nobody-here"], "no user 'nobody-here'"),
        (["queues.default.labels", "chip=h100"], "no label 'chip=h100'"),
    ],
)
def test_other_names_that_may_be_misspelt(shared, arguments, words):
    assert words in shared.cli("config", "set", *arguments).stderr


def test_a_file_of_settings_names_the_queues_that_it_made(shared):
    said = shared.cli("config", "apply", "-", input="[queues.ci]\n[queues.defualt]\nweight = 2\n").stderr
    assert re.findall(r"made a new queue (\w+)", said) == ["ci", "defualt"]
    assert said.count("there is also") == 1
