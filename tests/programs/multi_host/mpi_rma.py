"""Check RMA with PEs 0 and 1 on one host and PEs 2 and 3 on another. Usage: [ROUNDS]."""

import ctypes
import os
import sys
import tempfile

import numpy as np

import shmem

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 20
pe = shmem.my_pe()


def check_local_and_remote_atomics():
    """Check that no update is lost. The much faster local PEs loop until the remote PEs finish."""
    counter, flips, done = shmem.zeros(1, int), shmem.zeros(1, int), shmem.zeros(1, int)
    pair, guarded, lock = shmem.zeros(2, "u1"), shmem.zeros(1, int), shmem.Lock()
    counts = np.zeros(2, int)
    while counts[0] < ROUNDS if pe >= 2 else shmem.atomic_fetch(done, 0) < 2:
        shmem.atomic_inc(counter, 0)
        shmem.atomic_inc(pair[pe // 2 :][:1], 0)
        shmem.atomic_xor(flips, -1, 0)
        assert shmem.atomic_fetch(flips, 0) in (0, -1)
        if counts[0] % (5 if pe >= 2 else 500) == 0:
            with lock:
                shmem.p(guarded, shmem.g(guarded, 1) + 1, 1)
            counts[1] += 1
        counts[0] += 1
    if pe >= 2:
        shmem.atomic_inc(done, 0)
    shmem.allreduce(counts, counts)
    assert (shmem.g(counter, 0), shmem.g(guarded, 1)) == tuple(counts)
    assert shmem.g(flips, 0) == -(counts[0] % 2)
    assert pe or pair.tolist() == [(counts[0] - 2 * ROUNDS) % 256, 2 * ROUNDS % 256]


def check_signal_ordering_and_reset():
    data, signal = shmem.zeros(1000, int), shmem.new_signal()
    for iteration in range(ROUNDS):
        if iteration % 2 == pe // 2:
            shmem.put_signal_nbi(data, np.arange(1000) + iteration, pe ^ 2, signal, 1, "set")
        else:
            shmem.signal_wait_until(signal, "eq", 1)
            signal[0] = 0
            assert (data == np.arange(1000) + iteration).all()


def check_access_while_target_holds_gil():
    elements, lock = shmem.zeros(64, int), shmem.Lock()
    directory = shmem.broadcast_object(pe or tempfile.mkdtemp(), 0)
    if pe == 0:
        command = "mkdir gil_held; until rmdir done 2>/dev/null; do sleep 0.01; done"
        ctypes.PyDLL(None).system(f"cd {directory}; {command}; rm -r {directory}".encode())
        assert elements.tolist() == [7, 0, *(value for odd in range(1, 32) for value in (odd, 0))]
    elif pe == 2:
        while not os.path.exists(f"{directory}/gil_held"):
            os.sched_yield()
        with lock:
            shmem.iput(elements, np.arange(32), 0, 2, 1)
            shmem.atomic_add(elements[:1], 7, 0)
            assert shmem.g(elements[2:3], 0) == 1
        os.mkdir(f"{directory}/done")
    shmem.barrier()


def check_views_across_region_boundaries():
    """Check 3-byte elements that straddle regions. The second array reuses the first's address."""
    for seed in range(2):
        heap = shmem.zeros((300, 10_000), "V3")
        expected = np.zeros_like(heap)
        random = np.random.default_rng(seed)
        for index, size in [
            (np.s_[:], None),
            (np.s_[::-1, 1:], None),
            (np.s_[:, 7], None),
            (np.s_[69:70, ::-2], None),
            (np.s_[::30, 5:20], 77),
        ]:
            view = expected[index]
            values = np.frombuffer(random.bytes(3 * (size or view.size)), "V3")
            view.flat[: values.size] = values
            if pe == 2:
                shmem.put(heap[index], values, 1)
                shmem.get(readback := np.zeros_like(values), heap[index], 1, values.size)
                assert readback.tobytes() == values.tobytes()
        shmem.barrier()
        assert pe != 1 or heap.tobytes() == expected.tobytes()
        shmem.free(heap)


check_local_and_remote_atomics()
check_signal_ordering_and_reset()
check_access_while_target_holds_gil()
check_views_across_region_boundaries()
