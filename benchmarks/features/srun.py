"""Slurm's `srun`, outside a job."""

from collections.abc import Iterator

from benchmarks.features.ratios import growth, overhead, two_sizes
from benchmarks.measuring import Plan, Result, expect, timed
from benchmarks.servers import running


def srun(plan: Plan) -> Iterator[Result]:
    """`srun` against a plain `run`, and with many tasks."""
    with running(plan.disk) as server:
        program = f"{server.cli('slurm-path')[1].strip()}/srun"

        def sample(tasks: int, *options: str) -> float:
            seconds, output = timed([program, *options, "printenv", "SLURM_PROCID"], server.env)
            expect(sorted(map(int, output.split())), list(range(tasks)), "the tasks' numbers")
            return seconds

        yield overhead(plan, "`srun` of one task: time over `run -- true`", 2, lambda: sample(1), server.seconds_to_run)
        work = "`srun --overcommit` of {} tasks"
        yield growth(plan, work, two_sizes(plan, 20), lambda tasks: sample(tasks, "--overcommit", f"--ntasks={tasks}"))
