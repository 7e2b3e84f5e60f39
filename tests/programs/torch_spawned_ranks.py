"""Create three process groups in turn, then kill rank 1. Usage: ADDRESS."""

import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import shmem
import shmem.torch


def run_rank(rank, address):
    for iteration in range(3):
        dist.init_process_group("shmem", init_method=address, rank=rank, world_size=2)
        tensor = torch.tensor([iteration + rank])
        dist.all_reduce(tensor)
        assert tensor.item() == 2 * iteration + 1
        if iteration < 2:
            dist.destroy_process_group()
    if rank:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        dist.all_reduce(tensor)
    except shmem.PeerError as error:
        print(error, flush=True)


if __name__ == "__main__":
    for process in mp.spawn(run_rank, (sys.argv[1],), nprocs=2, join=False).processes:
        process.join()
