"""`taskyard machines`, with a real ssh and sshd."""

from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import taskyard
from taskyard.model.messages.endpoint import parse_endpoint
from tests.rig import TASKYARD, until
from tests.ssh.lab import Lab

pytestmark = pytest.mark.slow
WAITS = "echo started >> starts; until [ -e go ]; do sleep 0.05; done; echo done"


@pytest.fixture
def lab():
    with closing(Lab("gpu1")) as made:
        yield made


def start_waiting_task(lab, remote):
    job = lab.client.submit(shell=WAITS, cwd=remote.alice.home)
    until(lambda: job.state == "running")
    return job


def finish(job, remote):
    remote.alice.write("go", "")
    assert (job.wait(), job.logs(), remote.alice.lines("starts")) == ("succeeded", b"done\n", ["started"])


def test_each_failure_to_add_a_machine_says_why_and_leaves_nothing(lab):
    (gpu1,) = lab.remotes

    def refusal(*arguments):
        said = lab.alice.cli("machines", "add", *arguments, status=1).stderr
        assert (lab.machines(), (gpu1.alice.dir / ".taskyard").exists()) == ({}, False)
        return said

    assert "error: 10.99.0.77: ssh failed: ssh: connect to host 10.99.0.77" in refusal("10.99.0.77")
    assert "Permission denied" in refusal("bob@gpu1")

    gpu1.root.run("mount", "--bind", "/dev/null", "/usr/bin/python3")
    assert "it has no Python 3.11 or later" in refusal("gpu1")
    gpu1.root.run("umount", "/usr/bin/python3")

    (gpu1.alice.dir / ".taskyard").mkdir()
    gpu1.root.run("mount", "-t", "tmpfs", "-o", f"size=2m,uid={gpu1.alice.uid}", "none", "/home/alice/.taskyard")
    said = lab.alice.cli("machines", "add", "gpu1", status=1).stderr
    assert "cannot install Taskyard there" in said and "No space left on device" in said
    assert list((gpu1.alice.dir / ".taskyard").iterdir()) == []
    gpu1.root.run("umount", "/home/alice/.taskyard")
    (gpu1.alice.dir / ".taskyard").rmdir()

    gpu1.new_host_key()
    said = refusal("gpu1")
    assert "has changed" in said and "Host key verification failed" in said


def test_tasks_outlive_a_cut_cable_and_a_changed_host_key(lab):
    (gpu1,) = lab.remotes
    lab.alice.cli("machines", "add", "gpu1", "--cpus", 1)
    job = start_waiting_task(lab, gpu1)
    gpu1.cable.cut()
    assert "Its tasks carry on" in lab.wait_for("gpu1", "unreachable")["problem"]
    assert lab.alice.cli("machines", "remove", "absent", status=1).stderr.count("no machine named") == 1
    key = gpu1.path("/run/host_key").read_bytes()
    gpu1.new_host_key()
    gpu1.cable.mend()
    until(lambda: "Host key verification failed" in lab.machines()["gpu1"]["problem"])
    gpu1.alice.write("go", "")
    gpu1.path("/run/host_key").write_bytes(key)
    gpu1.path("/run/host_key.pub").unlink()
    lab.alice.cli("machines", "add", "gpu1", "--cpus", 1)
    finish(job, gpu1)

    job = lab.client.submit(["sleep", "600"], cwd="/")
    until(lambda: job.state == "running")
    assert "removed gpu1" in lab.alice.cli("machines", "remove", "--force", "gpu1").stderr
    assert job.state == "waiting"
    until(lambda: not gpu1.alices_processes())


def test_a_machine_follows_an_upgrade_survives_a_reboot_and_is_removed(lab):
    (gpu1,) = lab.remotes
    gpu1.allow_units()
    assert "reboot" not in lab.alice.cli("machines", "add", "alice@gpu1", "--label", "site=a").stderr
    folder = gpu1.path(lab.machines()["gpu1"]["folder"])

    # The machine's socket is not the owner's, and its token is on no command line.
    socket = f"unix:{folder}/state/server.sock"
    with pytest.raises(taskyard.TaskyardError, match="no token"):
        taskyard.Client(socket).jobs()
    token = parse_endpoint((folder / "state/worker.join").read_text()).token
    with pytest.raises(taskyard.TaskyardError, match="can only attach workers"):
        taskyard.Client(f"{socket}#{token}").jobs()
    for process in gpu1.processes() + lab.laptop.processes():
        with suppress(psutil.NoSuchProcess):
            assert token not in "".join(process.cmdline())
    assert lab.laptop.root.run("ss", "--no-header", "--listening", "--tcp").stdout == ""

    job = start_waiting_task(lab, gpu1)
    newer = lab.give(Path(taskyard.__file__).parent, "taskyard")
    init = lab.laptop.path(newer) / "__init__.py"
    init.write_text(init.read_text().replace(taskyard.__version__, "99.0"))
    lab.alice.cli("server", "restart", env={"PYTHONPATH": lab.alice.home})
    assert lab.wait_for("gpu1", "upgrading")["versions"] == [taskyard.__version__]
    finish(job, gpu1)
    assert lab.wait_for("gpu1", "ready")["versions"] == ["99.0"]
    assert len(list((folder / "releases").iterdir())) == 1

    for process in gpu1.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    lab.wait_for("gpu1", "unreachable")
    gpu1.alice.run("systemctl", "--user", "start")
    until(lambda: any("worker.agent" in line for line in gpu1.alices_processes()), "the unit's worker")
    gpu1.start_sshd()
    lab.wait_for("gpu1", "ready")

    (gpu1.alice.dir / "go").unlink(), (gpu1.alice.dir / "starts").unlink()
    job = start_waiting_task(lab, gpu1)
    removing = lab.alice.spawn("remove", *TASKYARD, "machines", "remove", "gpu1")
    until(lambda: "waiting for 1 task" in lab.laptop.log("remove"))
    finish(job, gpu1)
    assert (removing.wait(), lab.machines(), lab.client.workers()) == (0, {}, [])
    assert not (gpu1.alice.dir / ".taskyard").exists()
    assert list(gpu1.alice.dir.glob(".config/systemd/user/*")) == []
    until(lambda: not gpu1.alices_processes())
