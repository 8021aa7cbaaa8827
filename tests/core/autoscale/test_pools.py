"""How many workers a pool asks for, keeps and stops."""

import gc
from random import Random
from types import FunctionType, ModuleType

import pytest

from taskyard.core.autoscale import scaling
from taskyard.core.explain import explainer
from taskyard.core.lifecycle import membership, task_control
from taskyard.model.configuration.members import Stage
from taskyard.model.errors import TaskyardError
from taskyard.model.states import Rerun
from tests.core import calling
from tests.core.desk import Desk
from tests.core.pooling import GIB, Pool


def test_ten_tasks_before_any_worker_is_up_request_exactly_max(desk):
    pool = Pool(desk, max=3)
    jobs = [desk.submit() for _ in range(10)]
    assert pool.requested() == 3
    pool.ask()
    desk.pass_time(3600)
    assert (len(pool.members()), desk.codes(jobs[-1])) == (3, {"pool-starting"})


def test_setting_max_again_at_max_requests_nothing(desk):
    pool, job = Pool(desk, max=3), desk.submit(4)
    names = pool.grow()
    pool.set(max=3)
    assert (pool.members(Stage.ATTACHED), pool.members(), pool.pool_state.error) == (names, names, "")
    assert desk.codes(job) == {"pool-full", "busy"}


def texts_held_by(root):
    found, todo = {}, [root]
    while todo:
        if id(each := todo.pop()) not in found and not isinstance(each, type | FunctionType | ModuleType):
            found[id(each)] = each
            todo += [*gc.get_referents(each), *(each if isinstance(each, dict) else ())]
    return {each for each in found.values() if isinstance(each, str)}


@pytest.mark.parametrize("policy", ["least-load", "round-robin"])
def test_the_names_of_workers_that_have_left_do_not_pile_up(desk, policy, monkeypatch):
    monkeypatch.setattr("taskyard.core.policy.indexes._SPARE_NAMES", 4)
    pool, names = Pool(desk), []
    desk.configure({"placement": policy})
    for _ in range(20):
        job = desk.submit(3)
        names += pool.grow()
        assert desk.slots(job) == dict.fromkeys(names[-3:], 1)
        desk.finish_all(job)
        desk.pass_time(61)
        pool.settle()
    desk.pass_time(desk.cluster.settings.lost_after)
    assert not texts_held_by(desk.cluster) & set(names[:-9])


def test_when_the_queue_empties_min_workers_stay(desk):
    pool, job = Pool(desk, min=1), desk.submit(3)
    pool.grow()
    desk.finish_all(job)
    desk.pass_time(59)
    assert len(pool.members(Stage.ATTACHED)) == 3
    desk.pass_time(2)
    pool.settle()
    desk.pass_time(3600)
    assert pool.members() == pool.members(Stage.ATTACHED) == list(desk.cluster.ledger.workers)
    assert len(pool.members()) == 1


def test_a_retained_worker_is_reused_and_its_idle_time_starts_again(desk):
    pool = Pool(desk)
    desk.submit()
    (name,) = pool.grow()
    desk.finish()
    desk.pass_time(50)
    assert desk.slots(desk.submit()) == {name: 1}
    desk.finish()
    desk.pass_time(50)
    assert pool.members() == pool.members(Stage.ATTACHED) == [name]


@pytest.mark.parametrize("metric", ["wait", "length"])
def test_without_retain_four_tasks_get_four_workers(desk, metric):
    desk.configure({"backlog.metric": metric})
    pool, job, used = Pool(desk, max=2, cpus=4, retain=False), desk.submit(4), []
    while desk.state(job) != "succeeded":
        pool.settle()
        assert len(pool.members()) <= 2
        used += [name for name, _ in desk.attempts(job)]
        desk.finish_all(job, seconds=0.001)
    assert len(used) == len(set(used)) == 4


def test_lowering_max_under_load_kills_no_task_and_leaves_one_worker(desk):
    pool, job = Pool(desk, max=3), desk.submit(9)
    pool.grow()
    desk.start()
    pool.set(max=1)
    pool.settle()
    assert len(pool.alive) == len(desk.attempts(job)) == 3
    for _ in range(3):
        desk.finish(job)
    pool.settle()
    assert len(desk.attempts(job)) == 1
    desk.finish_all(job)
    assert (desk.counts(job), len(pool.members()), len(pool.alive)) == ({"succeeded": 9}, 1, 1)


def test_lowering_max_gives_up_workers_that_have_not_started_first(desk):
    pool = Pool(desk, max=3)
    desk.submit(9)
    first, *_ = pool.ask()
    pool.attach(first)
    pool.set(max=1)
    pool.settle()
    assert pool.members() == [first] and not desk.cluster.ledger.workers[first].record.draining


def test_cancelling_what_waits_lets_the_two_that_run_finish(desk):
    pool, job = Pool(desk, max=2), desk.submit(7)
    pool.grow()
    desk.start()
    desk.steer(task_control.cancel, job, only_waiting=True)
    desk.pass_time(600)
    assert pool.settle() == [] and len(pool.alive) == 2
    desk.finish_all(job)
    assert desk.counts(job) == {"cancelled": 5, "succeeded": 2}


@pytest.mark.parametrize(
    ("settings", "jobs", "workers"),
    [
        pytest.param({"cpus": 4}, [{"tasks": 9}], 3, id="rounded up"),
        pytest.param({"cpus": 4}, [{"tasks": 2, "cpus": 3}, {"tasks": 2}], 2, id="small ones fill the gaps"),
        pytest.param({"cpus": 4, "mem": "4G"}, [{"tasks": 4, "mem": "3G"}], 4, id="memory"),
        pytest.param({"cpus": 16, "gpus": 2}, [{"tasks": 7, "gpus": 0.6}], 4, id="shares do not span GPUs"),
        pytest.param({"cpus": 8}, [{"nodes": 3}], 3, id="nodes"),
        pytest.param({"cpus": 8}, [{"nodes": 3}, {"nodes": 3}], 3, id="two jobs on the same nodes"),
        pytest.param({"cpus": 8}, [{"nodes": 51}], 0, id="more nodes than max"),
        pytest.param({"cpus": 4}, [{"total_cpus": 12, "parts": 3}], 3, id="parts"),
        pytest.param({}, [{"tasks": 9, "hold": True}], 0, id="held"),
        pytest.param({}, [{}, {"tasks": 9, "after": 1}], 1, id="dependent"),
        pytest.param({}, [{"tasks": 9, "cpus": 2}], 0, id="too big"),
        pytest.param({}, [{"tasks": 9, "max_running": 2}], 2, id="max running"),
        pytest.param({}, [{"tasks": 9, "queue": "few"}, {"cpus": 0.5, "queue": "few"}], 2, id="quota"),
        pytest.param({}, [{"tasks": 9, "queue": "few", "preemptible": True}], 9, id="preemptible past a quota"),
        pytest.param({"gpus": 1}, [{"tasks": 9, "gpus": 1, "queue": "few"}], 1, id="GPUs per user"),
        pytest.param({"labels": "a=b"}, [{"labels": {"a": "b"}}, {"labels": {"a": "c"}}], 1, id="labels"),
        pytest.param({}, [{"on": ["box"]}, {"resources": {"licence": 1}}], 0, id="pinned, or with a resource"),
        pytest.param({}, [{"user": "bob"}], 0, id="another user's"),
        pytest.param({"shared": True}, [{"user": "bob"}, {}], 2, id="shared"),
        pytest.param({"time": "1h"}, [{"time": "1h"}, {"time": "61m"}], 1, id="longer than a lifetime"),
    ],
)
def test_a_pool_requests_what_the_waiting_tasks_would_fill_and_uses_it_all(desk, settings, jobs, workers):
    desk.configure({"queues.few.max_cpus": 2, "queues.few.max_gpus_per_user": 1, "placement": "pack"})
    pool = Pool(desk, max=50, **settings)
    for options in jobs:
        desk.submit(**options)
    assert pool.requested() == workers
    pool.grow()
    assert (len(desk.slots()), pool.requested()) == (workers, 0)


@pytest.mark.parametrize("limit", [{"max_tasks_per_worker": 2}, {"sharing": "strict", "queues.other.weight": 3}])
def test_limits_on_each_worker_count(desk, limit):
    desk.configure(limit)
    pool = Pool(desk, max=50, cpus=8)
    desk.submit(8)
    assert pool.requested() == 4


@pytest.mark.parametrize("seed", range(20))
def test_a_pool_that_may_grow_leaves_nothing_waiting_and_ends_empty(seed):
    desk, random = Desk(), Random(seed)
    pool = Pool(desk, max=1000, cpus=random.choice([2, 8]), gpus=2, mem="16G", retain=random.random() < 0.8)
    sizes = {"cpus": [0.5, 1, 2], "mem": [None, "5G"], "gpus": [None, None, 0.3, 1], "tasks": [1, 3, 7]}
    jobs = [desk.submit(**{key: random.choice(each) for key, each in sizes.items()}) for _ in range(4)]
    while pool.grow():
        pass
    assert not any(group.ready for job in jobs for group in desk.cluster.jobs[job].groups.values())
    desk.finish_all()
    desk.pass_time(61)
    pool.settle()
    assert not (pool.members() or pool.alive or desk.cluster.ledger.workers)


def test_sizing_looks_at_lines_and_not_at_jobs(desk):
    Pool(desk, max=3)
    with desk.together():
        for _ in range(20):
            desk.submit(1000)
            desk.submit(cpus=64)
    assert [line.count for line in desk.cluster.pools.waiting.lines.values()] == [20_000, 20]


def test_tasks_that_other_workers_take_ask_for_nothing(desk):
    desk.add_worker("box", cpus=4)
    pool = Pool(desk)
    desk.submit(5)
    assert pool.requested() == 1


def test_a_task_counts_for_one_pool_and_goes_to_one_with_gpus_last(desk):
    gpu, plain = Pool(desk, "a", gpus=1), Pool(desk, "b")
    desk.submit(2)
    assert (gpu.requested(), plain.requested()) == (0, 2)
    desk.submit(2)
    assert (gpu.requested(), plain.requested()) == (1, 3)


def test_a_size_that_was_left_open_is_learnt_from_the_first_worker(desk):
    pool, job = Pool(desk), desk.submit(mem="100G")
    assert len(pool.grow(mem_bytes=8 * GIB)) == 1
    desk.pass_time(61)
    assert pool.settle() == [] == pool.members()
    (reason,) = desk.why(job).reasons
    assert reason.code == "too-big" and "8G of memory" in reason.message


def test_calls_count_up_to_max_replicas_and_an_idle_replica_keeps_its_worker(desk):
    pool, context = Pool(desk, max=10), calling.open_context(desk, max_replicas=2, keep="10m")
    jobs = [calling.call(desk, 50, context), calling.call(desk, 50, context)]
    assert len(pool.grow()) == 2 and pool.requested() == 0
    desk.start()
    for job in jobs:
        desk.finish_all(job)
    desk.pass_time(300)
    assert len(pool.members(Stage.ATTACHED)) == 2
    desk.pass_time(301)
    calling.obey(desk)
    desk.pass_time(61)
    assert len(pool.members(Stage.STOPPING)) == 2


def test_a_deployed_replica_with_no_worker_counts(desk):
    pool, context = Pool(desk, max=10, gpus=1), calling.open_context(desk, gpus=1)
    calling.deploy(desk, context, 2)
    assert pool.grow() == calling.holders(desk, context) == ["p-1", "p-2"]


def refuse(desk, pool, words="sbatch: invalid partition specified: gpus"):
    name = pool.members(Stage.WANTED)[0]
    desk.do(scaling.ask, name)
    desk.do(scaling.refused, name, words)
    pool.poll()
    return pool.pool_state.next_try - desk.now


def test_refusals_back_off_with_jitter_and_show_in_why(desk):
    pool, job, pauses = Pool(desk), desk.submit(3), []
    for _ in range(12):
        pauses.append(refuse(desk, pool))
        desk.pass_time(pauses[-1] - 0.01)
        assert pool.members() == []
        (reason,) = desk.why(job).reasons
        assert reason.code == "pool-error" and "invalid partition specified: gpus" in reason.message
        desk.pass_time(0.02)
        assert pool.requested() == 3
    assert all(min(2**n, 150) <= pause <= min(2 ** (n + 1), 300) for n, pause in enumerate(pauses))
    assert len(set(pauses[-4:])) == 4
    pool.grow()
    assert (desk.codes(job), pool.pool_state.failures) == (set(), 0)


def test_changing_a_setting_ends_the_back_off(desk):
    pool = Pool(desk)
    desk.submit()
    refuse(desk, pool)
    pool.set(cpus=2)
    assert (pool.requested(), pool.pool_state.error) == (1, "")


def test_a_failing_pool_passes_its_work_to_the_next(desk):
    first, second = Pool(desk, "a"), Pool(desk, "b")
    desk.submit()
    refuse(desk, first)
    assert second.requested() == 1


def test_workers_that_end_before_they_attach_are_one_failure(desk):
    pool = Pool(desk)
    desk.submit(3)
    names = pool.ask()
    pool.alive.clear()
    pool.poll(**dict.fromkeys(names, "No module named taskyard"))
    assert (pool.members(), pool.pool_state.failures) == ([], 1)
    assert pool.pool_state.error.endswith("ended before it attached: No module named taskyard")


def test_why_gives_the_engines_words_for_a_wait_and_unneeded_requests_are_withdrawn(desk):
    pool, job = Pool(desk), desk.submit()
    (name,) = pool.ask()
    pool.alive[name] = "QOSMaxJobsPerUserLimit"
    pool.poll()
    assert desk.why(job).reasons[0].message == "pool p is starting 1 worker: QOSMaxJobsPerUserLimit"
    desk.steer(task_control.cancel, job)
    desk.pass_time(61)
    pool.settle()
    assert not (pool.members() or pool.alive)


@pytest.mark.parametrize(("rerun", "state"), [("if-dead", "waiting"), ("never", "lost")])
def test_a_worker_that_its_engine_says_is_gone_is_dead(desk, rerun, state):
    pool, job = Pool(desk), desk.submit(rerun=Rerun(rerun))
    (name,) = pool.grow()
    desk.start()
    desk.disconnect(name)
    pool.poll()
    assert desk.state(job) == "running"
    pool.kill(name)
    pool.poll()
    assert (desk.state(job), pool.requested()) == (state, int(state == "waiting"))
    assert name not in desk.store.workers and name not in pool.members()


def test_the_tasks_of_a_ray_job_that_ended_are_dead_only_once_its_agent_has_had_time(desk):
    pool, job = Pool(desk, provider="ray", address="http://head:8265"), desk.submit()
    (name,) = pool.grow()
    desk.start()
    del pool.alive[name]
    desk.do(scaling.listed, pool.engine, {}, (), {name: "STOPPED"})
    desk.disconnect(name)
    desk.pass_time(10)
    pool.poll()
    assert desk.state(job) == "running"
    desk.pass_time(5)
    pool.poll()
    assert desk.state(job) == "waiting"


def test_a_silent_worker_is_replaced_only_if_it_holds_nothing(desk):
    desk.configure(lost_after="5m")
    pool, job = Pool(desk, min=2, max=2), desk.submit()
    pool.grow()
    desk.start()
    (holder,) = desk.slots(job)
    desk.pass_time(301)
    (new,) = pool.settle()
    assert set(pool.alive) == {holder, new}


@pytest.mark.parametrize("cause", ["disk-pressure", "avoided", "excluded"])
def test_an_idle_worker_that_can_take_nothing_is_replaced(desk, cause):
    pool = Pool(desk, min=1, max=1)
    (unfit,) = pool.grow()
    desk.measure(unfit, free_disk=0 if cause == "disk-pressure" else GIB)
    desk.configure(exclude_workers=unfit if cause == "excluded" else "none")
    desk.pass_time(600)  # in which nothing waits
    job = desk.submit(avoid=[unfit] if cause == "avoided" else [])
    desk.pass_time(59)
    assert pool.members(Stage.ATTACHED) == [unfit]
    desk.pass_time(2)
    (new,) = pool.settle()
    assert desk.slots(job) == {new: 1}
    assert pool.pool_state.error == f"worker {unfit} was stopped, since it could take no waiting task: {cause}"


def test_an_idle_worker_is_kept_for_nodes_whose_others_have_yet_to_come(desk):
    pool, job = Pool(desk), desk.submit(nodes=2)
    early, late = pool.ask()
    pool.attach(early)
    desk.pass_time(3600)
    pool.attach(late)
    assert set(desk.slots(job)) == {early, late}


def test_a_server_that_stops_keeps_only_the_workers_that_run_tasks(desk):
    pool, context = Pool(desk, max=2, gpus=1), calling.open_context(desk, gpus=1)
    calling.deploy(desk, context, 2)
    pool.grow()
    (busy,) = desk.slots(calling.call(desk, 1, context))
    desk.do(scaling.stop_unused)
    assert pool.members(Stage.ATTACHED) == [busy] and len(pool.members(Stage.STOPPING)) == 1


def test_a_worker_that_runs_and_has_not_attached_shows_where_it_looks(desk):
    pool = Pool(desk, min=1)
    (name,) = pool.ask()
    desk.do(scaling.listed, pool.engine, {}, {name}, {}, ["login:7477"])
    assert pool.pool_state.delay == f"{name} has started, and has yet to reach the server at login:7477"
    pool.attach(name)
    desk.do(scaling.listed, pool.engine, {}, {name}, {}, ["login:7477"])
    assert not pool.pool_state.delay


def test_a_restart_requests_nothing_twice(desk):
    pool, job = Pool(desk, max=5), desk.submit(3)
    attached, late, never = pool.ask()
    pool.attach(attached)
    desk.start()
    del pool.alive[never]  # the server died between the commit and the start
    desk.restart()
    assert pool.members() == [attached, late, never]
    pool.poll()
    pool.attach(attached, running=[key for _, key in desk.attempts(job)])
    pool.attach(late)
    desk.pass_time(2)
    assert pool.grow() == ["p-4"] and set(desk.slots(job)) == set(pool.members()) == {attached, late, "p-4"}


def test_a_removed_pool_finishes_its_tasks_and_leaves_nothing_also_across_a_restart(desk):
    pool, job = Pool(desk), desk.submit(2)
    busy, _ = pool.ask()
    pool.attach(busy)
    desk.start()
    desk.configure({"pools.p": None})
    desk.restart()
    pool.attach(busy, running=[key for _, key in desk.attempts(job)])
    pool.settle()
    assert list(pool.alive) == [busy]
    with pytest.raises(TaskyardError, match="stopping"):
        desk.do(membership.set_draining, busy, False)
    desk.finish(job)
    pool.settle()
    assert not (pool.alive or pool.members() or desk.cluster.pools.pool_states or desk.store.workers)
    assert desk.codes(job) == {"no-workers"}


def test_workers_of_an_earlier_size_are_replaced_as_they_finish(desk):
    pool, job = Pool(desk, max=1), desk.submit(3)
    pool.grow()
    pool.set(cpus=2)
    assert pool.settle() == []
    desk.finish(job)
    (new,) = pool.settle()
    assert desk.slots(job) == {new: 2}


def test_an_engine_that_was_given_up_does_not_hold_up_the_new_one(desk):
    pool = Pool(desk, provider="ray", address="http://old:8265", max=1)
    desk.submit()
    (stuck,) = pool.ask()
    pool.set(address="http://new:8265")
    desk.do(scaling.failed, pool.engine, "no route to host", unanswered=True)
    assert (pool.members(Stage.STOPPING), pool.requested(), pool.pool_state.error) == ([stuck], 1, "")
    desk.do(scaling.forget, stuck)
    assert stuck not in pool.members()


def test_a_drained_worker_is_replaced_and_one_that_is_stopping_takes_nothing(desk):
    pool = Pool(desk, min=1)
    (name,) = pool.grow()
    desk.do(membership.set_draining, name, True)
    assert (pool.members(Stage.STOPPING), pool.requested()) == ([name], 1)
    with pytest.raises(TaskyardError, match="stopping"):
        desk.do(membership.set_draining, name, False)
    (late,) = pool.ask()
    pool.set(cpus=2)
    pool.attach(late)
    assert desk.slots(desk.submit()) == {}


def test_no_other_worker_can_take_the_name_of_a_member(desk):
    desk.add_worker("p-1")
    pool = Pool(desk, min=1)
    assert pool.members() == ["p-2"]
    with pytest.raises(TaskyardError, match="kept for a worker of pool p"):
        desk.add_worker("p-2")


def test_the_automatic_worker_takes_nothing_while_a_pool_exists(desk):
    desk.add_worker("login", automatic=True)
    desk.configure({"pools.p.provider": "slurm"})
    job = desk.submit()
    assert desk.slots(job) == {} and "until it has pools.p.max" in desk.why(job).reasons[0].message
    desk.configure({"pools.p": None})
    assert desk.slots(job) == {"login": 1}


def test_a_submission_is_warned_only_if_no_pool_could_take_it(desk):
    Pool(desk, cpus=4)
    assert explainer.misfit(desk.cluster, desk.cluster.jobs[desk.submit(cpus=4)]) is None
    job = desk.submit(cpus=5)
    assert "pool p are too small: each has 4 CPUs" in explainer.misfit(desk.cluster, desk.cluster.jobs[job])
    assert desk.codes(job) == {"too-big"} and not desk.why(job).can_fit
