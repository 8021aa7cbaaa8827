"""docs/administration/chores.md, with real accounts on two made-up machines, while tasks run."""

import re
import subprocess
from contextlib import closing

import pytest

import taskyard
from tests.machines import PORT, Cable, Machine, Served
from tests.rig import is_alive, until
from tests.transcripts import Session, Shell

TASKS = 1000
LONG, SWEEP, FAILED, CLEOS = 1, 2, 3, 4  # jobs
TRAIN = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


@pytest.fixture
def machines():
    with closing(Machine("box")) as box, closing(Machine("box2")) as box2:
        Cable(box, box2, 2)
        yield box, box2


def join_string(printed):
    return re.search(r"taskyard://\S+", printed)[0]


@pytest.mark.slow
def test_the_chores_lose_no_task(machines):
    def follow(expected, *, pasting=None):
        """Run the guide's next command, pasting a join string if it asks for one."""
        step = next(steps)
        assert expected in step.command
        return session.perform(step, shells[step.login], (f"echo '{pasting}' | " if pasting else "") + step.command)

    def busy_hosts():
        return {worker.host for worker in server.client.workers() if worker.running}

    box, box2 = machines
    logins = box.alice, box.bob, box.cleo, box2.alice, box2.bob
    del box.cleo.env["TASKYARD_HOME"]
    box.cleo.write("train.py", TRAIN)
    shells = {f"{login.name}@{login.machine.host}": Shell.of(login) for login in logins}
    session = Session("docs/administration/chores.md")
    steps = iter(session.steps)

    assert shells["alice@box"].run(f"taskyard server start --listen 0.0.0.0:{PORT}")[0] == 0
    server = Served(box.alice, {})
    old_join = server.token("bob")
    for name in ("bob@box", "bob@box2"):
        assert shells[name].run(f"taskyard login --worker '{old_join}'")[0] == 0
    submit = """
        taskyard submit --on bob@box --shell 'until [ -e /tmp/end ]; do sleep 0.1; done; taskyard ls' &&
        taskyard submit --array 1-%d --shell '[ -e /tmp/hurry ] || sleep 1; echo {} | tee -a ran' &&
        taskyard submit --priority high -- false"""
    assert shells["bob@box"].run(submit % TASKS)[0] == 0
    assert server.client.job(FAILED).wait(60) == "failed"
    until(lambda: busy_hosts() == {"box", "box2"})

    assert "[problem]" not in follow("doctor")

    assert "ask alice for a join string" in follow("submit")
    follow("login", pasting=join_string(follow("token create cleo")))
    follow("submit")
    cleos_pid = int(until(server.client.job(CLEOS).logs))

    pids = [worker.pid for worker in server.client.workers()]
    join = join_string(follow("token rotate"))
    with pytest.raises(taskyard.Unauthorized):
        server.client_with(old_join).jobs()
    follow("login", pasting=join)
    follow("login", pasting=join)
    assert [worker.pid for worker in server.client.workers()] == pids

    follow("drain")
    assert busy_hosts() == {"box"}
    follow("resume")
    assert server.state_of("bob@box2") == "drained"
    follow("resume")
    follow("reserve")
    until(lambda: busy_hosts() == {"box", "box2"})

    follow("status")
    follow("--dry-run")
    assert not server.client.show(FAILED).pruned
    follow("prune")
    assert server.client.show(FAILED).pruned

    follow("revoke")
    assert (server.state_of("cleo@box"), server.client.job(CLEOS).state) == (None, "cancelled")
    assert not is_alive(cleos_pid)

    follow("backup")
    follow("--check")
    assert [server.client.job(job).state for job in (LONG, SWEEP)] == ["running", "running"]
    box.path("/tmp/end").touch()

    for expected in ("drain box", "drain box2", "backup", "stop"):
        follow(expected)
    subprocess.run(["cp", "-a", box.alice.dir / "move", box2.alice.dir], check=True)
    follow("restore")
    follow("start")
    server = Served(box2.alice, {})
    assert server.client.wait(SWEEP, 0).counts["waiting"] > 0
    for machine in machines:
        machine.path("/tmp/hurry").touch()
    moved = re.sub("@[^/]+/", f"@10.99.0.2:{PORT}/", join)
    follow("login", pasting=moved)
    follow("login", pasting=moved)
    follow("resume box")
    follow("resume box2")
    assert next(steps, None) is None
    session.save()

    assert server.client.wait([LONG, SWEEP], 120).counts == {"succeeded": 1 + TASKS}
    assert len(server.client.show(LONG).tasks[0].attempts) == 1
    each_once = list(range(1, TASKS + 1))
    assert sorted(map(int, box.bob.lines("ran") + box2.bob.lines("ran"))) == each_once
    assert list(map(int, server.client.job(SWEEP).logs().split())) == each_once
    assert box2.bob.cli("submit", "--hold", "--", "true").stdout == f"{CLEOS + 1_000_001}\n"
