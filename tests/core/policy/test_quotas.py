"""Queues: weights, strict and borrowed shares, caps and defaults."""

from collections import Counter

import pytest

from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.messages.wire import Recall

QUEUES = ["default", "b", "c", "d"]


def weigh(desk, *weights, sharing="strict"):
    desk.configure({f"queues.{name}.weight": w for name, w in zip(QUEUES, weights, strict=False)}, sharing=sharing)


def held(desk, jobs):
    return [sum(desk.slots(job).values()) for job in jobs]


@pytest.mark.parametrize(
    ("weights", "cpus", "quotas"),
    [
        ((50, 30, 20), 20, [10, 6, 4]),
        ((50, 30, 20), 50, [25, 15, 10]),
        ((50, 30, 20), 100, [50, 30, 20]),
        ((20, 40, 25, 25), 100, [18, 36, 23, 23]),
        ((20, 40, 25, 25), 150, [27, 55, 34, 34]),
        ((20, 40, 25, 25), 50, [9, 18, 11, 11]),
        ((1, 1), 5, [3, 3]),
        ((99, 1), 4, [4, 1]),
    ],
)
def test_strict_splits_each_worker_by_weight(desk, weights, cpus, quotas):
    weigh(desk, *weights)
    desk.add_worker("a", cpus=cpus)
    for queue, quota in zip(QUEUES, quotas, strict=False):
        job = desk.submit(quota + 1, queue=queue)
        assert held(desk, [job]) == [quota]
        assert "quota" in desk.codes(job)
        desk.finish_all()


def test_the_workers_own_total_still_holds(desk):
    weigh(desk, 1, 1)
    jobs = [desk.submit(9, queue=queue) for queue in QUEUES[:2]]
    desk.add_worker("a", cpus=5)
    assert sorted(held(desk, jobs)) == [2, 3]


def test_most_free_spreads_every_queue_evenly(desk):
    weigh(desk, 50, 30, 20)
    desk.configure(placement="most-free")
    for number in range(20):
        desk.add_worker(f"w{number}", cpus=50)
    for job in [desk.submit(150, queue=queue) for queue in QUEUES[:3]]:
        assert Counter(desk.slots(job).values()) == {7: 10, 8: 10}


def test_strict_lends_nothing_except_to_preemptible_work(desk):
    weigh(desk, 50, 30, 20)
    desk.add_worker("a", cpus=10)
    desk.add_worker("b", cpus=10)
    job = desk.submit(20)
    assert (held(desk, [job]), desk.why(job).waiting, desk.codes(job)) == ([10], 20, {"quota"})
    assert held(desk, [desk.submit(20, preemptible=True)]) == [10]


def test_with_no_workers_the_reason_is_not_the_quota(desk):
    weigh(desk, 50, 30, 20)
    desk.configure({"queues.default.max_cpus": 0})
    assert desk.codes(desk.submit()) == {"no-workers"}


@pytest.mark.parametrize(("cpus", "ask"), [(8, {}), (1, {}), (8, {"gpus": 1})])
def test_borrowed_use_converges_on_the_weights_even_on_one_gpu(desk, cpus, ask):
    weigh(desk, 3, 1, sharing="borrow")
    desk.add_worker("a", cpus=cpus, gpus=1)
    jobs = [desk.submit(1000, queue=queue, **ask) for queue in QUEUES[:2]]
    first, second = desk.use_over_time(jobs, 200)
    assert first / second == pytest.approx(3, rel=0.1)


def test_a_queue_gets_everything_once_the_other_is_idle(desk):
    weigh(desk, 3, 1, sharing="borrow")
    jobs = [desk.submit(100), desk.submit(2, queue="b")]
    desk.add_worker("a", cpus=8)
    assert held(desk, jobs) == [6, 2]
    desk.finish_all(jobs[1])
    assert held(desk, jobs) == [8, 0]


def test_the_share_that_counts_is_the_dominant_one(desk):
    weigh(desk, 1, 1, sharing="borrow")
    jobs = [desk.submit(99, cpus=1, mem="4G"), desk.submit(99, cpus=3, mem="1G", queue="b")]
    desk.add_worker("a", cpus=9, mem="18G")
    assert held(desk, jobs) == [3, 2]


def test_recent_use_outlasts_a_restart(desk):
    desk.add_worker("a")
    earlier = desk.submit(user="ann")
    desk.pass_time(3600)
    desk.finish(earlier)
    desk.restart()
    _, other = desk.submit(user="ann"), desk.submit(user="bob")
    desk.rejoin("a")
    assert desk.running() == {other}


def test_an_unknown_queue_is_refused_with_the_known_names(desk):
    desk.configure({"queues.gpu.weight": 2})
    with pytest.raises(BadInput, match=r"no queue named 'gpus'\. The queues are: default, gpu\."):
        desk.submit(queue="gpus")
    assert desk.cluster.jobs == {}


def test_the_jobs_of_a_removed_queue_move_to_default(desk):
    desk.configure({"queues.b.max_cpus": 1})
    desk.add_worker("a", cpus=3)
    failed = desk.submit(queue="b")
    desk.finish(failed, exit_code=1)
    job = desk.submit(2, queue="b")
    desk.configure({"queues.b": None})
    desk.retry(failed)
    assert [desk.store.plans[each].queue for each in (failed, job)] == ["default", "default"]
    assert held(desk, [failed, job]) == [1, 2]


@pytest.mark.parametrize("sharing", ["strict", "borrow"])
@pytest.mark.parametrize(
    ("cap", "ask", "slots"),
    [
        ({"max_cpus": 5}, {"cpus": 2}, [1, 1]),
        ({"max_gpus": 3}, {"gpus": 1}, [2, 1]),
        ({"max_gpus": 1}, {"gpu_mem": "4G"}, [2, 2]),
        ({"max_gpus_per_user": 2}, {"gpus": 1}, [2, 2]),
    ],
)
def test_caps_hold_under_both_kinds_of_sharing(desk, sharing, cap, ask, slots):
    desk.configure({f"queues.b.{key}": value for key, value in cap.items()}, sharing=sharing)
    jobs = [desk.submit(9, queue="b", user=user, **ask) for user in ("ann", "bob")]
    desk.add_worker("a", cpus=64, gpus=8)
    assert held(desk, jobs) == slots
    assert desk.codes(jobs[0]) == {"quota"}


def test_a_task_that_alone_breaks_a_cap_is_told_that_it_never_fits(desk):
    desk.configure({"queues.default.max_cpus": 2})
    desk.add_worker("a", cpus=8)
    why = desk.why(desk.submit(cpus=4))
    assert (why.can_fit, why.reasons[0].message) == (False, "it needs more than the 2 of queues.default.max_cpus")


@pytest.mark.parametrize(
    ("queue", "ask", "mem_bytes", "seconds"),
    [
        ({"default_mem": "1G", "default_time": "1h", "max_time": "2h"}, {}, 2**30, 3600),
        ({"default_mem": "1G", "default_time": "1h"}, {"mem": "2G", "time": "5h"}, 2**31, 5 * 3600),
        ({"max_time": "2h"}, {}, 0, 7200),
    ],
)
def test_a_job_gets_its_queues_defaults(desk, queue, ask, mem_bytes, seconds):
    desk.configure({f"queues.b.{key}": value for key, value in queue.items()})
    (task_config,) = desk.store.plans[desk.submit(queue="b", **ask)].task_configs
    assert (task_config.request.mem_bytes, task_config.time_limit_seconds) == (mem_bytes, seconds)


def test_outsiders_and_overlong_limits_are_refused_also_by_update(desk):
    desk.configure({"queues.b.users": "ann", "queues.b.max_time": "1h"})
    with pytest.raises(TaskyardError, match="only for ann"):
        desk.submit(queue="b", user="bob")
    with pytest.raises(BadInput, match="max_time"):
        desk.submit(queue="b", time="2h")
    with pytest.raises(BadInput, match="max_time"):
        desk.update(desk.submit(queue="b"), time="2h")
    with pytest.raises(BadInput, match="max_time"):
        desk.update(desk.submit(time="2h"), queue="b")
    with pytest.raises(TaskyardError, match="only for ann"):
        desk.update(desk.submit(user="bob"), queue="b")


def test_a_job_runs_only_on_workers_with_its_queues_labels(desk):
    desk.configure({"queues.b.labels": "site=lab"})
    desk.add_worker("away", cpus=9, labels={"kind": "x"})
    desk.add_worker("lab", cpus=1, labels={"site": "lab", "kind": "x"})
    desk.add_worker("lab-other", cpus=9, labels={"site": "lab"})
    assert desk.slots(desk.submit(5, queue="b", labels={"kind": "x"})) == {"lab": 1}


def test_a_shrunk_quota_evicts_nothing_and_is_charged_after_a_restart(desk):
    desk.add_worker("a", cpus=8)
    job = desk.submit(20)
    keys = [key for _, key in desk.attempts(job)]
    weigh(desk, 1, 3)
    assert desk.take_sent(Recall) == []
    desk.restart()
    desk.rejoin("a", running=keys)
    for running in (8, 7, 6, 5, 4, 3, 2, 2):
        assert held(desk, [job]) == [running]
        desk.finish(job)
