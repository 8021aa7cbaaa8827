import pytest

from taskyard.model.configuration import settings
from taskyard.model.configuration.pool_settings import Pool
from taskyard.model.errors import BadInput


def pool_after(*changes):
    chosen = {}
    for change in changes:
        chosen = settings.changed(chosen, {f"pools.p.{field}": value for field, value in change.items()})
    return settings.in_force(chosen).pools["p"]


def test_the_defaults_of_the_settings_are_those_of_the_record():
    assert pool_after({"provider": "local", "max": 3}) == Pool(provider="local", max=3)


@pytest.mark.parametrize("order", [1, -1])
def test_a_pool_can_be_set_up_one_setting_at_a_time_in_any_order(order):
    steps = [{"provider": "ray"}, {"min": 2}, {"max": "4"}, {"address": "http://head:8265"}][::order]
    assert pool_after(*steps[:3]).missing == (["address"] if order == 1 else ["provider"])
    assert not pool_after(*steps).missing


@pytest.mark.parametrize("given", [["--constraint=a,b", "--comment", "x y"], "--constraint=a,b --comment 'x y'"])
def test_options_for_sbatch_keep_their_commas_and_spaces(given):
    assert pool_after({"sbatch_args": given}).sbatch_args == ("--constraint=a,b", "--comment", "x y")


def test_removing_a_pool_leaves_one_whose_name_begins_alike():
    chosen = settings.changed({}, {"pools.a.max": 1, "pools.ab.max": 2})
    assert list(settings.in_force(settings.changed(chosen, {"pools.a": None})).pools) == ["ab"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"provider": "k8s"}, "local, ray, slurm, kubernetes"),
        ({"provider": "local", "cpus": 2}, "until it has pools.p.max"),
        ({"provider": "local", "max": 1, "min": 2}, "above its max"),
        ({"provider": "local", "max": 1, "partition": "gpu"}, "is for slurm"),
        ({"max": -1}, "from 0 to 10,000"),
        ({"cpus": 0}, "out of range"),
        ({"gpus": 0.5}, "whole number"),
        ({"mem": 4}, "has no unit"),
        ({"time": "10ms"}, "too short"),
        ({"address": "ray://head:10001"}, "dashboard"),
        ({"runtime_env": "[1]"}, "not a JSON object"),
        ({"pod_template": "[" * 100_000}, "not a JSON object"),
        ({"sbatch_args": "--comment 'open"}, "not a list of options"),
        ({"partition": "a\n#SBATCH --exclusive"}, "as Slurm lists it"),
        ({"namespace": "../x"}, "small letters"),
        ({"size": 1}, "It has: provider, min, max"),
    ],
)
def test_bad_settings_are_refused_with_the_remedy(change, words):
    with pytest.raises(BadInput, match=words):
        pool_after(change)
