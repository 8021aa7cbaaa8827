"""Workflow tools as they come from PyPI and Debian. Each program in `tools/` checks its own results."""

import shutil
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
    """Dask, PSI/J and Parsl listen on the network, so all of this gets one of its own."""
    modules = "submitit", "hydra_plugins", "dask_jobqueue", "psij", "parsl", "snakemake"
    needs(all(map(find_spec, modules)), "the `test` extra")
    with own_network():
        lab = request.getfixturevalue("lab")
        lab.client.config(kill_grace="5s")
        yield lambda *words, **more: lab.run(sys.executable, *words, env={"HOME": str(lab.dir)}, seconds=500, **more)


def test_submitit(python, lab):
    counter = lab.client.show(int(python(TOOLS / "with_submitit.py").stdout))
    assert [attempt.cause for attempt in counter.tasks[0].attempts] == ["requeued", "exited"]


def test_hydras_submitit_launcher(python, lab):
    """Its sweep is an array, whose members use their ids as numpy's seed."""
    launcher = "hydra/launcher=submitit_slurm", "hydra.launcher.cpus_per_task=2", "hydra.launcher.mem_gb=1"
    python(TOOLS / "with_hydra.py", "--multirun", *launcher, "+rate=1,2")
    seeds = lab.client.show(1).serials
    assert [lab.rig.lines(f"rate-{index + 1}") for index in (0, 1)] == [[f"{seeds.of(index)} 2"] for index in (0, 1)]
    assert lab.client.job(1).wait() == "succeeded"


def test_parsl(python, lab):
    assert python(TOOLS / "with_parsl.py").stdout == "285 in job 1\n"
    assert lab.client.job(1).wait() == "cancelled"


def test_batchtools(python, lab):
    needs(Path("/usr/lib/R/site-library/batchtools").exists(), "r-cran-batchtools")
    lab.run(shutil.which("Rscript"), TOOLS / "with_batchtools.R", env={"HOME": str(lab.dir)}, seconds=500)
    assert [lab.client.job(id).wait() for id in (1, 2)] == ["succeeded", "cancelled"]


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
