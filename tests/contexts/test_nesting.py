"""Calls that submit calls and wait, on a worker that they fill."""

import sys

import pytest

from tests.contexts.programs import Program, run
from tests.rig import until

TREE = """
    def leaves(depth):
        if not depth:
            return 1
        with taskyard.Executor(MAX_WORKERS) as pool:
            return sum(pool.map(leaves, [depth - 1] * 3, timeout=100))
    tell(leaves(DEPTH))
"""


@pytest.mark.parametrize(("depth", "most"), [(2, None), (2, 1), pytest.param(3, None, marks=pytest.mark.slow)])
def test_nested_calls_do_not_deadlock(yard, depth, most):
    assert run(yard, TREE.replace("MAX_WORKERS", str(most)).replace("DEPTH", str(depth))) == [3**depth]


def test_a_command_lends_its_cpus_to_its_calls_and_not_to_other_work(yard):
    source = (
        "import sys, os, time, taskyard\nprint(sum(taskyard.Executor().map(abs, range(10))), file=open('sum', 'w'))"
    )
    parent = yard.submit([sys.executable, "-c", f"{source}\nwhile not os.path.exists('go'): time.sleep(0.01)"], cpus=2)
    yard.wait_for(parent, "running")
    stranger = yard.submit(["true"], priority="high")
    until(lambda: yard.lines("sum") == ["45"])
    assert stranger.state == "waiting"
    (yard.dir / "go").touch()
    assert stranger.wait(60) == "succeeded"


def test_inner_calls_of_different_tasks_share_one_context(yard):
    source = """
        model = taskyard.context(mem="100M", max_replicas=1)(load)
        def outer(number):
            with taskyard.Executor() as pool:
                return set(pool.map(field, [model("a")] * 5, ["pid"] * 5, timeout=60))
        with taskyard.Executor(cpus=2) as pool:
            tell(*set.union(*pool.map(outer, range(3))))
    """
    with Program(yard, source) as program:
        assert list(map(str, program.told())) == yard.lines("loads")
    assert len(yard.lines("loads")) == 1


def test_calls_that_hold_every_replica_may_wait_for_calls_that_need_one(yard):
    source = """
        model = taskyard.context(max_replicas=2)(load)
        def outer(held, again):
            with taskyard.Executor() as pool:
                return pool.submit(field, again("a"), "name").result(60)
        with taskyard.Executor() as pool:
            tell(*pool.map(outer, [model("a")] * 4, [model] * 4))
    """
    assert run(yard, source) == ["a"] * 4
