"""--total-cpus and --nodes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskyard.core.kinds import total_cpus
from taskyard.core.lifecycle import membership, task_control
from taskyard.model.errors import BadInput
from taskyard.model.messages.wire import Assign, Recall
from taskyard.model.resources import Load
from taskyard.model.states import Cause, Rerun


def workers(desk, *cpus, **more):
    for number, count in enumerate(cpus):
        desk.add_worker(f"w{number}", cpus=count, **more)


def dealt(desk):
    return [
        assign.cpus // 1000
        for assign in desk.take_sent(Assign)
        for start, stop in assign.spans
        for _ in range(start, stop)
    ]


@pytest.mark.parametrize(
    ("free", "total", "count", "shares"),
    [
        ((100, 100), 30, 2, [15, 15]),
        ((100, 100), 24, 3, [8, 8, 8]),
        ((100, 100), 10, 3, [3, 3, 4]),
        ((100, 100), 7, 2, [4, 3]),
        ((100, 2), 20, 2, [18, 2]),
        ((30, 1), 60, 3, [20]),  # a round of two could never be covered, so waiting for it would be for ever
    ],
)
def test_cpus_are_dealt_in_rounds(desk, free, total, count, shares):
    workers(desk, *free)
    desk.submit(total_cpus=total, parts=count)
    assert dealt(desk) == shares


def test_a_round_that_cannot_be_covered_waits_while_earlier_ones_run(desk):
    workers(desk, 30, 30)
    job = desk.submit(total_cpus=60, parts=3)
    assert (dealt(desk), desk.codes(job)) == ([20, 20], {"busy"})
    desk.restart()
    for name in ("w0", "w1"):
        desk.rejoin(name, running=[key for _, key in desk.attempts(worker=name)])
    desk.finish(job)
    assert dealt(desk) == [20]


def test_a_part_keeps_its_size_when_it_runs_again(desk):
    workers(desk, 100, 2)
    job = desk.submit(total_cpus=20, parts=2)
    desk.take_sent(Assign)
    desk.finish(job, 1, cause=Cause.DIED, exit_code=None)
    assert dealt(desk) == [2]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 60))
def test_dealing_is_one_cpu_to_each_in_turn(free, cpus):
    shares, left = [0] * len(free), cpus
    while left and shares != free:
        for at in range(len(free)):
            if left and shares[at] < free[at]:
                shares[at], left = shares[at] + 1, left - 1
    assert total_cpus.deal(cpus, free) == (None if left else shares)


@pytest.mark.parametrize(
    "options",
    [
        {"cpus": 0},
        {"cpus": -1},
        {"total_cpus": 0, "parts": 1},
        {"total_cpus": -4, "parts": 2},
        {"total_cpus": 4, "parts": 0},
        {"total_cpus": 4, "parts": -1},
        {"total_cpus": 2, "parts": 3},
        {"total_cpus": 4},
        {"total_cpus": 4, "parts": 2, "cpus": 1},
        {"nodes": 0},
        {"nodes": 2, "array": "1-2"},
        {"nodes": 2, "max_running": 1},
    ],
)
def test_senseless_sizes_are_refused(desk, options):
    with pytest.raises(BadInput):
        desk.submit(**options)


def test_nodes_start_all_or_none_on_different_workers(desk):
    workers(desk, 8, 8)
    job = desk.submit(nodes=3)
    assert (desk.running(), desk.codes(job), desk.why(job).can_fit) == (set(), {"too-few-workers"}, False)
    desk.add_worker("w2", cpus=8)
    assert desk.slots(job) == {"w0": 1, "w1": 1, "w2": 1}
    assigns = desk.take_sent(Assign)
    assert [assign.spans for assign in assigns] == [[(0, 1)], [(1, 2)], [(2, 3)]]
    assert {assign.peers.hosts for assign in assigns} == {("w0", "w1", "w2")}


def test_nodes_on_workers_that_share_a_capacity_must_fit_it_together(desk):
    workers(desk, 4, 4, capacity="box")
    assert not desk.why(desk.submit(nodes=2, cpus=3)).can_fit
    assert desk.slots(desk.submit(nodes=2, cpus=2)) == {"w0": 1, "w1": 1}


def stop_peers(desk, job):
    assert {recall.cause for recall in desk.take_sent(Recall)} == {Cause.PEER_ENDED}
    for name, key in desk.attempts(job):
        if desk.cluster.ledger.workers[name].connected:
            desk.finish(job, key[1], cause=Cause.PEER_ENDED, exit_code=143)


def test_when_one_node_fails_the_others_are_stopped_and_a_retry_restarts_all(desk):
    workers(desk, 1, 1, 1)
    job = desk.submit(nodes=3)
    desk.finish(job, 0)
    desk.finish(job, 1, exit_code=1)
    stop_peers(desk, job)
    assert desk.counts(job) == {"succeeded": 1, "failed": 1, "cancelled": 1}
    desk.retry(job, 1)
    assert sum(desk.slots(job).values()) == 3


def test_retries_count_for_the_job_whichever_node_fails(desk):
    workers(desk, 1, 1, 1)
    job = desk.submit(nodes=3, retries=1)
    for rank in (0, 2):
        assert sum(desk.slots(job).values()) == 3
        desk.finish(job, rank, exit_code=1)
        stop_peers(desk, job)
        desk.pass_time(1)
    assert desk.counts(job) == {"failed": 1, "cancelled": 2}


@pytest.mark.parametrize(("rerun", "slots"), [(Rerun.IF_DEAD, {"w1": 1, "w2": 1}), (Rerun.NEVER, {})])
def test_when_one_node_is_lost_the_others_are_stopped(desk, rerun, slots):
    workers(desk, 1, 1, 1)
    job = desk.submit(nodes=2, rerun=rerun)
    desk.disconnect("w0")
    desk.configure(lost_after="1m")
    desk.now += 60
    for name in ("w1", "w2"):
        desk.cluster.ledger.workers[name].heard_at = desk.now
    desk.pass_time(0)
    stop_peers(desk, job)
    assert desk.counts(job) == {"lost": 1, "cancelled": 1}
    desk.do(membership.forget, "w0")
    assert desk.slots(job) == slots


def test_cancelling_one_node_cancels_the_job(desk):
    workers(desk, 1, 1)
    job = desk.submit(nodes=2)
    desk.steer(task_control.cancel, job, 0)
    desk.take_sent(Recall)
    desk.finish(job, 0, cause=Cause.CANCELLED, exit_code=143)
    stop_peers(desk, job)
    assert desk.counts(job) == {"cancelled": 2}


def test_evicting_one_node_sends_them_all_back_to_wait(desk):
    workers(desk, 1, 1)
    job = desk.submit(nodes=2, preemptible=True)
    other = desk.submit(on=["w1"])
    desk.take_sent(Recall)
    desk.finish(job, worker="w1", cause=Cause.EVICTED, exit_code=143)
    stop_peers(desk, job)
    desk.finish(other)
    assert desk.slots(job) == {"w0": 1, "w1": 1}


def test_a_round_goes_once_the_worker_that_made_it_too_large_has_filled(desk):
    workers(desk, 12, 12)
    desk.submit(cpus=11, on=["w1"])
    job = desk.submit(total_cpus=20, parts=2)
    assert (desk.slots(job), desk.codes(job)) == ({}, {"busy"})
    desk.submit(on=["w1"])
    assert desk.slots(job) == {"w0": 1}


@pytest.mark.parametrize("options", [{"nodes": 2}, {"total_cpus": 6, "parts": 3}])
def test_when_all_are_over_the_memory_limit_each_idle_one_takes_one_task_of_a_spread_job(desk, options):
    workers(desk, 8, 8, memory_percent=95)
    assert desk.slots(desk.submit(**options)) == {"w0": 1, "w1": 1}


@pytest.mark.parametrize(
    ("settings", "cpus", "ending"),
    [
        ({}, 2, "w0 has 2 CPUs"),
        ({"sharing": "strict", "queues.b.weight": 1}, 4, "that is 2 CPUs on w0"),
        ({"queues.default.max_cpus": 2}, 4, "the 2 of queues.default.max_cpus"),
    ],
)
def test_parts_that_never_fit_are_told_to_be_more(desk, settings, cpus, ending):
    desk.configure(settings)
    workers(desk, cpus)
    (reason,) = desk.why(desk.submit(total_cpus=6, parts=2)).reasons
    assert reason.message.endswith(ending)
    assert reason.remedy.startswith("Submit it again with more --parts")


def test_nodes_that_one_machines_split_could_never_hold_reserve_nothing(desk):
    desk.configure({"queues.b.weight": 1}, sharing="strict")
    workers(desk, 2, 2, capacity="box")
    desk.submit(nodes=2)
    assert desk.slots(desk.submit(queue="b")) == {"w0": 1}
    assert desk.cluster.reservations.claim is None


def test_nodes_get_a_port_that_their_first_worker_found_free(desk):
    workers(desk, 8, 8)
    for name in desk.loads:
        desk.report(name, load=Load(10, 2**40, free_ports=(20_500, 20_600) if name == "w0" else (20_700,)))
    for _ in range(3):
        desk.submit(nodes=2)
    ports = [assign.peers.port for assign in desk.take_sent(Assign)]
    assert ports[:4] == [20_500, 20_500, 20_600, 20_600] and ports[4] == ports[5] not in ports[:4]
