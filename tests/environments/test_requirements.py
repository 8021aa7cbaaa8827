"""`--requirements` and `--setup`, with real workers and the real uv."""

import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

import taskyard
from taskyard.client.submission.requirements import read_environment
from taskyard.model.errors import BadInput, TooLarge
from tests.rig import is_alive, until
from tests.wheels import make_project, make_wheel

OFFLINE = "--no-index\n--find-links wheels\n"
CALLS = """
import importlib.util, taskyard

def look(_):
    import tiny
    return tiny.VERSION, importlib.util.find_spec("pytest") is not None

def nest():
    with taskyard.Executor() as pool:
        return pool.submit(look, 0).result()

@taskyard.context
def loaded():
    return look(0)

with taskyard.Executor(requirements="uv.lock", setup="echo once >> setups") as pool:
    print(set(pool.map(look, range(4))), pool.submit(nest).result(), pool.submit(tuple, loaded()).result())
"""


@pytest.fixture(autouse=True)
def _no_settings_of_uv(rig):
    rig.env = {name: value for name, value in rig.env.items() if not name.startswith("UV_")} | {"UV_OFFLINE": "1"}


def environments(rig):
    return sorted(Path(rig.home.file("cache/environments")).glob("*.ready"))


def python(rig, source):
    (rig.dir / "program.py").write_text(source)
    return subprocess.run([sys.executable, "program.py"], env=rig.env, cwd=rig.dir, capture_output=True, text=True)


@pytest.mark.slow
def test_commands_calls_and_contexts_share_one_environment_with_the_locked_versions(yard):
    make_project(yard.dir)
    done = yard.cli("run", "--requirements", "uv.lock", "--array", "1-4", "--", "tiny")
    assert done.stdout == "1.0\n" * 4
    (built,) = environments(yard)
    receipt = built.read_bytes()
    assert yard.cli("run", "--requirements", "pyproject.toml", "--", "tiny").stdout == "1.0\n"
    done = python(yard, CALLS)
    assert done.stdout == "{('1.0', False)} ('1.0', False) ('1.0', False)\n", done.stderr
    assert (environments(yard), built.read_bytes()) == ([built], receipt)
    assert "uv.lock" in yard.cli("show", 1).stdout


def test_a_job_gets_its_requirements_as_they_were_at_submission(yard):
    make_wheel(yard.dir / "wheels", "1.0"), make_wheel(yard.dir / "wheels", "2.0")
    (yard.dir / "requirements.txt").write_text(OFFLINE + "-r pins.txt\n")
    jobs = []
    for version in ("1.0", "2.0"):
        (yard.dir / "pins.txt").write_text(f"tiny=={version}\n")
        jobs.append(yard.submit(["tiny"], requirements=yard.dir / "requirements.txt", hold=True))
    yard.client.release(jobs)
    assert [(job.wait(), job.logs()) for job in jobs] == [("succeeded", b"1.0\n"), ("succeeded", b"2.0\n")]


def test_a_project_without_a_lock_is_resolved_and_left_unchanged(yard):
    make_project(yard.dir)
    (yard.dir / "uv.lock").unlink()
    assert yard.cli("run", "--requirements", "pyproject.toml", "--", "tiny").stdout == "2.0\n"
    assert sorted(path.name for path in yard.dir.iterdir()) == ["pyproject.toml", "wheels"]


def test_the_projects_own_package_is_not_kept_in_the_environment(yard):
    make_project(yard.dir, '[build-system]\nrequires = ["absent"]\nbuild-backend = "absent"\n')
    (yard.dir / "src").mkdir()
    for word in ("old", "newer"):
        (yard.dir / "src/lab.py").write_text(f"print('{word}')")
        assert yard.cli("run", "--requirements", "uv.lock", "--", "python", "-m", "lab").stdout == f"{word}\n"


@pytest.mark.slow
def test_a_setup_runs_once_for_each_snapshot_whose_package_the_tasks_import(yard):
    make_project(yard.dir, '[build-system]\nrequires = ["absent"]\nbuild-backend = "absent"\n')
    (yard.dir / "src").mkdir()
    subprocess.run(["git", "init", "--quiet"], cwd=yard.dir, check=True)
    setups = yard.dir.parent / "setups"
    options = (
        "--snapshot",
        "--hold",
        "--requirements",
        "uv.lock",
        "--setup",
        f"python -B -m lab | tee -a {setups} > made",
    )
    for word in ("old", "old", "newer"):
        (yard.dir / "src/lab.py").write_text(f"import tiny; print('{word}', tiny.VERSION)")
        yard.cli("submit", *options, "--shell", "cat made; python -m lab")
    yard.cli("release", "all")
    yard.cli("wait", "1-3")
    assert [yard.client.job(job).logs() for job in (1, 2, 3)] == [b"old 1.0\n" * 2] * 2 + [b"newer 1.0\n" * 2]
    assert (sorted(setups.read_text().splitlines()), len(environments(yard))) == (["newer 1.0", "old 1.0"], 1)


def test_a_failed_build_gives_its_log_and_is_tried_again_by_the_next_job(yard):
    (yard.dir / "wheels").mkdir()
    (yard.dir / "requirements.txt").write_text(OFFLINE + "tiny==3.0\n")
    done = yard.cli("run", "--requirements", "requirements.txt", "--", "tiny", status=126)
    assert "failed at building its environment" in done.stderr
    assert "tiny==3.0" in yard.cli("logs", 1).stderr + yard.cli("logs", 1).stdout
    done = python(yard, "import taskyard; taskyard.Executor(requirements='requirements.txt').submit(int).result()")
    assert "tiny==3.0" in done.stderr
    make_wheel(yard.dir / "wheels", "3.0")
    assert yard.cli("run", "--requirements", "requirements.txt", "--", "tiny").stdout == "3.0\n"


def test_why_shows_a_setup_that_runs_once_and_does_not_count_against_the_time_limit(yard):
    setup = "echo once >> setups; until [ -e go ]; do sleep 0.02; done; sleep 1.1"
    job = yard.submit(["test", "-e", "go"], array="1-6", setup=setup, time="1s")
    (reason,) = until(lambda: [each for each in yard.client.why(job).reasons if each.code == "preparing"])
    assert reason.message.endswith("w is running its --setup command")
    (yard.dir / "go").touch()
    assert (job.wait(), yard.lines("setups")) == ("succeeded", ["once"])


def test_a_failed_setup_is_not_repeated_for_each_task_but_is_after_retry(yard):
    job = yard.submit(["true"], array="1-20", setup="echo try >> setups; echo no data >&2; test -e data")
    assert (job.wait(), yard.lines("setups")) == ("failed", ["try"])
    assert "--setup exited with 1. Its log ends: no data" in yard.client.show(job).tasks[-1].attempts[0].detail
    (yard.dir / "data").touch()
    yard.client.retry(job)
    assert (job.wait(), yard.lines("setups")) == ("succeeded", ["try", "try"])


@pytest.mark.parametrize("kind", ["command", "call"])
def test_cancelling_stops_a_setup_with_all_its_processes(yard, kind):
    options = {"setup": "setsid sleep 600 & echo $! > pid; wait", "cwd": yard.dir}
    with taskyard.Executor(client=yard.client, **options) as pool:
        job = yard.submit(["true"], **options) if kind == "command" else pool.submit(int) and pool.jobs[0]
        (pid,) = until(lambda: yard.lines("pid"))
        yard.client.cancel(job)
        until(lambda: not is_alive(int(pid)))
    assert yard.client.job(job).wait() == "cancelled"
    assert yard.submit(["true"], setup="true").wait() == "succeeded"


@pytest.mark.slow
def test_a_pools_worker_builds_the_environment(rig):
    make_project(rig.dir)
    rig.start(worker=False, max_memory_percent=100)
    rig.client.config({"pools.own.provider": "local", "pools.own.max": 1, "pools.own.cpus": 1})
    done = rig.cli("run", "--requirements", "uv.lock", "--setup", "tiny > made", "--", "cat", "made")
    assert done.stdout == "1.0\n"


@pytest.mark.parametrize(
    ("name", "text", "error"),
    [
        ("absent.txt", None, "No such file"),
        ("uv.lock", "", "pyproject.toml"),
        ("poetry.lock", "", "uv cannot install"),
        ("environment.yml", "", "uv cannot install"),
        ("pyproject.toml", "[project", "is not TOML"),
        ("requirements.txt", "-r requirements.txt\n-c gone.txt", "gone.txt"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_at_submission(tmp_path, name, text, error):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match=error):
        read_environment(str(tmp_path / name), str(tmp_path))


@pytest.mark.parametrize("name", ["requirements.txt", "more.txt", ".python-version"])
def test_a_file_from_windows_is_read_unless_it_is_utf_16(tmp_path, name):
    texts = {"requirements.txt": "-r more.txt\r\n", "more.txt": "tiny\r\n", ".python-version": "3.12\r\n"}
    for each, text in texts.items():
        (tmp_path / each).write_text(text, "utf-8-sig")
    assert read_environment(str(tmp_path / "requirements.txt"), str(tmp_path)).python == "3.12"

    (tmp_path / name).write_text(texts[name], "utf-16")
    with pytest.raises(BadInput, match=f"{name} .* UTF-16.* Save it as UTF-8"):
        read_environment(str(tmp_path / "requirements.txt"), str(tmp_path))


def test_an_endless_file_is_refused():
    with pytest.raises(TooLarge):
        read_environment("/dev/zero", "/")


# Builds a wheel of the project in its folder with no other package, and so with no index.
BACKEND = """
import pathlib, tomllib, zipfile

def build_wheel(folder, *settings):
    needs = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]["dependencies"]
    about = "Metadata-Version: 2.1\\nName: util\\nVersion: 1\\n" + "".join(f"Requires-Dist: {n}\\n" for n in needs)
    with zipfile.ZipFile(f"{folder}/util-1-py3-none-any.whl", "w") as wheel:
        wheel.write("util.py")
        wheel.writestr("util-1.dist-info/METADATA", about)
        wheel.writestr("util-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("util-1.dist-info/RECORD", "")
    return "util-1-py3-none-any.whl"

build_editable = build_wheel
"""
UTIL = """
build-system = {{ requires = [], build-backend = "backend", backend-path = ["."] }}
project = {{ name = "util", version = "1", dependencies = {} }}
"""


def make_util(folder, needs=()):
    folder.mkdir(exist_ok=True)
    for name, text in {"backend.py": BACKEND, "util.py": "", "pyproject.toml": UTIL.format(list(needs))}.items():
        (folder / name).write_text(text)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["requirements.txt", "uv.lock"])
def test_an_edit_of_a_local_package_reaches_the_next_job(yard, file):
    make_util(yard.dir / "lib")
    (yard.dir / "requirements.txt").write_text("./lib  # ours\n")
    project = 'project = { name = "lab", version = "1", dependencies = ["util"] }\ntool.uv.sources.util.path = "lib"\n'
    (yard.dir / "pyproject.toml").write_text(project)
    subprocess.run([find_uv_bin(), "lock", "-qn", f"--python={sys.executable}"], cwd=yard.dir, env=yard.env, check=True)
    for word in ("old", "newer"):
        (yard.dir / "lib/util.py").write_text(f"print('{word}')")
        for _ in range(2):
            assert yard.cli("run", "--requirements", file, "--", "python", "-m", "util").stdout == f"{word}\n"
    assert len(environments(yard)) == 2


@pytest.mark.slow
def test_an_editable_package_gets_what_it_needs_now(yard):
    make_wheel(yard.dir / "wheels", "1.0"), make_wheel(yard.dir / "wheels", "2.0")
    (yard.dir / "requirements.txt").write_text(OFFLINE + "-e .\n")
    for version in ("1.0", "2.0", "2.0"):
        make_util(yard.dir, [f"tiny=={version}"])
        assert yard.cli("run", "--requirements", "requirements.txt", "--", "tiny").stdout == f"{version}\n"
    assert len(environments(yard)) == 2
