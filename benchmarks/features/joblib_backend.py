"""Taskyard as a backend of joblib."""

import importlib.util
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.features.ratios import overhead
from benchmarks.measuring import MissingInput, Plan, Result, expect, timed
from benchmarks.servers import running

# It runs in a process of its own, so that the workers of joblib's default backend end with each sample.
_PROGRAM = """
import operator, sys, time
import joblib, taskyard
backend, calls = sys.argv[1], int(sys.argv[2])
began = time.perf_counter()
with joblib.parallel_config(backend=backend, n_jobs=2):
    results = joblib.Parallel()(joblib.delayed(operator.neg)(number) for number in range(calls))
print(time.perf_counter() - began, results == [-number for number in range(calls)])
"""


def joblib_backend(plan: Plan) -> Iterator[Result]:
    """`joblib.Parallel` in a new program, against joblib's default backend."""
    if not importlib.util.find_spec("joblib"):
        raise MissingInput("It needs Taskyard's joblib extra.")
    calls = plan.size(20_000)
    with running(plan.disk) as server:

        def sample(backend: str) -> float:
            seconds, right = timed([sys.executable, "-c", _PROGRAM, backend, str(calls)], server.env)[1].split()
            expect(right, "True", "the results are right")
            return float(seconds)

        work = f"`joblib.Parallel` of {calls:,} tiny calls: time over loky"
        yield overhead(plan, work, 2, partial(sample, "taskyard"), partial(sample, "loky"), short=False)
