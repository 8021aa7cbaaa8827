"""Workflow tools as they come from PyPI. Each program in `tools/` checks its own results."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.engines.network import own_network
from tests.rig import needs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
TOOLS = Path(__file__).parent / "tools"


@pytest.fixture
def python(request):
    """Dask and PSI/J listen on the network, so all of this gets one of its own."""
    needs(all(map(find_spec, ("submitit", "dask_jobqueue", "psij", "snakemake"))), "the `test` extra")
    with own_network():
        lab = request.getfixturevalue("lab")
        lab.client.config(kill_grace="5s")
        yield lambda *words, **more: lab.run(sys.executable, *words, env={"HOME": str(lab.dir)}, seconds=500, **more)


def test_submitit(python, lab):
    counter = lab.client.show(int(python(TOOLS / "with_submitit.py").stdout))
    assert [attempt.cause for attempt in counter.tasks[0].attempts] == ["requeued", "exited"]


def test_dask_jobqueue(python, lab):
    assert python(TOOLS / "with_dask.py").stdout == "4999950000\n"
    assert [job.ended_at is not None for job in lab.client.jobs()] == [True, True]
    assert sorted(path.name for path in lab.dir.glob("logs/*.err")) == ["dask-worker-1.err", "dask-worker-2.err"]


def test_psij(python, lab):
    assert lab.client.job(int(python(TOOLS / "with_psij.py").stdout)).wait() == "cancelled"


def snakemake(python, *words, **more):
    quickly = ("--slurm-init-seconds-before-status-checks", 1, "--seconds-between-status-checks", 1)
    options = ("--snakefile", TOOLS / "Snakefile", "--executor", "slurm", "--jobs", 4, "--scheduler", "greedy")
    return python("-m", "snakemake", *words, *options, *quickly, **more)


def test_snakemake_fans_out_and_joins(python, lab):
    snakemake(python)
    assert lab.rig.lines("all.txt") == ["1 2", "2 2"]
    assert [job.state for job in lab.client.jobs()] == ["succeeded"] * 3


@pytest.mark.parametrize("asking", ["sacct", "squeue"])
def test_snakemake_reports_a_failing_rule(python, lab, asking):
    done = snakemake(python, "broken", "--slurm-status-command", asking, status=1)
    assert "SLURM-job '1' failed, SLURM status is: 'FAILED'" in done.stderr
    assert not (lab.dir / "broken.txt").exists()
