"""The PostgreSQL store, with a private database server that listens only on a Unix socket."""

import importlib.util
import os
import shutil
import signal
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.features.ratios import overhead
from benchmarks.measuring import MissingInput, Plan, Result, expect, until
from benchmarks.servers import Server, running


def _reachable(folder: Path) -> Path:
    """Return the nearest folder, from this one upwards, that PostgreSQL's account can enter."""
    closed = [each for each in (folder, *folder.parents) if not each.stat().st_mode & stat.S_IXOTH]
    return closed[-1].parent if closed and os.geteuid() == 0 else folder


@contextmanager
def _database(disk: Path) -> Iterator[str]:
    """Start PostgreSQL with its default settings, which sync every commit, and yield its URL."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found or not importlib.util.find_spec("psycopg"):
        raise MissingInput("It needs Debian's postgresql, and Taskyard's postgres extra.")
    programs = found[-1].parent
    with tempfile.TemporaryDirectory(prefix="postgresql-", dir=_reachable(disk)) as folder:
        options: dict[str, Any] = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(folder, "postgres")
            options |= {"user": "postgres", "group": "postgres", "extra_groups": []}
        initdb = [
            programs / "initdb",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
            "-U",
            "postgres",
            "data",
        ]
        expect(subprocess.run(initdb, **options).returncode, 0, "the exit status of initdb")
        command = [programs / "postgres", "-D", "data", "-k", folder, "-c", "listen_addresses="]
        with subprocess.Popen(command, **options) as process:
            try:
                ready = [programs / "pg_isready", "-h", folder]
                until(lambda: subprocess.run(ready, **options).returncode == 0, "PostgreSQL", 30)
                yield f"postgresql://postgres@/postgres?host={folder}"
            finally:
                process.send_signal(signal.SIGINT)


def postgresql(plan: Plan) -> Iterator[Result]:
    """The same work on PostgreSQL and on SQLite."""
    tasks, jobs = plan.size(2000), plan.size(300)

    def array(server: Server) -> float:
        began = time.perf_counter()
        expect(server.submit(["true"], array=range(tasks)).wait(), "succeeded", "the array")
        return time.perf_counter() - began

    def submissions(server: Server) -> float:
        began = time.perf_counter()
        ids = [server.submit(["true"], hold=True).id for _ in range(jobs)]
        seconds = time.perf_counter() - began
        server.expect_counts(f"{ids[0]}-{ids[-1]}", held=jobs)
        return seconds

    with (
        _database(plan.disk) as url,
        tempfile.TemporaryDirectory(dir=plan.disk) as files,
        running(plan.disk, "--store", url, "--files", files) as ours,
        running(plan.disk) as plain,
    ):
        for work, target, sample, short in (
            ("`run -- true`", 1.5, Server.seconds_to_run, True),
            (f"an array of {tasks:,} tasks", 1.5, array, False),
            (f"{jobs:,} submissions in a row", 2, submissions, False),
        ):
            work = f"{work} on PostgreSQL: time over SQLite"
            yield overhead(plan, work, target, partial(sample, ours), partial(sample, plain), short=short)
