"""Only turns that a power cut would leave no witness of are committed without a sync."""

import shlex
import sys

import pytest
from msgspec.structs import replace

import taskyard
from taskyard.client.daemon import local
from taskyard.model import wire
from taskyard.model.protocol import WORKER_PATH
from taskyard.model.states import Cause
from taskyard.pickling import RETURNED, dumps
from tests.access.peers import hello, orders_until, send, websocket
from tests.calls.bench import result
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


@pytest.fixture
def noting(rig, monkeypatch):
    monkeypatch.setenv("TASKYARD_HOME", rig.home.path)
    monkeypatch.chdir(rig.dir)
    command = shlex.join([sys.executable, "-c", SERVER, "server", "run", "--no-worker"])
    rig.spawn(prefix=["sh", "-c", f"exec {command} 2> ../server.log"])
    until(lambda: local.status(rig.home).running, "the server")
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
