"""Upgrade a busy installation of each release to the present code."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import taskyard
from tests.releases import RELEASES, ROOT, Installation, check_out
from tests.rig import is_alive, until
from tests.soak.cluster import role_of
from tests.store.test_kept import known_part

# Each task marks every start, prints before and after its gate, and reads its gate's name from its item.
GATED = "echo $TASKYARD_JOB_ID.$TASKYARD_INDEX >> starts; echo before; until [ -e {} ]; do sleep 0.05; done; echo after"
CALLS = """
import os, time, taskyard
from taskyard import CallFailed, Client, Executor, context

model = context(lambda: None)

def large(gate):
    assert CallFailed and Client and Executor and context and model  # the stored pickle names their modules
    print("call", file=open("starts", "a"), flush=True)
    while not os.path.exists(gate):
        time.sleep(0.05)
    return gate * 500_000

with taskyard.Executor(detach=True, max_workers=1) as pool:
    pool.submit(large, "go"), pool.submit(large, ".")
    while not os.path.exists("submitted"):
        time.sleep(0.05)
    os._exit(0)
"""


def install(source, site):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps", "--upgrade"]
    done = subprocess.run([*pip, "--target", site, source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_no_task_is_lost_or_run_twice_and_the_store_opens_whole(rig, tmp_path, release):
    def submit(*arguments):
        return rig.cli("submit", *arguments).stdout.strip()

    def state(job):
        return rig.json("show", job)["state"]

    def history():
        return [[rig.json("show", job, "--env"), rig.cli("logs", job).stdout] for job in (succeeded, failed, held)]

    site = tmp_path / "site"
    install(check_out(RELEASES[release], tmp_path / "release"), site)
    rig.env["PYTHONPATH"] = str(site)
    rig.cli("server", "start", "--no-worker")
    assert rig.json("server", "status")["version"] == release
    for name, value in {"max_memory_percent": "100", "unreachable_after": "4s", "lost_after": "6s"}.items():
        rig.cli("config", "set", name, value)
    with open(tmp_path / "w.log", "ab") as log:
        worker = rig.spawn("worker", "--name", "w", "--cpus", 4, "--gpus", "none", stdout=log, stderr=log)

    succeeded, failed = submit("--array", "1-3", "--", "echo", "{}"), submit("--shell", "echo no; exit 3")
    held = submit("--hold", "--", "echo", "released")
    rig.cli("wait", succeeded, failed, status=None)
    (rig.dir / "gates").write_text("early\ngo\n")
    running = submit("--each", "gates", "--shell", GATED)
    doomed = submit("--shell", "echo $$ > pid; exec sleep 900")
    with subprocess.Popen([sys.executable, "-c", CALLS], cwd=rig.dir, env=rig.env):
        try:
            until(lambda: len(rig.lines("starts")) == 3 and rig.lines("pid"), "all four slots to be busy")
            until(lambda: sum(rig.json("ls")[-1]["counts"].values()) == 2, "both calls to be submitted")
        finally:
            (rig.dir / "submitted").touch()
    calls = rig.json("ls")[-1]["id"]
    (rig.dir / "gates").write_text(".\n" * 20)
    waiting = submit("--each", "gates", "--shell", GATED)
    sharing = submit("--array", "1-3", "--output", "shared", "--truncate", "--", "echo", "{}")
    dependent = submit("--after", running, "--", "echo", "dependent")
    before = history()

    install(ROOT, site)
    rig.cli("server", "backup", "backup.db")
    with closing(sqlite3.connect(rig.dir / "backup.db")) as backup:
        assert backup.execute("SELECT count(*) FROM jobs").fetchone() == (int(dependent),)
    rig.cli("server", "restart")
    assert rig.json("server", "status")["version"] == taskyard.__version__
    until(lambda: rig.json("workers")[0]["state"] == "upgrading", "the worker to show as upgrading", seconds=20)
    assert known_part(history(), before) == before
    assert rig.cli("config", "get", "lost_after").stdout == "6s\n"

    rig.cli("cancel", doomed)
    until(lambda: state(doomed) == "cancelled" and not is_alive(int(rig.lines("pid")[0])), "the cancel")
    (rig.dir / "early").touch()
    rig.cli("wait", f"{running}.0")
    until(lambda: rig.json("why", waiting)["waited"] > 8, "lost_after to pass")
    assert (state(running), state(waiting), rig.json("workers")[0]["state"]) == ("running", "waiting", "upgrading")

    (rig.dir / "go").touch()
    rig.cli("release", held)
    rig.cli("wait", running, waiting, sharing, dependent, held, calls)
    assert [(each["pid"], each["state"]) for each in rig.json("workers")] == [(worker.pid, "ready")]
    expected = [f"{running}.0", f"{running}.1", "call", "call", *(f"{waiting}.{n}" for n in range(20))]
    assert sorted(rig.lines("starts")) == sorted(expected)
    assert rig.cli("logs", running).stdout == "before\nafter\n" * 2
    assert sorted(rig.lines("shared")) == ["1", "2", "3"]
    assert rig.cli("logs", dependent).stdout == "dependent\n"
    assert list(rig.client.job(calls).results()) == ["go" * 500_000, "." * 500_000]


LATE_CALLS = """
import taskyard

pool = taskyard.Executor(detach=True, after=1)
pool.map(abs, [-1, -2])
pool.shutdown(wait=False)
"""


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_calls_whose_turn_comes_between_the_installation_and_the_restart_wait_for_it(rig, tmp_path, release):
    installation, runners = Installation(release, tmp_path / "release"), set()
    rig.env["PYTHONPATH"] = str(installation.path)
    rig.cli("config", "set", "max_memory_percent", "100")
    rig.cli("submit", "--shell", "until [ -e go ]; do sleep 0.05; done")
    subprocess.run([sys.executable, "-c", LATE_CALLS], cwd=rig.dir, env=rig.env, check=True)

    def has_tried_several_runners():
        runners.update(each.pid for each in rig.processes() if role_of(each) == "runner")
        return len(runners) > 2

    installation.upgrade()
    (rig.dir / "go").touch()
    until(has_tried_several_runners, "the old worker to replace its first runners")
    rig.cli("server", "restart")
    assert rig.client.job(2).results(timeout=60) == [1, 2]
