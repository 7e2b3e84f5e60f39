"""Raise KeyboardInterrupt on PE 0 at the start of a send to another host."""

import contextlib
import sys

import numpy as np

import shmem
from shmem.internode.p2p import MpiEndpoint

pe = shmem.my_pe()


def interrupt(frame, event, _):
    if pe == 0 and frame.f_code is MpiEndpoint._send_packet.__code__:
        raise KeyboardInterrupt


sys.setprofile(interrupt)
with contextlib.suppress(KeyboardInterrupt):
    shmem.send(np.ones(1), 1 - pe)
shmem.barrier()
shmem.finalize()
