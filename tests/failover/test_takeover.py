"""A standby takes over from a leader that is killed or frozen."""

import os
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import unix_connect

import taskyard
from taskyard.model import calls
from taskyard.model.messages.endpoint import Endpoint, parse_endpoint
from taskyard.model.protocol import SESSION_PATH, WORKER_PATH
from taskyard.system.home import connect
from tests.failover.pair import status
from tests.rig import kill, until
from tests.server.standin import HELLO

pytestmark = pytest.mark.slow
TASKS = 2000


def knows_the_standby(rig):
    return any(Path(rig.home.path).glob("addresses/*")) or Path(rig.home.file("servers")).exists()


def link_to(rig, path):
    """To this one server, which it never leaves."""
    headers = Endpoint().headers()
    return unix_connect(sock=connect(rig.home.socket), uri=f"ws://t{path}", additional_headers=headers)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_standby_serves_within_ten_seconds_and_every_task_runs_once(pair, postgresql, fault):
    """The workers join, and the clients begin to wait, before there is a standby."""
    first, second = pair.first, pair.second
    pair.start_first("--worker")
    alice, box = pair.site.user("alice", "admin"), pair.add_box()
    early, late = (f"until [ -e {name} ]; do sleep 0.1; done" for name in ("early", "late"))
    script = f"{early}; echo {{}} >> ran; echo {{}}; [ {{}} -lt {TASKS * 3 // 4} ] || {late}"
    job = first.submit(["sh", "-c", script], array=f"1-{TASKS}")
    threads = ThreadPoolExecutor(2)
    waits = [threads.submit(rig.client.wait, job.id, 150) for rig in (first, alice)]
    threads.shutdown(wait=False)
    pair.start_second()
    until(lambda: all(map(knows_the_standby, (first, alice, box))), "the news, long before a wait asks again", 20)
    assert [status(first).leader, status(second).leader] == [True, False]

    (first.dir / "early").touch()
    until(lambda: len(first.lines("ran")) > TASKS // 4)
    with link_to(first, WORKER_PATH) as loyal:
        os.kill(old := first.server_pid, fault)
        struck_at = time.monotonic()
        until(lambda: status(second).leader, "the standby to lead")
        assert not alice.client.wait(job.id, 0).finished
        assert time.monotonic() - struck_at < 10

        until(lambda: len(set(re.findall(r"(\S+) attached from", second.logs()))) == 2, "both workers to move")
        if fault == signal.SIGSTOP:
            # It wakes to a worker with room, for the many tasks that it believes to be waiting.
            loyal.send(msgspec.msgpack.encode(HELLO))
            os.kill(old, signal.SIGCONT)
            with pytest.raises(ConnectionClosed):
                loyal.recv(60)
            until(lambda: (now := status(first)).running and not now.leader, "the old leader to stand by")
            assert first.server_pid == old
            assert len(second.client.workers()) == 2
    (first.dir / "late").touch()

    assert [wait.result().counts for wait in waits] == [{"succeeded": TASKS}] * 2
    indexes = [str(index) for index in range(1, TASKS + 1)]
    assert Counter(first.lines("ran")) == Counter(indexes)
    assert postgresql.ask("SELECT count(*), max(number) FROM taskyard.attempts", pair.url) == [(TASKS, 1)]
    assert postgresql.ask("SELECT count(*) FROM taskyard.workers", pair.url) == [(2,)]
    assert first.cli("logs", job.id).stdout.split() == indexes


def test_an_executor_leaves_a_frozen_leader_and_its_large_values_follow(pair):
    pair.start_first()
    alice = pair.site.user("alice", "admin")
    box = pair.add_box()
    gate, large = pair.first.dir / "gate", os.urandom(3 * 2**20)

    def reverse_later(data):
        while not gate.exists():
            time.sleep(0.05)
        return data[::-1]

    with taskyard.Executor(client=alice.client) as executor:
        futures = [executor.submit(reverse_later, large[at:]) for at in range(4)]
        until(lambda: pair.first.client.jobs() and sum(pair.first.client.jobs()[0].counts.values()) == 4)
        pair.start_second()
        until(lambda: knows_the_standby(alice) and knows_the_standby(box))
        os.kill(pair.first.server_pid, signal.SIGSTOP)
        gate.touch()
        futures.append(executor.submit(reverse_later, large[4:]))
        assert [future.result(60) == large[at:][::-1] for at, future in enumerate(futures)] == [True] * 5


def test_a_leader_that_wakes_does_not_disown_a_job_that_began_while_it_was_frozen(pair):
    first, second = pair.start_first().first, pair.second
    pair.start_second()
    until(lambda: "the other servers are at" in first.logs(), "the news, which ends all links")
    with link_to(first, SESSION_PATH) as stale:
        os.kill(old := first.server_pid, signal.SIGSTOP)
        until(lambda: status(second).leader, "the standby to lead")
        executor = taskyard.Executor(client=second.client, detach=True)
        executor.submit(abs, -1)
        stale.send(msgspec.msgpack.encode(calls.Attach(*executor.jobs)))
        os.kill(old, signal.SIGCONT)
        with pytest.raises(ConnectionClosed):
            stale.recv(60)
    second.client.cancel(executor.jobs[0])
    executor.shutdown()


def test_the_lead_can_be_handed_back_and_forth_and_one_join_string_serves_throughout(pair):
    first, second = pair.start_first().first, pair.second
    assert "as a standby" in pair.start_second().stderr
    assert second.cli("server", "status").stdout.endswith("standby)\n")
    until(lambda: knows_the_standby(first))
    join = pair.site.token("alice")
    assert set(parse_endpoint(join).addresses) == {rig.home.options().listen for rig in (first, second)}
    for number, (old, new) in enumerate([(first, second), (second, first)], 1):
        old.cli("server", "restart")
        assert not status(old).leader
        until(lambda new=new: new.json("server", "status")["leader"], "the standby to begin its term")
        assert old.submit(["true"], hold=True).id == number
        assert len(taskyard.Client(join, home=pair.first.dir).jobs()) == number


def test_a_worker_ignores_a_leader_whose_epoch_is_lower(pair, postgresql):
    first = pair.start_first().first
    box = pair.add_box()
    kill(first.server_pid)
    postgresql.ask("UPDATE taskyard.facts SET record = '-1' WHERE name = 'epoch'", pair.url)
    first.cli("server", "start")
    job = first.submit(["touch", "ran"])
    until(lambda: first.logs().count("attached from") > 3, "the worker to come, and go, a few times")
    assert not (first.dir / "ran").exists()
    assert "replaced as leader" in box.logs()
    first.cli("server", "restart")
    assert job.wait(60) == "succeeded"
