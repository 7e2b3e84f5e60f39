"""In Numba code, a remote PE is accessible by atomics but not by pointer."""

import numba
import pytest

import shmem

pe = shmem.my_pe()


@numba.njit
def add_and_read(element, peer):
    while pe == 1 and not shmem.test(element, "eq", 5):  # holds the GIL
        pass
    shmem.atomic_add(element, 5, peer)
    shmem.barrier_all()
    return shmem.ptr(element, peer)[0]


element = shmem.zeros(1, int)
with pytest.raises(ValueError, match="another host"):
    add_and_read(element, 1 - pe)
assert element == 5
