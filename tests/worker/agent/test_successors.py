"""Quick commands, of which a keeper is given the next ones while it still runs one."""

import asyncio
import resource
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvloop

from taskyard.worker.agent.keepers import KeeperLink
from taskyard.worker.keeper.messages import Declined, Withdraw, frame
from tests.rig import until
from tests.worker.scenes import output_of

TASKS = 400


@pytest.fixture
def worker(server):
    """Of one slot, so that the order is certain."""
    server.client.config({"backlog.metric": "length"})  # sized in time, it is empty on a busy machine
    return server.add_worker("w", "--cpus", 1, "--gpus", "none")


def annex_of(rig):
    path = Path(rig.home.path, "workers/w/journal.annex")
    return path.read_text() if path.exists() else ""


def submit(rig, then=":", tasks=TASKS, **options):
    return rig.submit(shell=f"echo {{}} >> began; {then}", array=f"1-{tasks}", rerun="never", **options)


def began(rig):
    return list(map(int, rig.lines("began")))


def test_tasks_keep_their_order_when_a_slow_one_turns_its_successor_down(server, worker):
    assert submit(server, "case {} in *0) sleep 0.03; esac").wait() == "succeeded"
    assert began(server) == list(range(1, TASKS + 1))
    assert annex_of(server)


def test_the_successor_of_a_task_that_kills_its_keeper_loses_nothing(server, worker):
    job = submit(server, "case {} in *0) kill -KILL $PPID; sleep 999; esac")
    job.wait()
    assert job.show().counts == {"succeeded": TASKS - TASKS // 10, "lost": TASKS // 10}
    assert began(server) == list(range(1, TASKS + 1))


@pytest.mark.parametrize("keeper", ["", "$PPID"], ids=["alone", "with the keeper"])
def test_when_the_agent_dies_only_the_task_that_runs_is_lost(server, worker, keeper):
    agent = server.agent_pid(worker.pid)
    job = submit(server, f"[ {{}} != 300 ] || {{ kill -KILL {agent} {keeper}; sleep 999; }}; echo {{}}")
    job.wait()
    assert job.show().counts == {"succeeded": TASKS - 1, "lost": 1}
    assert sorted(began(server)) == list(range(1, TASKS + 1))
    assert list(map(int, job.logs().split())) == [number for number in range(1, TASKS + 1) if number != 300]


def test_no_task_follows_the_failure_that_reaches_max_fails(server, worker):
    job = submit(server, "case {} in *00) exit 1; esac", max_fails=2)
    job.wait()
    assert job.show().counts == {"succeeded": 198, "failed": 2, "skipped": TASKS - 200}
    assert began(server) == list(range(1, 201))


def test_output_is_whole_on_either_side_of_the_size_that_travels_with_an_end(server, worker):
    job = server.submit(shell="printf %{}s a; printf b >&2; printf c", array="1010-1040")
    assert job.wait() == "succeeded"
    assert job.logs() == b"".join(b"%*sc" % (size, b"a") for size in range(1010, 1041))
    assert job.logs("stderr") == b"b" * 31


def test_the_last_messages_of_a_dead_keeper_are_read_although_a_write_to_it_fails():
    heard = []

    async def lose_keeper():
        ours, theirs = socket.socketpair()
        lost = asyncio.Event()
        keepers = SimpleNamespace(
            hear=lambda _, message: heard.append(message), on_heard_all=lambda: None, unlink=lambda _: lost.set()
        )
        link = KeeperLink(keepers, 1, (None, None))
        await asyncio.get_running_loop().create_unix_connection(lambda: link, sock=ours)
        await asyncio.sleep(0)
        link.transport.pause_reading()
        with theirs:
            theirs.sendall(frame(Declined()))
        link.send(Withdraw())
        await lost.wait()
        link.transport.resume_reading()  # as the timer of `let_messages_gather` would

    uvloop.run(lose_keeper())
    assert heard == [Declined()]


def test_no_task_begins_once_a_hold_has_been_answered(server, worker):
    job = submit(server, "case {} in *0) sleep 0.03; esac", tasks=100_000)
    for _ in range(10):
        before = len(began(server))
        until(lambda before=before: len(began(server)) > before + 10)
        held = job.hold().counts["held"]
        until(lambda: job.show(tasks=0).counts.keys() == {"succeeded", "held"})
        assert len(began(server)) == len(set(began(server))) == 100_000 - held
        job.release()


def test_a_successor_whose_start_cannot_be_written_is_given_back(server, worker):
    keeper = int(output_of(server, shell="echo $PPID"))
    resource.prlimit(keeper, resource.RLIMIT_FSIZE, (20, resource.RLIM_INFINITY))  # space for a part of one line
    job = server.submit(shell="ulimit -S -f unlimited; echo {} >> began", array="1-100", rerun="never")
    assert job.wait() == "succeeded"
    assert sorted(began(server)) == list(range(1, 101))
    assert annex_of(server) == ""
