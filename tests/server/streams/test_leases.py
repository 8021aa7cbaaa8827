"""A job of calls is given up once its client has stayed away, and neither sooner nor never."""

import asyncio
from contextlib import closing

import pytest

from taskyard.model.calls import CLIENT_GONE_SECONDS, UNSEEN_CLIENT_SECONDS
from taskyard.model.command.python_spec import PythonSpec
from taskyard.model.command.spec import JobSpec
from taskyard.server.api import submitting
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.streams.leases import Leases
from taskyard.store.backends.sqlite import SqliteStore

CALLS = JobSpec(python=PythonSpec(executable="/usr/bin/python3", version="3.11"))


@pytest.mark.parametrize("moment", ["before the check", "ahead of its turn"])
def test_a_link_that_breaks_just_as_its_lease_is_checked_gets_the_whole_time(tmp_path, moment):
    async def scenario(loop):
        leases, now = Leases(loop), 0.0
        loop.clock.now = lambda: now
        job = (await loop.apply(lambda: submitting.submit(loop, submitting.prepare(CALLS, "ann", None)))).id
        leases.expect(job, client="")

        def connect_and_break():
            leases.take(job)
            leases.give_up(job)

        now += CLIENT_GONE_SECONDS + 1
        if moment == "before the check":
            connect_and_break()
        else:
            loop.ask(connect_and_break)
        await leases.tend()
        assert loop.is_unfinished(job)

        now += CLIENT_GONE_SECONDS + 1
        await leases.tend()
        assert not loop.is_unfinished(job)

    _run(scenario, tmp_path)


@pytest.mark.parametrize("server_restarted", [True, False])
def test_a_client_on_another_machine_gets_longer_if_the_server_broke_the_link(tmp_path, server_restarted):
    python = PythonSpec(executable="/usr/bin/python3", version="3.11", session="machine/boot/1/2/3/name")

    async def scenario(loop):
        now = 0.0
        loop.clock.now = lambda: now
        prepared = submitting.prepare(JobSpec(python=python), "ann", None)
        job = (await loop.apply(lambda: submitting.submit(loop, prepared))).id
        leases = Leases(loop)
        if not server_restarted:
            leases.take(job)
            leases.give_up(job, python.session)
        now = CLIENT_GONE_SECONDS + 1
        await leases.tend()
        assert loop.is_unfinished(job) is server_restarted
        now = UNSEEN_CLIENT_SECONDS + 1
        await leases.tend()
        assert not loop.is_unfinished(job)

    _run(scenario, tmp_path)


def _run(scenario, tmp_path):
    async def with_loop(store):
        loop = CommitLoop(store)
        running = asyncio.create_task(loop.run())
        try:
            await scenario(loop)
        finally:
            await loop.close(running)

    with closing(SqliteStore(tmp_path / "store")) as store:
        asyncio.run(with_loop(store))
