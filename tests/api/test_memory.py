import random

import numpy as np
import pytest

import shmem
from shmem.job.lifecycle import get_current_job

pytestmark = pytest.mark.pes(2)


def test_constructors_match_numpy():
    pe = shmem.my_pe()
    for shape in [(), 0, 5, (2, 0, 3), (3, 4)]:
        for order in "CF":
            for name, values in [("zeros", ()), ("ones", ()), ("full", (pe + 7,))]:
                actual = getattr(shmem, name)(shape, *values, "int16", order)
                expected = getattr(np, name)(shape, *values, "int16", order)
                np.testing.assert_array_equal(actual, expected, strict=True)
                assert np.isfortran(actual) == np.isfortran(expected)
                assert shmem.ptr(actual, 1 - pe).shape == actual.shape
                actual[...] = -1  # the next array must not inherit this
                shmem.free(actual)
    assert np.isfortran(shmem.array(np.ones((2, 3), order="F")))
    assert shmem.full(1, -1, "uint16")[0] == 65535
    with pytest.raises(OverflowError):
        shmem.full(1, 256, "uint8")


def test_allocation_with_align_is_aligned():
    shmem.empty(1, "uint8")
    for align in (None, 0, 1, 256, 1 << 20):
        array = shmem.new_array(3, "uint8", align=align)
        assert shmem.ptr(array, 1).ctypes.data % max(align or 0, 64) == 0
    with pytest.raises(ValueError, match="power of two"):
        shmem.alloc(8, align=24)


def test_alloc_and_fromalloc_share_memory():
    pe = shmem.my_pe()
    memory = shmem.alloc(6, 4)
    assert bytes(memory) == bytes(24)
    matrix = shmem.fromalloc(memory, (2, 3), "int32", order="F")
    assert np.isfortran(matrix)
    matrix[1, 0] = 10 + pe
    shmem.barrier_all()
    assert shmem.g(shmem.fromalloc(memory, dtype="int32")[1:2], 1 - pe) == 11 - pe
    assert shmem.fromalloc(memory[8:]).shape == (2,)
    shmem.free(memory)
    shmem.alloc(6, 4)
    for use in (lambda: shmem.fromalloc(memory), lambda: shmem.del_array(matrix)):
        with pytest.raises(ValueError, match="freed"):
            use()
    with pytest.raises(ValueError, match="mem is not in the symmetric heap"):
        shmem.fromalloc(memoryview(bytes(8)))


def test_ptr_and_peers_are_views():
    pe = shmem.my_pe()
    array = shmem.array(np.arange(6).reshape(2, 3) + 10 * pe)
    all_values = shmem.peers(array.T[::2])
    shmem.ptr(array[1, ::-1], 1 - pe)[0] = -1 - pe
    shmem.barrier_all()
    assert all_values.tolist() == [[[0, 3], [2, -2]], [[10, 13], [12, -1]]]
    assert not all_values.flags.writeable


def test_memory_queries_return_expected_values():
    array = shmem.zeros(2)
    assert [shmem.pe_accessible(pe) for pe in (-1, 0, 1, 2)] == [False, True, True, False]
    assert shmem.addr_accessible(array[1:], 1)
    assert not shmem.addr_accessible(array, 2)
    assert not shmem.addr_accessible(np.zeros(2), 1)
    shmem.free(array)
    assert not shmem.addr_accessible(array, 1)
    assert shmem.info_get_version() == (1, 6)
    assert shmem.init_thread(shmem.THREAD_SINGLE) == shmem.query_thread() == shmem.THREAD.MULTIPLE


@pytest.mark.pes(1)
def test_heap_commits_live_arrays_and_bounds_freed_pages():
    draw, live = random.Random(1), []
    segment = get_current_job().segment
    shmem.free(shmem.empty(1))
    before = segment.get_used_bytes()
    for iteration in range(1, 200):
        if live and draw.random() < 0.5:
            array, mark = live.pop(draw.choice([-1, draw.randrange(len(live))]))
            assert np.all(array[::1000] == mark)
            shmem.free(array)
            continue
        sizes = [0, 100, 70_000, 1 << 20, 1_500_001] * 4 + [20 << 20, 33 << 20]
        array = shmem.empty(draw.choice(sizes), np.uint8, align=draw.choice([0, 0, 8192]))
        reserved = segment.get_used_bytes()
        array[:] = iteration
        assert segment.get_used_bytes() == reserved
        live.append((array, iteration))
    for array, _ in live:
        shmem.free(array)
    assert segment.get_used_bytes() - before <= 36 << 20
    shmem.free(shmem.empty(33 << 20, np.uint8))
    assert segment.get_used_bytes() - before <= 0


@pytest.mark.parametrize(
    ("shape", "order", "message"),
    [((3, 2), "C", r"shape \(3, 2\) in order 'C'"), ((2, 3), "F", r"shape \(2, 3\) in order 'F'")],
)
def test_empty_layout_differs_between_pes_raises_mismatch(shape, order, message):
    shmem.empty((1, 6), order="CF"[shmem.my_pe()])  # both orders are one layout
    with pytest.raises(shmem.MismatchError, match=message):
        shmem.empty(shape, order=order) if shmem.my_pe() else shmem.empty((2, 3))
