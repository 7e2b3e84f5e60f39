"""Print the rank in a pool worker and its parent. Usage: START_METHOD {init,no-init}."""

import multiprocessing
import sys
import warnings

import shmem

warnings.simplefilter("ignore", DeprecationWarning)
if sys.argv[2] == "init":
    shmem.init()
    shmem.my_pe()


def get_rank():
    return shmem.my_pe(), shmem.n_pes()


if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(pool.apply(get_rank), get_rank())
    shmem.barrier_all()
