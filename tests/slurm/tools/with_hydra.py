import os
from pathlib import Path

import hydra
import numpy


@hydra.main(version_base=None)
def train(config):
    numpy.random.seed(seed := int(os.environ["SLURM_JOB_ID"]))
    Path(f"rate-{config.rate}").write_text(f"{seed} {os.environ['SLURM_CPUS_PER_TASK']}\n")


if __name__ == "__main__":
    train()
