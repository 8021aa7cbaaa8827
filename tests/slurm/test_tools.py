"""Workflow tools as they come from PyPI. Each program in `tools/` checks its own results."""

import sys
from concurrent.futures import ThreadPoolExecutor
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


def test_snakemake(python, lab):
    """All at once, since its plugin lets 40 seconds pass before it first looks."""

    def snakemake(target, asking, status):
        (folder := lab.dir / f"{target}-{asking}").mkdir()
        options = ["--snakefile", TOOLS / "Snakefile", "--executor", "slurm", "--jobs", 4, "--scheduler", "greedy"]
        options += ["--slurm-status-command", asking, "--slurm-init-seconds-before-status-checks", 4]
        return python("-m", "snakemake", target, *options, cwd=folder, status=status)

    with ThreadPoolExecutor() as threads:
        _, *failed = threads.map(snakemake, ["join", "broken", "broken"], ["sacct", "sacct", "squeue"], [0, 1, 1])
    assert lab.rig.lines("join-sacct/all.txt") == ["1 2", "2 2"]
    assert all("failed, SLURM status is: 'FAILED'" in done.stderr for done in failed)
    assert not list(lab.dir.glob("*/broken.txt"))
    assert sorted(job.state for job in lab.client.jobs()) == ["failed"] * 2 + ["succeeded"] * 3
