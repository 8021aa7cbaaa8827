"""The local provider, end to end."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import taskyard
from taskyard.model.errors import BadInput
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.system.home import lock_holder
from taskyard.worker.options import WorkerOptions
from tests.rig import Rig, is_alive, kill, until

HOLD = 'echo "$TASKYARD_WORKER $$" >> starts; until [ -e go ]; do sleep 0.05; done'


def configure(rig, **settings):
    rig.client.config({f"pools.p.{key}": value for key, value in ({"provider": "local"} | settings).items()})


def starts(rig, count):
    until(lambda: len(rig.lines("starts")) >= count, f"{count} starts")
    return [(line.split()[0], int(line.split()[1])) for line in rig.lines("starts")]


def until_nothing_is_left(rig):
    until(lambda: not any(pool.workers for pool in rig.client.pools()), "the pool to be empty")
    assert rig.client.workers() == []
    assert [each.cmdline() for each in rig.processes() if each.pid != rig.server_pid and is_alive(each.pid)] == []
    assert [*Path(rig.home.file("pools")).glob("*/*"), *Path(rig.home.file("workers")).glob("p-*")] == []


@pytest.mark.slow
def test_a_pool_grows_replaces_a_killed_worker_survives_a_restart_and_shrinks_to_nothing(rig):
    rig.start(worker=False, max_memory_percent=100)
    configure(rig, max=2, idle_timeout="300ms", labels="site=lab")
    assert rig.json("pools")[0]["workers"] == []
    job = rig.submit(shell=HOLD, array="1-3", labels={"site": "lab"})
    (victim, victims_task), (survivor, _) = starts(rig, 2)
    assert {each["pool"] for each in rig.json("workers")} == {"p"}
    assert "pool p is at its max of 2 workers" in rig.cli("why", job.id).stdout
    supervisors = [psutil.Process(each.pid) for each in rig.client.workers()]
    secrets = {parse_endpoint(each.environ()["TASKYARD_JOIN"]).token for each in supervisors}
    listed = " ".join(
        word for each in supervisors for process in (each, *each.children()) for word in process.cmdline()
    )
    assert len(secrets) == 2 and not any(secret in listed for secret in secrets)

    # All that could end its task dies at once, and the task lives on.
    supervisor = psutil.Process(rig.worker(victim).pid)
    family = [supervisor, *supervisor.children()]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in family:
            process.send_signal(number)
    replacement, _ = starts(rig, 3)[2]
    assert replacement not in (victim, survivor) and not is_alive(victims_task)

    pids = {each.name: each.pid for each in rig.client.workers()}
    kill(rig.server_pid)
    rig.start(worker=False)
    until(lambda: {each.name: each.pid for each in rig.client.workers() if each.state == "ready"} == pids)
    (rig.dir / "go").touch()
    rig.wait_for(job, "succeeded")
    assert len(rig.lines("starts")) == 4 and {name for name, _ in starts(rig, 4)[2:]} <= pids.keys()
    until_nothing_is_left(rig)


@pytest.mark.slow
def test_a_pool_sends_the_automatic_worker_away_until_it_is_removed(rig):
    rig.start(max_memory_percent=100)
    automatic, earlier = rig.worker(), rig.submit(shell=HOLD)
    starts(rig, 1)
    assert "until it has pools.p.max" in rig.cli("config", "set", "pools.p.provider", "local").stderr
    later = rig.submit(shell=HOLD)
    rig.cli("config", "set", "pools.p.max", 1)
    assert [name for name, _ in starts(rig, 2)] == [automatic.name, "p-1"]
    rig.cli("config", "unset", "pools.p")
    assert "removed, and waiting for the end of p-1" in rig.cli("pools").stdout
    (rig.dir / "go").touch()
    rig.wait_for(earlier, "succeeded")
    rig.wait_for(later, "succeeded")
    until(lambda: not rig.client.pools(), "the pool to go")
    until(lambda: [each.name for each in rig.client.workers() if each.state == "ready"] == [automatic.name])

    configure(rig, max=1)
    until(lambda: not rig.client.workers(), "the automatic worker to leave")
    until(lambda: lock_holder(rig.home.automatic_worker_lock) is None, "its process to end")
    rig.cli("server", "restart")
    assert lock_holder(rig.home.automatic_worker_lock) is None and rig.client.workers() == []


def test_a_refusal_shows_in_pools_and_why_and_a_change_of_settings_cures_it(rig):
    rig.env["CUDA_VISIBLE_DEVICES"] = "5"
    rig.start(worker=False, max_memory_percent=100)
    configure(rig, max=1, gpus=2)
    job = rig.submit(shell="echo $CUDA_VISIBLE_DEVICES > gpus", gpus=1)
    until(lambda: rig.client.pools()[0].next_try, "a back-off")
    for command in (["pools"], ["why", job.id]):
        assert "too few GPUs are left of the server's CUDA_VISIBLE_DEVICES=5" in rig.cli(*command).stdout
    configure(rig, gpus=1)
    rig.wait_for(job, "succeeded")
    assert rig.lines("gpus") == ["5"]

    rig.cli("server", "stop")
    until(lambda: not rig.processes(), "the idle worker to stop with the server")


def test_a_worker_that_fails_to_start_leaves_its_last_words(rig):
    rig.env["CUDA_VISIBLE_DEVICES"] = "nonsense"
    rig.start(worker=False)
    configure(rig, min=1, max=1, gpus=1)
    error = until(lambda: rig.client.pools()[0].last_error, "an error")
    assert "ended before it attached: error: --gpus: 'nonsense' is not a list of GPUs" in error
    until(lambda: f"pool p: {error}" in rig.logs(), "the server's log to have it")
    configure(rig, min=0)
    until_nothing_is_left(rig)


def test_a_remote_provider_is_refused_while_the_server_has_no_address(rig):
    rig.start(worker=False)
    with pytest.raises(BadInput, match="server restart --listen"):
        configure(rig, provider="slurm", max=1)
    assert rig.client.pools() == []


@pytest.mark.slow
def test_a_worker_that_was_asked_for_and_is_unknown_to_the_provider_after_a_restart_is_replaced(rig):
    rig.start(worker=False, max_memory_percent=100)
    configure(rig, max=1, idle_timeout="0s")
    job = rig.submit(shell=HOLD)
    ((name, task),) = starts(rig, 1)
    supervisor = rig.worker(name).pid
    kill(rig.server_pid)
    os.kill(supervisor, signal.SIGTERM)
    until(lambda: not rig.processes(), "the worker to end")
    os.unlink(rig.home.file("pools", "p", f"{name}.log"))  # the provider now knows nothing of what the server asked for
    Path(rig.home.file("pools", "p", "p-99.log")).touch()  # and knows of one that the server does not
    rig.start(worker=False)
    assert starts(rig, 2)[1][0] != name and not is_alive(task)
    (rig.dir / "go").touch()
    rig.wait_for(job, "succeeded")
    until_nothing_is_left(rig)


@pytest.mark.slow
def test_a_server_elsewhere_does_not_take_the_local_workers_of_the_last_for_dead(rig, tmp_path):
    rig.start(worker=False, max_memory_percent=100)
    configure(rig, max=2)
    job = rig.submit(shell=HOLD)
    ((name, task),) = starts(rig, 1)
    rig.wait_for(job, "running")
    kill(rig.server_pid)
    successor = Rig(tmp_path, home=tmp_path / "elsewhere")
    try:
        successor.home.create()
        shutil.copytree(rig.home.store, successor.home.store)
        successor.start(worker=False)
        successor.wait_for(successor.submit(["true"]), "succeeded")  # so the pool has been listed
        assert successor.client.job(job.id).state == "running" and len(rig.lines("starts")) == 1
        kill(task)
        successor.client.forget(name)
        assert starts(rig, 2)[1][0] != name
        until(lambda: name not in successor.client.pools()[0].workers, "the pool to let it go")
    finally:
        successor.close()


@pytest.mark.slow
def test_a_lifetime_ends_a_worker_in_time_and_its_task_runs_again(rig):
    rig.start(worker=False, max_memory_percent=100)
    job, too_long = rig.submit(shell=HOLD), rig.submit(["true"], time="1m")
    worker = rig.spawn("worker", "--name", "mortal", "--cpus", 2, "--lifetime", "8s", stderr=subprocess.DEVNULL)
    ((_, task),) = starts(rig, 1)
    assert [reason.code for reason in too_long.why().reasons] == ["end-of-life"]
    assert worker.wait(60) == 0 and not is_alive(task)
    rig.wait_for(job, "waiting")
    assert rig.client.show(job.id).tasks[0].attempts[0].detail == "its worker reached the end of its life"


@pytest.mark.slow
def test_a_pools_worker_leaves_without_a_server_only_once_it_holds_no_task_and_no_result(rig):
    def start(name):
        options = WorkerOptions(
            home=rig.home.path, socket=rig.home.socket, name=name, cpus=1000, gpus=[], pooled=True, orphan_seconds=5
        )
        return subprocess.Popen(options.supervisor_command(), env=rig.env, stderr=subprocess.DEVNULL)

    rig.start(worker=False, max_memory_percent=100, unreachable_after="4s")  # for a heartbeat each second
    job, holder = rig.submit(shell=HOLD), start("holder")
    try:
        ((_, task),) = starts(rig, 1)
        warm = start("warm")
        until(lambda: len(rig.client.workers()) == 2, "the second worker")
        replicas = rig.client.deploy(taskyard.context(dict)(), replicas=2, detach=True).replicas
        assert {each.worker for each in replicas} == {"holder", "warm"}
        kill(rig.server_pid)
        (rig.dir / "go").touch()
        until(lambda: not is_alive(task), "the task to end")
        assert start("idle").wait(60) == 0  # it began to wait later than the holder
        assert warm.wait(60) == 0
        assert holder.poll() is None and not os.path.exists(rig.home.file("workers", "idle"))
        rig.start(worker=False)
        rig.wait_for(job, "succeeded")
    finally:
        holder.terminate()
        holder.wait()


def test_its_workers_do_not_depend_on_where_the_server_listens(site):
    rig = site.rig
    configure(rig, max=1)
    job = rig.submit(shell=HOLD)
    starts(rig, 1)
    rig.cli("server", "restart", "--listen", "none")
    (rig.dir / "go").touch()
    rig.wait_for(job, "succeeded")


def test_lending_the_servers_account_is_pointed_out(rig):
    rig.start(worker=False)
    assert "admin" not in rig.cli("config", "set", "pools.p.provider", "local").stderr
    assert "runs bob's tasks under the server's account" in rig.cli("config", "set", "pools.p.owner", "bob").stderr
    assert "runs everyone's tasks" in rig.cli("config", "apply", "-", input="pools.p.shared = true").stderr
