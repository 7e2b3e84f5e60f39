"""Large private arrays, which PEs copy with cross memory attach (CMA) unless it is denied."""

import ctypes
import os
import platform
import time

import numpy as np
import pytest
from collective_cases import get_tuning

import shmem
from shmem.abi.state import process
from shmem.jit.library import get_core
from shmem.job.lifecycle import get_current_job
from shmem.launcher import run

BLOCK = 1_500_001


def deny_cma():
    """Install a seccomp filter that fails process_vm_readv and _writev, as a container may."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    comparisons = (0x15, 1, 0, number), (0x15, 0, 1, number + 1)
    rules = [(0x20, 0, 0, 0), *comparisons, (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    code = np.array(rules, "u2,u1,u1,u4")
    program, libc = np.array([len(code), code.ctypes.data]), ctypes.CDLL(None)
    no_new_privileges, set_seccomp = 38, 22
    assert libc.prctl(no_new_privileges, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
    assert libc.prctl(set_seccomp, ctypes.c_long(2), ctypes.c_void_p(program.ctypes.data)) == 0
    assert libc.process_vm_readv(*map(ctypes.c_long, [0] * 6)) == -1


def make_data(seed, size):
    return np.random.default_rng(seed).integers(1, 100, size, "uint8")


def check_broadcast(iteration):
    pe, size = shmem.my_pe(), get_tuning().one_way_cma + 1
    target = np.zeros(size, "uint8")
    shmem.broadcast(target, make_data([pe, iteration], size), iteration % 2)
    assert np.array_equal(target, make_data([iteration % 2, iteration], size))


def check_gather(iteration):
    pe, blocks = shmem.my_pe(), make_data(iteration, (3, BLOCK))
    target = np.zeros(3 * BLOCK, "uint8")
    shmem.gather(target, blocks[pe], iteration % 3)
    assert np.array_equal(target, blocks.ravel() * (pe == iteration % 3))


def check_sendrecv(iteration):
    size = max(get_tuning().one_way_cma, get_tuning().message_cma)  # below, CMA depends on timing
    pe, target = shmem.my_pe(), np.zeros(size, "uint8")
    shmem.sendrecv(target, make_data([pe, iteration], size), 1 - pe, 1 - pe)
    assert np.array_equal(target, make_data([1 - pe, iteration], size))


def check_alltoall(iteration):
    pe, blocks = shmem.my_pe(), make_data(iteration, (3, 3, BLOCK))
    target = np.zeros(3 * BLOCK, "uint8")
    shmem.alltoall(target, blocks[pe])
    assert np.array_equal(target, blocks[:, pe].ravel())


def check_scatter(iteration):
    pe, blocks, target = (
        shmem.my_pe(),
        make_data(iteration, (3, 3, BLOCK)),
        np.zeros(BLOCK, "uint8"),
    )
    shmem.scatter(target, blocks[pe], iteration % 3)
    assert np.array_equal(target, blocks[iteration % 3, pe])


def check_alltoallv(iteration):
    my_pe, blocks = shmem.my_pe(), make_data(iteration, (3, 3, BLOCK))
    counts = np.roll([[0, BLOCK, 5], [300_000, 700_000, 0], [1, 0, 1_000_000]], iteration)
    source = np.concatenate([blocks[my_pe, pe, : counts[my_pe, pe]] for pe in range(3)])
    expected = np.concatenate([blocks[pe, my_pe, : counts[pe, my_pe]] for pe in range(3)])
    target = np.zeros(3 * BLOCK, "uint8")
    shmem.alltoallv(target, source, counts[my_pe], counts[:, my_pe] if iteration % 2 else None)
    assert np.array_equal(target[: expected.size], expected) and not target[expected.size :].any()


def can_read_peer_memory():
    source, target = np.ones(1), np.zeros(1)
    pid, address = shmem.allgather_object((os.getpid(), source.ctypes.data))[shmem.my_pe() - 1]
    local, remote = ((ctypes.c_long * 2)(start, 8) for start in (target.ctypes.data, address))
    one, zero = ctypes.c_long(1), ctypes.c_long(0)
    ctypes.CDLL(None).process_vm_readv(pid, local, one, remote, one, zero)
    return all(shmem.allgather_object(target[0] == 1))


def run_before_and_after_filter(checks):
    """Run `checks`. With the filter installed, `is_cma_denied` proves that CMA was attempted."""
    is_permitted = can_read_peer_memory()
    for check in checks:
        check(0)
        check(1)
    assert not (is_permitted and process.is_cma_denied)
    if shmem.my_pe() == 1:
        deny_cma()
    for check in checks:
        shmem.finalize()
        shmem.init()
        assert not process.is_cma_denied
        check(2)
        check(3)
        assert process.is_cma_denied or shmem.my_pe() != 1, check.__name__


@pytest.mark.parametrize(
    ("checks", "n_pes"),
    [
        ((check_broadcast, check_sendrecv), 2),
        ((check_alltoall, check_scatter, check_gather, check_alltoallv), 3),
    ],
)
def test_cma_denied_falls_back_and_is_retried_in_each_job(checks, n_pes):
    run(run_before_and_after_filter, n_pes, args=(checks,), timeout=120)


@pytest.mark.pes(2)
def test_failed_call_waits_for_peer_write_and_later_writes_are_refused():
    job, value = get_current_job(), np.zeros(2, int)
    writer_state = job.states[1]
    if job.pe == 0:
        with pytest.raises(shmem.PeerError):
            shmem.barrier_all()
        assert writer_state.cma_write_count == 0
        return
    while not job.world._get_header(0, 1).sequence_number:  # until PE 0 is in its barrier
        time.sleep(0.001)
    writer_state.cma_write_count = 1  # as during a write
    job.abort(RuntimeError("a failure"))
    time.sleep(0.2)
    writer_state.cma_write_count = 0
    value[:], flag = (0, 7), ctypes.c_long(1)
    words = os.getpid(), value.ctypes.data, value[1:].ctypes.data, 8, 1, ctypes.addressof(flag)
    ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p)(get_core().copy_cma)(
        (ctypes.c_long * 6)(*words)
    )
    assert (flag.value, value[0]) == (0, 0)
