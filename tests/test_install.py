"""Taskyard as a new user gets it. These tests fetch its dependencies with pip."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.rig import needs, until
from tests.transcripts import Session, Shell

ROOT = Path(__file__).parent.parent


def installing(test):
    return pytest.mark.slow(pytest.mark.timeout(600)(test))


def copy_of_the_checkout(folder):
    """The working tree's files, which need not be in git."""
    copy = folder / "a checkout"
    for name in ("src", "scripts"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "Makefile"):
        shutil.copy(ROOT / name, copy)
    return copy


def run(*command, **options):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def wheel(checkout):
    run(sys.executable, "-m", "build", checkout)  # by way of the source archive, so that is tested too
    (built,) = (checkout / "dist").glob("*.whl")
    return built


def git_url(checkout):
    needs(shutil.which("git"), "git")
    repository = checkout.rename(checkout.with_name("repository"))
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *arguments, cwd=repository, env=env)
    return f"git+{repository.as_uri()}"


@installing
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_outside_the_checkout_runs_the_quickstart(source, rig, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    sources = tmp_path / "sources"
    requirement = source(copy_of_the_checkout(sources))
    (site,) = venv.glob("lib/*/site-packages")
    pip = tmp_path / "pip"  # lent alone, so that nothing else of this environment counts as installed
    pip.mkdir()
    (pip / "pip").symlink_to(run(sys.executable, "-c", "import pip; print(*pip.__path__, end='')"))
    run(venv / "bin/python", "-m", "pip", "install", requirement, env=os.environ | {"PYTHONPATH": str(pip)})
    shutil.rmtree(sources)

    env = {"PATH": f"{venv}/bin:{os.defpath}", "TASKYARD_HOME": rig.home.path, "TASKYARD_STANDALONE": "1"}
    env["CUDA_VISIBLE_DEVICES"] = ""
    with ExitStack() as stack:
        shell = Shell(
            lambda command, **pipes: stack.enter_context(subprocess.Popen(command, cwd=rig.dir, env=env, **pipes))
        )
        session = Session("docs/getting-started/quickstart.md")
        for step in session.steps:
            session.perform(step, shell)
            if step is session.steps[0]:
                assert Path(psutil.Process(rig.server_pid).cmdline()[0]).parent == venv / "bin"
    assert (site / "taskyard/py.typed").exists()
    web = Path(__file__).parents[1] / "src/taskyard/web"
    shipped = [path.relative_to(web) for folder in ("static", "templates") for path in (web / folder).rglob("*")]
    assert Path("static/vendor/htmx.LICENSE") in shipped
    assert [path for path in shipped if not (site / "taskyard/web" / path).exists()] == []


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    needs(shutil.which("make"), "make")
    return copy_of_the_checkout(tmp_path_factory.mktemp("demo"))


class Demo:
    """`make demo`. Its processes are known by the temporary folder in their environment."""

    def __init__(self, checkout, folder):
        self.checkout, self.folder, self.temporary = checkout, folder, folder / "tmp"
        self.temporary.mkdir()
        (folder / "bin").mkdir()

    def replace_sha256sum(self, script):
        (self.folder / "bin/sha256sum").write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / "bin/sha256sum").chmod(0o755)

    def start(self, python=sys.executable):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
        env |= {"TMPDIR": str(self.temporary), "PATH": f"{self.folder / 'bin'}:{env['PATH']}"}
        with open(self.folder / "output", "w") as output:
            return subprocess.Popen(
                ["make", "demo", f"PYTHON={python}"],
                cwd=self.checkout,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] if process.environ().get("TMPDIR") == str(self.temporary) else []
        return found

    def check_that_nothing_is_left(self):
        assert "the server has stopped" in self.output
        until(lambda: not self.processes(), "the demo's processes to end")
        assert not list(self.temporary.glob("taskyard*"))
        assert not Path(os.environ["XDG_STATE_HOME"], "taskyard").exists()


@pytest.fixture
def demo(checkout, tmp_path):
    made = Demo(checkout, tmp_path)
    yield made
    for process in made.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()


@installing
def test_the_demo_runs_a_job_and_leaves_nothing(demo):
    assert demo.start().wait() == 0, demo.output
    assert "succeeded" in demo.output
    demo.check_that_nothing_is_left()


@installing
def test_a_demo_that_fails_leaves_nothing(demo):
    demo.replace_sha256sum("exit 1")
    assert demo.start().wait() != 0
    assert " failed" in demo.output
    demo.check_that_nothing_is_left()


@installing
def test_ctrl_c_in_the_demo_leaves_nothing(demo):
    began = demo.folder / "began"
    demo.replace_sha256sum(f"touch '{began}'; exec sleep 999")
    make = demo.start()
    until(lambda: began.exists() or make.poll() is not None, "a task to begin", seconds=500)
    assert make.poll() is None, demo.output
    os.killpg(make.pid, signal.SIGINT)
    assert make.wait() != 0
    demo.check_that_nothing_is_left()


@pytest.mark.parametrize(
    ("script", "cause"), [("echo 3.10.12", "3.10.12, which is too old"), ("exit 127", "cannot run")]
)
def test_an_unfit_python_is_named_with_the_remedy(script, cause, tmp_path):
    needs(shutil.which("make"), "make")
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    demo = Demo(copy_of_the_checkout(tmp_path), tmp_path)
    assert demo.start(python).wait() != 0
    assert cause in demo.output
    assert "PYTHON=" in demo.output
    assert not (demo.checkout / ".venv").exists()
