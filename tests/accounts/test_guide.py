"""docs/guides/gpu-box.md, with real accounts on two made-up machines, and two made-up GPUs."""

import re
from contextlib import closing

import pytest

from tests.machines import Cable, Machine, Served
from tests.rig import until
from tests.transcripts import Session, Shell

TRAIN = """
import getpass, os, pathlib, sys, time
print(getpass.getuser(), os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
while not pathlib.Path(f"/tmp/end{sys.argv[2]}").exists():
    time.sleep(0.05)
"""


@pytest.fixture
def box2(box):
    with closing(Machine("box2")) as made:
        Cable(box, made, 2)
        yield made


@pytest.mark.slow
def test_three_people_share_two_gpus_and_add_a_machine(box, box2):
    def follow(expected):
        """Run the guide's next command, pasting the person's join string if it asks for one."""
        step = next(steps)
        assert expected in step.command
        pasted = f"echo '{joins[step.login.partition('@')[0]]}' | " if "login" in step.command else ""
        return session.perform(step, shells[step.login], pasted + step.command)

    def running():
        jobs = [server.client.show(job.id) for job in server.client.jobs(all=True)]
        return sorted((job.user, task.index) for job in jobs for task in job.tasks if task.state == "running")

    for login in (box.alice, box.bob, box.cleo):
        login.env["CUDA_VISIBLE_DEVICES"] = "0,1"
        login.write("train.py", TRAIN)
    logins = {
        f"{login.name}@{login.machine.host}": login for login in (box.alice, box.bob, box.cleo, box2.alice, box2.bob)
    }
    shells = {name: Shell.of(login) for name, login in logins.items()}
    session = Session("docs/guides/gpu-box.md")
    steps = iter(session.steps)

    follow("--listen")
    server = Served(box.alice, {})
    joins = {name: re.search(r"taskyard://\S+", follow(f"token create {name}"))[0] for name in ("bob", "cleo")}
    follow("login")
    follow("login")

    follow("--array 1-6")
    until(lambda: running() == [("bob", 1), ("bob", 2)])
    follow("--seed 0")
    assert "0 of 2 GPUs free" in follow("why")
    seen = box.cleo.cli("ls").stdout
    assert "bob" in seen and "train.py" not in seen
    box.path("/tmp/end1").touch()
    until(lambda: running() == [("bob", 2), ("cleo", 0)])
    hers, his = until(lambda: box.cleo.cli("logs", "last").stdout), until(lambda: box.bob.cli("logs", "1.2").stdout)
    assert (hers, his) in [("cleo 0\n", "bob 1\n"), ("cleo 1\n", "bob 0\n")]

    follow("max_gpus_per_user")
    box.path("/tmp/end0").touch()
    follow("--preemptible")
    until(lambda: running() == [("bob", 2), ("bob", 7)])
    box.cleo.cli("run", "--gpus", 1, "--", "true")

    follow("login")
    assert follow("hostname").splitlines()[-1] == "box2"
    joins["alice"] = follow("token create alice").strip()
    follow("login")
    assert box.alice.cli("run", "--on", "alice@box2", "--", "hostname").stdout == "box2\n"
    follow("revoke")
    assert server.state_of("cleo@box") is None
    assert next(steps, None) is None
    session.save()
