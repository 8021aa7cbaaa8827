"""A background server outlives an upgrade of the package."""

import re
import shutil
from pathlib import Path

import pytest

import taskyard
from taskyard.model.protocol import PROTOCOL
from tests.rig import is_alive, until
from tests.server.scripts import GATED

OTHER = PROTOCOL + 100


@pytest.fixture
def installed(tmp_path):
    """A copy of the package, and the variables under which commands use it."""
    half_written = shutil.ignore_patterns("*.pyc.*")  # by other tests' processes, which then rename them
    shutil.copytree(Path(taskyard.__file__).parent, tmp_path / "site" / "taskyard", ignore=half_written)
    return {"PYTHONPATH": str(tmp_path / "site")}


def upgrade(installed):
    path = Path(installed["PYTHONPATH"], "taskyard", "model", "protocol.py")
    path.write_text(re.sub(r"(?m)^PROTOCOL = \d+", f"PROTOCOL = {OTHER}", path.read_text()))


@pytest.mark.parametrize("command", [["submit", "--", "true"], ["worker", "--name", "new", "--gpus", "none"]])
def test_another_protocol_is_refused_with_both_versions_and_the_remedy(rig, installed, command):
    rig.start(worker=False)
    upgrade(installed)
    complaint = rig.cli(*command, env=installed, status=1).stderr
    assert f"protocol {PROTOCOL} " in complaint
    assert f"protocol {OTHER}" in complaint
    assert "taskyard server restart" in complaint
    assert (rig.client.jobs(), rig.client.workers()) == ([], [])


@pytest.mark.slow
def test_a_restart_crosses_an_upgrade_and_running_tasks_carry_on(rig, installed):
    rig.env |= installed
    rig.start(max_memory_percent=100)
    job = rig.submit(shell=GATED, rerun="never")
    until(lambda: rig.lines("started"))
    old_server = rig.server_pid
    upgrade(installed)
    restart = rig.spawn("server", "restart")
    until(lambda: rig.server_pid not in (None, old_server), "the new server")
    (rig.dir / "go").touch()
    assert restart.wait(60) == 0
    rig.cli("wait", job)
    assert rig.cli("logs", job).stdout == "done\n"
    assert len(rig.lines("started")) == 1
    assert rig.cli("run", "--", "echo", "new").stdout == "new\n"


@pytest.mark.slow
def test_a_worker_of_the_last_protocol_shows_as_upgrading_and_still_obeys_a_cancel(rig, installed):
    rig.env |= installed
    rig.start(max_memory_percent=100)
    job = rig.submit(shell="echo $$ > pid; exec sleep 900")
    until(lambda: rig.lines("pid"))
    upgrade(installed)
    rig.cli("server", "backup", "backup.db")
    rig.cli("server", "restart")
    assert [worker["state"] for worker in rig.json("workers")] == ["upgrading"]
    rig.cli("cancel", job)
    until(lambda: not is_alive(int(rig.lines("pid")[0])), "the task to be stopped")
    until(lambda: [worker["state"] for worker in rig.json("workers")] == ["ready"], "the worker to be upgraded")
