"""What the guides for one machine say beyond their examples' output, which tests/test_docs.py checks."""

import shutil
import subprocess

import pytest

from tests.rig import until
from tests.transcripts import steps

pytestmark = pytest.mark.slow


def printed_by(rig, script):
    """Both streams, as on a terminal."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(["sh", "-c", script], cwd=rig.dir, env=rig.env, text=True, timeout=150, **streams)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_a_laptop_user_closes_the_terminal_and_comes_back(rig, terminal):
    prepare, run, *later = steps("docs/guides/from-gnu-parallel.md")
    # The guide's `sleep` stands for work that outlasts the terminal, so here it lasts exactly that long.
    (sleep := rig.dir / "bin" / "sleep").parent.mkdir()
    sleep.write_text(f"#!/bin/sh\nuntil [ -e closed ]; do {shutil.which('sleep')} 0.05; done\n")
    sleep.chmod(0o755)
    for line in ["PATH=$PWD/bin:$PATH", prepare.command]:
        terminal.run(line)
    terminal.begin(run.command)
    terminal.read_until("started a local server")
    until(rig.client.jobs)
    terminal.close()
    assert rig.client.show(1).ended_at is None
    (rig.dir / "closed").touch()
    printed = printed_by(rig, "\n".join(step.command for step in later))
    assert "1.3 (e.gz) failed" in printed
    assert "not in gzip format" in printed
    assert printed.endswith(later[-1].shown)


def test_habits_from_gnu_parallel_are_pointed_out(rig):
    assert "--each -" in rig.cli("run", "--dry-run", "--", "gzip", "{}", ":::", "a").stderr
    assert "{#} stays as it is" in rig.cli("run", "--dry-run", "--each", "-", "--shell", "cp {} {#}", input="a").stderr


def test_a_task_that_passed_its_limit_is_told_how_to_get_more(yard):
    job = yard.submit(["sleep", "600"], time="50ms")
    assert "`taskyard retry 1 --time DURATION` tries again" in yard.cli("wait", job, status=1).stderr
