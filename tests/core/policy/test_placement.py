"""Load-aware dispatch, and locality."""

import pytest

from taskyard.core.lifecycle import membership
from taskyard.core.policy.scoring import POLICIES
from taskyard.model.errors import BadInput

BOTH = ["least-load", "round-robin"]


def loaded(desk, **workers):
    """Each worker by its tasks and its memory use."""
    for name, (tasks, memory_percent) in workers.items():
        desk.add_worker(name, cpus=100)
        for _ in range(tasks):
            desk.submit(on=[name])
        desk.measure(name, memory_percent)


@pytest.mark.parametrize(
    ("workers", "chosen"), [({"a": (5, 50), "b": (2, 80), "c": (2, 60)}, "c"), ({"a": (0, 85), "b": (3, 50)}, "b")]
)
def test_least_load_goes_by_tasks_and_then_by_memory(desk, workers, chosen):
    loaded(desk, **workers)
    assert desk.slots(desk.submit()) == {chosen: 1}


def test_workers_over_the_memory_limit_take_nothing(desk):
    loaded(desk, a=(1, 90), b=(1, 90))
    (reason,) = desk.why(desk.submit()).reasons
    assert (reason.code, reason.workers) == ("memory-pressure", 2)
    assert "85%" in reason.message


def test_when_all_are_over_the_memory_limit_an_idle_one_takes_one_task(desk):
    loaded(desk, a=(1, 90), b=(0, 95))
    assert desk.slots(desk.submit(5)) == {"b": 1}


def test_a_task_starts_once_the_pressure_is_off(desk):
    loaded(desk, a=(1, 90))
    job = desk.submit()
    desk.measure("a", 84.9)
    assert job in desk.running()


@pytest.mark.parametrize("policy", BOTH)
def test_workers_at_the_task_limit_take_nothing(desk, policy):
    loaded(desk, a=(2, 10), b=(2, 10))
    desk.configure(placement=policy, max_tasks_per_worker=2)
    assert desk.codes(desk.submit()) == {"task-limit"}


@pytest.mark.parametrize("policy", BOTH)
def test_a_burst_is_spread_evenly(desk, policy):
    loaded(desk, a=(0, 10), b=(0, 20), c=(0, 30))
    desk.configure(placement=policy)
    assert desk.slots(desk.submit(30)) == {"a": 10, "b": 10, "c": 10}


def test_round_robin_keeps_a_cursor_for_each_set_of_workers(desk):
    desk.configure(placement="round-robin")
    for number in range(10):
        desk.add_worker(f"w{number}", cpus=100, labels={"few": "yes"} if number < 2 else {})
    chosen = {"few": [], "all": []}
    for number in range(20):
        for workers, labels in (("few", {"few": "yes"}), ("all", None)):
            job = desk.submit(labels=labels, mem=f"{number + 1}M")
            chosen[workers] += desk.slots(job)
            desk.finish(job)
    assert chosen == {"few": ["w0", "w1"] * 10, "all": [f"w{number}" for number in range(10)] * 2}


def test_round_robin_forgets_the_sets_of_workers_that_were_asked_for_longest_ago(desk, monkeypatch):
    monkeypatch.setattr("taskyard.core.policy.indexes._MOST_CURSORS", 5)
    desk.configure(placement="round-robin")
    desk.add_worker("a")
    for number in range(20):
        desk.finish(desk.submit(avoid=[f"w{number}"]))
    assert len(desk.cluster.indexes._turns) == 5


@pytest.mark.parametrize("policy", POLICIES)
def test_a_worker_that_is_draining_or_has_not_reported_is_chosen_by_no_policy(desk, policy):
    desk.configure(placement=policy)
    desk.add_worker("mute", cpus=9, memory_percent=None)
    desk.add_worker("draining", cpus=9)
    desk.do(membership.set_draining, "draining", True)
    desk.add_worker("ready", cpus=2)
    job = desk.submit(9, prefer_host=["mute", "draining"])
    assert desk.slots(job) == {"ready": 2}
    desk.measure("mute")
    assert desk.slots(job) == {"ready": 2, "mute": 7}


@pytest.mark.parametrize("policy", POLICIES)
def test_admission_holds_under_every_policy(desk, policy):
    desk.configure(placement=policy, gpu_placement=policy, exclude_workers="excluded")
    for name in ("excluded", "avoided", "crowded", "full-disk", "gpu-taken", "fine"):
        desk.add_worker(name, cpus=4, gpus=1, labels={"kind": "x"})
    desk.add_worker("unlabelled", cpus=4, gpus=1)
    desk.measure("crowded", memory_percent=85)
    desk.measure("full-disk", free_disk=2**20)
    desk.measure("gpu-taken", gpu_used={"GPU-gpu-taken-0": 2**30 + 1})
    job = desk.submit(9, gpus=1, labels={"kind": "x"}, avoid=["avoided"])
    assert desk.slots(job) == {"fine": 1}
    assert desk.codes(job) == {"busy", "gpu-in-use", "memory-pressure", "disk-pressure", "no-eligible-worker"}


def test_memory_that_a_task_of_ours_uses_does_not_keep_others_from_sharing_the_gpu(desk):
    desk.add_worker("a", cpus=4, gpus=1)
    desk.submit(gpus=0.5)
    desk.measure("a", gpu_used={"GPU-a-0": 2**33})
    assert desk.slots(desk.submit(gpus=0.5)) == {"a": 1}


def test_two_users_workers_take_turns_on_the_gpu_of_their_machine(desk):
    for user in ("ann", "bob"):
        desk.add_worker(user, cpus=8, gpus=1, host="box", capacity="box")
    first, second = (desk.submit(gpus=1, user=user, on=[user]) for user in ("ann", "bob"))
    assert desk.running() == {first}
    desk.finish(first)
    assert desk.running() == {second}


def test_a_mistyped_policy_is_refused_with_the_valid_ones(desk):
    with pytest.raises(BadInput, match="least-load, round-robin, most-free, shortest-backlog, pack"):
        desk.configure(kill_grace="1s", placement="least_lod")
    assert (desk.cluster.settings.placement, desk.cluster.settings.kill_grace) == ("least-load", 10)


def test_the_policy_changes_while_work_runs(desk):
    loaded(desk, a=(0, 10), b=(0, 10))
    assert desk.slots(desk.submit(2)) == {"a": 1, "b": 1}
    desk.configure(placement="pack")
    assert desk.slots(desk.submit(4)) == {"a": 4}


def test_pack_keeps_whole_workers_free_for_gpu_tasks(desk):
    for name in "ab":
        desk.add_worker(name, cpus=16, gpus=4)
    desk.submit(2, gpus=1)
    desk.submit(4, gpus=0.5)
    assert desk.slots(desk.submit(gpus=4)) == {"b": 1}


def test_a_queue_can_have_a_policy_of_its_own(desk):
    loaded(desk, a=(0, 10), b=(0, 10))
    desk.configure({"queues.dense.placement": "pack"})
    assert desk.slots(desk.submit(4, queue="dense")) == {"a": 4}


@pytest.mark.parametrize("policy", ["least-load", "pack", "shortest-backlog"])
def test_a_preferred_host_fills_first_and_then_its_rack(desk, policy):
    desk.configure(placement=policy)
    for host, rack in (("h1", "1"), ("h2", "1"), ("h3", "1"), ("h4", "2")):
        desk.add_worker(host, cpus=500, rack=rack)
    assert desk.slots(desk.submit(1000, prefer_host=["h1"])) == {"h1": 500, "h2": 250, "h3": 250}


def test_a_preference_never_keeps_a_task_waiting(desk):
    desk.add_worker("far", cpus=2, rack="2")
    desk.add_worker("near", cpus=2, rack="1")
    assert desk.slots(desk.submit(3, prefer_rack=["1"], prefer_host=["absent"])) == {"near": 2, "far": 1}


def test_a_preferred_host_that_joins_later_brings_its_rack_with_it(desk):
    desk.add_worker("a-far", cpus=9, rack="2")
    desk.add_worker("b-near", cpus=9, rack="1")
    desk.finish(desk.submit(prefer_host=["home"]))
    desk.add_worker("home", cpus=1, rack="1")
    assert desk.slots(desk.submit(3, prefer_host=["home"])) == {"home": 1, "b-near": 2}


def test_workers_of_one_host_are_told_apart_by_name(desk):
    desk.add_worker("one", host="box")
    desk.add_worker("two", host="box")
    assert desk.slots(desk.submit(2, prefer_host=["box"])) == {"one": 1, "two": 1}
