"""Exit while a daemon thread waits in a barrier."""

import contextlib
import sys
import threading
import time

import shmem


class SlowFinalizer:
    def __del__(self, sleep=time.sleep):
        sleep(0.15)


def wait_in_barrier():
    with contextlib.suppress(shmem.ShmemError):
        shmem.barrier_all()


shmem.init()
sys.slow = SlowFinalizer()
if shmem.my_pe() == 0:
    threading.Thread(target=wait_in_barrier, daemon=True).start()
time.sleep(0.1 + 0.5 * shmem.my_pe())
