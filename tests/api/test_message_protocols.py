"""The protocols of long messages, run one pass at a time in seeded orders."""

import ctypes
import os

import numpy as np
import pytest

import shmem
from shmem.abi.p2p import (
    MAX_EAGER_BYTES,
    MAX_SWAP_BUFFERS,
    SHARES_COPY,
    CopyMethod,
    Directory,
    RequestState,
)
from shmem.abi.state import process
from shmem.job.lifecycle import get_current_job
from shmem.p2p.endpoint import job_endpoint

SIZE = 300_001
MAX_PASSES = 400
INVALID_PID = -1


def run_pass(endpoint):
    has_progress = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(endpoint.library.has_progress)
    has_progress((ctypes.c_int64 * 3)(endpoint.address, 0, 0))
    if endpoint.state.needs_pages:
        endpoint.poll_all()


def disable_background_progress():
    """Only `run_pass` makes progress: neither the progress thread nor a collective's wait."""
    shmem.iprobe()
    endpoint = job_endpoint.get(get_current_job())
    endpoint.state.is_notified, process.message_endpoint = True, 0
    Directory.from_address(endpoint.state.directory).waiter_count += 1
    process.spin_count = max(process.spin_count, 1)  # even if the PEs share a core
    return endpoint


def run_schedule(endpoint, seed):
    """Send from PE 0 to PE 1. Each overwrites its array as soon as its request is done."""
    pe, rng = shmem.my_pe(), np.random.default_rng(seed)
    expected = rng.integers(1, 100, SIZE, "uint8")
    array = np.zeros_like(expected) if pe else expected.copy()
    request = shmem.irecv(array, 0) if pe else shmem.isend(array, 1)
    record, is_done = RequestState.from_address(request._record), False
    directory = Directory.from_address(endpoint.state.directory)
    # A wrong pid makes the other PE's next copy with CMA fail.
    failure_pass, failure_pe = rng.integers(20), rng.integers(2)
    for index, active_pe in enumerate(rng.integers(2, size=MAX_PASSES)):
        if (index, pe) == (failure_pass, failure_pe):
            directory.pid = INVALID_PID
        if not shmem.allreduce_value(int(not is_done)):
            break
        if pe == active_pe:
            run_pass(endpoint)
        if record.done and not is_done:
            assert np.array_equal(array, expected), seed
            array[:], is_done = 0, True
        shmem.barrier()
    assert is_done and not array.any(), seed
    request.wait()
    outcome = bool(record.mode & SHARES_COPY), record.method, bool(process.is_cma_denied)
    directory.pid, process.is_cma_denied = os.getpid(), 0
    return shmem.allgather_object(outcome)


@pytest.mark.pes(2)
@pytest.mark.parametrize("is_shared", [False, True], ids=["timed", "shared"])
def test_long_message_with_any_order_of_passes_and_cma_failure_is_correct(is_shared):
    endpoint = disable_background_progress()
    endpoint.state.min_shared_copy_bytes = SIZE + (not is_shared)
    outcomes = [run_schedule(endpoint, seed) for seed in range(30)]
    assert any(received[0] for _, received in outcomes) == is_shared
    if is_shared:
        failures = {(sent[2], received[2]) for sent, received in outcomes}
        assert failures >= {(False, False), (True, False), (False, True)}
    else:
        assert {received[1] for _, received in outcomes} == set(CopyMethod) - {CopyMethod.SWAPPED}


@pytest.mark.pes(2, 3)
def test_ring_exchange_with_any_order_of_passes_is_correct_and_conserves_swap_buffers():
    endpoint, pe, n_pes = disable_background_progress(), shmem.my_pe(), shmem.n_pes()
    state, methods = endpoint.state, set()
    for seed in range(25):
        rng = np.random.default_rng(seed)
        sizes = rng.choice([2000, 40_001, SIZE]) + rng.integers(15_000, size=n_pes)
        messages = [rng.integers(1, 100, size, "uint8") for size in sizes]
        source, target = messages[pe].copy(), np.zeros_like(messages[pe - 1])
        requests = shmem.irecv(target, (pe - 1) % n_pes), shmem.isend(source, (pe + 1) % n_pes)
        receive, send = (RequestState.from_address(request._record) for request in requests)
        for active_pe in rng.integers(n_pes, size=MAX_PASSES):
            if not shmem.allreduce_value(int(not (receive.done and send.done))):
                break
            if pe == active_pe:
                run_pass(endpoint)
            if send.done:
                source[:] = 0
        assert receive.done and send.done and np.array_equal(target, messages[pe - 1]), seed
        methods |= {receive.method} if len(target) > MAX_EAGER_BYTES else set()
        for request in requests:
            request.wait()
        assert shmem.allreduce_value(state.created_swap_buffers - state.swap_buffer_count) == 0
    assert CopyMethod.SWAPPED in methods and 0 < state.created_swap_buffers <= MAX_SWAP_BUFFERS


@pytest.mark.pes(2)
def test_unexpected_messages_in_swap_buffers_arrive_in_order():
    pe, rng = shmem.my_pe(), np.random.default_rng(0)
    for _ in range(10):
        messages = rng.integers(1, 100, (2, 6, 3000), "uint8")
        for tag, message in enumerate(messages[pe]):
            shmem.send(message, 1 - pe, tag % 2)
        received = np.zeros_like(messages[0])
        for index in (1, 3, 5, 0, 2, 4):
            shmem.recv(received[index], 1 - pe, index % 2)
        assert np.array_equal(received, messages[1 - pe])
    assert job_endpoint.get(get_current_job()).state.created_swap_buffers


@pytest.mark.pes(2)
def test_irecv_progresses_in_collective_without_progress_thread():
    shmem.iprobe()
    endpoint = job_endpoint.get(get_current_job())
    # Neither that thread nor the deadlock detector polls.
    endpoint.state.is_notified, endpoint.poll_all = True, lambda: None
    array = np.full(SIZE, shmem.my_pe(), "uint8")
    request = shmem.send(array, 0) if shmem.my_pe() else shmem.irecv(array, 1)
    shmem.barrier()
    assert array.all()
    if request:
        request.wait()
