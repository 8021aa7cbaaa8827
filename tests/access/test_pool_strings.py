"""The join string of a pool's worker, which others can read in the engine."""

import psutil
import pytest
from msgspec.structs import replace

from taskyard.model.messages import wire
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.model.protocol import API, WORKER_PATH
from taskyard.pools.provider import one_line
from tests.access.peers import ask, hello, receive, send, websocket
from tests.rig import PATIENCE_SECONDS, kill, until


@pytest.mark.slow
def test_it_admits_one_worker_which_can_come_back_and_nobody_else(site):
    rig = site.rig
    site.client.config({"pools.p.provider": "local", "pools.p.min": 1, "pools.p.max": 1, "pools.p.shared": True})
    (worker,) = until(site.client.workers, "the pool's worker")
    join = psutil.Process(worker.pid).environ()["TASKYARD_JOIN"]
    seen, alice, thief = parse_endpoint(join), site.user("alice"), site.machine("thief")

    def check_that_only_the_worker_gets_in():
        assert alice.submit(["true"]).wait(PATIENCE_SECONDS) == "succeeded"
        assert rig.worker().pid == worker.pid
        assert [ask(replace(seen, key=key), "GET", f"{API}/server")[0] for key in ("", "guess")] == [401, 401]

    check_that_only_the_worker_gets_in()
    kill(rig.agent_pid(worker.pid))
    check_that_only_the_worker_gets_in()
    kill(rig.server_pid)
    rig.cli("server", "start")
    check_that_only_the_worker_gets_in()
    refused = thief.cli("worker", "--gpus", "none", "--name", worker.name, env={"TASKYARD_JOIN": join}, status=1)
    assert "for one worker of pool p" in refused.stderr
    assert [token.name for token in site.client.tokens()] == ["alice"]

    with open(rig.home.file("workers", worker.name, "key")) as file:
        its_own = replace(seen, key=file.read())
    for endpoint, name, said in [
        (its_own, "another", f"is for the worker {worker.name}"),
        (site.client.endpoint, worker.name, "pool"),
    ]:
        with websocket(endpoint, WORKER_PATH) as link:
            send(link, hello(name))
            assert said in receive(link, wire.Order).error
    assert ask(its_own, "GET", f"{API}/jobs")[0] == 403

    site.client.config({"pools.p.min": 0, "pools.p.idle_timeout": "1s", "pools.p.retain": False})
    until(lambda: ask(its_own, "GET", f"{API}/server")[0] == 401, "the string to be revoked with its worker")


def test_an_engines_error_does_not_repeat_it():
    assert one_line("bad value 'taskyard://5ec2e7@box:1/ab'") == "bad value 'taskyard://...@box:1/ab'"
