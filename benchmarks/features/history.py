"""The commands that read or delete the whole history of finished jobs."""

import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.features.ratios import growth, overhead, two_sizes
from benchmarks.measuring import Plan, Result, expect, timed
from benchmarks.servers import Server, running


def _fill(server: Server, jobs: int) -> None:
    """Run this many jobs that each print a line."""
    with ThreadPoolExecutor(8) as threads:
        ids = sorted(threads.map(lambda _: server.submit(["echo", "hello"]).id, range(jobs)))
    expect(server.client.wait(f"{ids[0]}-{ids[-1]}").counts, {"succeeded": jobs}, "the history")


def history(plan: Plan) -> Iterator[Result]:
    """`export`, `sacct`, `server backup`, `doctor` and `prune` after many jobs."""
    sizes = two_sizes(plan, 500)
    with running(plan.disk) as first, running(plan.disk) as second:
        servers = dict(zip(sizes, (first, second), strict=True))
        for jobs, server in servers.items():
            _fill(server, jobs)
        slurm_folder = first.cli("slurm-path")[1].strip()

        def export(jobs: int) -> float:
            seconds, lines = servers[jobs].cli("export")
            expect(lines.count('"submitted_at"'), jobs, "the exported jobs")
            return seconds

        def sacct(jobs: int) -> float:
            seconds, table = timed([f"{slurm_folder}/sacct", "-X", "--starttime", "now-1days"], servers[jobs].env)
            expect(table.count("COMPLETED"), jobs, "the jobs that `sacct` lists")
            return seconds

        def backup(jobs: int) -> float:
            with tempfile.TemporaryDirectory(dir=plan.disk) as folder:
                seconds, _ = servers[jobs].cli("server", "backup", f"{folder}/backup")
                servers[jobs].cli("server", "restore", f"{folder}/backup", "--check")
            return seconds

        def doctor() -> float:
            seconds, findings = second.cli("doctor", "--json")
            expect(bool(json.loads(findings)), True, "`doctor` has findings")
            return seconds

        def prune(jobs: int) -> float:
            server = servers[jobs]
            if not server.client.jobs():
                _fill(server, jobs)
            seconds, answer = server.cli("prune", "--state", "succeeded", "--json")
            expect((json.loads(answer)["jobs"], len(server.client.jobs())), (jobs, 0), "the jobs pruned and left")
            return seconds

        yield growth(plan, "`export` of {} jobs", sizes, export)
        yield growth(plan, "`sacct` of {} jobs", sizes, sacct)
        yield growth(plan, "`server backup` of {} jobs", sizes, backup)
        work = f"`doctor` with {sizes[1]:,} jobs: time over `server status`"
        yield overhead(plan, work, 3, doctor, lambda: second.cli("server", "status")[0])
        yield growth(plan, "`prune` of {} jobs", sizes, prune)
