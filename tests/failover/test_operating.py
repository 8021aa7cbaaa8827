"""Running a server on PostgreSQL: its options, its password, and the loss of its database."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import taskyard
from taskyard.client import connection
from taskyard.model.errors import Unavailable
from tests.failover.pair import status
from tests.postgresql import PASSWORD
from tests.rig import kill, until


def test_a_home_moves_to_postgresql_and_back_while_a_task_runs(yard, postgresql):
    url = postgresql.new_database()
    job = yard.submit(["sh", "-c", r"printf 'a\0\377'; until [ -e gate ]; do sleep 0.1; done; printf b"])
    until(job.logs)
    server = yard.server_pid
    yard.cli("server", "restart", "--store", f"{url}/mistyped", status=2)
    assert yard.server_pid == server
    yard.cli("server", "restart", "--store", url)
    (yard.dir / "gate").touch()
    assert (job.wait(60), job.logs()) == ("succeeded", b"a\0\xffb")
    assert postgresql.ask("SELECT id, state FROM taskyard.jobs", url) == [(1, "succeeded")]

    assert "server backup" in yard.cli("server", "restart", "--store", "sqlite", status=None).stderr
    yard.cli("server", "backup", yard.home.file("store", "taskyard.db"))  # which starts it again, as remembered
    yard.cli("server", "restart", "--store", "sqlite")
    assert job.logs() == b"a\0\xffb"


@pytest.mark.parametrize("how", ["start", "run"])
def test_the_password_shows_nowhere_but_in_the_owners_options(rig, postgresql, how):
    with open(rig.dir.parent / "run.log", "wb") as log:
        process = rig.spawn("server", how, "--store", postgresql.new_database(), stdout=log, stderr=subprocess.STDOUT)
    until(lambda: status(rig).ready and (how == "run" or process.poll() == 0))
    assert how == "start" or rig.server_pid == process.pid
    shown = [str((each.cmdline(), each.environ())) for each in rig.processes() if each.is_running()]
    assert PASSWORD not in "".join([*shown, rig.logs(), repr(status(rig))])
    assert Path(rig.home.file("server.json")).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--store", "{url}x"], "Check that PostgreSQL runs"),
        (["--store", "{wrong_password}"], "password authentication failed"),
        (["--store", "{not_ours}"], "a role that owns it"),
        (["--store", "{url}", "--files", "/proc/none"], "the folder of --files"),
        (["--store", f"mysql://me:{PASSWORD}@/db"], "postgresql://USER@"),
        (["--files", "shared"], "Give --store"),
    ],
)
def test_a_mistake_is_explained_and_not_remembered(rig, postgresql, arguments, remedy):
    url = postgresql.new_database()
    urls = {"wrong_password": url.replace(PASSWORD, f"{PASSWORD}x"), "not_ours": url.replace("//taskyard", "//other")}
    refused = rig.cli("server", "start", *(each.format(url=url, **urls) for each in arguments), status=None)
    assert refused.returncode and remedy in refused.stderr and len(refused.stderr.splitlines()) <= 2
    assert PASSWORD not in refused.stderr + rig.logs()
    assert (rig.server_pid, rig.home.options().store) == (None, None)


@pytest.mark.slow
def test_while_the_database_is_away_nothing_is_accepted_and_tasks_carry_on(rig, postgresql, monkeypatch):
    monkeypatch.setattr(connection, "_TAKEOVER_SECONDS", 0.2)
    rig.cli("server", "start", "--store", postgresql.new_database())
    rig.client.config(max_memory_percent=100)
    job = rig.submit(["sh", "-c", "until [ -e gate ]; do sleep 0.1; done; echo done | tee -a ran"])
    rig.wait_for(job, "running")
    server = rig.server_pid
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(job.wait, 100)
        postgresql.crash()
        try:
            (rig.dir / "gate").touch()
            until(lambda: rig.lines("ran") and "cannot reach the database" in (status(rig).problem or ""))
            assert not status(rig).leader
            with pytest.raises(Unavailable, match="cannot reach the database"):
                rig.submit(["true"])
        finally:
            postgresql.start()
        assert waiting.result() == "succeeded"
    assert (job.logs(), rig.lines("ran"), rig.server_pid, len(rig.client.jobs())) == (b"done\n", ["done"], server, 1)


def test_a_standby_that_nobody_could_reach_or_that_lacks_the_files_says_so(pair, monkeypatch):
    monkeypatch.setattr(connection, "_TAKEOVER_SECONDS", 0.2)
    pair.start_first()
    assert "--listen" in pair.start_second("--listen", "none").stderr
    with pytest.raises(Unavailable, match="stands by"):
        pair.second.submit(["true"])
    assert "--files" in pair.second.cli("server", "restart", "--listen", "127.0.0.1:0", "--files", "none").stderr


@pytest.mark.slow
def test_without_the_leaders_files_a_call_fails_clearly_and_later_ones_work(pair):
    first, second, large = pair.start_first().first, pair.second, os.urandom(2**21)
    pair.start_second("--files", "none")
    until(lambda: os.path.exists(first.home.file("servers")))
    with taskyard.Executor(client=first.client) as executor:
        stranded = executor.submit(len, large)
        until(lambda: [job for job in first.client.jobs() if job.counts])
        kill(first.server_pid)
        second.add_worker("w", "--cpus", 1, "--gpus", "none")
        assert "the same --files" in str(stranded.exception(60))
        assert executor.submit(len, large).result(60) == len(large)
