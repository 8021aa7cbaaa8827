"""Fetching the files that a job wrote on a worker without shared files."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from benchmarks.features.ratios import growth, two_sizes
from benchmarks.measuring import Plan, Result, expect
from benchmarks.servers import running

_FILE_BYTES = 4096


def fetch(plan: Plan) -> Iterator[Result]:
    """`fetch` of many small files into an empty folder."""
    sizes = two_sizes(plan, 300)
    with (
        tempfile.TemporaryDirectory(dir=plan.disk) as project,
        running(plan.disk, "--no-worker") as server,
        server.workers(1, "--no-shared-files"),
    ):
        Path(project, "write.sh").write_text(
            f"head -c $(($1 * {_FILE_BYTES})) /dev/urandom | split -a4 -b{_FILE_BYTES}"
        )
        subprocess.run(["git", "init", "-q"], cwd=project, check=True)
        with chdir(project):
            jobs = {files: server.client.submit(["sh", "write.sh", str(files)], snapshot=True) for files in sizes}
        expect([job.wait() for job in jobs.values()], ["succeeded"] * 2, "the jobs that write the files")

        def sample(files: int) -> float:
            with tempfile.TemporaryDirectory(dir=plan.disk) as folder:
                seconds, _ = server.cli("fetch", str(jobs[files].id), folder)
                found = [path.stat().st_size for path in Path(folder).glob("x*")]
            expect((len(found), set(found)), (files, {_FILE_BYTES}), "the number and the sizes of the files")
            return seconds

        yield growth(plan, "`fetch` of {} files of 4K", sizes, sample)
