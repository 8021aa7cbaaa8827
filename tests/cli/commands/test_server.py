"""The life of the local server, as the command line manages it."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import stat
from contextlib import closing, suppress
from subprocess import PIPE

import psutil
import pytest

from taskyard.system.home import lock_holder
from tests.rig import Rig, is_alive, kill, until

GATED = "echo up; until test -e go; do sleep 0.05; done; echo done"


@pytest.fixture
def busy(rig):
    """The automatic worker runs job 1, until a file named `go` appears."""
    rig.start(max_memory_percent=100)
    until(rig.submit(shell=GATED).logs)
    return rig


@pytest.mark.slow
def test_twenty_first_commands_make_one_server_one_worker_and_twenty_jobs(rig):
    commands = [rig.spawn("submit", "--", "true", stdout=PIPE, stderr=PIPE, text=True) for _ in range(20)]
    outputs, notices = zip(*(command.communicate() for command in commands), strict=True)
    assert sorted(map(int, outputs)) == list(range(1, 21))
    assert "".join(notices).count("started a local server") == 1
    rig.cli("wait", "1-20")
    assert len(rig.client.workers()) == 1
    servers = []
    for process in rig.processes():
        with suppress(psutil.NoSuchProcess):  # an idle keeper may retire
            servers += [process.pid] if "taskyard.server" in process.cmdline() else []
    assert servers == [rig.server_pid]


def test_a_home_of_150_characters_works_and_is_private(tmp_path):
    with closing(Rig(tmp_path, home=tmp_path / ("h" * 150))) as rig:
        assert rig.cli("run", "--", "echo", "hello").stdout == "hello\n"
        assert stat.S_IMODE(os.stat(rig.home.path).st_mode) == 0o700
        assert rig.cli("ls", env={"TASKYARD_SERVER": f"unix:{rig.home.socket}"}).stdout.count("succeeded") == 1


def test_the_default_home_is_this_hosts_own_and_others_are_mentioned_once(rig, tmp_path):
    (tmp_path / "state/taskyard/other-host").mkdir(parents=True)
    default = {"TASKYARD_HOME": ""}
    try:
        assert "other-host" in rig.cli("server", "start", "--no-worker", env=default).stderr
        assert (tmp_path / "state/taskyard" / socket.gethostname() / "server.sock").is_socket()
        assert "other-host" not in rig.cli("server", "restart", env=default).stderr
    finally:
        rig.cli("server", "stop", env=default)


def test_status_and_stop_start_nothing(rig):
    assert json.loads(rig.cli("server", "status", "--json", status=1).stdout)["running"] is False
    assert "was not running" in rig.cli("server", "stop").stderr
    assert not os.path.exists(rig.home.path)


@pytest.mark.slow
def test_a_command_inside_a_task_starts_no_server(rig):
    assert "no server answers" in rig.cli("ls", env={"TASKYARD_JOB_ID": "1"}, status=1).stderr
    assert rig.server_pid is None


def test_start_can_be_repeated_and_its_options_are_remembered(rig):
    rig.cli("server", "start", "--no-worker")
    pid = rig.server_pid
    assert "already" in rig.cli("server", "start", "--no-worker").stderr
    assert "server restart" in rig.cli("server", "start", "--worker", status=1).stderr
    assert rig.server_pid == pid
    rig.cli("server", "stop")
    assert rig.json("workers") == []
    rig.cli("server", "restart", "--worker")
    assert len(rig.json("workers")) == 1


def test_the_server_runs_in_the_foreground_alone_until_term(rig):
    server = rig.spawn("server", "run", "--no-worker", stderr=PIPE)
    assert b"listening" in server.stderr.readline()
    assert rig.json("server", "status")["pid"] == server.pid
    assert "already running" in rig.cli("server", "run", status=1).stderr
    server.terminate()
    assert server.wait() == 0


def test_restart_keeps_tasks_the_worker_and_waiting_clients(busy):
    server, worker = busy.server_pid, busy.worker().pid
    logs = busy.spawn("logs", "-f", 1, stdout=PIPE, text=True)
    assert logs.stdout.readline() == "up\n"
    busy.cli("server", "restart")
    assert (busy.server_pid != server, busy.worker().pid) == (True, worker)
    (busy.dir / "go").touch()
    assert (logs.stdout.read(), logs.wait()) == ("done\n", 0)


def test_stop_needs_to_be_told_what_becomes_of_running_tasks(busy):
    assert "running 1 task. Add --drain" in busy.cli("server", "stop", status=1).stderr
    stop = busy.spawn("server", "stop", "--drain", stderr=PIPE, text=True)
    assert "waiting for 1 running task" in stop.stderr.readline()
    (busy.dir / "go").touch()
    assert stop.wait() == 0
    until(lambda: not busy.processes(), "everything to exit")
    assert busy.cli("logs", 1).stdout == "up\ndone\n"


def test_stop_with_kill_leaves_nothing_and_the_task_runs_again_later(busy):
    busy.cli("server", "stop", "--kill")
    until(lambda: not busy.processes(), "everything to exit")
    (busy.dir / "go").touch()
    busy.cli("wait", 1)
    assert len(busy.client.show(1).tasks[0].attempts) == 2


def test_a_waiting_client_restarts_a_server_that_died(rig):
    run = rig.spawn("run", "--shell", GATED, stdout=PIPE, stderr=PIPE, text=True)
    assert run.stdout.readline() == "up\n"
    worker = rig.worker().pid
    kill(rig.server_pid)
    (rig.dir / "go").touch()
    assert (run.stdout.read(), run.wait()) == ("done\n", 0)
    assert "had died" in run.stderr.read()
    assert rig.worker().pid == worker


def test_a_waiting_client_leaves_a_stopped_server_alone(rig):
    rig.start(worker=False)
    run = rig.spawn("run", "--", "true", stderr=PIPE, text=True)
    until(rig.client.jobs)
    rig.cli("server", "stop")
    assert run.wait() == 1
    assert "the server was stopped" in run.stderr.read()
    assert rig.server_pid is None
    assert rig.json("show", 1)["state"] == "waiting"


def test_the_end_of_the_login_session_spares_the_server_and_the_job(rig):
    run = rig.spawn("run", "--shell", GATED, stdout=PIPE, start_new_session=True)
    assert run.stdout.readline() == b"up\n"
    server, worker = rig.server_pid, lock_holder(rig.home.automatic_worker_lock)
    assert run.pid not in (os.getsid(server), os.getsid(worker))
    assert psutil.Process(server).cwd() == "/"
    os.killpg(run.pid, signal.SIGHUP)
    assert run.stdout.read() == b"", "nothing in the background holds the pipe open"
    (rig.dir / "go").touch()
    assert rig.client.job(1).wait() == "succeeded"
    assert is_alive(server)
    assert is_alive(worker)


def test_a_backup_is_a_whole_database_and_overwrites_nothing(rig):
    rig.start(worker=False)
    rig.submit(["true"], name="kept-in-the-backup")
    rig.cli("server", "backup", "copy.db")
    with closing(sqlite3.connect(rig.dir / "copy.db")) as copy:
        assert any("kept-in-the-backup" in line for line in copy.iterdump())
    (rig.dir / "precious").write_text("mine")
    assert rig.cli("server", "backup", "precious", status=None).returncode != 0
    assert rig.lines("precious") == ["mine"]


def test_the_first_command_names_the_resources_that_the_worker_inherits_from_it(rig):
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    first = rig.spawn("ls", prefix=one_core, env={"CUDA_VISIBLE_DEVICES": ""}, stderr=PIPE, text=True)
    assert "started a local server with 1 CPU (" in first.communicate()[1]


def test_a_server_and_worker_whose_home_is_made_anew_end_and_leave_the_new_ones_alone(busy):
    old = busy.processes()
    for process in old:  # so that they first look when the new home is there
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    shutil.rmtree(busy.home.path)
    busy.start(max_memory_percent=100)
    job = busy.submit(shell=GATED)
    until(job.logs)
    for process in old:
        with suppress(psutil.NoSuchProcess):
            process.resume()
    until(lambda: not any(is_alive(process.pid) for process in old), "the old processes to end")
    assert (busy.worker().state, os.path.exists(busy.home.stopped_marker)) == ("ready", False)
    (busy.dir / "go").touch()
    assert (job.wait(), job.logs(), len(job.show().tasks[0].attempts)) == ("succeeded", b"up\ndone\n", 1)
