"""Process groups for the tests of the torch backend, created inside a PE."""

import contextlib
import os
from datetime import timedelta

import torch
import torch.distributed as dist


@contextlib.contextmanager
def open_process_group(directory, seconds=60, backend="shmem", **options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank, size = int(os.environ["SHMEM_PE"]), int(os.environ["SHMEM_N_PES"])
    store = dist.FileStore(str(directory / "store"))
    dist.init_process_group(
        backend,
        store=store,
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=seconds),
        **options,
    )
    try:
        yield rank, size
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def make_tensor(seed, shape, dtype=torch.float32):
    """Return small integers that differ by rank and that every dtype reduces exactly."""
    generator = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    numbers = torch.randint(0, 2 if dtype == torch.bool else 6, shape, generator=generator)
    return numbers.to(dtype)
