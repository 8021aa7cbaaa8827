"""docs/guides/gpu-box.md, with real accounts and two made-up GPUs."""

import pytest

from tests.machines import Served
from tests.rig import until
from tests.test_docs import blocks

TRAIN = """
import getpass, os, pathlib, sys, time
print(getpass.getuser(), os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
while not pathlib.Path(f"/tmp/end{sys.argv[2]}").exists():
    time.sleep(0.05)
"""


@pytest.mark.slow
def test_three_people_share_two_gpus(box):
    def run(login, block, **options):
        assert login.name.title() in block.splitlines()[0]
        return login.run("sh", "-ec", block, **options)

    def running():
        jobs = [server.client.show(job.id) for job in server.client.jobs(all=True)]
        return sorted((job.user, task.index) for job in jobs for task in job.tasks if task.state == "running")

    serve, log_in, sweep, ask, cap, fill, revoke = blocks("docs/guides/gpu-box.md", "sh")
    for login in (box.alice, box.bob, box.cleo):
        login.env["CUDA_VISIBLE_DEVICES"] = "0,1"
        login.write("train.py", TRAIN)
    joins = run(box.alice, serve).stdout.split()
    server = Served(box.alice, {})
    for login, join in zip((box.bob, box.cleo), joins, strict=True):
        run(login, log_in, input=join)

    run(box.bob, sweep)
    until(lambda: running() == [("bob", 1), ("bob", 2)])
    seen = run(box.cleo, ask).stdout
    assert "bob" in seen and "0 of 2 GPUs free" in seen and "train.py" not in seen
    assert "one of your own" not in seen  # she has one
    box.path("/tmp/end1").touch()
    until(lambda: running() == [("bob", 2), ("cleo", 0)])
    hers, his = until(lambda: box.cleo.cli("logs", "last").stdout), until(lambda: box.bob.cli("logs", "1.2").stdout)
    assert (hers, his) in [("cleo 0\n", "bob 1\n"), ("cleo 1\n", "bob 0\n")]

    run(box.alice, cap)
    box.path("/tmp/end0").touch()
    run(box.bob, fill)
    until(lambda: running() == [("bob", 2), ("bob", 7)])
    box.cleo.cli("run", "--gpus", 1, "--", "true")
    assert "taskyard forget cleo@box" in run(box.alice, revoke).stderr
