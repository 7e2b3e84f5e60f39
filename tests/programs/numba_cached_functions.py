"""Call `cache=True` functions in two jobs, and print each result and the cache hit count."""

import sys

import numba
import numpy as np

import shmem


@numba.njit(cache=True)
def add_and_read(counter):
    shmem.atomic_add(counter, 5, shmem.my_pe())
    shmem.barrier_all()
    return shmem.g(counter, 0)


@numba.njit("int64()", cache=True)
def get_n_pes():
    return shmem.n_pes()


if sys.argv[1] == "warm":
    assert get_n_pes() == 1 and get_n_pes.stats.cache_hits
for heap_size in ("1M", "8M"):
    shmem.finalize()
    shmem.init(heap_size=heap_size)
    print(add_and_read(shmem.zeros(1, np.int64)), len(add_and_read.stats.cache_hits))
