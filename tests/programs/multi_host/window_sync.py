"""Count the MPI_Win_sync calls around a barrier, a put and a message."""

import ctypes
import threading

import numpy as np

import shmem
from shmem.job.job import get_active_job

pe = shmem.my_pe()

flag, callers = shmem.zeros(1, int), []
state = get_active_job().transport.connection.eager._state
prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)
win_sync = prototype(original_address := state.win_sync)


@prototype
def record_sync(window):
    callers.append(threading.get_ident())
    return win_sync(window)


def count_syncs(function, *arguments):
    callers.clear()
    function(*arguments)
    return callers.count(threading.get_ident())


state.win_sync = ctypes.cast(record_sync, ctypes.c_void_p).value
assert count_syncs(shmem.barrier_all) >= 2
assert count_syncs(shmem.p, flag, 1, 1 - pe) >= 2
assert count_syncs(shmem.sendrecv, np.ones(1), np.ones(1), 1 - pe, 1 - pe) >= 1
state.win_sync = original_address
shmem.finalize()
