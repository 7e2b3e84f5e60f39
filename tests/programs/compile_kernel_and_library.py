"""Compile a small library and a kernel, and print the buffer after an out-of-range store."""

import numpy as np

import shmem
from shmem.jit.library import Library


@shmem.kernel
def store(block, n_blocks, array, index):
    array[index] = shmem.block_range(7, block, n_blocks)[1] + shmem.my_pe()


Library("environment_test", ["thread_pool"], ["stop_pool"])
buffer = np.zeros(8, int)
store(buffer[:2], 1, blocks=1)
try:
    store(buffer[:2], 5, blocks=1)
except IndexError:
    print(buffer.tolist())
