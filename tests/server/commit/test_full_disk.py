"""The store on a small file system, which only the server's own mount namespace has."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from taskyard.model.errors import Unavailable
from tests.rig import kill, needs, until
from tests.server.plain_http import get
from tests.server.scripts import await_file

UNSHARE = ["unshare", "--map-root-user", "--mount"]


class SmallDisk:
    def __init__(self, rig):
        self._rig = rig
        rig.home.create()
        os.mkdir(rig.home.store)
        script = 'mount -t tmpfs -o size=40m,mode=700 tmpfs "$0" && echo mounted && exec cat'
        self._holder = subprocess.Popen(
            [*UNSHARE, "sh", "-c", script, rig.home.store], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.mounted = self._holder.stdout.readline() == b"mounted\n"
        self.path = Path(f"/proc/{self._holder.pid}/root{rig.home.store}")

    def start_server(self):
        enter = ["nsenter", "--target", str(self._holder.pid), "--user", "--mount", "--preserve-credentials"]
        assert self._rig.spawn("server", "start", "--no-worker", prefix=enter).wait(60) == 0

    def fill(self):
        """Until no submission fits. Returns those that did, in room that the database had already."""
        with suppress(OSError), open(self.path / "filler", "ab", buffering=0) as filler:
            while True:
                filler.write(bytes(65536))
        taken = []
        with pytest.raises(Unavailable, match=r"cannot save.*\n.*prune"):
            for _ in range(5000):
                taken.append(self._rig.submit(["true"], hold=True).id)
        return taken

    def close(self):
        self._holder.communicate()


@pytest.fixture
def disk(rig):
    made = SmallDisk(rig)
    try:
        needs(made.mounted, "root, or user namespaces, to mount a small disk")
        made.start_server()
        rig.client.config(max_memory_percent=100)
        rig.add_worker("w", "--cpus", 2, "--gpus", "none")
        yield made
    finally:
        made.close()


@pytest.mark.parametrize("killed", [False, True])
def test_nothing_unsaved_is_acknowledged_and_work_resumes_unaided(rig, disk, killed):
    job = rig.submit(shell=f"echo x >> f; {await_file('go')}; seq 300000; touch ended", rerun="never")
    rig.wait_for(job, "running")
    taken = disk.fill()
    (rig.dir / "go").touch()
    until((rig.dir / "ended").exists)
    if killed:
        kill(rig.server_pid)
        disk.start_server()
    until(lambda: "cannot save" in (rig.client.status().problem or ""), "the server to say what is wrong")
    assert job.state == "running"
    # A small commit may yet fit into the room that a failed one left, and clear the problem until the next fails.
    until(lambda: get(rig, "/healthz") == (503, "failing\n"), "the health check to fail")

    (disk.path / "filler").unlink()
    assert job.wait(60) == "succeeded"
    assert job.logs().split() == [b"%d" % n for n in range(1, 300_001)]
    assert rig.lines("f") == ["x"]
    assert [each.id for each in rig.client.jobs(all=True)] == [job.id, *taken]
    assert rig.client.status().problem is None


def test_prune_works_on_a_full_disk_again_and_again(rig, disk):
    for _ in range(2):
        old = rig.submit(shell="head -c 50000 /dev/zero", array="1-200")
        assert old.wait(60) == "succeeded"
        disk.fill()
        rig.cli("prune", "--older-than", "0s")
        assert old.show().pruned
        until(lambda: rig.client.status().problem is None, "the problem to clear")
        (disk.path / "filler").unlink()


def test_prune_works_while_waiting_output_takes_whatever_room_appears(rig, disk):
    old = rig.submit(["true"], each=[f"{n:01000}" for n in range(3000)], hold=True)
    old.cancel()
    chatty = rig.submit(shell=f"{await_file('go')}; head -c 50000000 /dev/zero; touch ended")
    rig.wait_for(chatty, "running")
    disk.fill()
    (rig.dir / "go").touch()
    until((rig.dir / "ended").exists)
    assert rig.client.prune("0s") == 1
    assert old.show().pruned
    assert (disk.path / "spare").stat().st_blocks > 0


def test_with_no_worker_the_server_notices_by_itself_that_there_is_room_again(rig, disk):
    rig.client.drain("w")
    os.kill(rig.worker().pid, signal.SIGTERM)
    until(lambda: rig.worker().state == "stopped", "the worker to leave")
    (disk.path / "spare").unlink()
    disk.fill()
    (disk.path / "filler").unlink()
    until(lambda: rig.client.status().problem is None, "the problem to clear")
    until(lambda: (disk.path / "spare").exists(), "the spare file")
