"""One job over several workers: --total-cpus and --nodes."""

import json
import shlex
import sys

import pytest

from tests.rig import is_alive, kill, until
from tests.sharing.team import GATED, attempts, running, waits_for

NOTE_PID = 'echo $$ >> "pids-$TASKYARD_RANK"'
# Rank 0 listens where the variables say, and answers the other with its own environment.
MEET = """
import json, os, socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
mine = json.dumps({k: v for k, v in os.environ.items() if k.startswith(("TASKYARD_", "MASTER_", "PET_"))})
if os.environ["TASKYARD_RANK"] == "0":
    socket.create_server(address).accept()[0].sendall(mine.encode())
else:
    while (link := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    print(link.makefile().read(), mine, sep="\\n")
"""


@pytest.fixture
def pair(team):
    return {name: team.add(name, 1) for name in "ab"}


def pids(team, attempt=1):
    until(lambda: all(len(team.rig.lines(f"pids-{rank}")) >= attempt for rank in (0, 1)), f"try {attempt} of each rank")
    return [int(team.rig.lines(f"pids-{rank}")[attempt - 1]) for rank in (0, 1)]


def causes(job):
    return [[each.cause for each in tries] for tries in attempts(job)]


@pytest.mark.parametrize(
    ("free", "total", "parts", "dealt"), [((100, 100), 10, 3, ["3", "3", "4"]), ((100, 2), 20, 2, ["18", "2"])]
)
def test_each_part_is_told_its_cpus(team, free, total, parts, dealt):
    for name, cpus in zip("ab", free, strict=True):
        team.add(name, cpus)
    done = team.do(f"run --total-cpus {total} --parts {parts} --keep-order --shell 'echo $TASKYARD_CPUS'")
    assert done.stdout.split() == dealt
    assert f"1.{parts - 1} asks for {dealt[-1]} CPUs" in team.do("show 1").stdout


def test_the_last_part_starts_when_there_is_room_even_after_a_crash(team):
    team.add("a", 30)
    team.add("b", 30)
    job = team.submit("--total-cpus 60 --parts 3")
    assert running(job, 2) == {"a": 1, "b": 1}
    team.crash_server()
    team.start_server()
    waits_for(job, "busy")
    team.finish(job)
    assert [[each.cpus for each in tries] for tries in attempts(job)] == [[20]] * 3


def test_the_ranks_find_each_other_by_their_variables(team):
    team.add("a", 1, "--host 127.0.0.1")
    team.add("b", 1, "--host localhost")
    done = team.do(f"run --nodes 2 -- {shlex.join([sys.executable, '-c', MEET])}")
    ranks = list(map(json.loads, done.stdout.splitlines()))
    hosts = [team.rig.worker(seen["TASKYARD_WORKER"]).host for seen in ranks]
    assert sorted(hosts) == ["127.0.0.1", "localhost"]
    for rank, seen in enumerate(ranks):
        assert seen["TASKYARD_RANK"] == seen["PET_NODE_RANK"] == str(rank)
        assert seen["TASKYARD_NODES"] == seen["PET_NNODES"] == "2"
        assert seen["MASTER_ADDR"] == seen["PET_MASTER_ADDR"] == hosts[0]
        assert seen["MASTER_PORT"] == seen["PET_MASTER_PORT"]
        assert (seen["TASKYARD_HOSTS"], seen["PET_NPROC_PER_NODE"]) == (",".join(hosts), "1")


def test_neither_a_later_task_nor_a_job_that_a_rank_submits_has_its_variables(team, pair):
    inner = team.do("run --nodes 1 -- taskyard submit -- env").stdout.strip()
    seen = team.do(f"logs -f {inner}").stdout + team.do("run --array 1-2 -- env").stdout
    assert "TASKYARD_JOB_ID" in seen
    assert [line for line in seen.splitlines() if line.startswith(("PET_", "MASTER_", "TASKYARD_RANK"))] == []


def test_no_rank_starts_until_all_can(team):
    team.add("a", 4)
    job = team.submit("--nodes 2")
    waits_for(job, "too-few-workers")
    assert attempts(job) == [[], []]
    team.add("b", 1)
    assert running(job, 2) == {"a": 1, "b": 1}


@pytest.mark.parametrize("automatic", [True, False], ids=["by --retries", "by retry"])
def test_a_rank_that_fails_stops_the_other_and_both_start_again(team, pair, automatic):
    job = team.submit(f"--nodes 2 --retries {int(automatic)}", f"{NOTE_PID}; {GATED}")
    first, second = pids(team)
    kill(second)
    if not automatic:
        assert "1.1 failed" in team.do(f"wait {job}", status=1).stderr
        assert "1.0: it was stopped with task 1.1" in team.do(f"show {job}").stdout
        team.do(f"retry {job}.1")
    pids(team, attempt=2)
    assert not is_alive(first)
    team.finish(job)
    assert causes(job) == [["peer-ended", "exited"], ["exited", "exited"]]


def test_all_start_again_when_one_of_the_workers_stops(team, pair):
    job = team.submit("--nodes 2", f"{NOTE_PID}; {GATED}")
    first_try = pids(team)
    pair["b"].terminate()
    waits_for(job, "too-few-workers")
    team.add("c", 1)
    pids(team, attempt=2)
    assert not any(map(is_alive, first_try))
    team.finish(job)
    assert sorted(causes(job)) == [["died", "exited"], ["peer-ended", "exited"]]


def test_the_ranks_run_on_through_a_crash_of_the_server(team, pair):
    job = team.submit("--nodes 2", f"{NOTE_PID}; {GATED}")
    pids(team)
    team.crash_server()
    team.start_server()
    team.finish(job)
    assert causes(job) == [["exited"], ["exited"]]


def test_a_rank_that_fails_while_the_server_is_down_stops_the_other_afterwards(team, pair):
    job = team.submit("--nodes 2 --retries 1", f"{NOTE_PID}; {GATED}")
    first, second = pids(team)
    team.crash_server()
    kill(first)
    team.start_server()
    pids(team, attempt=2)
    assert not is_alive(second)
    team.finish(job)
    assert causes(job) == [["exited", "exited"], ["peer-ended", "exited"]]
