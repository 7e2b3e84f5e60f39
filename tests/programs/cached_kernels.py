"""Run a built-in and a user kernel, and print whether Numba and the compiler were imported."""

import sys

import numpy as np

import shmem
from shmem import kernels

AMOUNT = int(sys.argv[1])
x = kernels.add(np.arange(3, dtype="i4"), np.arange(3, dtype="i4"))
print(x, "numba" in sys.modules)


def add_amount(value):
    return value + AMOUNT


@shmem.kernel
def shift_and_raise(block, n_blocks, x):
    x[2] = add_amount(x[2])
    raise ValueError(x[2], "raised")


try:
    shift_and_raise(x, blocks=1)
except ValueError as error:
    print(error.args, "shmem.compute.compiler.wrapper" in sys.modules)
