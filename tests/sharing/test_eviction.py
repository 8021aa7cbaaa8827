"""Preemptible tasks make way."""

import pytest

from tests.rig import is_alive, until
from tests.sharing.team import GATED, attempts, running, waits_for

# Notes the TERM, and goes on until the test lets it leave.
SAVES_FIRST = (
    "trap 'echo term >> events; until [ -e saved ]; do sleep 0.1; done; echo saved >> events; exit 143' TERM;"
    f" echo $$ >> pids; {GATED}"
)


def start_victim(team, options="", script=SAVES_FIRST):
    victim = team.submit(f"--preemptible {options}", script)
    until(lambda: team.rig.lines("pids"), "the preemptible task to start")
    return victim


@pytest.mark.parametrize("crash", [False, True], ids=["calmly", "across a crash of the server"])
def test_a_victim_gets_its_grace_period_and_then_waits_again(team, crash):
    team.do("config set kill_grace 5m")
    team.add("a", 1)
    victim = start_victim(team)
    firm = team.submit("", f"echo firm >> events; {GATED}")
    until(lambda: team.rig.lines("events") == ["term"], "TERM")
    waits_for(firm, "evicting")
    if crash:
        team.crash_server()
        team.start_server()
        waits_for(firm, "evicting")
    (team.rig.dir / "saved").touch()
    until(lambda: "firm" in team.rig.lines("events"), "the other task to start")
    assert (team.rig.lines("events"), victim.state) == (["term", "saved", "firm"], "waiting")
    shown = team.do(f"show {victim}").stdout
    assert f"it was evicted for job {firm}" in shown
    assert [f"{victim}.0", "evicted", "1", "a"] in [line.split()[:4] for line in shown.splitlines()]
    team.finish(firm, victim)
    assert [each.cause for each in attempts(victim)[0]] == ["evicted", "exited"]


def test_a_victim_that_ends_while_the_server_is_down_waits_again(team):
    team.do("config set kill_grace 5m")
    team.add("a", 1)
    victim = start_victim(team)
    firm = team.submit()
    until(lambda: team.rig.lines("events") == ["term"], "TERM")
    team.crash_server()
    (team.rig.dir / "saved").touch()
    until(lambda: not is_alive(int(team.rig.lines("pids")[0])), "the victim to end")
    team.start_server()
    running(firm, 1)
    assert [each.cause for each in attempts(victim)[0]] == ["evicted"]
    team.finish(firm, victim)


def test_a_victim_that_ignores_term_is_killed(team):
    team.do("config set kill_grace 200ms")
    team.add("a", 1)
    victim = start_victim(team, script=f"trap '' TERM; echo $$ >> pids; {GATED}")
    team.finish(team.submit())
    team.finish(victim)
    assert [each.signal for each in attempts(victim)[0]] == ["SIGKILL", None]


def test_only_as_many_are_evicted_as_the_newcomer_needs(team):
    team.add("a", 8, "--mem 2048M")
    victims = team.submit("--preemptible --mem 512M --array 1-3")
    running(victims, 3)
    firm = team.submit("--mem 1500M")
    running(firm, 1)
    assert victims.show().counts == {"running": 1, "waiting": 2}
    team.finish(firm, victims)
    assert sorted(map(len, attempts(victims))) == [1, 2, 2]


def test_none_is_evicted_when_that_would_not_free_enough(team):
    team.add("a", 2)
    firm, victim = team.submit(), start_victim(team)
    wide = team.submit("--cpus 2")
    waits_for(wide, "busy")
    team.finish(victim)
    team.finish(firm, wide)
    assert team.rig.lines("events") == []
