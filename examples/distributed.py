"""Fit a line with data-parallel training on the CPU, one process on each worker.

    taskyard run --nodes 2 -- torchrun examples/distributed.py

Each rank sees only its own points. DistributedDataParallel averages the gradients, so all end with the same line.
"""

import os

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)
    x = torch.linspace(-1, 1, 100 * ranks).chunk(ranks)[rank].unsqueeze(1)
    y = 3 * x + 1
    line = torch.nn.Linear(1, 1)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    worker = os.environ["TASKYARD_WORKER"]
    print(f"rank {rank} of {ranks} on worker {worker}: y = {line.weight.item():.3f} x + {line.bias.item():.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
