"""A pool's engine gives up a worker without having seen it end."""

import pytest

from taskyard.core.autoscale import scaling
from taskyard.model.states import Rerun
from tests.core.pooling import Pool


def cut_off(desk, **job_options):
    pool, job = Pool(desk, provider="slurm", max=1), desk.submit(**job_options)
    (name,) = pool.grow()
    desk.start()
    desk.disconnect(name)
    pool.kill(name)
    pool.poll()
    return pool, job, name


@pytest.mark.parametrize(("rerun", "state"), [("if-dead", "lost"), ("always", "waiting")])
def test_its_tasks_are_treated_like_those_of_any_silent_worker(desk, rerun, state):
    pool, job, _ = cut_off(desk, rerun=Rerun(rerun))
    assert desk.state(job) == "running"
    desk.pass_time(desk.cluster.settings.lost_after + 1)
    pool.poll()
    assert desk.state(job) == state


def test_it_is_replaced_at_once_and_its_tasks_run_again_when_it_is_forgotten(desk):
    pool, job, name = cut_off(desk)
    desk.submit()
    assert pool.requested() == 1
    desk.do(scaling.forget, name)
    pool.poll()
    assert desk.state(job) == "waiting"
    assert name not in pool.members()
