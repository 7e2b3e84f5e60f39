"""PE 1 fails first but exits last. The other PEs catch its PeerError and then fail."""

import atexit
import os
import sys
import time

import shmem

if os.environ["RANK"] == "1":
    atexit.register(time.sleep, 0.7)
shmem.barrier_all()
if shmem.my_pe() == 1:
    sys.exit(3)
try:
    shmem.barrier_all()
except shmem.PeerError as error:
    if shmem.my_pe() == 0:
        sys.exit(1)
    raise RuntimeError("giving up") from error
