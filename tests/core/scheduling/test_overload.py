"""What the core does for a server that has fallen behind its workers."""

import pytest

from taskyard.core.scheduling import backlog, bulk


def test_a_worker_whose_report_waits_for_the_server_is_not_silent(desk):
    desk.add_worker("heard")
    desk.add_worker("silent")
    desk.configure(unreachable_after="15s")
    desk.cluster.ledger.workers["heard"].has_unread = True
    desk.pass_time(16)
    assert [desk.cluster.ledger.workers[name].connected for name in ("heard", "silent")] == [True, False]


def test_backlogs_are_bounded_over_all_workers_together(desk, monkeypatch):
    monkeypatch.setattr(backlog, "_MOST_ATTEMPTS_IN_ALL", 40)
    for name in "abcd":
        desk.add_worker(name)
    job = desk.submit(10_000)
    desk.finish(job, seconds=1e-5)
    assert desk.backlog() == 40


@pytest.mark.parametrize(
    ("tasks", "options", "in_bulk"), [(900, {}, True), (799, {}, False), (900, {"max_running": 850}, False)]
)
def test_only_an_array_that_could_fill_a_large_cluster_takes_whole_workers(desk, tasks, options, in_bulk):
    for number in range(bulk.LEAST_WORKERS):
        desk.add_worker(f"w{number}", cpus=4)
    desk.submit(tasks, **options)
    assignments = desk.cluster.ledger.assignments.values()
    assert sum(each.positions.count for each in assignments) == min(tasks, 800)
    assert {len(list(each.positions)) == 1 for each in assignments} == {in_bulk}
