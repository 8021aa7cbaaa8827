"""Every job from a git work tree knows its code, and says so when its tasks ran different versions."""

import os

import pytest

import taskyard
from taskyard.client.code.projects import ProjectState, state_of
from taskyard.model.code.record import MOST_UNTRACKED_SOURCES
from taskyard.system.home import Home
from tests.access.peers import ask
from tests.code.projects import PYTHON, Project, printed
from tests.rig import until


def test_a_job_records_its_commit_and_its_changes_as_a_patch_that_applies(project, tmp_path):
    commit = project.git("rev-parse", "HEAD").decode().strip()
    clean = project.train(hold=True)
    project.name_model("second")
    project.write({"new file.py": "x = 1", "empty.txt": "", "weights.bin": b"\0\1", "data/secret.txt": "ignored"})
    (project.root / "train.py").unlink()
    dirty = project.train(hold=True)
    project.commit()

    code = project.rig.json("show", dirty)["code"]
    assert (code["commit"], code["dirty"], code["snapshot"], code["versions"]) == (commit, True, False, 0)
    assert (clean.show().code.dirty, project.client.diff(clean)) == (False, b"")
    assert f"commit {commit[:12]}, with uncommitted changes" in project.rig.cli("show", dirty).stdout
    patch = project.rig.cli("show", dirty, "--diff", text=False).stdout
    assert (b"not shown: weights.bin" in patch, b"secret" in patch) == (True, False)
    project.git("worktree", "add", "-q", copy := tmp_path / "copy", commit)
    project.git("apply", input=patch, cwd=copy)
    found = {path.name: path.read_text() for path in copy.iterdir() if not path.name.startswith(".git")}
    assert found == {"model.py": "NAME = 'second'\n", "new file.py": "x = 1", "empty.txt": ""}


@pytest.mark.parametrize(("options", "names"), [([], ["first", "second"]), (["--snapshot"], ["first"])])
def test_a_file_is_edited_during_a_sweep(project, options, names):
    edit = f"[ {{}} != 3 ] || echo 'NAME = \"second\"' > {project.root.parent}/./project/model.py"
    sweep = ["--on=here", "--array=1-6", "--max-running=1", "--shell", f"{PYTHON} train.py; {edit}; sleep 0.02"]
    done = project.rig.cli("run", *options, *sweep)

    assert done.stdout.split() == [names[0]] * 3 + [names[-1]] * 3
    code = project.rig.json("show", "last")["code"]
    assert (code["versions"], code["snapshot"]) == (len(names), bool(options))
    page = ask(project.rig.pages, "GET", f"/jobs/{project.client.job('last')}")[1].decode()
    for said in (done.stderr, project.rig.cli("wait", "last").stderr, project.rig.cli("show", "last").stdout, page):
        for words in ("2 different versions", "(as submitted): tasks 1-3", ": tasks 4-6"):
            assert (words in said) == (not options), said


def test_outputs_commits_and_touches_are_no_new_version_but_an_untracked_module_is(project):
    project.name_model("uncommitted")
    project.write({"extra.py": "A = 1", "old.json": "{}"})
    commit = "git -c user.name=T -c user.email=t@example.org commit -qam more"
    steps = ["echo 1 > old.json; echo 1 > new.txt; echo 1 > config.yaml", "touch model.py", commit, "true"]
    job = project.submit(commands=[f"{step}; sleep 0.03" for step in steps], max_running=1)
    assert (printed(job), job.show().code.versions) == ([], 1)
    job = project.submit(commands=["echo 'A = 2' > extra.py; sleep 0.03", "true"], max_running=1)
    assert (printed(job), job.show().code.versions) == ([], 2)


def test_a_task_that_still_runs_counts_and_an_edit_before_the_start_is_told(project):
    job = project.submit(["sleep", "60"], hold=True)
    project.name_model("second")
    job.release()
    until(lambda: job.show().code.by_version)
    assert "changed between the submission and the start" in project.rig.cli("show", job).stdout


def test_a_job_outside_a_project_has_no_code_and_cannot_have_a_snapshot(project, tmp_path):
    job = project.submit(["true"], cwd=tmp_path)
    assert (printed(job), job.show().code) == ([], None)
    with pytest.raises(taskyard.NotFound, match="not submitted from a git work tree"):
        project.client.diff(job)
    with pytest.raises(taskyard.BadInput, match="git work tree"):
        project.submit(["true"], cwd=tmp_path, snapshot=True)


def test_a_job_runs_without_git_but_a_snapshot_is_refused(project, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert printed(project.train()) == ["first"]
    with pytest.raises(taskyard.BadInput, match="cannot run git"):
        project.train(snapshot=True)


def test_a_repository_without_a_commit_and_odd_names(project, tmp_path):
    root = tmp_path / os.fsdecode(b"n\xffw {job} dir")
    root.mkdir()
    project.git("init", "-q", cwd=root)
    project.root = root
    project.write({os.fsdecode(b"caf\xe9\n.txt"): "odd", "a.py": "pass\n"})
    for worker in ("here", "far"):
        job = project.submit(shell="cat caf*", snapshot=True, on=worker)
        assert (printed(job), job.show().code.commit) == (["odd"], None)
    assert b"+pass" in project.client.diff(job)


def test_a_key_still_names_its_job_after_an_edit(project):
    first = project.train(key=str(project.root), hold=True)
    project.name_model("second")
    assert project.train(key=str(project.root), hold=True) == first


@pytest.mark.slow
def test_code_and_files_are_private_and_travel_over_tls(site, tmp_path):
    alice, bob, box = site.user("alice"), site.user("bob"), site.machine("box")
    project = Project(alice, tmp_path / "project")
    project.name_model("hunter2")
    box.client = site.client
    box.add_worker("far", "--shared", "--no-shared-files", env={"TASKYARD_JOIN": site.token("box", "worker")})
    job = project.submit(shell=f"{PYTHON} train.py > out.txt; head -c 100000 /dev/zero > big", on="far", env={})
    assert (printed(job), sorted(job.fetch(tmp_path / "got").written)) == ([], ["big", "out.txt"])
    assert (tmp_path / "got/out.txt").read_text() == "hunter2\n"

    assert (bob.client.show(job).code, b"hunter2" in site.client.diff(job)) == (None, True)
    for request in (bob.client.diff, bob.client.fetch):
        with pytest.raises(taskyard.TaskyardError, match="belongs to alice"):
            request(job.id)
    (hers,) = (tmp_path / "home/store/code").iterdir()
    names = sorted(path.name for path in hers.iterdir())
    assert names[0].encode() in ask(bob.client.endpoint, "POST", "/api/v1/pieces/missing", {"names": names})[1]
    his = bob.client.submit(["true"], hold=True, cwd="/")
    assert ask(bob.client.endpoint, "POST", f"/api/v1/jobs/{his}/pieces", {"names": names})[0] == 404
    assert ask(bob.client.endpoint, "POST", "/api/v1/jobs", {"shell": "ls", "code": {"modules": names[0]}})[0] == 404


def test_the_patch_applies_although_a_binary_file_has_changed(project):
    project.write({"a plot.png": b"\0old", "old.png": b"\0"})
    project.commit()
    project.write({"a plot.png": b"\0new"})
    (project.root / "old.png").unlink()
    project.name_model("second")
    patch = project.client.diff(project.train(hold=True))
    project.git("checkout", ".")
    project.git("apply", input=patch)
    assert (b"not shown: a plot.png\n" in patch, project.read("model.py")) == (True, "NAME = 'second'\n")


def test_a_repository_of_dotfiles_is_no_project(project, monkeypatch):
    project.write({".ssh/id_ed25519": "private", "work/notes": ""})
    monkeypatch.setenv("HOME", str(project.root))
    assert project.submit(["true"], folder="work", hold=True).show().code is None
    with pytest.raises(taskyard.BadInput, match="home folder"):
        project.train(snapshot=True)


def test_a_state_folder_inside_the_project_is_not_recorded(project):
    project.write({"state/login": "a token", "statement.txt": "text"})
    state = ProjectState(os.fsencode(project.root), Home(str(project.root / "state")), insist=True)
    assert (state.tree.untracked, b"token" in state.patch) == ([b"statement.txt"], False)


def test_past_the_limit_of_untracked_sources_the_deepest_is_not_part_of_the_version(project):
    project.write({f"new{number}.py": "" for number in range(MOST_UNTRACKED_SOURCES)} | {"a/deep.py": ""})
    job = project.train(hold=True)

    def version():
        return ProjectState(os.fsencode(project.root), project.rig.home, insist=True).version

    before = version()
    project.write({"a/deep.py": "x = 1"})
    assert version() == before
    project.write({"new0.py": "x = 1"})
    assert version() != before
    assert job.show().code.dirty


@pytest.mark.parametrize("change", ["edit", "new file", "commit", "branch", "exclude"])
def test_a_linked_work_tree_is_read_again_only_after_a_change(project, tmp_path, change):
    project.git("worktree", "add", "-q", linked := tmp_path / "linked")
    (linked / "notes.txt").write_text("untracked")

    def state():
        return state_of(os.fsencode(linked), Home(project.rig.home.path))

    until(lambda: state() is state(), "the state to be reused", 10)
    before = state()
    {
        "edit": lambda: (linked / "model.py").write_text("NAME = 'second'"),
        "new file": (linked / "new.py").touch,
        "commit": lambda: project.git("commit", "-qm", "Change nothing", "--allow-empty", cwd=linked),
        "branch": lambda: project.git("switch", "-qc", "other", cwd=linked),
        "exclude": lambda: project.write({".git/info/exclude": "notes.txt"}),
    }[change]()
    assert state() is not before
