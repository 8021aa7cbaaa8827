"""A client that cannot connect again keeps its calls for as long as it may be alive."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from taskyard.model import calls
from taskyard.model.command.spec import JobSpec
from taskyard.server.api import submitting
from taskyard.server.commit.loop import CommitLoop
from taskyard.store.backends.sqlite import SqliteStore
from taskyard.system import presence
from tests.contexts.programs import Program
from tests.rig import PATIENCE_SECONDS, kill

CLIENT = """
    def wait(number):
        while not os.path.exists("go"):
            time.sleep(0.01)
        return number
    pool = taskyard.Executor()
    futures = [pool.submit(wait, number) for number in range(3)]
    tell(*pool.jobs)
    tell(*[repr(future.exception() or future.result()) for future in futures])
"""


@pytest.mark.slow
def test_a_stopped_client_keeps_its_calls_across_a_restart_and_a_dead_one_does_not(yard):
    with Program(yard, CLIENT) as stopped, Program(yard, CLIENT) as dead:
        stopped.told()
        (abandoned,) = dead.told()
        for program in (stopped, dead):
            os.kill(program.process.pid, signal.SIGSTOP)
        kill(yard.server_pid)
        kill(dead.process.pid)
        yard.start(worker=False)
        assert yard.client.wait(abandoned, PATIENCE_SECONDS).counts == {"cancelled": 3}
        (yard.dir / "go").touch()
        os.kill(stopped.process.pid, signal.SIGCONT)
        assert stopped.told() == ["0", "1", "2"]
        dead.process.returncode = 0


def _name(*, machine=None, boot=None):
    own = presence.new_name().split("/")
    return "/".join([machine or own[0], boot or own[1], *own[2:]])


def test_a_name_tells_whether_its_process_lives():
    code = "from taskyard import presence; print(presence.new_name())"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip()
    with_a_reused_id = ended.replace(f"/{ended.split('/')[3]}/", f"/{os.getpid()}/")
    assert presence.is_alive(_name()) is True
    assert presence.is_alive(_name(machine="other", boot="other")) is None
    assert [presence.is_alive(name) for name in (ended, with_a_reused_id, _name(boot="earlier"), "")] == [False] * 4


@pytest.mark.parametrize("server_restarted", [True, False])
def test_a_client_on_another_machine_gets_longer_if_the_server_broke_the_link(tmp_path, server_restarted):
    from taskyard.server.streams.leases import Leases

    python = calls.PythonSpec(executable="/usr/bin/python3", version="3.11", session=_name(machine="x", boot="y"))

    async def scenario(loop):
        now = 0.0
        loop.clock.now = lambda: now
        prepared = submitting.prepare(JobSpec(python=python), "ann", None)
        job = (await loop.apply(lambda: submitting.submit(loop, prepared))).id
        leases = Leases(loop)
        if not server_restarted:
            leases.take(job)
            leases.give_up(job, python.session)
        now = calls.CLIENT_GONE_SECONDS + 1
        await leases.tend()
        assert loop.is_unfinished(job) is server_restarted
        now = calls.UNSEEN_CLIENT_SECONDS + 1
        await leases.tend()
        assert not loop.is_unfinished(job)

    async def with_loop(store):
        loop = CommitLoop(store)
        running = asyncio.create_task(loop.run())
        try:
            await scenario(loop)
        finally:
            await loop.close(running)

    with closing(SqliteStore(tmp_path / "store")) as store:
        asyncio.run(with_loop(store))
