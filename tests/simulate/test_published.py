"""The published results, on public traces. Those are not part of the project, so these tests skip without them.

The benchmark `ordering` checks the others, which take several minutes.
"""

import pytest

from benchmarks.simulation import KTH, NODES, PODS
from taskyard.simulate import study

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
EASY_WAIT, EASY_SLOWDOWN, EASY_LONGEST_WAIT = 6837, 92.58, 262_194


def figures(trace, cluster=None, *, seeds="0", fill=None, **settings):
    if not trace.exists():
        pytest.skip(f"needs {trace.name} in the folder that TRACES names")
    question = study.Question(str(trace), cluster and str(cluster), settings, {"seed": seeds.split()}, 0, fill)
    return [run.figures for run in study.conduct(question, lambda *_: None).runs]


def test_fifo_is_easy_backfilling():
    (found,) = figures(KTH, order="fifo")
    assert (found.jobs, found.max_wait) == (28_481, EASY_LONGEST_WAIT)
    assert (found.mean_wait, found.mean_bounded_slowdown) == pytest.approx((EASY_WAIT, EASY_SLOWDOWN), rel=0.01)


def test_the_defaults_nearly_halve_the_slowdown_and_starve_nobody():
    (found,) = figures(KTH)
    assert found.mean_bounded_slowdown <= 0.55 * EASY_SLOWDOWN
    assert found.max_wait <= 2.2 * EASY_LONGEST_WAIT


def test_pack_beats_the_best_published_packing():
    (found,) = figures(PODS, NODES, seeds="1", fill=1.3)
    assert found.gpu_allocation >= 95.8
