"""Which cores tasks may run on. `benchmarks/` measures what that gains, and `tests/vm` tries cgroups."""

import os
import sys

import psutil
import pytest

from taskyard.model.messages.wire_use import CpuDemand, Neighbours
from taskyard.worker.agent.use.cores import Pins, lay_out
from tests.rig import needs, until

ALONE = Neighbours()
SPIN = "while :; do :; done"
GREEDY = f"for n in 1 2 3; do setsid sh -c '{SPIN}' & echo $! >> greedy; done; wait"
CALM = f"echo $$ > calm; {SPIN}"


@pytest.mark.parametrize(
    ("count", "greedy", "calm", "expected"),
    [
        (2, {"a": 1000}, 0, {"a": (0, 1)}),
        (2, {"a": 1000}, 1000, {"a": (0,)}),
        (2, {"a": 1000}, 100, {"a": (0,)}),
        (2, {"a": 1000, "b": 1000}, 0, {"a": (0,), "b": (1,)}),
        (8, {"a": 1000, "b": 2000}, 3000, {"a": (0, 3, 4), "b": (1, 2, 3, 4)}),
        (4, {"half": 500, "b": 2000}, 1000, {"b": (0, 1), "half": (2,)}),
        (2, {"a": 100_000, "b": 100_000}, 200_000, {"a": (0,), "b": (0,)}),
        (1, {"a": 1000}, 1000, {"a": (0,)}),
    ],
)
def test_a_greedy_task_gets_its_own_cores_and_those_that_nobody_needs(count, greedy, calm, expected):
    assert lay_out(range(count), greedy, calm, ALONE) == expected


def test_workers_on_one_machine_lay_their_tasks_out_alike():
    first = lay_out(range(8), {"a": 2000}, 1000, Neighbours(1, CpuDemand(2000, 1000), 0))
    second = lay_out(range(8), {"b": 1000}, 2000, Neighbours(1, CpuDemand(1000, 2000), 2000))
    assert first | second == {"a": (0, 1, 3, 4), "b": (2, 3, 4)}


def test_two_workers_never_pin_the_same_core_while_there_is_another(tmp_path):
    one, other, store = Pins(range(4)), Pins(range(4)), f"{os.getpid()}-{tmp_path.name}"[:40]
    assert one.take((1, 0), 2000, store) == (2, 3)
    assert other.take((2, 0), 1000, store) == (1,)
    one.release((1, 0))
    assert other.take((2, 1), 1000, store) == (3,)
    assert other.take((2, 2), 9000, store) == (0, 1, 2, 3)
    for key in list(other.by_task):
        other.release(key)


@pytest.fixture
def two_cores():
    cores = sorted(os.sched_getaffinity(0))[:2]
    needs(len(cores) == 2, "two cores")
    return cores


def add_worker(rig, name, cores):
    rig.add_worker(name, "--gpus", "none", prefix=["taskset", "-c", ",".join(map(str, cores))])
    needs(rig.worker(name).cpu_control == "affinity", "a session in which workers get no cgroup")


def cores_of(rig, name, count=1):
    """Return the cores that the processes listed in this file may use, if all may use the same."""
    until(lambda: len(rig.lines(name)) == count)
    found = {tuple(psutil.Process(int(pid)).cpu_affinity()) for pid in rig.lines(name)}
    return list(found.pop()) if len(found) == 1 else None


@pytest.mark.slow
@pytest.mark.parametrize("other_worker", ["w", "x"], ids=["one worker", "two workers"])
def test_a_greedy_task_leaves_a_core_to_its_neighbour_only_while_that_is_awake(server, two_cores, other_worker):
    for name in {"w", other_worker}:
        add_worker(server, name, two_cores)
    server.submit(shell=GREEDY, on="w")
    assert cores_of(server, "greedy", 3) == two_cores
    neighbour = server.submit(shell=CALM, on=other_worker)
    until(lambda: cores_of(server, "greedy", 3) == two_cores[:1])
    assert cores_of(server, "calm") == two_cores
    if other_worker == "w":
        neighbour.signal("STOP")
    else:
        neighbour.cancel()
    until(lambda: cores_of(server, "greedy", 3) == two_cores)


def test_a_pinned_task_has_its_core_to_itself_and_its_keeper_forgets_that(server, two_cores):
    add_worker(server, "w", two_cores)
    other = server.submit(shell="echo $$ > other; exec sleep 999")
    assert cores_of(server, "other") == two_cores
    pinned = server.cli("submit", "--pin", "--shell", "echo $$ > pinned; exec sleep 999").stdout.strip()
    assert cores_of(server, "pinned") == two_cores[1:]
    until(lambda: cores_of(server, "other") == two_cores[:1])
    assert "--pin" in server.cli("show", pinned).stdout
    server.client.cancel(pinned)
    until(lambda: cores_of(server, "other") == two_cores)
    assert server.cli("run", "--", "env", "-u", "OMP_NUM_THREADS", "nproc").stdout == "2\n"
    other.cancel()

    quick = server.submit(shell="grep Cpus_allowed_list /proc/self/status", array="1-20", pin=True)
    assert quick.wait() == "succeeded"
    assert {int(line.split()[1]) for line in quick.logs().splitlines()} <= set(two_cores)


def test_pin_needs_whole_cpus(rig):
    assert "whole" in rig.cli("submit", "--pin", "--cpus", "0.5", "--", "true", status=2).stderr


@pytest.mark.slow
def test_a_task_has_the_cores_that_it_chose_back_after_it_was_confined(server, two_cores):
    add_worker(server, "w", two_cores)
    for core in two_cores:
        server.submit(["taskset", "-c", str(core), "sh", "-c", f"echo $$ > on{core}; exec sleep 999"], cpus=0.1)
        assert cores_of(server, f"on{core}") == [core]
    low, high = two_cores
    pinned = server.submit(["sleep", "999"], pin=True)
    until(lambda: cores_of(server, f"on{high}") == [low])
    pinned.cancel()
    until(lambda: cores_of(server, f"on{high}") == [high])
    assert cores_of(server, f"on{low}") == [low]


@pytest.mark.slow
@pytest.mark.parametrize("other_worker", ["w", "x"], ids=["one worker", "two workers"])
def test_a_greedy_task_leaves_the_core_to_which_a_neighbour_has_bound_itself(server, two_cores, other_worker):
    for name in {"w", other_worker}:
        add_worker(server, name, two_cores)
    server.submit(shell=GREEDY, on="w")
    server.submit(["taskset", "-c", str(two_cores[0]), "sh", "-c", CALM], on=other_worker)
    until(lambda: cores_of(server, "greedy", 3) == two_cores[1:])


def test_a_confined_task_that_submits_is_not_told_to_restart_the_worker(rig, two_cores):
    done = rig.cli("run", "--pin", "--", sys.executable, "-m", "taskyard", "submit", "--", "true")
    assert done.stdout == "2\n" and "affinity" not in done.stderr
