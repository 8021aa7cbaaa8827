"""Snapshots with a root worker, across file systems, and through a failover."""

import os
import shutil
import tempfile
from contextlib import closing

import pytest

from tests.code.projects import PYTHON, Project, printed
from tests.failover.pair import Pair, status
from tests.machines import Machine
from tests.rig import kill, needs, until

pytestmark = pytest.mark.slow
AS_ALICE = """
git init -q project && cd project && echo "NAME = 'first'" > model.py
job=$(taskyard submit --hold --snapshot --on $1 --shell 'mkdir -p out; cat model.py > out/$TASKYARD_WORKER')
echo "NAME = 'second'" > model.py
taskyard release $job && taskyard wait $job && taskyard fetch $job && cat out/$1 && stat -c %U out out/$1
python -c "import model, taskyard; print(taskyard.Executor(on='$1').submit(lambda: model.NAME).result())"
"""


def test_a_root_worker_does_all_of_it_as_the_jobs_owner():
    needs(shutil.which("git"), "git")
    with closing(Machine("box")) as box:
        server = box.root.serve()
        server.admit(box.alice)
        for name, *options in (["near"], ["far", "--no-shared-files"]):
            server.add_worker(box.root, name, "--gpus", "none", *options, join=server.token(name, "worker"))
            said = box.alice.run("sh", "-ec", AS_ALICE, "sh", name).stdout.splitlines()
            assert said == ["NAME = 'first'", "alice", "alice", "second"]
        assert {path.lstat().st_uid for path in (box.alice.dir / ".cache").rglob("*")} == {box.alice.uid}


def test_files_are_copied_where_the_cache_is_on_another_file_system(rig, tmp_path):
    needs(os.stat("/dev/shm").st_dev != tmp_path.stat().st_dev, "/dev/shm on a file system of its own")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as cache:
        rig.start(worker=False).add_worker("here", "--cpus", 2, env={"TASKYARD_CACHE": cache})
        project = Project(rig, tmp_path / "project")
        job = project.submit(
            shell="exec >> all; echo {}; sleep 0.0{}; echo {}; ln -sf all last{}", array="1-9", snapshot=True
        )
        assert (printed(job), sorted(project.read("all").split())) == ([], sorted("123456789" * 2))
        assert (os.readlink(project.root / "last9"), list(project.root.glob("*.job-*"))) == ("all", [])
        rig.close()


def test_a_standby_takes_over_the_snapshot_and_the_files(rig, postgresql, tmp_path):
    pair = Pair(rig, postgresql.new_database())
    with closing(pair.site):
        pair.start_first().start_second()
        project, box = Project(pair.second, tmp_path / "project"), pair.site.machine("box")
        box.client, join = rig.client, pair.site.token("box", "worker")
        box.add_worker("far", "--shared", "--no-shared-files", env={"TASKYARD_JOIN": join})
        project.name_model("second")
        script = f"{PYTHON} train.py | tee {{}} latest; head -c 50000 /dev/zero > large{{}}"
        job = project.submit(shell=script, array="1-2", on="far", hold=True)
        job.task(1).release()
        job.task(1).wait()
        kill(rig.server_pid)
        until(lambda: status(pair.second).leader, "the takeover")
        job.release()
        assert printed(job) == ["second"] * 2
        assert sorted(job.fetch(tmp_path / "got").written) == ["1", "2", "large1", "large2", "latest"]
        assert ([each.tasks for each in job.show().code.by_version], b"second" in job.client.diff(job)) == (["1-2"], 1)
        job.client.prune_jobs(job)
        assert list(pair.files.glob("code/*/*")) == []
