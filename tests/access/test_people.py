"""Several users on one server: whose worker takes what, fair order, tasks' credentials, and revoking."""

import os
import subprocess

import pytest
from websockets.exceptions import ConnectionClosed

import taskyard
from taskyard.model.messages import wire
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.model.protocol import API, SESSION_PATH, WORKER_PATH
from taskyard.model.states import Cause
from taskyard.transport.dialling import dial
from tests.access.peers import hello, orders_until, send, websocket
from tests.rig import PATIENCE_SECONDS, is_alive, until
from tests.sharing.team import running, waits_for

SMALL = ["--cpus", 2, "--gpus", "none"]
# Runs until the test lets that task go.
GATED = 'until [ -e "go-$TASKYARD_INDEX" ]; do sleep 0.05; done'


def test_a_worker_takes_only_its_users_tasks_and_only_they_steer_it(site):
    alice, bob = site.user("alice"), site.user("bob")
    alice.add_worker("hers", *SMALL)
    his, hers = bob.submit(["true"]), alice.submit(["true"])
    assert hers.wait(PATIENCE_SECONDS) == "succeeded"
    waits_for(his, "no-eligible-worker")
    assert "only for another user's tasks" in his.why().reasons[0].message
    assert "only for another user's tasks" in his.notices[0]
    assert "belongs to alice" in bob.cli("drain", "hers", status=1).stderr
    assert alice.client.drain("hers").state == "drained"
    assert site.client.resume("hers").state == "ready"
    bob.add_worker("his", *SMALL)  # the same as hers in all but its owner
    assert his.wait(PATIENCE_SECONDS) == "succeeded"
    assert his.show().tasks[0].attempts[0].worker == "his"


def test_others_see_a_jobs_name_size_and_state_and_no_more(site):
    alice, bob = site.user("alice"), site.user("bob")
    alice.add_worker("hers", *SMALL)
    job = alice.submit(["/private/train", "{}"], each=["private-1", "private-2"], name="sweep", cpus=2)
    assert job.wait(PATIENCE_SECONDS) == "failed"
    assert "cannot run /private/train" in alice.cli("show", job).stdout
    shown = bob.cli("show", job).stdout
    assert all(part in shown for part in ("sweep", "2 CPUs", "failed", "alice"))
    waited = bob.cli("wait", job, status=1)
    assert "error" not in waited.stderr
    assert "private" not in shown + bob.cli("ls").stdout + waited.stdout + waited.stderr
    assert bob.cli("logs", job, status=1).stderr.endswith("error: job 1 belongs to alice. Ask them, or an admin.\n")


@pytest.mark.slow
def test_freed_room_goes_to_the_user_who_holds_less(site):
    alice, bob = site.user("alice"), site.user("bob")
    site.rig.add_worker("box", "--cpus", 4, "--gpus", "none", "--shared")
    first = alice.submit(shell=GATED, array="0-19", priority="high")
    running(first, 4)
    second = bob.submit(shell=GATED, array="0-19")
    first.update(priority="high")  # which orders only her own tasks
    for index, (hers, his) in enumerate([(3, 1), (2, 2), (2, 2)]):
        (alice.dir / f"go-{index}").touch()
        assert first.task(index).wait(PATIENCE_SECONDS) == "succeeded"
        running(first, hers)
        running(second, his)
    site.client.update(first, priority="high")  # an admin's counts against others too
    (bob.dir / "go-0").touch()
    running(first, 3)
    running(second, 1)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["socket", "tls"])
def test_an_admins_task_submits_as_a_user_until_its_job_ends(site, way):
    joining = {"TASKYARD_JOIN": site.token("box", "admin")} if way == "tls" else {}
    site.rig.add_worker("box", *SMALL, "--shared", env=joining)
    script = f"echo $TASKYARD_SERVER > server; taskyard run -- echo nested; taskyard token ls; {GATED}"
    job = site.rig.submit(shell=script)
    until(lambda: b"a task may not do this" in job.logs("stderr"), "the refusal")
    assert job.logs() == b"nested\n"
    (server,) = site.rig.lines("server")
    assert server.startswith({"socket": "unix:", "tls": "taskyard://"}[way])
    task, owner = taskyard.Client(server), site.client.identity().user
    assert (task.identity().user, task.identity().role, task.show(2).user) == (owner, "user", owner)
    with websocket(task.endpoint, SESSION_PATH) as session:
        (site.rig.dir / "go-0").touch()
        assert is_cut(session.recv)
    with pytest.raises(taskyard.Unauthorized, match="ended with job 1"):
        task.submit(["true"])


@pytest.mark.slow
def test_nested_calls_are_their_owners_also_in_a_runner_that_outlives_its_job(site):
    alice = site.user("alice")
    site.rig.add_worker(
        "box", "--cpus", 1, "--gpus", "none", "--shared", env={"TASKYARD_JOIN": site.token("b", "worker")}
    )

    def outer():
        client = vars(taskyard).setdefault("kept_between_calls", taskyard.Client())
        with taskyard.Executor(client=client) as inner:
            return os.getpid(), client.identity().job, inner.submit(len, bytes(100_000)).result()

    seen = []
    with taskyard.Executor(client=alice.client) as pool:
        for priority in (0, 1):  # each makes a job of its own
            seen.append(pool.options(priority=priority).submit(outer).result(PATIENCE_SECONDS))
            alice.client.cancel("all")
    (first_runner, first_job, size), (second_runner, second_job, _) = seen
    assert (first_runner, size) == (second_runner, 100_000)
    assert first_job < second_job
    assert {job.user for job in site.client.jobs(all=True)} == {"alice"}


def next_task(link, login):
    """Its key, and a client with its credential."""
    assign = orders_until(link, wire.Assign)[-1]
    return (assign.id, 0), taskyard.Client(assign.credential, home=login.home.path)


def test_a_jobs_credential_is_revoked_with_its_token_and_a_retry_gets_another(site):
    alice = site.user("alice")
    with websocket(parse_endpoint(site.token("box", "worker")), WORKER_PATH) as link:
        send(link, hello("box", shared=True))
        job = alice.submit(["true"])
        key, task = next_task(link, alice)
        task.submit(["true"])
        _, child = next_task(link, alice)
        with websocket(child.endpoint, SESSION_PATH) as session:
            site.client.revoke_token("alice")
            assert is_cut(session.recv)
        anew = taskyard.Client(site.token("alice"), home=alice.home.path)
        for each in (task, child):
            with pytest.raises(taskyard.Unauthorized, match="token that has been revoked"):
                each.submit(["true"])

        send(link, wire.Report(1, ended=[wire.Ended(key, Cause.EXITED, 1.0, 2.0, 1)]))
        orders_until(link, wire.Ack)
        anew.retry(job.id)
        _, retried = next_task(link, alice)
    site.rig.cli("server", "restart")
    assert retried.identity().job == job.id
    with pytest.raises(taskyard.Unauthorized, match="ended with job 1"):
        task.identity()


@pytest.mark.parametrize(("role", "state"), [("admin", "waiting"), ("user", "running")])
def test_only_an_admins_worker_shows_that_a_reboot_ended_another_users_tasks(site, role, state):
    alice, bob = site.user("alice", role), site.user("bob")
    with websocket(bob.client.endpoint, WORKER_PATH) as link:
        send(link, hello("his"))
        job = bob.submit(["true"])
        send(link, wire.Report(1, [wire.Started(next_task(link, bob)[0], 1.0)]))
        orders_until(link, wire.Ack)
    until(lambda: site.rig.worker("his").state == "unreachable")
    for boot in ("b", "the next"):
        with websocket(alice.client.endpoint, WORKER_PATH) as link:
            send(link, hello("hers", boot_id=boot))
            orders_until(link, wire.Welcome)
    assert job.state == state


def test_a_machines_worker_that_serves_nobody_says_so(site):
    endpoint = parse_endpoint(site.token("box", "worker"))
    for name, shared in (("plain", False), ("shared", True)):
        with websocket(endpoint, WORKER_PATH) as link:
            send(link, hello(name, shared=shared))
            notice = orders_until(link, wire.Welcome)[-1].notice
            assert ("user named box. For everyone's, add --shared" in notice) is not shared


def is_cut(receive):
    try:
        return not receive(PATIENCE_SECONDS)
    except (ConnectionClosed, ConnectionError):
        return True


@pytest.mark.slow
def test_revoking_ends_workers_sessions_and_streams_and_nobody_elses(site):
    alice, bob = site.user("alice"), site.user("bob")
    worker = alice.add_worker("hers", *SMALL)
    job = alice.submit(shell="echo $$; exec sleep 600")
    follower = alice.spawn("logs", "-f", job, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    task_pid = int(follower.stdout.readline())
    pool = taskyard.Executor(client=alice.client, cpus=64)
    future = pool.submit(abs, -1)
    until(lambda: site.client.jobs()[-1].counts == {"waiting": 1}, "the call to be submitted")
    with dial(alice.client.endpoint) as stream, websocket(bob.client.endpoint, SESSION_PATH) as his:
        head = f"GET {API}/%s HTTP/1.1\r\nHost: t\r\nAuthorization: Bearer {alice.token}\r\n\r\n"
        stream.sendall((head % "identity" + head % "jobs/1/progress?wait=60").encode())
        answered = b""
        while not answered.endswith(b"}"):
            answered += stream.recv(4096)

        site.rig.cli("token", "revoke", "alice")
        assert is_cut(stream.recv)
        assert his.ping().wait(PATIENCE_SECONDS)
    assert (follower.wait(PATIENCE_SECONDS), "revoked" in follower.stderr.read()) == (1, True)
    assert isinstance(future.exception(PATIENCE_SECONDS), taskyard.Unauthorized)
    pool.shutdown()
    assert worker.wait(PATIENCE_SECONDS) == 1
    assert not is_alive(task_pid)
    assert "revoked" in alice.logs()
    assert [token["name"] for token in site.rig.json("token", "ls")] == ["bob"]


def test_an_admin_who_revokes_their_own_token_gets_the_answer(site):
    boss = site.user("boss", "admin")
    boss.client.revoke_token("boss")
    with pytest.raises(taskyard.Unauthorized):
        boss.client.tokens()


def test_only_an_admins_or_a_machines_token_may_share(site):
    made = [("a", "admin"), ("b", "worker"), ("c", "worker", "alice"), ("d", "user")]
    for each in made:
        site.token(*each)
    found = [(token.user, token.may_share) for token in site.client.tokens()]
    assert found == [("a", True), ("b", True), ("alice", False), ("d", False)]
