"""Services with real processes: restarts, scaling, replacement, and the end of a server."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from taskyard.model.errors import BadInput, TaskyardError
from tests.rig import is_alive, kill, until
from tests.services.visiting import PROGRAM, ask, ask_once, connection_to, forward, start, steady_requests

pytestmark = pytest.mark.slow


def test_the_commands_start_list_reach_and_stop_a_service(yard):
    job = yard.cli("service", "start", "web", "--health", "/health", "--wait", "--", *PROGRAM, "1").stdout.strip()
    assert yard.cli("service", "ls").stdout.splitlines()[1].split()[2:] == [job, "ready", "1/1", "0", "w"]
    port = forward(yard, "web")
    first = ask_once(port)
    assert first["headers"]["host"] == f"127.0.0.1:{port}"
    assert ask_once(forward(yard, job, "--remote-port", first["port"]))["pid"] == first["pid"]

    assert yard.cli("exec", job, "--", "printenv", "PORT").stdout == f"{first['port']}\n"
    assert yard.client.wait("all").finished
    with pytest.raises(BadInput, match="is a service, which does not end"):
        yard.submit(["true"], after=job)
    assert yard.submit(["true"], after_start=job).wait() == "succeeded"

    kill(first["pid"])
    second = ask_once(port)
    assert second["pid"] != first["pid"]
    assert "ended: " in yard.client.service("web").problem

    (yard.dir / "sick").touch()
    until(lambda: yard.client.service("web").ready == 0, "the health check to fail")
    (yard.dir / "sick").unlink()
    assert ask_once(port)["pid"] == second["pid"]

    yard.cli("service", "stop", "web")
    assert (is_alive(second["pid"]), yard.client.services(), yard.worker().running) == (False, [], 0)


def test_it_scales_from_zero_with_the_requests_in_flight_and_back(yard):
    view = start(yard, replicas="0-2", per_replica=1, keep="1s")
    assert (view.state, yard.client.job(view.id).state, yard.worker().running) == ("idle", "waiting", 0)
    assert [reason.code for reason in yard.client.why(view.id).reasons] == ["idle-service"]
    port = forward(yard, "web")
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(ask_once, port, "/?until=go") for _ in range(3)]
        until(lambda: yard.client.service("web").ready == 2, "two replicas")
        assert yard.client.service("web").in_flight == 3
        until(lambda: len(yard.lines("holding")) == 3)
        least_loaded = ask_once(port)["pid"]
        (yard.dir / "go").touch()
        assert [each.result()["pid"] for each in held].count(least_loaded) <= 1
    until(lambda: yard.client.service("web").state == "idle" and not yard.worker().running, "no replica")


@pytest.mark.parametrize("cpus", [0.5, 2], ids=["beside the old one", "in the place of the old one"])
def test_a_replacement_drops_no_request(yard, cpus):
    old = start(yard, cpus=cpus)
    port = forward(yard, "web")
    waiting = yard.submit(["sleep", "600"], cpus=2, priority="high")
    with ThreadPoolExecutor() as pool, steady_requests(port) as answers:
        held = pool.submit(ask_once, port, "/?until=go", b"slow")
        until(lambda: answers and yard.lines("holding"))
        start(yard, version="2", cpus=cpus, wait=False)
        until(lambda: "draining" in [each.state for each in yard.client.service("web").replicas], "the drain")
        (yard.dir / "go").touch()
        assert held.result()["version"] == "1"
        until(lambda: answers[-1]["version"] == "2", "the new version")
        assert yard.client.job(old.id).wait() == "succeeded"
    assert waiting.state == "waiting"


def test_a_replacement_that_fails_leaves_the_old_one_in_place(yard):
    old = start(yard)
    with pytest.raises(TaskyardError, match=r"did not replace it, since replica 2\.0 ended before(.|\n)*no such model"):
        start(yard, command=[sys.executable, "-c", "raise SystemExit('no such model')"])
    assert (yard.client.service("web").id, ask_once(forward(yard, "web"))["version"]) == (old.id, "1")


def test_waiting_never_stops_a_service_that_has_worked(yard):
    job = start(yard, key="once").id
    port = forward(yard, "web")
    kill(ask_once(port)["pid"])
    pid = ask_once(port)["pid"]
    assert start(yard, key="once").id == job  # its earlier failure is still on record
    with pytest.raises(TaskyardError, match=r"job 2 did not replace it, since .* status 1"):
        start(yard, command=["false"])
    later = start(yard, begin="1h", wait=False).id
    with pytest.raises(TaskyardError, match=f"job {later} is replacing job {job}"):
        start(yard, key="once")
    assert ask_once(port)["pid"] == pid


def test_waiting_says_what_it_waits_for(yard, capsys, monkeypatch):
    monkeypatch.setattr("taskyard.client.requests.services._SILENT_SECONDS", 0)
    job = start(yard, command=["sleep", "600"], wait=False).id
    until(lambda: yard.client.service("web").state == "starting")
    with pytest.raises(TimeoutError, match=f"does not answer yet at .PORT.*taskyard logs {job}"):
        yard.client.wait_for_service("web", job, timeout=0.2)
    assert capsys.readouterr().err.count("does not answer yet") == 1


def test_round_robin_takes_turns_on_one_connection_and_only_safe_requests_are_resent(yard):
    start(yard, replicas=2, balance="round-robin")
    port = forward(yard, "web")
    with connection_to(port) as connection:
        pids = [ask(connection)["pid"] for _ in range(6)]
    assert pids == pids[:2] * 3 and pids[0] != pids[1]
    with ThreadPoolExecutor() as pool:
        post = pool.submit(ask_once, port, "/?until=go", b"once", status=502)
        kill(int(until(lambda: yard.lines("holding"))[0]))
        assert "gave no response" in post.result()["error"]
        get = pool.submit(ask_once, port, "/?until=go")
        kill(int(until(lambda: yard.lines("holding")[1:])[0]))
        (yard.dir / "go").touch()
        assert get.result()["pid"] not in pids


def test_a_service_outlives_its_server(rig):
    rig.start(max_memory_percent=100)
    start(rig)
    port = forward(rig, "web")
    pid = ask_once(port)["pid"]
    kill(rig.server_pid)
    rig.cli("server", "start")
    assert ask_once(port)["pid"] == pid
    rig.cli("server", "stop", "--drain")  # its worker does not wait for the service
    until(lambda: not is_alive(pid), "the replica to stop")
    rig.cli("server", "start")
    assert ask_once(port)["pid"] != pid
