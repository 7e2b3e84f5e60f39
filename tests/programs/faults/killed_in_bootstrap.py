"""PE 1 is killed during the bootstrap, and PE 0 attaches after the segment is unlinked."""

import os
import signal
import time

import shmem
from shmem.memory.segment import Segment

attach = Segment.attach


def attach_late(path, size):
    if os.environ["SHMEM_PE"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    while os.path.exists(path):
        time.sleep(0.01)
    return attach(path, size)


Segment.attach = attach_late
shmem.init()
