"""PE 0 catches a PeerError in the first job and is the root cause of failure in the second."""

import contextlib
import sys

import shmem

shmem.barrier_all()
if shmem.my_pe() == 0:
    with contextlib.suppress(shmem.PeerError):
        shmem.barrier_all()
shmem.finalize()
shmem.init()
if shmem.my_pe() == 0:
    sys.exit(4)
shmem.barrier_all()
