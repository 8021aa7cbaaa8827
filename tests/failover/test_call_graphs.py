"""Futures as arguments and resumable calls on PostgreSQL, over TLS, among several users and across a takeover."""

from concurrent.futures import wait

import pytest

import taskyard
from taskyard.model import calls
from taskyard.model.call_graph import Ending, Link, ResumeQuery
from taskyard.model.command.python_spec import PythonSpec
from taskyard.model.command.spec import JobSpec
from taskyard.model.protocol import SESSION_PATH
from taskyard.model.states import State
from tests.access.peers import receive, send, websocket
from tests.calls import work
from tests.calls.bench import result
from tests.calls.graph_work import LARGE, make, noted, total_length
from tests.rig import kill, until


@pytest.mark.slow
def test_a_graph_is_private_and_survives_a_takeover(pair, monkeypatch):
    pair.start_first()
    pair.start_second()
    alice, bob, box = pair.site.user("alice"), pair.site.user("bob"), pair.add_box()
    monkeypatch.setenv("TASKYARD_HOME", box.home.path)
    monkeypatch.chdir(alice.dir)

    def graph(pool):
        parts = [pool.submit(make, size) for size in (3, 30_000, LARGE)]
        waiting = pool.submit(total_length, [*parts, pool.submit(work.wait_for_go, b"go")])
        return parts, waiting, pool.submit(noted, "last", waiting)

    attached = taskyard.Executor(1, client=alice.client)
    held = attached.submit(make, fill=b"h")
    wait([held])
    earlier = taskyard.Executor(client=alice.client, resume="graph")
    try:
        parts, _, last = graph(earlier)
        wait(parts)
        job = int(last.task.partition(".")[0])
        assert alice.client.resumable_calls(ResumeQuery("graph")) and not bob.client.resumable_calls(
            ResumeQuery("graph")
        )
        assert f"job {job} is not one of bob's" in answer_to_link(bob, Link(0, [(1, job, 0)], joins=True)).error
        forged = Ending(job, 3, State.SUCCEEDED, "", b"vforged")
        assert "not one of bob's" in answer_to_link(bob, Link(0, [(1, job, 3)]), forged).error
        assert "malformed" in answer_to_link(bob, Link(7, [(1, job, 0)])).error
        until(lambda: alice.lines("pids"))
        kill(pair.first.server_pid)
        with taskyard.Executor(client=alice.client, resume="graph") as pool:
            _, length, joined = graph(pool)
            assert joined.task == last.task
            (alice.dir / "go").touch()
        assert (result(length), result(joined), result(last)) == (3 + 30_000 + LARGE + 2, "last", "last")
        assert (len(alice.lines("pids")), alice.lines("ran")) == (1, ["last"])
        assert result(attached.submit(len, held)) == LARGE
    finally:
        (alice.dir / "go").touch()
        earlier.shutdown()
        attached.shutdown()
    assert result(held) == b"h" * LARGE


def answer_to_link(user, link, *endings):
    job = user.client.submit_spec(JobSpec(python=PythonSpec(executable="python", version="3.11"))).id
    with websocket(user.client.endpoint, SESSION_PATH) as session:
        send(session, calls.Append(job, 0, [b"call"], links=[link], endings=list(endings)))
        return receive(session, calls.ToClient)
