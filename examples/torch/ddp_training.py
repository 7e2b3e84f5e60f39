"""Trains a small network with DistributedDataParallel, and checks it against one process.

shmemrun -n 2 examples/torch/ddp_training.py --backend shmem
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shmem.torch  # noqa: F401

FEATURES, CLASSES, WARM_UP_STEPS = 256, 10, 5


def make_network(width: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(FEATURES, width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, CLASSES),
    )


def train(network: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> float:
    """Take a step per batch, and return the seconds per step after the warm-up."""
    optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
    for step, (batch, batch_labels) in enumerate(zip(inputs, labels, strict=True)):
        if step == WARM_UP_STEPS:
            start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(batch), batch_labels).backward()
        optimizer.step()
    return (time.perf_counter() - start) / (len(inputs) - WARM_UP_STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="shmem", choices=["shmem", "gloo"])
    parser.add_argument("--steps", type=int, default=200, help="timed steps")
    parser.add_argument("--batch", type=int, default=32, help="samples per rank and step")
    parser.add_argument("--width", type=int, default=512, help="hidden layer width")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.width) < 1:
        parser.error("--steps, --batch and --width must be at least 1")

    dist.init_process_group(options.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(1)
    inputs = torch.randn(WARM_UP_STEPS + options.steps, size * options.batch, FEATURES)
    labels = (inputs @ torch.randn(FEATURES, CLASSES)).argmax(-1)

    network = make_network(options.width)
    shard = slice(rank * options.batch, (rank + 1) * options.batch)
    seconds = train(DistributedDataParallel(network), inputs[:, shard], labels[:, shard])
    dist.barrier()
    dist.destroy_process_group()

    if rank == 0:
        serial = make_network(options.width)
        serial_seconds = train(serial, inputs, labels)
        torch.testing.assert_close(network.state_dict(), serial.state_dict(), rtol=1e-3, atol=1e-4)
        print("The weights match those of a single process.")
        print(f"one process: {serial_seconds * 1e3:.2f} ms per step")
        print(f"{options.backend}, {size} ranks: {seconds * 1e3:.2f} ms per step")


if __name__ == "__main__":
    main()
