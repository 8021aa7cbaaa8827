"""A project's defaults for the options of its jobs."""

import os

import pytest

import taskyard
from taskyard.client.submission.project import merge
from taskyard.client.submission.specs import CallOptions, with_defaults
from taskyard.model.errors import BadInput
from tests.rig import needs

DEFAULTS = """\
[tool.taskyard]
cpus = 0.5
max-running = 2
preemptible = true
setup = "echo ran > setups"
env = { A = "project", B = 2 }
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "lab/deep").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "lab/deep")
    return tmp_path / "lab"


def test_commands_and_calls_get_the_defaults_unless_told_otherwise(yard, monkeypatch):
    (yard.dir / "pyproject.toml").write_text(DEFAULTS)
    show = "--shell", "echo $A $B $TASKYARD_CPUS"
    assert yard.cli("run", *show).stdout == "project 2 0.5\n"
    assert (yard.client.show(1).spec.preemptible, yard.lines("setups")) == (True, ["ran"])
    assert yard.cli("run", "--env", "A=mine", "--cpus", 1, *show).stdout == "mine 2 1\n"
    assert yard.cli("run", "--no-defaults", *show).stdout == "1\n"
    monkeypatch.chdir(yard.dir)
    assert yard.client.show(yard.client.submit(["true"], preemptible=False)).spec.cpus == 0.5
    for options, expected in (({}, "project"), ({"defaults": False}, None)):
        with taskyard.Executor(client=yard.client, **options) as pool:
            assert pool.submit(os.getenv, "A").result() == expected


def test_a_call_with_a_context_does_without_the_default_gpus(yard, project):
    (project / "taskyard.toml").write_text("gpus = 1")
    with taskyard.Executor(client=yard.client) as pool:
        assert pool.submit(abs, taskyard.context(int)("-3")).result() == 3


def test_the_nearest_file_counts_and_paths_are_relative_to_it(project):
    (project.parent / "taskyard.toml").write_text("retries = 9")
    (project / "deep/pyproject.toml").write_text("[project]\ndependencies = ['taskyard']")
    (project / "pyproject.toml").write_text(DEFAULTS)
    assert with_defaults({})["cpus"] == 0.5
    (project / "taskyard.toml").write_text('requirements = "uv.lock"\nlabel = { site = "a" }\noutput = "log"')
    expected = {"requirements": str(project / "uv.lock"), "labels": {"site": "a"}}
    assert with_defaults({}, CallOptions) == expected
    assert with_defaults({"pty": True}) == expected | {"pty": True}
    (project / "deep/.git").mkdir()
    assert with_defaults({}) == {}


def test_a_file_that_another_user_left_in_a_public_folder_is_ignored(project):
    needs(os.geteuid() == 0, "root")
    (project / "taskyard.toml").write_text('setup = "anything"')
    os.chown(project / "taskyard.toml", 61001, 61001)
    assert with_defaults({}) == {"setup": "anything"}
    project.chmod(0o1777)
    assert with_defaults({}) == {}


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("gpu = 1", "Did you mean gpus"),
        ("array = '1-3'", "differs from job to job"),
        ("cpus = 'many'", "cpus"),
        ("mem = 'a lot'", "--mem"),
        ("requirements = 3", "requirements: Expected `str`"),
        ("on = 3", "on: Expected"),
        ("env = { A = 1.10 }", "env.A is not text"),
        ("cpus =", "line 1|end of document"),
    ],
)
def test_a_wrong_default_is_refused_with_the_files_name(project, text, error):
    (project / "taskyard.toml").write_text(text)
    with pytest.raises(BadInput, match=f"lab/taskyard.toml.*({error})"):
        with_defaults({})


@pytest.mark.parametrize(
    ("given", "is_kept"),
    [({}, True), ({"snapshot": False}, False), ({"cwd": "/"}, False), ({"cwd": "/", "snapshot": True}, True)],
)
def test_a_default_for_collect_is_dropped_for_a_job_that_runs_no_snapshot(given, is_kept):
    assert ("collect" in merge({"collect": "out/"}, given)) == is_kept
