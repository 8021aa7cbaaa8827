"""What the core does for a server that has fallen behind its workers."""

from taskyard.core.scheduling import backlog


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
