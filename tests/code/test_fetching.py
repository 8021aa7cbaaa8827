"""A worker without the submitter's files gets the snapshot by itself, and sends back what its tasks write."""

import hashlib
import os

import pytest

import taskyard
from taskyard.client.code import fetching
from taskyard.model.code.bodies import ReturnedFile, WrittenFile
from tests.access.peers import ask
from tests.code.projects import PYTHON, printed


def test_run_sends_the_project_and_fetches_what_a_sweep_wrote(project):
    project.write({"data/in": "ignored", "sub/keep": ""})
    script = f"[ ! -e ../data ] && mkdir -p out && {PYTHON} ../train.py > out/{{}}.txt && touch gone{{}} && rm gone{{}}"
    done = project.rig.cli("run", "--on=far", "--array=1-4", "--shell", script, cwd=project.root / "sub")
    assert "fetched 4 files" in done.stderr
    assert {path.name: path.read_text() for path in (project.root / "sub/out").iterdir()} == {
        f"{n}.txt": "first\n" for n in range(1, 5)
    }
    code = project.client.show("last").code
    assert (code.snapshot, code.versions, code.files) == (True, 1, 4)


@pytest.mark.parametrize("option", ["snapshot", "cwd"])
def test_no_snapshot_goes_there_when_the_user_says_so(project, option):
    job = project.submit(["pwd"], on="far", **{"snapshot": {"snapshot": False}, "cwd": {"cwd": project.root}}[option])
    (directory,) = printed(job)
    assert ("/cache/" in directory, directory == str(project.root)) == (False, option == "cwd")
    assert not job.show().code.snapshot


def test_a_failed_tasks_files_are_fetched_later_whole_and_with_their_modes(project, tmp_path):
    script = "head -c 9000000 /dev/urandom > big; sha256sum big; : > empty; cp model.py tool; chmod +x tool; false"
    job = project.submit(shell=script, on="far")
    assert f"taskyard fetch {job}" in project.rig.cli("wait", job, status=1).stderr
    project.rig.cli("fetch", job, target := tmp_path / "new/folder")
    assert hashlib.sha256((target / "big").read_bytes()).hexdigest() == job.logs().decode().split()[0]
    assert {path.name: os.access(path, os.X_OK) for path in target.iterdir()} == {"big": 0, "empty": 0, "tool": 1}
    again = project.rig.json("fetch", job, target)
    assert (again["written"], again["unchanged"]) == ([], 3)
    before = project.stored_bytes()
    project.client.prune_jobs(job)
    assert project.stored_bytes() <= before - 9_000_000


def test_collect_narrows_them(project, tmp_path):
    script = "mkdir -p plots/a runs; touch plots/a/1.png runs/m.json top.json model.pt runs/log"
    job = project.submit(shell=script, on="far", collect=["plots/", "**/*.json"])
    assert (printed(job), sorted(job.fetch(tmp_path / "got").written)) == (
        [],
        ["plots/a/1.png", "runs/m.json", "top.json"],
    )
    for options in ({"collect": "/etc/*"}, {"collect": "a", "snapshot": False}, {"collect": ""}):
        with pytest.raises(taskyard.BadInput, match="--collect"):
            project.train(**options)


def test_an_older_local_file_is_replaced_and_a_newer_one_is_kept(project):
    project.write({"old.txt": "before"})
    os.utime(project.root / "old.txt", (1e9, 1e9))
    job = project.submit(shell="echo task | tee old.txt new.txt", on="far")
    job.wait()
    project.write({"new.txt": "mine"})
    for _ in range(2):
        said = project.rig.cli("fetch", job, status=1).stderr
        assert f"new.txt.job-{job}" in said
        assert [project.read(name) for name in ("old.txt", "new.txt", f"new.txt.job-{job}")] == [
            "task\n",
            "mine",
            "task\n",
        ]
    assert len(list(project.root.glob("new.txt*"))) == 2
    project.rig.cli("fetch", job, "--force")
    assert project.read("new.txt") == "task\n"


def test_a_later_fetch_replaces_what_an_earlier_one_wrote(project):
    job = project.submit(
        shell="echo {} >> all.txt; rm -f gone; [ {} = 2 ] || touch gone", array="1-2", on="far", hold=True
    )
    for index, wanted in ((1, "1\n"), (2, "1\n2\n")):
        job.task(index).release()
        job.task(index).wait()
        assert (job.fetch(project.root).renamed, project.read("all.txt")) == ({}, wanted)
    assert job.show().code.files == 1


@pytest.mark.slow
def test_two_workers_versions_of_a_file_are_both_kept(project):
    second = project.rig.add_worker("far2", "--no-shared-files", "--host", "far2")
    job = project.submit(shell="echo $TASKYARD_WORKER > who", nodes=2, on=["far", "far2"])
    assert (printed(job), len(job.fetch(project.root).renamed)) == ([], 1)
    assert sorted(path.read_text() for path in project.root.glob("who*")) == ["far\n", "far2\n"]
    second.terminate()
    second.wait()


def test_nothing_is_written_outside_the_target(project, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("mine")
    script = f"mkdir linked; echo x | tee linked/a pointer plain; ln -s {outside} theirs; mkdir .git; touch .git/config"
    job = project.submit(shell=script, on="far")
    job.wait()
    (project.root / "linked").symlink_to(outside)
    (project.root / "pointer").symlink_to(outside / "file")
    done = job.fetch(project.root, force=True)
    assert (sorted(done.written), len(done.problems)) == (["plain", f"pointer.job-{job}"], 1)
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"file": "mine"}


@pytest.mark.parametrize("path", [b"../outside", b"a/../../outside", b"ABSOLUTE", b".git/hooks/pre-commit", b"a//b"])
def test_a_path_that_leads_elsewhere_is_refused_by_the_client_too(project, tmp_path, path):
    path = path.replace(b"ABSOLUTE", os.fsencode(tmp_path / "outside"))
    target = fetching._Target(project.client._connection, 1, os.fsencode(project.root), 0, force=True)
    target.take(ReturnedFile(1, WrittenFile(path=path, digest="0" * 64, content=b"x"), []))
    assert (target.done.written, len(target.done.problems), (tmp_path / "outside").exists()) == ([], 1, False)


def test_the_server_refuses_such_a_path(project):
    job = project.train(hold=True)
    body = {"folder": "0" * 16, "files": [{"path": "Li4veA==", "digest": "0" * 64}]}  # ../x
    assert ask(project.client.endpoint, "POST", f"/api/v1/jobs/{job}/files", body)[0] == 400


def test_a_cancelled_tasks_files_come_back(project):
    job = project.submit(shell="echo saved > ckpt; echo ready; exec sleep 60", on="far")
    next(page for page in project.client.output(job, taskyard.model.api.OutputQuery(), follow=True) if page.pieces)
    job.cancel()
    job.wait()
    assert job.fetch(project.root).written == ["ckpt"]


@pytest.mark.parametrize("worker", ["here", "far"])
def test_setup_runs_once_in_the_snapshot_and_its_products_stay_there(project, tmp_path, worker):
    setup = f"echo ran >> {tmp_path}/./setups; cp model.py built.py; mkdir out"
    script = f"{PYTHON} -c 'import built; print(built.NAME)'; ls out; touch out/$TASKYARD_JOB_ID"
    project.write({".gitignore": "out/*\n"})
    jobs = [project.submit(shell=script, setup=setup, snapshot=True, on=worker, hold=True) for _ in range(2)]
    project.name_model("second")
    for job in jobs:
        job.release()
        assert printed(job)[0] == "first"
        job.fetch(project.root)
    assert sorted(os.listdir(project.root / "out")) == sorted(map(str, jobs))
    assert ((tmp_path / "setups").read_text(), (project.root / "built.py").exists()) == ("ran\n", False)


def test_an_ignored_file_that_a_task_appends_to_loses_no_lines(project):
    project.write({"data/results.csv": "old\n"})
    os.utime(project.root / "data/results.csv", (1e9, 1e9))
    done = project.rig.cli("run", "--on=far", "--shell", "mkdir data; echo new >> data/results.csv")
    assert (kept := f".taskyard-replaced/{project.client.job('last')}") in done.stderr
    assert (project.read("data/results.csv"), project.read(f"{kept}/data/results.csv")) == ("new\n", "old\n")
    assert project.git("status", "--porcelain") == b""


def test_a_task_gets_the_files_of_a_job_that_it_runs_into_its_own_folder(project):
    inner = f"{PYTHON} -m taskyard run --on=far --shell 'echo inner > made'"
    job = project.submit(shell=f"{inner} && cat made", on="far")
    assert (printed(job), (project.root / "made").exists()) == (["inner"], False)
    assert job.fetch(project.root).written == ["made"]


def test_what_an_installer_leaves_in_the_project_stays_on_the_worker(project):
    job = project.submit(shell="mkdir lab.egg-info; touch lab.egg-info/PKG-INFO result", on="far")
    assert (printed(job), job.fetch(project.root).written) == ([], ["result"])
