import pytest

from taskyard.core.explain import explainer
from taskyard.core.lifecycle import membership, task_control
from taskyard.model.errors import TooLarge
from taskyard.model.limits import MAX_TASKS
from tests.core.calling import call, call_again, close, deploy, holders, obey, open_context, warm


def test_an_idle_replica_holds_memory_and_gpus_but_no_cpu(desk):
    desk.add_worker("a", gpus=1)
    warm(desk, open_context(desk, mem="2G", gpus=0.5))
    use = desk.cluster.ledger.workers["a"].capacity.use
    assert (use.cpus, use.mem_bytes, use.gpus) == (0, 2 * 2**30, {"GPU-a-0": 500})


@pytest.mark.parametrize("policy", ["least-load", "round-robin", "most-free", "shortest-backlog"])
def test_calls_go_to_the_holder_under_every_policy(desk, policy):
    desk.configure(placement=policy)
    desk.add_worker("small", cpus=2)
    model = open_context(desk)
    job = warm(desk, model)
    desk.submit()
    desk.add_worker("big", cpus=16)
    for _ in range(3):
        call_again(desk, job)
        assert desk.slots(job) == {"small": 1}
        desk.finish(job)
    assert holders(desk, model) == ["small"]


def test_replicas_grow_with_demand_up_to_the_most_and_spread(desk):
    for name, cpus in ("a", 16), ("b", 2), ("c", 2):
        desk.add_worker(name, cpus=cpus)
    model = open_context(desk, max_replicas=3)
    job = call(desk, 1, model)
    assert len(holders(desk, model)) == 1
    call_again(desk, job, 9)
    assert holders(desk, model) == ["a", "b", "c"]
    assert "every replica of its context" in desk.why(job).reasons[0].message


def test_keep_counts_from_the_last_call(desk):
    desk.add_worker("a")
    job = warm(desk, open_context(desk, keep="100s"))
    desk.pass_time(90)
    call_again(desk, job)
    desk.finish(job)
    desk.pass_time(90)
    assert obey(desk) == []
    desk.pass_time(10)
    assert obey(desk) == ["it was idle for its keep time"]


def test_the_shortest_keep_still_serves_the_calls_that_wait(desk):
    desk.add_worker("a")
    model = open_context(desk, keep="0s")
    job = warm(desk, model, 3)
    assert (desk.counts(job), desk.cluster.jobs[model].tasks.size, len(obey(desk))) == ({"succeeded": 3}, 1, 1)


def test_a_context_that_nobody_uses_leaves_memory_and_no_timer_is_left_running(desk):
    desk.add_worker("a")
    close(desk, warm(desk, open_context(desk)))
    desk.pass_time(600)
    obey(desk)
    assert (desk.cluster.jobs, desk.cluster.replicas.contexts, desk.cluster.replicas.idle_since) == ({}, {}, {})
    assert desk.cluster.timers.next_at() >= 86400  # the earliest at which a job could become overdue


def test_only_the_replica_that_is_in_the_way_is_retired(desk):
    desk.add_worker("a", mem="10G", gpus=1)
    small, on_gpu = open_context(desk, mem="1G"), open_context(desk, gpus=1)
    warm(desk, small)
    desk.pass_time(1)
    warm(desk, on_gpu)
    job = desk.submit(gpus=1)
    assert obey(desk) == [f"job {job} needed its resources"]
    assert (desk.slots(job), holders(desk, small)) == ({"a": 1}, ["a"])


def test_a_replica_gives_way_to_a_task_for_another_worker_of_its_host(desk):
    desk.add_worker("a", gpus=1, host="h")
    warm(desk, open_context(desk, gpus=1))
    desk.add_worker("b", gpus=1, host="h")
    job = desk.submit(gpus=1, on=["b"])
    obey(desk)
    assert desk.slots(job) == {"b": 1}


def test_a_stream_of_later_calls_does_not_starve_a_task_that_needs_the_capacity_of_two_replicas(desk):
    desk.add_worker("a", cpus=8, mem="10G")
    model = open_context(desk, mem="4G")
    stream = warm(desk, model, 2)
    call_again(desk, stream, 50)
    desk.pass_time(3600)
    big = desk.submit(mem="9G", priority="high")
    desk.finish(stream)
    desk.finish(stream)
    obey(desk)
    assert desk.slots(big) == {"a": 1}
    desk.finish(big)
    assert desk.slots(stream) == {"a": 2}


def test_a_context_does_not_grow_at_the_cost_of_one_that_is_in_demand(desk):
    desk.add_worker("a", cpus=8, mem="10G")
    first, second = open_context(desk, mem="4G"), open_context(desk, mem="4G")
    jobs = warm(desk, first), warm(desk, second)
    with desk.together():
        for job in jobs:
            call_again(desk, job, 5)
    desk.finish(jobs[1])
    assert obey(desk) == [] and desk.slots(jobs[1]) == {"a": 1}


def test_a_deployed_replica_outlasts_keep_and_waiting_work_until_it_is_undeployed(desk):
    desk.add_worker("a", mem="10G")
    model = open_context(desk, mem="8G")
    deploy(desk, model, 1)
    job = desk.submit(mem="8G")
    desk.pass_time(3600)
    assert obey(desk) == []
    deploy(desk, model, 0)
    obey(desk)
    assert desk.slots(job) == {"a": 1}


def test_deploy_needs_no_free_cpu_and_cancel_undeploys(desk):
    desk.add_worker("a")
    desk.submit()
    model = open_context(desk)
    deploy(desk, model, 1)
    assert holders(desk, model) == ["a"]
    desk.steer(task_control.cancel, model)
    desk.finish(model, exit_code=1)
    assert holders(desk, model) == []


@pytest.mark.parametrize("cap", ["max_gpus", "max_gpus_per_user"])
@pytest.mark.parametrize("preemptible", [False, True])
def test_replicas_count_against_a_cap_and_give_it_up_when_idle(desk, cap, preemptible):
    desk.configure({f"queues.default.{cap}": 1})
    desk.add_worker("a", cpus=4, gpus=4)
    model = open_context(desk, gpus=1)
    warm(desk, model, 3, preemptible=preemptible)
    assert holders(desk, model) == ["a"]
    for waiting in (lambda: call(desk, 1, open_context(desk, gpus=1)), lambda: desk.submit(gpus=1)):
        job = waiting()
        assert desk.codes(job) == {"quota"}
        assert obey(desk) == [f"job {job} needed its part of {cap}"]
        desk.start()
        desk.finish(job)


def test_a_queues_time_limit_is_for_calls_and_not_for_their_replica(desk):
    desk.configure({"queues.default.max_time": "1m"})
    model = open_context(desk)
    limits = [desk.cluster.jobs[job].config.task_configs[0].time_limit_seconds for job in (model, call(desk, 1, model))]
    assert limits == [None, 60]


@pytest.mark.parametrize("hindrance", ["task limit", "memory pressure"])
def test_a_replica_does_not_keep_its_own_calls_out(desk, hindrance):
    desk.add_worker("a", cpus=4)
    model = open_context(desk, max_replicas=1)
    job = warm(desk, model)
    desk.configure(max_tasks_per_worker=1) if hindrance == "task limit" else desk.measure("a", 95)
    call_again(desk, job)
    assert desk.slots(job) == {"a": 1}


def test_the_only_replica_moves_to_where_a_call_must_run(desk):
    desk.add_worker("a")
    model = open_context(desk, max_replicas=1)
    warm(desk, model)
    desk.add_worker("b")
    assert desk.slots(call(desk, 1, model, on=["b"])) == {"b": 1}
    assert holders(desk, model) == ["b"]


def test_a_silent_holder_is_replaced_and_the_extra_replica_goes_when_it_returns(desk):
    desk.configure(unreachable_after="15s")
    desk.add_worker("a")
    model = open_context(desk, max_replicas=1)
    deploy(desk, model, 1)
    ((_, key),) = desk.attempts(model)
    desk.pass_time(10)
    desk.add_worker("b")
    desk.pass_time(6)
    assert holders(desk, model) == ["b"]
    desk.rejoin("a", running=[key])
    assert obey(desk) == ["it was one more than max_replicas"]


def test_a_context_stays_open_for_a_lost_call_that_may_run_again(desk):
    desk.add_worker("a")
    model = open_context(desk)
    job = call(desk, 1, model, detach=True)
    desk.start()
    close(desk, job)
    desk.finish(model, exit_code=1)
    desk.configure(lost_after="1m")
    desk.pass_time(120)
    desk.add_worker("b")
    desk.do(membership.forget, "a")
    assert (desk.slots(job), holders(desk, model)) == ({"b": 1}, ["b"])


def _give_back(desk, job):
    name, (assignment, position) = desk.attempts(job)[-1]
    desk.report(name, returned=[(assignment, [(position, position + 1)])])


def test_a_failed_load_fails_the_waiting_calls_once_and_a_later_call_tries_again(desk):
    desk.add_worker("a", cpus=2)
    model = open_context(desk, max_replicas=1)
    job = call(desk, 5, model)
    assert any("is loading on a" in reason.message for reason in desk.why(job).reasons)
    desk.finish(model, exit_code=1)
    _give_back(desk, job)
    assert (desk.counts(job), desk.counts(model)) == ({"failed": 5}, {"failed": 1})
    call_again(desk, job)
    assert holders(desk, model) == ["a"]


def test_a_failed_load_beside_a_working_replica_fails_no_call_and_pauses_growth(desk):
    desk.add_worker("a", cpus=2)
    model = open_context(desk)
    job = warm(desk, model)
    call_again(desk, job, 5)
    desk.finish(model, 1, exit_code=1)
    _give_back(desk, job)
    assert ("failed" not in desk.counts(job), holders(desk, model)) == (True, ["a"])
    desk.pass_time(60)
    assert holders(desk, model) == ["a", "a"]


def test_a_restart_keeps_replicas_and_their_calls(desk):
    desk.add_worker("a", cpus=2)
    model = open_context(desk, max_replicas=1)
    job = call(desk, 2, model)
    desk.start()
    desk.restart()
    desk.rejoin("a", running=[key for _, key in desk.attempts()])
    desk.finish_all(job)
    assert (desk.counts(job), desk.counts(model)) == ({"succeeded": 2}, {"running": 1})


def test_a_context_that_can_never_fit_says_so_and_keeps_nobody_waiting(desk):
    desk.add_worker("a", mem="1G")
    job = call(desk, 1, open_context(desk, mem="2G"))
    assert (desk.codes(job), desk.why(job).can_fit) == ({"too-big"}, False)
    assert "no worker can ever fit it" in explainer.misfit(desk.cluster, desk.cluster.jobs[job])
    assert desk.slots(desk.submit()) == {"a": 1}


def test_why_names_the_busy_holder(desk):
    desk.add_worker("a")
    model = open_context(desk, max_replicas=1)
    job = warm(desk, model)
    desk.submit()
    desk.add_worker("b")
    call_again(desk, job)
    assert desk.codes(job) == {"busy", "context"}


def test_a_call_that_was_announced_and_then_given_back_is_forgotten_as_running(desk):
    desk.add_worker("a")
    job = call(desk)
    desk.start()
    _give_back(desk, job)
    assert desk.counts(job) == {"waiting": 1}


def test_a_job_of_calls_cannot_grow_past_the_limit_on_tasks(desk):
    job = call(desk)
    with pytest.raises(TooLarge, match="10,000,000"):
        call_again(desk, job, MAX_TASKS)
    assert desk.cluster.jobs[job].tasks.size == 1
