"""Unusual operands: views that overlap on one PE, masked arrays, and copied requests."""

import copy
import itertools

import numpy as np
import pytest
from openshmem_paths import both_paths

import shmem

VIEWS = [np.s_[0:8], np.s_[3:11], np.s_[0:16:2], np.s_[1:25:3], np.s_[9:1:-1], np.s_[20:4:-2]]


def check_overlaps(array, move):
    for to, start in itertools.product(VIEWS, repeat=2):
        array[...] = np.arange(array.size)
        expected = array.copy()
        expected[to] = array[start].copy()
        move(array[to], array[start])
        assert array.tolist() == expected.tolist(), (to, start)


@pytest.mark.pes(1)
@both_paths
def test_overlapping_views_move_as_if_copied_first():
    array = shmem.empty(32, np.int64)
    for call in (shmem.put, shmem.get, shmem.iput, shmem.iget):
        check_overlaps(array, lambda target, source, call=call: call(target, source, 0))
    check_overlaps(array, lambda target, source: shmem.sendrecv(target, source, 0, 0))
    for call in (shmem.allreduce, shmem.allgather, shmem.alltoall):
        check_overlaps(array, call)


@pytest.mark.pes(1)
@both_paths
def test_strided_transfer_within_one_array_is_correct():
    array = shmem.empty(32, np.int32)
    steps = [1, 2, 3]
    for call, tst, sst, shift in itertools.product([shmem.iput, shmem.iget], steps, steps, [0, 2]):
        array[...] = np.arange(32)
        expected = array.copy()
        expected[shift::tst][:8] = array[1::sst][:8].copy()
        call(array[shift:], array[1:], 0, tst, sst, 8)
        assert array.tolist() == expected.tolist()


@pytest.mark.pes(1)
def test_masked_arrays_are_rejected():
    plain = shmem.array([1.0, 2.0])
    masked = np.ma.array([3.0, 100.0], mask=[False, True])
    for call, *rest in [(shmem.allreduce,), (shmem.get, 0), (shmem.put, 0), (shmem.sendrecv, 0, 0)]:
        call(plain, plain, *rest)  # enables the fast path
        for arrays in [(plain, masked), (masked, plain)]:
            with pytest.raises(TypeError, match="masked array"):
                call(*arrays, *rest)
    with pytest.raises(TypeError, match="masked array"):
        shmem.kernels.scatter_reduce(plain, 0, np.array([0, 1]), masked, "add")
    assert (plain.tolist(), masked.data.tolist()) == ([1, 2], [3, 100])
    shmem.allreduce(plain, masked.filled(0))
    assert plain.tolist() == [3, 0]


@pytest.mark.pes(1)
def test_request_copy_raises():
    target = np.zeros(1)
    request = shmem.irecv(target, 0)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(request)
    shmem.send(np.ones(1), 0)
    request.wait()
    assert target.tolist() == [1]
