"""One message is lost, or one side dies, at the worst moment."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import taskyard
from taskyard.model.messages import wire
from taskyard.system.home import connect
from tests.rig import is_alive, kill, until
from tests.server.scripts import GATED, await_file


def is_result(message):
    return isinstance(message, wire.Report) and message.ended


def is_ack_of_result(proxy):
    def matches(message):
        results = [report.number for report in proxy.seen if is_result(report)]
        return isinstance(message, wire.Ack) and any(message.number >= number for number in results)

    return matches


@pytest.mark.parametrize("victim", ["server", "agent", "link"])
@pytest.mark.parametrize("moment", ["before the commit", "before the ack", "after the ack"])
def test_a_task_runs_once_whatever_dies_around_its_result(far, proxy, victim, moment):
    is_ack = is_ack_of_result(proxy)
    if moment != "after the ack":
        proxy.stall_at(is_result if moment == "before the commit" else is_ack)
    job = far.submit(shell="echo x >> f; echo out")
    if moment == "after the ack":
        until(lambda: any(map(is_ack, proxy.seen)), "the ack")
    else:
        proxy.caught()
    assert (job.state == "succeeded") == (moment != "before the commit")

    if victim == "server":
        kill(far.server_pid)
        far.start(worker=False)
    elif victim == "agent":
        kill(far.agent_pid(far.worker().pid))
    proxy.mend()

    assert far.submit(["true"]).wait(60) == "succeeded"  # on the only CPU, so after any second run of the first
    assert job.wait(60) == "succeeded"
    assert far.lines("f") == ["x"]
    assert job.logs() == b"out\n"
    assert len(job.show().tasks[0].attempts) == 1


def test_an_assignment_that_never_arrived_costs_its_task_nothing(far, proxy):
    proxy.stall_at(lambda message: isinstance(message, wire.Assign))
    job = far.submit(shell="echo $TASKYARD_ATTEMPT >> f", rerun="never")
    proxy.caught()
    proxy.mend()
    assert job.wait(60) == "succeeded"
    assert far.lines("f") == ["1"]


def test_a_start_that_was_never_reported_is_found_running(far, proxy):
    proxy.stall_at(lambda message: isinstance(message, wire.Report) and message.started)
    job = far.submit(shell=GATED)
    proxy.caught()
    proxy.mend()
    far.wait_for(job, "running")
    (far.dir / "go").touch()
    assert job.wait(60) == "succeeded"
    assert len(far.lines("started")) == 1


def test_a_cancel_that_never_arrived_takes_effect_when_the_worker_returns(far, proxy):
    job = far.submit(shell=GATED)
    far.wait_for(job, "running")
    (pid,) = map(int, until(lambda: far.lines("started")))
    proxy.stall_at(lambda message: isinstance(message, wire.Recall))
    assert not job.cancel().finished
    proxy.caught()
    assert is_alive(pid)
    proxy.mend()
    assert job.wait(60) == "cancelled"
    assert not is_alive(pid)


@pytest.mark.parametrize(("verb", "state"), [("hold", "held"), ("cancel", "cancelled")])
def test_a_recall_that_never_arrived_is_settled_when_the_worker_returns(far, proxy, verb, state):
    proxy.stall_at(lambda message: isinstance(message, wire.Assign))
    job = far.submit(shell="echo x >> f")
    proxy.caught()
    proxy.cut()
    (notice,) = getattr(job, verb)().notices
    assert "may have started" in notice
    proxy.mend()
    far.wait_for(job, state)
    assert far.submit(["true"]).wait(60) == "succeeded"
    assert far.lines("f") == []


def test_a_link_cut_during_the_recall_of_a_backlog_runs_nothing_twice(far, proxy):
    far.client.config({"backlog.min": "1s", "backlog.max": "1s"})  # on a busy machine no task fits the default
    proxy.stall_at(lambda message: isinstance(message, wire.Recall))
    # The first task shows the job to be short, so that the worker gets a backlog, which then stalls behind a gate.
    script = f"echo {{}} >> f; [ {{}} -lt 100 ] || {await_file('go')}"
    job = far.submit(shell=script, array="1-300", rerun="never")
    proxy.caught()
    proxy.mend()
    (far.dir / "go").touch()
    assert job.wait(120) == "succeeded"
    assert sorted(map(int, far.lines("f"))) == list(range(1, 301))


def test_a_submission_whose_reply_is_lost_makes_one_job(rig, proxy, monkeypatch):
    monkeypatch.chdir(rig.dir)  # in a git work tree, the first request would be about the job's code
    rig.start(worker=False)
    proxy.stall_at(lambda head: head.startswith(b"HTTP/1.1 200"))
    with ThreadPoolExecutor() as pool:
        submitted = pool.submit(taskyard.Client(proxy.address).submit, ["true"])
        proxy.caught()
        kill(rig.server_pid)
        rig.start(worker=False)
        proxy.mend()
        assert submitted.result().id == 1
    assert sum(head.startswith(b"POST") for head in filter(None, proxy.seen)) == 2
    assert [job.id for job in rig.client.jobs(all=True)] == [1]


@pytest.mark.parametrize("home", ["home", "another-home"])
def test_a_second_live_worker_with_the_same_name_is_refused(yard, tmp_path, home):
    job = yard.submit(shell=GATED)
    yard.wait_for(job, "running")
    first = yard.worker().pid
    env = {"TASKYARD_HOME": str(tmp_path / home), "TASKYARD_SERVER": f"unix:{yard.home.socket}"}
    refused = yard.cli("worker", "--name", "w", "--gpus", "none", env=env, status=None)
    assert refused.returncode != 0
    assert "--name" in refused.stderr
    (yard.dir / "go").touch()
    assert job.wait(60) == "succeeded"
    assert yard.worker().pid == first


@pytest.mark.slow
def test_every_task_runs_once_amid_random_cuts_kills_and_holds(far, proxy):
    far.add_worker("near", "--cpus", 1, "--gpus", "none")
    job = far.submit(shell="echo {} >> f; echo {}", array="1-1500", rerun="never")
    chance = random.Random(11)
    for lines in sorted(chance.sample(range(1400), 25)):
        until(lambda lines=lines: len(far.lines("f")) >= lines, f"{lines} tasks")
        fault = chance.choice(["cut", "cut", "hold", "cut and hold", "kill"])
        if "cut" in fault:
            proxy.cut()
        if "hold" in fault:
            job.hold()
            job.release()
        if fault == "kill":
            kill(far.server_pid)
            far.start(worker=False)
        proxy.mend()
    assert job.wait(120) == "succeeded"
    assert sorted(map(int, far.lines("f"))) == list(map(int, job.logs().split())) == list(range(1, 1501))
    assert [(worker.cpus_used, worker.backlog) for worker in far.client.workers()] == [(0, 0), (0, 0)]


def test_the_server_ends_cleanly_although_a_client_is_stuck_in_mid_request(rig):
    rig.start(worker=False)
    server = rig.server_pid
    with connect(rig.home.socket) as stuck:
        stuck.sendall(b"POST /api/v1/jobs HTTP/1.1\r\nHost: t\r\nContent-Length: 99\r\n\r\n{")
        assert rig.client.jobs() == []
        os.kill(server, signal.SIGTERM)
        until(lambda: not is_alive(server), "the server to end")
    assert rig.logs().endswith("stopped\n")
