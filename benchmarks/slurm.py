"""Workflow tools call Slurm's commands in loops, so their start-up counts."""

import sys
from collections.abc import Iterator

from benchmarks.measuring import Plan, Result, expect, medians, ms, timed
from benchmarks.servers import running

_REPEATS = 8  # times the plan's, since one command is short and noisy
_SCRIPT = "#!/bin/sh\n#SBATCH --job-name=timed\n#SBATCH --time=10  # minutes\n#SBATCH --output=/dev/null\ntrue\n"


def slurm(plan: Plan) -> Iterator[Result]:
    """`sbatch` and `squeue`, against a bare interpreter."""
    finished, held = plan.size(1000), plan.size(100)
    with running(plan.disk) as server:
        folder, script = server.cli("slurm-path")[1].strip(), f"{server.env['TASKYARD_HOME']}/job.sh"
        with open(script, "w") as file:
            file.write(_SCRIPT)
        for number in range(finished + held):
            server.client.submit(["true"], hold=number >= finished)
        server.client.wait(f"1-{finished}")

        def sbatch() -> float:
            seconds, answer = timed([f"{folder}/sbatch", script], server.env)
            expect(server.client.job(int(answer.split()[-1])).wait(), "succeeded", "the submitted job")
            return seconds

        def squeue() -> float:
            seconds, table = timed([f"{folder}/squeue"], server.env)
            expect(table.count("(JobHeldUser)"), held, "the held jobs that `squeue` lists")
            return seconds

        def python() -> float:
            return timed([sys.executable, "-c", "pass"], server.env)[0]

        *ours, bare = medians(plan.repeats * _REPEATS, sbatch, squeue, python)
    for work, seconds in zip(("`sbatch` of a script", f"`squeue` of {held} jobs"), ours, strict=True):
        behind = f"{ms(seconds)} and {ms(bare)}"
        yield Result(f"{work}: time over `python -c pass`", seconds / bare, "at most", 8, "x", behind)
