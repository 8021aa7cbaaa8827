"""Values of a client and a worker that reach the server over TLS, and their privacy."""

from pathlib import Path

import numpy
import psutil
import pytest

import taskyard
from taskyard.model import blob_names, calls
from taskyard.model.protocol import API, SESSION_PATH
from tests.access.peers import ask, send, websocket
from tests.access.site import Site
from tests.calls.bench import result
from tests.calls.values import functions
from tests.rig import kill, until


@pytest.fixture
def site(rig, monkeypatch):
    monkeypatch.setenv("TASKYARD_HOME", rig.home.path)
    monkeypatch.chdir(rig.dir)
    yield (made := Site(rig).start())
    made.close()


def add_far_worker(site, cpus=2):
    box = site.machine("box")
    box.client, join = site.client, site.token("box", "worker")
    box.supervisor = box.add_worker("w", "--cpus", cpus, "--gpus", "none", "--shared", env={"TASKYARD_JOIN": join})
    return box


def segments(folder):
    return [path for path in Path(folder).glob("**/blobs/*") if blob_names.is_segment(path.name)]


@pytest.mark.slow
def test_values_of_every_size_are_streamed_on_kept_connections(site):
    alice, box = site.user("alice"), add_far_worker(site)
    agent, ports = psutil.Process(box.agent_pid(box.supervisor.pid)), set()
    arrays = [numpy.random.rand(size // 8) for size in (3000, 70_000, 300_000, 5_000_000) for _ in range(15)]
    for client in (alice.client, site.client):
        with taskyard.Executor(client=client) as pool:
            assert all(map(numpy.array_equal, pool.map(functions.echo, arrays), arrays))
    with taskyard.Executor(client=alice.client) as pool:
        for array in arrays[30:45]:
            assert result(pool.submit(functions.add_in_place, array, 0)) == array.sum()
            ports |= {each.laddr.port for each in agent.net_connections("tcp")}
        assert 2 <= len(ports) < 15
        assert "LISTEN" not in {each.status for each in agent.net_connections("tcp")}
    until(lambda: not segments(site.rig.home.store), "the server's segments to be deleted")


def test_an_argument_of_many_calls_reaches_a_machine_once(site):
    add_far_worker(site)
    array = numpy.random.rand(100_000)
    with taskyard.Executor(client=site.user("alice").client) as pool:
        # Unless some call needs the value all along, the server may delete it between two calls.
        first = pool.submit(functions.mapped_file_after_go, array)
        try:
            files = {result(pool.submit(functions.mapped_file, array)) for _ in range(10)}
        finally:
            Path("go").touch()
        assert files == {result(first)} != {0}


def test_a_worker_downloads_only_the_part_of_a_segment_that_its_calls_need(site):
    with taskyard.Executor(client=site.client) as pool:
        futures = [pool.submit(functions.disk_used_by_segments, numpy.random.rand(12_500)) for _ in range(20)]
        assert futures[-1].task
        add_far_worker(site, cpus=1)
        assert 100_000 <= result(futures[0]) < 200_000


@pytest.mark.slow
def test_a_far_worker_soon_deletes_the_segments_that_it_has_used(site):
    box = add_far_worker(site)
    with taskyard.Executor(client=site.client) as pool:
        assert result(pool.submit(functions.echo, bytes(1_000_000))) == bytes(1_000_000)
        assert segments(box.home.path)
        until(lambda: not segments(box.home.path), "the worker's cache to be emptied", seconds=25)


def test_a_far_client_waits_for_a_restarting_server_to_fetch_a_large_result(site):
    add_far_worker(site)
    with taskyard.Executor(client=site.user("alice").client) as pool:
        future = pool.submit(bytes, 1_000_000)
    kill(site.rig.server_pid)
    restart = site.rig.spawn("server", "start", "--no-worker")
    assert result(future) == bytes(1_000_000)
    assert restart.wait() == 0


def test_knowing_the_name_of_her_segment_lets_another_user_neither_read_nor_change_it(site):
    alice, bob = site.user("alice"), site.user("bob").client
    with taskyard.Executor(client=alice.client) as pool:
        future = pool.submit(numpy.sum, numpy.ones(100_000))
        assert future.task
        (path,) = segments(site.rig.home.store)
        route = f"{API}/blobs/{path.name}"
        assert ask(bob.endpoint, "PUT", route, b"other content")[0] == 400
        assert [ask(bob.endpoint, "GET", route + query)[0] for query in ("", "?start=64&stop=640")] == [404, 404]
        python = {"executable": "python", "version": "3.11"}
        assert ask(bob.endpoint, "POST", f"{API}/jobs", {"python": python})[0] == 200
        with websocket(bob.endpoint, SESSION_PATH) as session:
            send(session, calls.Append(bob.job("last").id, 0, [b"x"], [path.name]))
            assert list(session) == []
        assert ask(alice.client.endpoint, "GET", f"{route}?start=64&stop=640") == (200, path.read_bytes()[64:640])
        add_far_worker(site)
        assert result(future) == 100_000
