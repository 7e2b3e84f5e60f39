import os
import signal
import time

import numpy as np
import pytest
from openshmem_paths import both_paths

import shmem

pytestmark = pytest.mark.multi_host(3)


@pytest.mark.pes(8)
def test_lock_under_contention_is_mutually_exclusive():
    lock, counter = shmem.Lock(), shmem.zeros(1, int)
    shared = shmem.ptr(counter, 0)
    for iteration in range(100):
        if iteration % 4:
            lock.acquire()
        else:
            while not lock.acquire(blocking=False):
                os.sched_yield()
        seen = shared[0]
        os.sched_yield()
        shared[0] = seen + 1
        lock.release()
    shmem.barrier_all()
    assert shared[0] == 800
    lock.destroy()


@pytest.mark.pes(5)
def test_lock_is_granted_in_request_order():
    pe, n = shmem.my_pe(), shmem.n_pes()
    lock, grant_count = shmem.new_lock(), shmem.zeros(1, int)
    if pe == 0:
        shmem.set_lock(lock)
    shmem.barrier_all()
    while (
        shmem.g(lock, 0) >> 40 < n - pe
    ):  # the number of tickets issued: the last PE requests first
        time.sleep(0.002)
    if pe == 0:
        shmem.clear_lock(lock)
    shmem.set_lock(lock)
    assert shmem.atomic_fetch_inc(grant_count, 0) == n - 1 - pe
    shmem.clear_lock(lock)


@pytest.mark.pes(2)
@both_paths
def test_clear_lock_by_non_owner_raises():
    pe, lock = shmem.my_pe(), shmem.new_lock()
    lock[0] = -1 << 16  # the last ticket before the numbers wrap
    shmem.barrier_all()
    if pe == 1:
        assert shmem.test_lock(lock) is False
    shmem.barrier_all()
    assert shmem.test_lock(lock) is True
    if pe == 0:
        with pytest.raises(ValueError, match="does not hold"):
            shmem.clear_lock(lock)
    shmem.barrier_all()
    if pe == 0:
        shmem.set_lock(lock)
    shmem.clear_lock(lock)
    with pytest.raises(TypeError, match="int64"):
        shmem.set_lock(shmem.zeros(1, np.int32))
    shmem.del_lock(lock)


@pytest.mark.pes(3)
@pytest.mark.parametrize("acquire", ["set_lock", "test_lock"])
def test_set_lock_with_finalized_owner_names_owner(acquire):
    pe, lock = shmem.my_pe(), shmem.new_lock()
    if pe == 1:
        shmem.set_lock(lock)
    shmem.barrier_all()
    if pe == 1:
        return shmem.finalize()
    with pytest.raises(shmem.PeerError, match=r"PE 1 finalized .* holding the lock"):
        while True:  # PE 2 keeps running, so this is not reported as a deadlock
            getattr(shmem, acquire)(lock) if pe == 0 else shmem.quiet()
            time.sleep(0.01)


@pytest.mark.pes(2)
def test_set_lock_interrupted_does_not_block_later_waiters():
    pe, lock = shmem.my_pe(), shmem.new_lock()
    assert pe == 1 or not shmem.test_lock(lock)
    shmem.quiet()
    shmem.barrier_all()
    if pe == 0:
        with pytest.raises(shmem.PeerError, match="KeyboardInterrupt"):
            while shmem.test_lock(lock):
                time.sleep(0.01)
        return
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        shmem.set_lock(lock)
    signal.signal(signal.SIGALRM, previous)
