"""`--snapshot` on a worker that has the submitter's directory."""

import os
import random
import signal
import subprocess
import time
import venv
from pathlib import Path

import psutil
import pytest

import taskyard
from taskyard.model import limits
from tests.code.projects import PYTHON, Project, detail, printed
from tests.rig import is_alive, kill, until


def test_it_runs_the_project_as_it_was_however_that_is_edited(project):
    project.write({"sub/run.sh": f"#!/bin/sh\ncd .. && {PYTHON} train.py && cat notes alias && ls *.py", "notes": "a "})
    (project.root / "sub/run.sh").chmod(0o755)
    (project.root / "alias").symlink_to("notes")
    relative = project.submit(["./run.sh"], folder="sub", snapshot=True, hold=True)
    full = project.submit([PYTHON, project.root / "train.py"], snapshot=True, hold=True)
    project.name_model("second")
    project.write({"notes": "b ", "conftest.py": ""})
    (project.root / "train.py").unlink()
    project.client.release([relative, full])
    assert (printed(relative), printed(full)) == (["first", "a", "a", "model.py", "train.py"], ["first"])


def test_a_submodule_is_part_of_it(project, tmp_path):
    project.git("clone", "-q", project.root, tmp_path / "library")
    project.git("submodule", "add", "-q", tmp_path / "library", "lib")
    project.commit()
    job = project.submit([PYTHON, "lib/train.py"], snapshot=True, hold=True)
    project.write({"lib/model.py": "NAME = 'second'\n"})
    assert b"+NAME = 'second'" in project.client.diff(project.train(hold=True))
    job.release()
    assert printed(job) == ["first"]


def test_ignored_data_is_readable_and_what_tasks_write_ends_up_in_the_real_directory(project):
    project.write({"data/in.txt": "data", "../beside.txt": "beside", "tracked.log": "old\n", "data/model.pt": "old"})
    script = """
        cat data/in.txt; echo; cat ../beside.txt; echo
        mkdir -p out/{} empty; echo {} > out/{}/result; echo {} > data/{}.txt
        echo {} >> all.txt; echo {} >> tracked.log
        echo new > data/t{}; mv data/t{} data/model.pt
        echo {} > scratch{}; sleep 0.05; rm scratch{}; echo up > ../up.txt
    """
    job = project.submit(shell=script, array="1-6", snapshot=True, error="logs/{index}.err")
    assert printed(job) == ["data", "beside"] * 6
    numbers = list("123456")
    assert sorted(project.read("all.txt").split()) == numbers
    assert sorted(project.read("tracked.log").split()) == [*numbers, "old"]
    assert [project.read(f"out/{n}/result") + project.read(f"data/{n}.txt") for n in "16"] == ["1\n1\n", "6\n6\n"]
    assert (project.read("data/model.pt"), project.read("../up.txt"), project.read("logs/6.err")) == (
        "new\n",
        "up\n",
        "",
    )
    assert (project.root / "empty").is_dir()
    assert not [path for path in project.root.iterdir() if path.is_symlink() or "scratch" in path.name]


def test_each_task_of_a_pipeline_finds_what_its_parent_wrote(project):
    first = project.submit(
        shell="sleep 0.05; echo {} > part{}.txt", array="1-4", max_running=1, snapshot=True, hold=True
    )
    second = project.submit(shell="cat part{}.txt", array="1-4", after_each=first, snapshot=True)
    first.release()
    assert printed(second) == list("1234")


def test_a_running_tasks_files_appear_and_a_rerun_finds_its_checkpoint(project):
    job = project.submit(shell="[ -e ckpt ] && cat ckpt && exit; echo saved > ckpt; exec sleep 60", snapshot=True)
    until((project.root / "ckpt").exists)
    job.requeue()
    assert printed(job) == ["saved"]


def test_it_never_overwrites_an_edit_that_was_made_meanwhile(project):
    job = project.submit(shell="echo task >> model.py", snapshot=True, hold=True)
    project.name_model("mine")
    job.release()
    assert f"model.py.job-{job}" in detail(job)
    assert (project.read("model.py"), project.read(f"model.py.job-{job}")) == (
        "NAME = 'mine'\n",
        "NAME = 'first'\ntask\n",
    )


def test_a_task_whose_files_cannot_be_delivered_fails_and_says_where_they_are(project):
    job = project.submit(
        shell=f"mkdir out; echo kept > out/a; echo > {project.root.parent}/./project/out", snapshot=True
    )
    assert job.wait() == "failed"
    assert Path(detail(job).rpartition(" ")[2], "out/a").read_text() == "kept\n"


def test_a_failed_delivery_is_journalled_before_the_server_hears_of_it(rig, tmp_path):
    """Otherwise the next agent would report a success, once the folder's collector had gone."""
    rig.start(worker=False).add_worker("here")
    project, gate = Project(rig, tmp_path / "project"), tmp_path / "gate"
    project.write({"notes": ""})
    script = f"until [ -e {gate} ]; do sleep 0.01; done; mkdir out; echo a > out/a; echo > {tmp_path}/./project/out"
    job, server = project.submit(shell=script, snapshot=True), rig.server_pid
    until(lambda: job.show().state == "running")
    os.kill(server, signal.SIGSTOP)
    try:
        gate.touch()
        (journal,) = Path(rig.home.path).glob("**/journal")
        until(lambda: b"could not be delivered" in journal.read_bytes(), "the journal to have the failure")
    finally:
        os.kill(server, signal.SIGCONT)
    assert job.wait() == "failed"


def test_a_delivery_after_the_job_was_lost_says_that_the_job_is_over(rig, tmp_path):
    rig.start(worker=False)
    agent = rig.agent_pid(rig.add_worker("far", "--no-shared-files").pid)
    project, gate = Project(rig, tmp_path / "project"), tmp_path / "gate"
    script = f"echo a > out; touch {gate}.up; until [ -e {gate} ]; do sleep 0.01; done; echo b > out; rm {gate}"
    job = project.submit(shell=script, on="far", rerun="never")
    until(gate.with_suffix(".up").exists, "the task to start")
    os.kill(agent, signal.SIGSTOP)
    try:
        rig.client.config(unreachable_after="1s", lost_after="1s")
        assert job.wait(60) == "lost"
        gate.touch()
        until(lambda: not gate.exists(), "the task to end")
    finally:
        os.kill(agent, signal.SIGCONT)
    until(lambda: "could not be delivered" in detail(job), "the worker to report the delivery")
    assert "the job is over" in detail(job) and "TASKYARD_SERVER" not in detail(job)
    assert Path(detail(job).rpartition(" ")[2], "out").read_text() == "b\n"


FINDER = """
import importlib.util, sys
class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "mapped":
            return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.append(Finder)
"""


def test_an_editable_install_leaks_no_newer_code(project):
    files = ["src/listed/__init__.py", "lib/mapped/__init__.py", "lib/mapped/part.py", "extra/found.py"]
    project.write(dict.fromkeys(files, "print('old')\n") | {".gitignore": ".venv\n"})
    venv.create(project.root / ".venv", symlinks=True)
    (packages,) = project.root.glob(".venv/lib/*/site-packages")
    (packages / "project.pth").write_text(f"{project.root}/src\nimport finder\n")
    (packages / "finder.py").write_text(FINDER.format(f"{project.root}/lib/mapped/__init__.py"))
    project.write({"../other/sitecustomize.py": "print('shadowed')"})
    env = {"PYTHONPATH": f"{project.root}/extra:{project.root.parent}/other"}
    command = [".venv/bin/python", "-c", "import listed, mapped.part, found"]
    job = project.submit(command, snapshot=True, hold=True, env=env)
    project.write(dict.fromkeys(files, "print('newer')\n"))
    assert subprocess.check_output(command, cwd=project.root, env=env).split() == [b"shadowed", *[b"newer"] * 4]
    job.release()
    assert printed(job) == ["shadowed", *["old"] * 4]


def test_requeue_reruns_the_stored_code_and_retry_takes_the_present(project):
    job = project.submit(shell=f"{PYTHON} train.py; false", snapshot=True)

    def after(*command):
        job.wait()
        project.rig.cli(*command, job)
        job.wait()
        return job.logs().decode().strip()

    project.name_model("second")
    assert [after("requeue"), after("retry", "--same-code"), after("retry")] == ["first", "first", "second"]
    project.name_model("third")
    assert (after("requeue"), b"second" in project.client.diff(job), job.show().code.versions) == ("second", True, 2)


def test_a_retry_does_not_change_the_code_of_tasks_that_still_wait(project):
    job = project.submit(shell=f"{PYTHON} train.py; false", array="1-2", snapshot=True, hold=True)
    job.task(1).release()
    job.task(1).wait()
    project.name_model("second")
    with pytest.raises(taskyard.TaskyardError, match="--same-code"):
        job.retry()
    job.release()
    job.wait()
    assert job.logs().split() == [b"first", b"first"]


@pytest.mark.parametrize("worker", ["here", "far"])
def test_a_job_that_a_task_submits_runs_the_same_snapshot(project, worker):
    job = project.submit(
        shell=f"{PYTHON} -m taskyard submit --on {worker} -- {PYTHON} train.py", snapshot=True, hold=True
    )
    project.name_model("second")
    job.release()
    assert printed(project.client.job(printed(job)[0])) == ["first"]


def test_an_edit_sends_little_and_pruning_frees_what_no_job_needs(project):
    text = random.Random(1).randbytes
    project.write({f"lib/{n // 50}/{n}.py": text(1000).hex() for n in range(500)} | {"large": text(9_000_000)})
    project.commit()
    before = project.stored_bytes()
    first = project.submit(["cksum", "large"], snapshot=True)
    whole = project.stored_bytes()
    project.write({"lib/3/160.py": "edited"})
    second = project.submit(["cat", "lib/3/160.py"], snapshot=True, hold=True)
    assert (whole - before > 10_000_000, project.stored_bytes() - whole < 100_000) == (True, True)
    assert printed(first) == subprocess.check_output(["cksum", "large"], cwd=project.root, text=True).split()

    project.client.prune_jobs(first)
    second.release()
    assert printed(second) == ["edited"]
    project.client.prune_jobs(second)
    assert project.stored_bytes() <= before
    assert printed(project.submit(["cat", "lib/3/160.py"], snapshot=True)) == ["edited"]


def test_a_snapshot_past_the_limit_is_refused_without_reading_it(project):
    for name, size in (("huge.bin", 10**12), ("also.bin", limits.MAX_SNAPSHOT_BYTES)):
        project.write({name: ""})
        os.truncate(project.root / name, size)
    for options in (["--snapshot"], []):  # the latter since the cluster has a worker that would need it
        said = project.rig.cli("submit", *options, "--", "true", status=2).stderr
        assert said.index("limit of 200M") < said.index("huge.bin (931") < said.index("also.bin (200M)")
    assert printed(project.train(snapshot=False)) == ["first"]


@pytest.mark.slow
def test_a_large_project_is_stored_only_once_a_worker_needs_it(yard, tmp_path):
    project = Project(yard, tmp_path / "project")
    project.write({"large": bytes(16 * 2**20)})
    early = project.train(on="far")
    assert project.stored_bytes() < 1000
    yard.add_worker("far", "--no-shared-files")
    assert "no worker needed it" in detail(early)
    early.retry()
    assert printed(early) == ["first"]


@pytest.mark.slow
def test_the_snapshot_and_a_finished_tasks_files_outlast_the_deaths_of_server_and_agent(rig, tmp_path):
    rig.start(worker=False)
    project = Project(rig, tmp_path / "project")
    gate = tmp_path / "gate"
    job = project.submit(
        shell=f"until [ -e {gate} ]; do sleep 0.01; done; {PYTHON} train.py > out; rm {gate}", on="far"
    )
    project.name_model("second")
    kill(rig.server_pid)
    rig.start(worker=False)
    worker = rig.add_worker("far", "--no-shared-files")
    rig.wait_for(job, "running")
    kill(rig.server_pid)
    gate.touch()
    journal = Path(rig.home.file("workers/far/journal"))
    until(lambda: b"exited" in journal.read_bytes(), "the task's end")
    kill(rig.agent_pid(worker.pid))
    rig.start(worker=False)
    assert (printed(job), len(job.show().tasks[0].attempts)) == ([], 1)
    assert job.fetch(project.root).written == ["out"]
    assert project.read("out") == "first\n"


def test_a_link_with_a_full_path_in_the_project_leads_to_the_snapshot(project):
    (project.root / "alias.py").symlink_to(project.root / "model.py")
    job = project.submit(shell="cat alias.py", snapshot=True, hold=True)
    project.name_model("second")
    job.release()
    assert printed(job)[-1] == "'first'"


def test_new_folders_keep_their_modes_and_new_links_outlast_the_work_folder(project):
    printed(project.submit(shell='umask 027; mkdir runs; ln -s "$PWD/runs" latest', snapshot=True))
    assert (project.root / "runs").stat().st_mode & 0o777 == 0o750
    assert (project.root / "latest").readlink() == project.root / "runs"


def test_a_task_that_rotates_ignored_files_loses_none(project):
    project.write({".gitignore": "*.pt\nout*\n", "a.pt": "a", "b.pt": "b", "out/log": "old"})
    script = "mv b.pt c.pt; mv a.pt b.pt; printf new > a.pt; mv out out.1; mkdir out; printf new > out/log"
    printed(project.submit(shell=script, snapshot=True))
    names = "a.pt", "b.pt", "c.pt", "out/log", "out.1/log"
    assert [project.read(name) for name in names] == ["new", "a", "b", "new", "old"]
    printed(project.submit(shell="mv b.pt t.pt; mv c.pt b.pt; mv t.pt c.pt", snapshot=True))
    assert (project.read("b.pt"), project.read("c.pt")) == ("b", "a")
    assert not [path for path in project.root.iterdir() if path.is_symlink()]


def test_a_task_that_moves_an_ignored_file_into_an_ignored_folder_loses_none(project):
    project.write({".gitignore": "*.pt\nold\n", "a.pt": "a", "b.pt": "b", "old/first/notes": ""})
    script = "mv a.pt old/; mv b.pt old/first/1.pt; printf new > a.pt; printf new > b.pt"
    printed(project.submit(shell=script, snapshot=True))
    assert [project.read(name) for name in ("a.pt", "b.pt", "old/a.pt", "old/first/1.pt")] == ["new", "new", "a", "b"]


def test_a_resubmission_takes_the_present_project_unless_it_is_to_keep_the_code(project):
    old = project.train(snapshot=True, hold=True)
    project.name_model("second")
    assert (printed(old.resubmit()), printed(old.resubmit(same_code=True))) == (["second"], ["first"])


def test_files_that_a_dead_agent_never_asked_for_reach_the_real_directory(rig, tmp_path):
    worker = rig.start(worker=False).add_worker("here")
    project, gate = Project(rig, tmp_path / "project"), tmp_path / "gate"
    script = f"echo $PPID > keeper; until [ -e {gate} ]; do sleep 0.01; done; echo precious > out; rm {gate}"
    job = project.submit(shell=script, snapshot=True)
    keeper = int(until(lambda: rig.lines("keeper"), "the first delivery")[0])
    agent = rig.agent_pid(worker.pid)
    (collector,) = [each.pid for each in psutil.Process(agent).children() if is_collector(each)]
    try:
        for pid in (worker.pid, agent, collector):
            os.kill(pid, signal.SIGSTOP)
        gate.touch()
        until(lambda: not (gate.exists() or psutil.Process(keeper).children()), "the task's end")
        kill(agent)
        until(lambda: not is_alive(keeper), "the keeper to let go of the work folder")
        os.kill(collector, signal.SIGCONT)
        until(lambda: not is_alive(collector), "the collector's exit")
    finally:
        os.kill(worker.pid, signal.SIGCONT)
    assert (printed(job), project.read("out")) == ([], "precious\n")


def test_a_new_worker_reports_no_end_while_the_old_collector_still_delivers(rig, tmp_path):
    worker = rig.start(worker=False).add_worker("here")
    project, gate = Project(rig, tmp_path / "project"), tmp_path / "gate"
    project.write({"out": ""})
    script = f"echo $PPID > keeper; until [ -e {gate} ]; do sleep 0.01; done; echo precious > out; rm {gate}"
    job = project.submit(shell=script, snapshot=True)
    keeper = int(until(lambda: rig.lines("keeper"), "the first delivery")[0])
    agent = rig.agent_pid(worker.pid)
    (collector,) = [each.pid for each in psutil.Process(agent).children() if is_collector(each)]
    (project.root / "out").unlink()
    os.mkfifo(project.root / "out")  # the collector reads the real file before it replaces that, and so has to wait
    try:
        for pid in (worker.pid, agent, collector):
            os.kill(pid, signal.SIGSTOP)
        gate.touch()
        until(lambda: not (gate.exists() or psutil.Process(keeper).children()), "the task's end")
        kill(worker.pid)
        kill(agent)
        until(lambda: not is_alive(keeper), "the keeper to let go of the work folder")
    finally:
        os.kill(collector, signal.SIGCONT)
    with open(project.root / "out", "wb"):
        assert any(each.path.endswith("/work.lock") for each in psutil.Process(collector).open_files())
        rig.spawn("worker", "--name", "here")
        assert not project.client.wait(job, timeout=1.5).finished
    assert (printed(job), project.read("out")) == ([], "precious\n")
    until(lambda: not is_alive(collector), "the old collector's exit")


def is_collector(process):
    return "taskyard.worker.work_folder" in process.cmdline()


@pytest.mark.parametrize("folder", ["configs", "configs/sweep"])
def test_a_later_job_of_one_program_gets_the_first_file_in_a_folder(project, folder):
    (project.root / folder).mkdir(parents=True)
    time.sleep(0.05)  # a project that has only just changed is always read again
    for _ in range(2):
        printed(project.submit(["true"], on="far"))
    project.write({f"{folder}/rate": "0.5"})
    assert printed(project.submit(["cat", f"{folder}/rate"], on="far")) == ["0.5"]
