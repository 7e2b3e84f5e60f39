"""PE 1 runs out of file descriptors during init."""

import os
import time

import shmem
from shmem.job import peer_monitor


def raise_descriptor_error(pid):
    raise OSError("Too many open files")


if os.environ["SHMEM_PE"] == "1":
    peer_monitor.open_pidfd = raise_descriptor_error
try:
    shmem.barrier_all()
except shmem.PeerError as error:
    print(str(error)[:24])
except OSError:
    time.sleep(1)
