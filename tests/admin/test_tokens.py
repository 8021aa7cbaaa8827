"""Rotating and revoking tokens while tasks run."""

import os
import signal
import time
from pathlib import Path

import pytest

import taskyard
from taskyard.model.access import Caller, Role, Rotation, Token
from taskyard.model.protocol import API, IDLE_PARAMETER, WORKER_PATH
from tests.access.peers import ask
from tests.rig import PATIENCE_SECONDS, is_alive, until

SMALL = "--cpus", 2, "--gpus", "none"
GATED = "echo $$ >> pids; until [ -e go ]; do sleep 0.05; done"


@pytest.mark.parametrize(
    ("secret", "key", "now", "role"),
    [
        ("current", "", 200, Role.ADMIN),
        ("current", "new worker", 200, Role.ADMIN),
        ("previous", "", 99, Role.ADMIN),
        ("previous", "", 100, None),
        ("previous", "new worker", 99, None),
        ("previous", "known worker", 200, Role.WORKER),
        ("first", "known worker", 200, Role.WORKER),
        ("first", "", 99, None),
    ],
)
def test_an_earlier_secret_serves_only_known_workers_once_its_grace_has_ended(secret, key, now, role):
    rotation = Rotation(("first", "previous", "current"), frozenset({"known worker"}), 0, 100)
    token = Token("boss", Caller(user="boss", role=Role.ADMIN, token="first"), 0, rotation=rotation)
    assert token.role_for(secret, key, now) is role


@pytest.mark.slow
def test_rotating_stops_no_task_and_shuts_out_the_old_string(site):
    alice = site.user("alice")
    worker = alice.add_worker("hers", *SMALL)
    job = alice.submit(shell=f"{GATED}; taskyard submit --hold -- true")
    until(lambda: alice.lines("pids"))

    rotated = site.rig.cli("token", "rotate", "alice")
    assert "these workers carry on: hers" in rotated.stderr
    with pytest.raises(taskyard.Unauthorized, match="was rotated"):
        alice.client.jobs()
    assert "was rotated" in alice.cli("worker", "--name", "another", *SMALL, status=1).stderr
    key = {"taskyard-worker-key": Path(alice.home.file("workers", "hers", "key")).read_text()}
    assert ask(alice.client.endpoint, "GET", f"{API}/jobs", headers=key)[0] == 403

    site.rig.cli("server", "restart")  # so the worker has to come in again with the old string
    client = taskyard.Client(rotated.stdout.strip())
    (alice.dir / "go").touch()
    assert client.job(job.id).wait(60) == "succeeded"
    assert (len(alice.lines("pids")), worker.poll()) == (1, None)
    assert [each.user for each in client.jobs(all=True)] == ["alice", "alice"]

    with taskyard.Executor(client=client) as pool:
        assert pool.submit(len, bytes(1_000_000)).result(60) == 1_000_000  # which the worker has to download
        waiting = pool.submit(time.sleep, 0.5)
        with pytest.raises(taskyard.TaskyardError, match="--grace"):
            site.client.rotate_token("alice")
        newest = site.client.rotate_token("alice", grace="1h")
        assert (waiting.result(60), pool.submit(abs, -1).result(60)) == (None, 1)
    site.client.revoke_token("alice")
    for join in (alice.join, rotated.stdout, newest.join):
        with pytest.raises(taskyard.Unauthorized, match="revoked"):
            taskyard.Client(join).jobs()


def test_an_admin_who_rotates_their_own_token_stays_logged_in(site):
    boss = site.user("boss", "admin")
    assert "your saved login now has the new string" in boss.cli("token", "rotate", "boss").stderr
    assert taskyard.Client(home=boss.home.path).tokens()[0].rotated_at
    with pytest.raises(taskyard.BadInput, match="--grace"):
        site.client.rotate_token("boss", grace="soon")
    with pytest.raises(taskyard.NotFound, match="token ls"):
        site.client.rotate_token("nobody")


@pytest.mark.slow
def test_revoking_asks_first_and_frees_resources_only_once_the_tasks_are_over(site, terminal):
    alice = site.user("alice")
    worker = alice.add_worker("hers", *SMALL)
    job = alice.submit(shell=GATED)
    (task,) = map(int, until(lambda: alice.lines("pids")))

    assert terminal.run("taskyard token revoke alice --dry-run") == ["taskyard: revoking stops 1 worker: hers (1 task)"]
    terminal.begin("taskyard token revoke alice")
    terminal.read_until("Revoke alice? [y/N]")
    assert terminal.run("n") == ["taskyard: nothing was changed"]

    os.kill(agent := alice.agent_pid(worker.pid), signal.SIGSTOP)
    site.client.revoke_token("alice")
    assert ask(alice.client.endpoint, "GET", f"{WORKER_PATH}?{IDLE_PARAMETER}", headers=_upgrade("a guess"))[0] == 401
    assert (is_alive(task), site.rig.worker("hers").cpus_used) == (True, 1)
    os.kill(agent, signal.SIGCONT)
    until(lambda: not site.client.workers(), "the worker to be forgotten")
    assert not is_alive(task)
    assert (worker.wait(PATIENCE_SECONDS), site.client.job(job.id).state) == (1, "waiting")


def _upgrade(key):
    """The headers with which a worker that has this key opens its link."""
    return {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "A" * 22 + "==",
        "taskyard-worker-key": key,
    }
