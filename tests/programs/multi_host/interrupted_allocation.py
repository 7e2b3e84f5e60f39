"""Interrupt the thread start in the first allocation, then start a new job."""

import contextlib
import signal
import sys

import shmem

pe = shmem.my_pe()


def interrupt(frame, event, _):
    if frame.f_code.co_qualname == "Thread.start":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)


sys.setprofile(interrupt)
try:
    shmem.zeros(1, int)
    sys.exit("no interrupt")
except KeyboardInterrupt:
    pass
with contextlib.suppress(shmem.PeerError):
    shmem.finalize()
shmem.init()
element = shmem.full(1, pe)
assert shmem.g(element, 1 - pe) == 1 - pe
