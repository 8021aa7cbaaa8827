"""More workers, and more reports from them, than the server can take in at once."""

import asyncio
import resource
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.crowd import crowd
from benchmarks.measuring import Plan
from taskyard.model.reporting.use import RunningQuery
from taskyard.server.commit.inbox import Action, Inbox
from taskyard.server.http import tls_listener
from tests.rig import until

FIN_ACKNOWLEDGED = b"\5"  # the state FIN_WAIT2


def test_a_request_passes_the_reports_that_do_not_fit_into_a_turn():
    inbox = Inbox()
    for number in range(100):
        inbox.add_from_worker(number, lambda: 1000)
    inbox.add(request := Action(print))
    turns = []
    while inbox:
        turns.append(inbox.take())
    assert turns[0][-1] is request and len(turns[0]) < 10
    assert [handler for turn in turns for handler in turn if handler is not request] == list(range(100))


def test_a_turn_in_which_a_worker_joins_takes_fewer_reports():
    inbox = Inbox()
    for number in range(1000):
        inbox.add_from_worker(number, lambda: 10)
    usual = len(inbox.take())
    inbox.add(Action(print, hang_up=print))
    assert 1 < len(inbox.take()) < usual / 5


def test_a_peer_that_gave_up_before_it_was_accepted_gets_no_handshake():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setblocking(False)
        with socket.create_connection(listening.getsockname()) as gone:
            gone.shutdown(socket.SHUT_WR)
            until(lambda: gone.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == FIN_ACKNOWLEDGED)
            with socket.create_connection(listening.getsockname()) as waiting:
                (link,) = until(lambda: asyncio.run(tls_listener._accept_some(listening)))
                with link:
                    assert link.getpeername() == waiting.getsockname()


@pytest.mark.slow
def test_a_server_takes_more_workers_than_its_soft_limit_on_open_files_and_lists_their_first_tasks(rig):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    start = rig.spawn("server", "start", "--no-worker", "--listen", "127.0.0.1:0", prefix=["prlimit", f"-n64:{hard}"])
    assert start.wait(60) == 0
    env = rig.env | {"TASKYARD_JOIN": rig.client.create_token("crowd", role="worker").join}
    command = [sys.executable, "-m", "benchmarks.standins", "100"]
    with subprocess.Popen(command, env=env, cwd=Path(__file__).parents[3]) as standins:
        try:
            until(lambda: len(rig.client.workers()) == 100, "all the workers")
            first, second = (rig.client.submit(["sleep", "1d"], array=range(size)).id for size in (150, 250))
            until(lambda: len(rig.client.running().tasks) == 400, "all the tasks")
            page = rig.client.running(RunningQuery(limit=160))
            expected = [(first, index) for index in range(150)] + [(second, index) for index in range(10)]
            assert ([(task.job, task.index) for task in page.tasks], page.more) == (expected, 240)
            assert [task.index for task in rig.client.running(RunningQuery(job=second, limit=3)).tasks] == [0, 1, 2]
        finally:
            standins.kill()


@pytest.mark.slow
def test_the_benchmark_runs_tasks_on_stand_ins_which_all_come_back_after_a_restart(tmp_path):
    """At a size at which its figures mean nothing. It checks for itself that no task or worker was lost."""
    assert [result.value > 0 for result in crowd(Plan(0.01, 1, tmp_path))] == [True] * 10
