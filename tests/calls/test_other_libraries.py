"""The examples of the guide for Dask, Optuna and asyncio, run as they are printed there."""

import asyncio
import re
from pathlib import Path

import pytest

from tests.calls import work
from tests.calls.graph_work import LARGE, make
from tests.rig import until

GUIDE = Path(__file__).parents[2] / "docs/guides/python-libraries.md"


@pytest.mark.parametrize(("heading", "library"), [("Dask", "dask"), ("Optuna", "optuna"), ("asyncio", "asyncio")])
def test_an_example_prints_what_the_guide_says(shared, heading, library):
    pytest.importorskip(library)
    section = GUIDE.read_text().partition(f"\n## {heading}\n")[2]
    code, printed = re.findall(r"```(?:py|text)\n(.*?)```", section, re.DOTALL)[:2]
    assert shared.run(code) == printed.splitlines()
    assert shared.client.wait("last", timeout=0).counts.get("succeeded"), "the work ran on the cluster"


def test_dask_raises_the_exception_of_a_task(shared):
    dask = pytest.importorskip("dask")
    with pytest.raises(ZeroDivisionError):
        dask.delayed(divmod)(dask.delayed(abs)(1), 0).compute(scheduler=shared.executor())


def test_asyncio_awaits_large_results_and_cancels_waiting_calls(shared):
    pool = shared.executor(1)

    async def main():
        loop = asyncio.get_running_loop()
        assert await loop.run_in_executor(pool, make) == b"x" * LARGE
        running, waiting = pool.submit(work.wait_for_go, 1), pool.submit(work.square, 2)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(waiting), 0.01)
        await asyncio.to_thread(until, waiting.cancelled)
        shared.go()
        return await asyncio.wrap_future(running)

    assert asyncio.run(main()) == 1 and not shared.rig.lines("ran")
