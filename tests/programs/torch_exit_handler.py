"""Reduces in an exit handler that is registered before the process group exists."""

import atexit

import torch
import torch.distributed as dist


@atexit.register
def print_total():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    dist.destroy_process_group()
    print(total.item())


dist.init_process_group("shmem")
