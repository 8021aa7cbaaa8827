"""Tasks that a real worker holds beyond its slots."""

import pytest

from tests.rig import until
from tests.sharing.team import GATED, attempts, running

NOTE = 'echo "$TASKYARD_INDEX" >> ran'


def backlog_is(team, name, depth):
    until(lambda: team.rig.worker(name).backlog == depth, f"a backlog of {depth} on {name}")


def assert_each_ran_once(team, job, count):
    assert sorted(map(int, team.rig.lines("ran"))) == list(range(1, count + 1))
    assert [[each.number for each in tries] for tries in attempts(job)] == [[1]] * count


@pytest.fixture(params=["length", "wait"])
def backlogged(request, team):
    """A job of 8 tasks. On the only CPU, the first has ended, the second runs, and six are in the backlog."""
    limit = 6 if request.param == "length" else '"1d"'
    team.do("config apply -", input=f'[backlog]\nmetric = "{request.param}"\nmin = {limit}\nmax = {limit}')
    team.add("a", 1)
    job = team.submit("--array 1-8", f"{NOTE}; [ {{}} = 1 ] || {GATED}")
    until(lambda: team.rig.lines("ran") == ["1", "2"], "the second task to start")
    backlog_is(team, "a", 6)
    return job


def test_an_idle_worker_gets_tasks_from_a_backlog(team, backlogged):
    team.add("b", 2)
    assert running(backlogged, 3) == {"a": 1, "b": 2}
    team.finish(backlogged)
    assert_each_ran_once(team, backlogged, 8)


def test_urgent_work_goes_before_a_backlog(team, backlogged):
    urgent = team.submit("--priority high", "cp ran ran-before")
    backlog_is(team, "a", 0)
    team.finish(backlogged, urgent)
    assert team.rig.lines("ran-before") == ["1", "2"]
    assert_each_ran_once(team, backlogged, 8)


def test_a_backlog_over_a_lowered_limit_is_given_back(team, backlogged):
    team.do("config apply -", input='[backlog]\nmetric = "length"\nmin = 2\nmax = 2')
    backlog_is(team, "a", 2)
    assert "1+2" in team.do("workers").stdout
    team.finish(backlogged)
    assert team.rig.lines("ran") == list("12345678")


def test_tasks_of_unknown_length_stay_out_of_a_backlog_by_default(team):
    team.add("a", 1)
    job = team.submit("--array 1-3")
    running(job, 1)
    assert team.rig.worker("a").backlog == 0
