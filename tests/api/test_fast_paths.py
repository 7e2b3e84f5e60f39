"""Each fast path handles the calls that it is meant for, and gives the correct result."""

import signal
from array import array
from functools import partial

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from openshmem_paths import count_hits, local_pes

import shmem
from shmem import dispatch
from shmem.abi.executor import CALL_TABLE_SLOTS

pytestmark = pytest.mark.pes(2)
integer_types = pytest.mark.parametrize("integer", [int, np.int64])
POISON = -1


def assert_hits(call, target=None, **expected_hits):
    """Warm up `call`, poison `target`, and check the hit counters of one more call."""
    for _ in range(2):  # the first call of a kernel compiles it, and the second inserts its key
        call()
    if target is not None:
        target[...] = POISON
    with count_hits() as hits:
        result = call()
    assert hits == expected_hits
    return result


def make_values(pe, size=4):
    return np.arange(size) + 10.0 * (pe + 1)


def make_operands():
    return np.zeros(4), make_values(shmem.my_pe())


def test_allreduce_contiguous_takes_fast_path():
    target, source = make_operands()
    assert_hits(lambda: shmem.allreduce(target, source), target, collective=1)
    assert_array_equal(target, make_values(0) + make_values(1))


def test_allreduce_strided_takes_packed_fast_path():
    target, source = np.zeros(8)[::2], make_values(shmem.my_pe(), 8)[::2]
    assert_hits(lambda: shmem.allreduce(target, source), target, collective=1, packed=1)
    assert_array_equal(target, (make_values(0, 8) + make_values(1, 8))[::2])


@integer_types
def test_broadcast_with_root_and_size_takes_fast_path(integer):
    target, source = make_operands()
    for root in range(2):
        assert_hits(
            lambda root=root: shmem.broadcast(target, source, integer(root), size=integer(3)),
            target,
            collective=1,
        )
        assert target.tolist() == [*make_values(root, 3), POISON]


def test_allreduce_on_stream_takes_fast_path():
    (target, source), stream = make_operands(), shmem.Stream()
    shmem.allreduce(target, source)

    def run_on_stream():
        shmem.allreduce(target, source, stream=stream)
        stream.synchronize()

    assert_hits(run_on_stream, target, stream=1)
    assert_array_equal(target, make_values(0) + make_values(1))


@integer_types
def test_alltoallv_takes_fast_path(integer):
    (target, source), counts = make_operands(), [integer(2)] * 2
    received = assert_hits(lambda: shmem.alltoallv(target, source, counts), target, alltoallv=1)
    block = slice(2 * shmem.my_pe(), 2 * shmem.my_pe() + 2)
    assert received.tolist() == [2, 2]
    assert target.tolist() == [*make_values(0)[block], *make_values(1)[block]]


def test_copy_takes_fast_path():
    target, source = make_operands()
    assert_hits(lambda: shmem.copy(target, source), target, collective=1)
    assert_array_equal(target, source)


def test_graph_replay_takes_fast_path():
    target, source = make_operands()
    with shmem.capture() as graph:
        shmem.allreduce(target, source)
    assert_hits(graph.replay, target, collective=1)
    assert_array_equal(target, make_values(0) + make_values(1))


@integer_types
def test_put_get_and_atomics_take_fast_path(integer):
    (my_pe, _, peer), (target, source) = local_pes(), make_operands()
    symmetric, counter = shmem.zeros(4), shmem.zeros(1, "int64")
    assert_hits(lambda: shmem.put(symmetric, source, integer(peer), size=integer(4)), rma=1)
    assert_hits(lambda: shmem.get(target, symmetric, integer(peer)), target, rma=1)
    assert_array_equal(target, make_values(my_pe))
    assert assert_hits(lambda: shmem.atomic_fetch_add(counter, integer(5), peer), rma=1) == 10
    shmem.barrier_all()
    assert assert_hits(lambda: shmem.test_any(counter, "==", 0), rma=1) is None
    assert assert_hits(lambda: shmem.test(counter, "==", 0), rma=1) is False


def test_compiled_put_and_allreduce_take_fast_path():
    @numba.njit
    def put_and_reduce(target, symmetric, source, peer):
        shmem.put(symmetric, source, peer)
        shmem.allreduce(target, source)

    (_, _, peer), (target, source), symmetric = local_pes(), make_operands(), shmem.zeros(4)
    assert_hits(
        lambda: put_and_reduce(target, symmetric, source, peer), target, call_site=2, collective=1
    )
    assert_array_equal(symmetric, make_values(peer))
    assert_array_equal(target, make_values(0) + make_values(1))


@integer_types
def test_messages_take_fast_path(integer):
    (target, source), peer, tag = make_operands(), integer(local_pes()[2]), integer(7)

    def exchange_blocking():
        shmem.send(source, peer, tag)
        shmem.recv(target, peer, tag)

    def exchange_nonblocking():
        for request in shmem.irecv(target, peer, tag), shmem.isend(source, peer, tag):
            request.wait()

    for exchange in exchange_blocking, exchange_nonblocking:
        assert_hits(exchange, target, message=2)
        assert_array_equal(target, make_values(peer))
    assert assert_hits(lambda: shmem.sendrecv(target, source, peer, peer), target, message=1) == 4
    assert_array_equal(target, make_values(peer))


@shmem.kernel(writes="target", boundscheck=False)
def double_elements(block, n_blocks, target, source):
    for index in range(block, source.size, n_blocks):
        target[index] = 2 * source[index]


@integer_types
def test_block_kernel_takes_fast_path(integer):
    target, source = make_operands()
    assert_hits(lambda: double_elements(target, source, blocks=integer(2)), target, launch=1)
    assert_array_equal(target, 2 * source)


def test_host_kernel_takes_fast_path():
    target, source = make_operands()
    negate = shmem.kernel(lambda target, source: np.negative(source, out=target), host=True)
    assert_hits(lambda: negate(target, source), target, launch=1)
    assert_array_equal(target, -source)


def test_elementwise_kernel_takes_fast_path():
    target, source = make_operands()
    add = shmem.kernel(lambda left, right: left + right, elementwise=True)
    assert_hits(lambda: add(source, 3, out=target), target, elementwise=1)
    assert_array_equal(target, source + 3)
    assert_array_equal(assert_hits(lambda: add(source, 3), elementwise=1), source + 3)


def test_repeater_takes_fast_path():
    (result, source), repeater = make_operands(), shmem.Repeater()
    shmem.init()
    repeater.remember((source,), result, double_elements, [(-1, result), (0, source)], 1)
    assert_array_equal(assert_hits(lambda: repeater.repeat(source), repeat=1), 2 * source)


def test_layout_cache_on_table_overflow_keeps_results_correct():
    (target, source), get_size = (
        make_operands(),
        shmem.layout_cache(lambda array, n: n * array.size),
    )
    for factor in range(CALL_TABLE_SLOTS + 1):
        assert get_size(source, factor) == get_size(source, factor) == 4 * factor
    assert assert_hits(lambda: get_size(source, 2), layout=1) == 8
    assert_hits(lambda: shmem.allreduce(target, source), target, collective=1)
    assert_array_equal(target, make_values(0) + make_values(1))


def test_prepared_rounds_take_fast_path():
    target, source = make_operands()
    with shmem.CommQueue() as queue:
        handle = queue.allreduce(target, source, 1, repeat=4)
        with count_hits() as hits:
            for _ in range(4):
                handle.commit()
                handle.wait()
    assert hits.keys() == {"round"}  # the progress thread may run some of the rounds
    assert_array_equal(target, make_values(0) + make_values(1))


def test_repeated_prepare_and_restart_take_fast_path():
    target, source = make_operands()
    with shmem.CommQueue() as queue:

        def run_twice():
            handle = queue.allreduce(target, source, source.size, commit=True)
            handle.wait()
            handle.restart(commit=True)
            handle.wait()

        assert_hits(run_twice, target, layout=1, round=2)
    assert_array_equal(target, make_values(0) + make_values(1))


def test_entry_inserted_by_signal_handler_during_clear_stays_referenced():
    first_key, *handler_keys = (bytes(array("q", [-number])) for number in range(1, 50))

    def insert_from_handler(*_):
        dispatch.insert_entry(handler_keys.pop(), b"", None, None)

    previous_handler = signal.signal(signal.SIGPROF, insert_from_handler)
    try:
        while remaining_count := len(handler_keys):
            signal.setitimer(signal.ITIMER_PROF, 1e-4)
            while len(handler_keys) == remaining_count:
                dispatch.insert_entry(first_key, b"", None, None)
                dispatch.clear_cache()
            borrowed = {slot.program for slot in dispatch._slots if slot.key}
            assert borrowed == set(map(id, dispatch._programs))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)


def test_clear_cache_sends_next_call_to_slow_path():
    target, source = make_operands()
    assert_hits(lambda: shmem.allreduce(target, source), collective=1)
    dispatch.clear_cache()
    with count_hits() as hits:
        shmem.allreduce(target, source)
    assert not hits


def test_destroying_team_removes_only_its_own_calls():
    target, source = make_operands()
    assert_hits(lambda: shmem.allreduce(target, source), collective=1)
    for _ in range(3):
        with shmem.TEAM_WORLD.split(0) as team:
            assert_hits(partial(shmem.allreduce, target, source, team=team), collective=1)
        with pytest.raises(ValueError, match="destroyed"):
            shmem.allreduce(target, source, team=team)
    with count_hits() as hits:
        shmem.allreduce(target, source)
    assert hits == {"collective": 1}
