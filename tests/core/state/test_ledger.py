import pytest

from taskyard.model.messages.wire import Ended
from taskyard.model.states import Cause


def test_an_exact_fit_runs(desk):
    desk.add_worker("a", cpus=4, mem="4G")
    assert desk.slots(desk.submit(cpus=4, mem="4G")) == {"a": 1}


@pytest.mark.parametrize(
    ("offer", "ask", "fitting"),
    [
        ({"cpus": 2}, {"cpus": 0.1}, 20),
        ({"cpus": 99, "mem": "10G"}, {"mem": "3G"}, 3),
        ({"cpus": 99, "resources": {"licence": 5}}, {"resources": {"licence": 2}}, 2),
        ({"cpus": 99, "gpus": 5}, {"gpus": 2}, 2),
        ({"cpus": 99, "gpus": 16}, {"gpus": 0.6}, 16),
        ({"cpus": 99, "gpus": 1}, {"gpus": 0.1}, 10),
        ({"cpus": 99, "gpus": 2, "gpu_mem": "16G"}, {"gpu_mem": "5G"}, 6),
        ({"cpus": 99, "gpus": 1, "gpu_mem": "16G"}, {"gpus": 0.1, "gpu_mem": "8G"}, 2),
    ],
)
def test_as_many_start_as_fit_and_the_rest_are_told_why(desk, offer, ask, fitting):
    desk.add_worker("a", **offer)
    job = desk.submit(30, **ask)
    assert desk.slots(job) == {"a": fitting}
    assert desk.codes(job) == {"busy"}


def test_beside_whole_gpus_gpu_mem_is_their_least_size(desk):
    desk.add_worker("small", gpus=2, gpu_mem="16G")
    job = desk.submit(gpus=2, gpu_mem="40G")
    assert desk.codes(job) == {"too-big"}
    desk.add_worker("tall", gpus=2, gpu_mem="80G")
    assert desk.slots(job) == {"tall": 1}


def test_shares_fill_one_gpu_before_they_break_into_the_next(desk):
    desk.add_worker("a", cpus=8, gpus=2)
    desk.submit(2, gpus=0.5)
    assert desk.slots(desk.submit(gpus=1)) == {"a": 1}


def test_workers_that_share_a_capacity_share_its_cpus(desk):
    desk.add_worker("a", cpus=4, capacity="box")
    desk.add_worker("b", cpus=4, capacity="box")
    assert desk.slots(desk.submit(9)) == {"a": 2, "b": 2}


def test_a_gpu_is_charged_across_capacities(desk):
    desk.add_worker("a", gpus=1, host="box")
    desk.add_worker("b", gpus=1, host="box")
    first, second = desk.submit(gpus=1, on=["a"]), desk.submit(gpus=1, on=["b"])
    assert desk.running() == {first}
    desk.finish(first)
    assert desk.running() == {second}


def test_a_repeated_result_frees_nothing_more(desk):
    desk.add_worker("a", cpus=1)
    job = desk.submit(3)
    key = desk.finish(job)
    desk.report("a", ended=[Ended(key, Cause.EXITED, 0.0, 1.0, 1)])
    assert (desk.slots(), desk.counts(job)) == ({"a": 1}, {"succeeded": 1, "waiting": 2})


def test_running_work_is_charged_after_a_restart(desk):
    desk.add_worker("a", cpus=2)
    job = desk.submit(3)
    keys = [key for _, key in desk.attempts(job)]
    desk.restart()
    desk.rejoin("a", running=keys)
    assert (desk.slots(), desk.counts(job)) == ({"a": 2}, {"running": 2, "waiting": 1})


def test_finished_work_leaves_memory(desk):
    desk.add_worker("a", cpus=2)
    desk.submit(5, after=desk.submit(5))
    desk.finish_all()
    assert (desk.cluster.jobs, desk.store.open, desk.store.allocations) == ({}, set(), {})
