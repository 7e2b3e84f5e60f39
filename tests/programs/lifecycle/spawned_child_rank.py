"""Print the rank in a spawned child of a PE that passed its rank to init."""

import multiprocessing
import os

import shmem


def print_rank():
    try:
        shmem.barrier_all()
    except shmem.BootstrapError:
        print(shmem.my_pe(), shmem.n_pes())


if __name__ == "__main__":
    pe, address = int(os.environ.pop("SHMEM_PE")), os.environ.pop("SHMEM_ADDRESS")
    shmem.init(pe, int(os.environ.pop("SHMEM_N_PES")), address)
    child = multiprocessing.get_context("spawn").Process(target=print_rank)
    child.start()
    child.join()
