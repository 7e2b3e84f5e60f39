"""Delay the replication of the PEs' blocked states, which must not look like a deadlock."""

import ctypes
import time

import shmem

pe = shmem.my_pe()
flag = shmem.zeros(1, int)
if pe == 0:  # receives the states for its host, except while it holds the GIL
    shmem.finalize()
    time.sleep(0.2)
    ctypes.PyDLL(None).usleep(800_000)
elif pe == 1:
    time.sleep(0.6)
    shmem.p(flag, 1, 2)
    shmem.wait_until(flag, "eq", 1)
else:
    shmem.wait_until(flag, "eq", 1)
    time.sleep(0.8)
    shmem.p(flag, 1, 1)
