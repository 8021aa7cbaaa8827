"""A rig whose PATH begins with Taskyard's Slurm commands."""

import subprocess
from pathlib import Path

from tests.rig import PATIENCE_SECONDS, until


class Lab:
    def __init__(self, rig):
        self.rig, self.dir, self.client = rig, rig.dir, rig.client
        self.folder = Path(rig.cli("slurm-path").stdout.strip())
        self.env = {k: v for k, v in rig.env.items() if not k.startswith(("SBATCH_", "SQUEUE_", "SRUN_", "SACCT_"))}
        self.env["PATH"] = f"{self.folder}:{rig.env['PATH']}"

    def run(self, command, *arguments, status=0, env=None, seconds=2 * PATIENCE_SECONDS, **options):
        """`command` is one of ours, whatever else is installed, or a full path."""
        done = subprocess.run(
            [self.folder / command, *map(str, arguments)],
            **{"cwd": self.dir, "text": True} | ({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options,
            capture_output=True,
            env=self.env | (env or {}),
            timeout=seconds,
        )
        assert status in (None, done.returncode), (
            f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        )
        assert "Traceback" not in done.stderr or status != 1
        return done

    def lines(self, *command, **options):
        return self.run(*command, **options).stdout.splitlines()

    def submit(self, *arguments, **options):
        return self.client.job(int(self.run("sbatch", "--parsable", *arguments, **options).stdout))

    def output_of(self, script, *arguments, state="succeeded"):
        """Run the lines of a bash script as a job."""
        job = self.submit(*arguments, input=f"#!/bin/bash\n{script}\n")
        found, lines = job.wait(), self.rig.lines(f"slurm-{job}.out")
        assert found == state, lines
        return lines

    def until_listed(self, lines, *arguments):
        until(lambda: self.lines("squeue", "-h", *arguments) == lines, f"squeue to list {lines}")
