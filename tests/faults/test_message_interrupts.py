"""Ctrl-C while the first message call of a job starts the progress thread."""

import signal
import sys
import threading

import numpy as np
import pytest

import shmem


@pytest.mark.pes(1)
@pytest.mark.parametrize("function", ["Thread.start", "Event.is_set", "Event.wait"])
def test_first_sendrecv_interrupted_in_thread_start_leaves_no_thread(function):
    def interrupt(frame, event, argument):
        if frame.f_code.co_qualname == function:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    source, target = np.arange(4), np.zeros(4, int)
    initial_threads = set(threading.enumerate())
    shmem.init()
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            shmem.sendrecv(target, source, 0, 0)
    finally:
        sys.setprofile(None)
    shmem.finalize()
    assert set(threading.enumerate()) <= initial_threads
    shmem.init()
    shmem.sendrecv(target, source, 0, 0)
    assert np.array_equal(target, source)
