from types import SimpleNamespace

import pytest

from taskyard.core.lifecycle import membership, task_control
from taskyard.core.scheduler import events
from taskyard.core.state.backlog_limit import BacklogLimit
from taskyard.model.addressing.spans import positions
from taskyard.model.configuration.settings import in_force
from taskyard.model.messages.wire import Ack, Recall
from taskyard.model.states import Cause


def by_length(desk, low=5, high=15, **more):
    desk.configure({"backlog.metric": "length", "backlog.min": low, "backlog.max": high}, **more)


def short_job(desk, tasks=1000, seconds=0.001, **options):
    job = desk.submit(tasks, **options)
    desk.finish(job, seconds=seconds)
    return job


def backlogs(desk):
    return {name: worker.backlog for name, worker in desk.cluster.ledger.workers.items()}


def ranking(desk):
    group = desk.cluster.jobs[desk.submit(hold=True)].group(0)
    return [worker.name for worker in desk.cluster.candidates(group.request).admitted().first(99, lambda worker: True)]


def test_workers_are_ranked_by_their_wait(desk):
    desk.configure({"backlog.min": "100ms"}, placement="shortest-backlog")
    jobs = {}
    for name, milliseconds in (("h1", 15), ("h2", 5), ("h3", 10)):
        desk.add_worker(name, cpus=2)
        jobs[name] = short_job(desk, milliseconds + 2, on=[name], max_running=1)
    assert (backlogs(desk), ranking(desk)) == ({"h1": 15, "h2": 5, "h3": 10}, ["h2", "h3", "h1"])
    for _ in range(8):
        desk.finish(jobs["h3"], seconds=0.001)
    assert ranking(desk) == ["h3", "h2", "h1"]
    desk.do(membership.set_draining, "h2", True)
    assert ranking(desk) == ["h3", "h1"]


def test_ties_go_to_the_latest_report(desk):
    desk.configure(placement="shortest-backlog")
    for name in "abc":
        desk.add_worker(name)
    for name in "acb":
        desk.report(name)
    assert ranking(desk) == ["b", "c", "a"]


def test_shortest_backlog_picks_among_the_first_top_k(desk):
    desk.configure({"backlog.top_k": 2}, placement="shortest-backlog")
    for name in "abcd":
        desk.add_worker(name, cpus=99)
        desk.report(name)
    assert set(desk.slots(desk.submit(40))) == {"c", "d"}


def test_the_best_are_passed_over_when_admission_refuses_them(desk):
    desk.configure(placement="shortest-backlog")
    names = [f"w{number}" for number in range(11)]
    for name in names:
        desk.add_worker(name)
        desk.report(name)
    assert desk.slots(desk.submit(avoid=names[1:])) == {"w0": 1}


@pytest.mark.parametrize(
    ("sigma", "low", "high", "lengths", "limit"),
    [
        (0, 6, 100, [], 6),
        (0, 6, 100, [15, 5, 10], 10),
        (0, 6, 100, [110, 120, 130, 140, 150, 160], 100),
        (0, 6, 100, [1, 2, 3, 4, 5, 6], 6),
        (1, 5, 15, [15, 5, 10], 14),
        (1, 5, 15, [0, 0, 0, 12], 8),
    ],
)
def test_the_limit_follows_the_reports(sigma, low, high, lengths, limit):
    chosen = {"backlog.metric": "length", "backlog.sigma": sigma, "backlog.min": low, "backlog.max": high}
    adaptive = BacklogLimit()
    for length in lengths:
        worker = SimpleNamespace(reported_backlog=None)
        adaptive.note(worker, 999)
        adaptive.note(worker, length)
    assert adaptive.value(in_force(chosen).backlog) == limit


def test_a_worker_over_the_limit_gives_back_its_newest(desk):
    by_length(desk, 6, 6)
    desk.add_worker("a")
    job = desk.submit(20)
    desk.start()
    assert desk.backlog() == 6
    by_length(desk, 2, 2)
    desk.answer_recalls()
    assert [key[1] for _, key in desk.attempts(job)] == [0, 1, 2]
    assert desk.store.status(job, 3) == desk.store.status(job, 19)  # those given back have lost nothing


def test_a_backlog_shrinks_when_other_workers_bring_the_limit_down(desk):
    by_length(desk, 6, 6)
    desk.add_worker("a")
    desk.submit(20, on=["a"])
    desk.start()
    by_length(desk, 2, 6, **{"backlog.sigma": 0})
    for name in "bc":
        desk.add_worker(name)
        desk.report(name)
    desk.pass_time(0.25)
    desk.answer_recalls()
    assert desk.backlog() == 2


@pytest.mark.parametrize(("seconds", "backlog"), [(None, 0), (5.0, 0), (0.002, 10)])
def test_under_wait_only_tasks_known_to_be_short_enter_a_backlog(desk, seconds, backlog):
    desk.add_worker("a", cpus=2)
    job = desk.submit(99)
    if seconds:
        desk.finish(job, seconds=seconds)
    assert desk.backlog() == backlog


def test_a_backlog_covers_twice_the_round_trip(desk):
    desk.add_worker("a")
    job = short_job(desk)
    _, key = desk.attempts(job)[0]
    desk.report("a", returned=[(key[0], [(key[1], key[1] + 1)])], round_trip_seconds=0.03)
    assert desk.backlog() == 60


def test_the_last_tasks_go_to_the_nearest_and_then_the_shortest_backlogs(desk):
    by_length(desk)
    for name, rack in (("a", "2"), ("b", "2"), ("near", "1")):
        desk.add_worker(name, rack=rack)
    desk.submit(3 + 5 + 4, prefer_rack=["1"])
    assert backlogs(desk) == {"near": 5, "a": 2, "b": 2}


def test_only_workers_that_hold_a_slot_of_the_job_get_a_backlog_of_it(desk):
    by_length(desk)
    desk.add_worker("a")
    desk.add_worker("b")
    desk.submit(on=["a"])
    assert {worker for worker, _ in desk.attempts(desk.submit(20))} == {"b"}


def test_at_max_fails_every_backlog_is_recalled_before_the_failure_is_acknowledged(desk):
    desk.add_worker("a")
    desk.add_worker("b")
    job = short_job(desk, max_fails=1)
    desk.finish(job, worker="b", seconds=0.001)
    assert all(backlogs(desk).values())
    desk.sent.clear()
    with desk.together():
        desk.handle(events.AcknowledgeReports("a", 1, False))
        desk.finish(job, worker="a", exit_code=1, seconds=0.001)
    assert [type(message) for name, message in desk.sent if name == "a"][:2] == [Recall, Ack]
    desk.answer_recalls()
    assert desk.counts(job) == {"succeeded": 2, "failed": 1, "skipped": 997}


def test_a_preemption_takes_a_slot_that_has_a_backlog_and_stops_only_one_task(desk):
    desk.add_worker("a", cpus=2)
    job = short_job(desk, preemptible=True)
    desk.start()
    assert desk.backlog()
    desk.sent.clear()
    other = desk.submit()
    recalls = [message for _, message in desk.sent if isinstance(message, Recall)]
    (victim,) = [position for each in recalls if each.stop for position in positions(each.spans)]
    desk.answer_recalls()
    assert desk.backlog() == 0
    desk.finish(job, victim, cause=Cause.EVICTED)
    assert desk.slots(job) == desk.slots(other) == {"a": 1}


@pytest.mark.parametrize("newcomer", [{"priority": "high"}, {"user": "bob"}, {"queue": "b"}])
def test_a_backlog_is_recalled_for_higher_ranked_work(desk, newcomer):
    by_length(desk, **{"queues.b.weight": 1})
    desk.add_worker("a")
    job = desk.submit(20)
    desk.start()
    desk.pass_time(10)
    other = desk.submit(**newcomer)
    desk.answer_recalls()
    desk.finish(job)
    assert desk.running() == {other}


def test_a_backlog_stays_when_the_newcomer_could_not_use_its_capacity(desk):
    desk.add_worker("a")
    short_job(desk)
    desk.submit(priority="high", gpus=1)
    desk.submit(priority="low")
    assert desk.take_sent(Recall) == []


def test_a_backlog_is_recalled_for_an_idle_worker(desk):
    by_length(desk)
    desk.add_worker("a")
    job = desk.submit(6)
    desk.start()
    desk.add_worker("idle")
    desk.answer_recalls()
    assert desk.slots(job) == {"a": 1, "idle": 1}


def test_recalls_go_on_until_the_idle_capacity_is_used(desk):
    by_length(desk)
    desk.add_worker("a")
    job = desk.submit(6)
    desk.start()
    desk.add_worker("idle", cpus=8)
    for _ in range(3):
        desk.answer_recalls()
    assert desk.slots(job) == {"a": 1, "idle": 5}


@pytest.mark.parametrize("limit", ["max_running", "max_cpus"])
def test_a_backlog_is_recalled_for_capacity_that_a_raised_limit_opens(desk, limit):
    by_length(desk, **{"queues.default.max_cpus": 1 if limit == "max_cpus" else None})
    desk.add_worker("a", cpus=2)
    job = desk.submit(3, max_running=1 if limit == "max_running" else None)
    desk.start()
    if limit == "max_cpus":
        desk.configure({"queues.default.max_cpus": 2})
    else:
        desk.do(task_control.set_max_running, desk.cluster.jobs[job], 2)
    desk.answer_recalls()
    assert desk.slots(job) == {"a": 2}


def test_a_backlog_is_recalled_for_higher_ranked_work_that_needs_its_part_of_a_cap(desk):
    desk.configure({"queues.default.max_cpus": 1})
    desk.add_worker("a")
    desk.add_worker("b")
    job = short_job(desk, on=["a"])
    desk.start()
    other = desk.submit(priority="high", on=["b"])
    desk.answer_recalls()
    desk.finish(job, seconds=0.001)
    assert desk.running() == {other}


def test_a_backlog_stays_for_a_task_that_alone_breaks_a_cap(desk):
    desk.configure({"queues.default.max_cpus": 1})
    desk.add_worker("a", cpus=2)
    short_job(desk)
    desk.submit(priority="high", cpus=2)
    assert desk.take_sent(Recall) == []


def test_a_task_in_a_backlog_is_not_told_that_it_is_about_to_start(desk):
    by_length(desk)
    desk.add_worker("a")
    job = desk.submit(3)
    desk.start()
    assert [reason.message for reason in desk.why(job).reasons] == ["in the backlog of a, behind others of its job"]


def test_a_draining_worker_gives_back_its_backlog_and_gets_no_other(desk):
    by_length(desk)
    desk.add_worker("a")
    job = desk.submit(20)
    desk.start()
    desk.do(membership.set_draining, "a", True)
    desk.answer_recalls()
    assert (desk.slots(job), desk.backlog()) == ({"a": 1}, 0)


def test_tasks_do_not_sit_behind_one_that_only_seemed_short(desk):
    desk.add_worker("a")
    short_job(desk)
    desk.start()
    desk.pass_time(0.25)
    desk.answer_recalls()
    assert desk.backlog() == 0


def test_an_attempt_moves_only_once_its_holder_has_given_it_up(desk):
    desk.add_worker("a")
    job = short_job(desk, 8)
    desk.start()
    desk.steer(task_control.hold, job)
    desk.add_worker("b")
    assert (desk.counts(job)["waiting"], desk.slots(job)) == (6, {"a": 1})
    desk.answer_recalls()
    assert desk.counts(job) == {"succeeded": 1, "running": 1, "held": 6}
