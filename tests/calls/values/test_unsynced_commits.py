"""Only turns that a power cut would leave no witness of are committed without a sync."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import taskyard
from taskyard.client.daemon import local
from taskyard.model.messages import wire
from taskyard.model.protocol import WORKER_PATH
from taskyard.model.states import Cause
from taskyard.pickling import RETURNED, dumps
from taskyard.worker.host.tree import boot_id
from tests.access.peers import hello, orders_until, send, websocket
from tests.calls.bench import Bench, result
from tests.rig import kill, until

# A server that notes SQLite's setting during each commit with a result, and never has a check of its files due.
SERVER = """
import runpy
from taskyard.store import values
from taskyard.store.backends import sqlite
sqlite._CHECK_EVERY_SECONDS, save = 1e9, values.save
def noting(db, changes, core, *more):
    if core.outcomes:
        with open("synchronous", "a") as file:
            print(*db.execute("PRAGMA synchronous").fetchone(), file=file)
    return save(db, changes, core, *more)
values.save = noting
runpy.run_module("taskyard", run_name="__main__")
"""
NORMAL, FULL = "1", "2"
REBOOTED_SERVER = """
import runpy
from taskyard.system import presence
machine, _, namespace = presence._place()
presence._place = lambda: (machine, "the next boot", namespace)
runpy.run_module("taskyard", run_name="__main__")
"""
CLIENT = """
import os, time, taskyard
def call(number):
    print(number, file=open("starts", "a"), flush=True)
    return "stale"
futures = [(pool := taskyard.Executor(1)).submit(call, 0)]
futures += [pool.submit(call, number) for number in range(1, 5)]
print(futures[-1].task)
print(*{future.result() for future in futures})
time.sleep(600)
"""


def serve(rig, program):
    command = shlex.join([sys.executable, "-c", program, "server", "run", "--no-worker"])
    rig.spawn(prefix=["sh", "-c", f"exec {command} 2>> ../server.log"])
    until(lambda: local.status(rig.home).running, "the server")


@pytest.fixture
def noting(rig, monkeypatch):
    monkeypatch.setenv("TASKYARD_HOME", rig.home.path)
    monkeypatch.chdir(rig.dir)
    serve(rig, SERVER)
    rig.client.config(max_memory_percent=100)
    return rig


def settings_during(rig, **options):
    before = len(rig.lines("synchronous"))
    with taskyard.Executor(client=rig.client, **options) as pool:
        assert [result(pool.submit(abs, -number)) for number in range(10)] == list(range(10))
    return set(rig.lines("synchronous")[before:])


def test_attached_calls_on_one_machine_are_not_synced_and_survive_the_server(noting):
    noting.add_worker("w", "--cpus", 2, "--gpus", "none")
    assert settings_during(noting, detach=True) == settings_during(noting, rerun="never") == {FULL}
    with taskyard.Executor(client=noting.client) as pool:
        futures = [pool.submit(abs, -1)]
        for _ in range(10):
            futures.append(pool.submit(abs, result(futures[-1])))
        result(futures[-1])
        assert NORMAL in noting.lines("synchronous")
        kill(noting.server_pid)
        noting.start(worker=False)
        assert noting.client.job(futures[0].task.partition(".")[0]).show().counts == {"succeeded": 11}
        assert result(pool.submit(abs, -2)) == 2


def test_calls_on_a_worker_of_another_machine_are_synced(noting):
    with websocket(noting.client.endpoint, WORKER_PATH) as link, taskyard.Executor(client=noting.client) as pool:
        send(link, replace(hello("far"), boot_id="another machine's"))
        for number in range(1, 6):
            future = pool.submit(abs, 0)
            assign = orders_until(link, wire.Assign)[-1]
            end = wire.Ended((assign.id, assign.spans[0][0]), Cause.EXITED, 1.0, 2.0, 0, values=[RETURNED + dumps(0)])
            send(link, wire.Report(number, ended=[end]))
            assert result(future) == 0
        link.close()
    assert set(noting.lines("synchronous")) == {FULL}


def test_after_a_power_cut_that_lost_commits_no_call_runs_again_and_no_later_one_gets_a_stale_end(noting, tmp_path):
    program = Bench(noting).start(CLIENT)
    with program:
        job = program.stdout.readline().partition(".")[0]
        noting.client.backup(earlier := tmp_path / "earlier.db")
        noting.add_worker("w", "--cpus", 2, "--gpus", "none")
        assert program.stdout.readline() == "stale\n"
        program.kill()
    noting.close()
    store, journal = Path(noting.home.store), Path(noting.home.file("workers", "w", "journal"))
    for path in (*store.glob("taskyard.db*"), store / "last-commit"):
        path.unlink()
    shutil.copy(earlier, store / "taskyard.db")
    lines = journal.read_text()
    assert '"type":"end"' in lines
    journal.write_text(lines.replace(boot_id(), "the last boot"))

    serve(noting, REBOOTED_SERVER)
    with taskyard.Executor(client=noting.client) as pool:
        later = [pool.submit(abs, -number) for number in range(5)]
        assert later[-1].task
        noting.add_worker("w", "--cpus", 2, "--gpus", "none")
        assert list(map(result, later)) == list(range(5))
    assert noting.client.job(job).show().counts == {"cancelled": 5}
    assert sorted(noting.lines("starts")) == list("01234")
