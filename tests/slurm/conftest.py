import pytest

from tests.slurm.lab import Lab


@pytest.fixture
def lab(rig):
    """With one worker, `w`, on the host `box`: 4 CPUs and 2 GPUs, whatever this machine has."""
    rig.start(worker=False, max_memory_percent=100)
    rig.add_worker("w", "--cpus", 4, "--mem", "16G", "--gpus", "5,7", "--host", "box", "--label", "chip=h100")
    return Lab(rig)
