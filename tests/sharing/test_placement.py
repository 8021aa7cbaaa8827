"""Which real worker a task goes to."""

import pytest

from tests.sharing.team import attempts, running, waits_for


@pytest.mark.slow
def test_the_policy_changes_while_tasks_run(team):
    team.add("big", 12)
    team.add("small", 6)
    first = team.submit("--on big --array 1-2")
    running(first, 2)
    for policy, tasks, expected in [
        ("least-load", 4, {"big": 1, "small": 3}),
        ("round-robin", 4, {"big": 2, "small": 2}),
        ("most-free", 4, {"big": 4}),
    ]:
        team.do(f"config set placement {policy}")
        job = team.submit(f"--array 1-{tasks}")
        assert running(job, tasks) == expected, policy
        team.finish(job)
    for policy in ("shortest-backlog", "pack"):
        team.do(f"config set placement {policy}")
        job = team.submit("--array 1-17")
        assert running(job, 16) == {"big": 10, "small": 6}, policy
        team.finish(job)
    team.finish(first)
    assert [len(tries) for tries in attempts(first)] == [1, 1]


def test_the_task_limit_and_an_exclusion_hold_until_they_are_lifted(team):
    team.add("a", 4)
    team.add("b", 4)
    team.do("config set max_tasks_per_worker 1")
    team.do("config set exclude_workers b")
    job = team.submit("--array 1-4")
    assert running(job, 1) == {"a": 1}
    waits_for(job, "task-limit")
    team.do("config unset exclude_workers")
    assert running(job, 2) == {"a": 1, "b": 1}
    team.do("config unset max_tasks_per_worker")
    assert running(job, 4) == {"a": 2, "b": 2}


def test_a_worker_short_of_disk_takes_nothing_new(team):
    team.add("a", 1)
    team.do("config set min_free_disk 900T")
    job = team.submit()
    waits_for(job, "disk-pressure")
    team.do("config unset min_free_disk")
    team.finish(job)


def test_tasks_go_to_their_host_then_its_rack_then_anywhere(team):
    for name, rack in [("a", "far"), ("b", "near"), ("c", "near"), ("d", "near")]:
        team.add(name, 2, f"--host host-{name} --rack {rack}")
    by_rack = team.submit("--prefer-rack far --array 1-2")
    assert running(by_rack, 2) == {"a": 2}
    team.finish(by_rack)
    assert running(team.submit("--prefer-host host-d --array 1-4"), 4) == {"d": 2, "b": 1, "c": 1}
    assert running(team.submit("--prefer-host host-d --array 1-3"), 3) == {"b": 1, "c": 1, "a": 1}
    assert "near host-d" in team.do("show last").stdout


def test_higher_priority_starts_first_on_a_new_worker(team):
    low, later_low, normal, high = (
        team.submit(f"--priority {priority} --cpus {cpus}")
        for priority, cpus in [("low", 40), ("low", 40), ("normal", 20), ("high", 30)]
    )
    team.add("a", 100)
    assert [running(job, 1) for job in (high, normal, low)] == [{"a": 1}] * 3
    waits_for(later_low, "busy")
    team.add("b", 100)
    assert running(later_low, 1) == {"b": 1}
