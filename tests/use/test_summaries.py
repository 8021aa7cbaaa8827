"""The bounded history of a job's use, the advice at its end, and the choice of connected GPUs."""

from itertools import combinations
from types import SimpleNamespace

import pytest

from taskyard.core.policy.gpu_links import best_connected
from taskyard.model.reporting.advice import JobUse, advice
from taskyard.model.reporting.use import Asked, Use, UseSum
from taskyard.model.resources import Gpu
from taskyard.model.states import State
from taskyard.server.monitoring.use_series import MOST_STEPS, Series

GIB = 2**30


def test_a_long_history_stays_small_and_keeps_means_peaks_and_gaps():
    series = Series(1000.0)
    for second in [*range(0, 10_000, 2), *range(20_000, 30_000, 2)]:
        series.add(1000.0 + second, Use(second % 4, 9 * GIB if second == 500 else GIB), Asked(4))
    history = Series.decode(series.encode()).history()
    assert MOST_STEPS / 2 <= len(series) <= MOST_STEPS
    assert [point.usage.cpus for point in history.points] == pytest.approx([1] * len(history.points), rel=0.15)
    assert [point.usage.mem_bytes for point in history.points].count(9 * GIB) == 1
    assert not [point for point in history.points if 11_200 < point.at < 20_800]
    assert {(point.usage.gpu_percent, point.asked.cpus) for point in history.points} == {(None, 4)}


def test_a_clock_that_jumps_costs_no_memory():
    series = Series(1000.0)
    for at in (1000, 1010, 0, 2e9):
        series.add(at, Use(1), Asked(1))
    assert len(series) <= MOST_STEPS and len(series.history().points) == 2


def test_tasks_that_share_a_gpu_do_not_count_its_memory_twice():
    total = UseSum()
    total.add([Use(1, GIB, 90, 8 * GIB)] * 2, Asked(gpus=0.5))
    total.add([Use(None, GIB, 0, GIB)], Asked(gpus=2))
    assert (total.use(), total.asked()) == (Use(2, 3 * GIB, 30, 9 * GIB), Asked(gpus=3))


@pytest.mark.parametrize(
    ("asked", "use", "seconds", "expected"),
    [
        ({"cpus": 8}, Use(1.02), 60, "Try --cpus 1."),
        ({"cpus": 8}, Use(2.5), 60, "Try --cpus 3."),
        ({"cpus": 8}, Use(6), 60, None),
        ({"cpus": 8}, Use(0.1), 1, None),
        ({"cpus": 1}, Use(0.0), 60, None),
        ({"mem": 64 * GIB}, Use(mem_bytes=4 * GIB), 60, "Try --mem 5G."),
        ({"mem": 8 * GIB}, Use(mem_bytes=4 * GIB), 60, None),
        ({"mem": GIB // 10}, Use(mem_bytes=1000), 60, None),
        ({"gpu_mem": 40 * GIB}, Use(gpu_mem_bytes=GIB), 60, "Try --gpu-mem 2G."),
        ({"gpus": 2}, Use(gpu_percent=0), 60, "2 GPUs, and they were 0% busy"),
        ({"gpus": 2}, Use(gpu_percent=60), 60, None),
        ({"time": 86400}, Use(), 60, "a shorter --time"),
        ({"time": 300}, Use(), 3, None),
    ],
)
def test_advice_comes_only_for_a_request_that_was_far_too_large(asked, use, seconds, expected):
    asks = SimpleNamespace(**{"cpus": 1, "mem": None, "gpus": 0, "gpu_mem": None, "time": None} | asked)
    job = SimpleNamespace(asks=asks, spec=asks, state=State.SUCCEEDED)
    sentences = list(advice(job, JobUse(use, use.cpus, seconds, seconds, is_whole=True)))
    assert [expected in each for each in sentences] == [True] * bool(expected)


# The NVLinks between eight GPUs that form a cube with some doubled edges. The other pairs have only PCIe.
MESH = {(0, 1): 1, (0, 2): 1, (0, 3): 2, (1, 2): 2, (1, 3): 1, (2, 3): 2, (0, 4): 2, (1, 5): 2, (2, 6): 1, (3, 7): 1}
MESH |= {(4, 5): 1, (4, 6): 1, (4, 7): 2, (5, 6): 2, (5, 7): 1, (6, 7): 2}


def rank(one, other):
    return 10 * MESH.get((min(one, other), max(one, other)), 0) + (2 if one // 4 == other // 4 else 1)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_whichever_gpus_of_a_mesh_are_free_no_set_has_a_faster_slowest_link(count):
    gpus = [Gpu(str(n), str(n), links=tuple((str(m), rank(n, m)) for m in range(8) if m != n)) for n in range(8)]

    def slowest(members):
        return min(rank(*pair) for pair in combinations(members, 2))

    for size in range(count + 1, 9):
        for free in combinations(range(8), size):
            chosen = best_connected([gpus[n] for n in free], count)
            assert slowest(map(int, chosen)) == max(map(slowest, combinations(free, count)))
