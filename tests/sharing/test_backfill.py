"""A wide task reserves room, and others start only if they cannot delay it."""

import pytest

from tests.sharing.team import attempts, running, waits_for


@pytest.fixture
def blocked(team):
    """On 4 CPUs, a task of 2 with an hour's limit, and one of 4 that waits for it."""
    team.add("a", 4)
    first = team.submit("--cpus 2 --time 1h")
    running(first, 1)
    return first, team.submit("--cpus 4")


def test_the_expected_start_is_the_end_of_the_time_limit_also_after_a_crash(team, blocked):
    first, wide = blocked
    for _ in range(2):
        waits_for(wide, "busy")
        limit_at = attempts(first)[0][0].started_at + 3600
        assert team.rig.json("why", wide)["expected_start"] == pytest.approx(limit_at, abs=60)
        assert f"when job {first} reaches its time limit" in team.do(f"why {wide}").stdout
        team.crash_server()
        team.start_server()


def test_only_what_cannot_delay_the_wide_task_starts_before_it(team, blocked):
    first, wide = blocked
    long = team.submit("--time 2h")
    waits_for(long, "reserved")
    assert f"job {wide}" in team.do(f"why {long}").stdout
    short, preemptible = team.submit("--time 10m"), team.submit("--preemptible")
    running(short, 1)
    running(preemptible, 1)
    team.finish(first, short)
    running(wide, 1)
    assert (long.state, preemptible.state) == ("waiting", "waiting")
    team.finish(wide, long, preemptible)


def test_a_short_task_waits_while_backfill_is_off(team, blocked):
    team.do("config set backfill false")
    short = team.submit("--time 10m")
    waits_for(short, "reserved")
    team.do("config set backfill true")
    team.finish(short)


def test_a_wide_task_runs_amid_an_endless_stream_of_narrow_ones(team):
    team.add("a", 4)
    stream = team.submit("--array 1-1000000", "sleep 0.2")
    running(stream, 4)
    team.do("config set queues.other.weight 1")
    team.finish(team.submit("--queue other --cpus 4"))
    assert stream.state in ("running", "waiting")
