"""Aliases that addresses or bases do not show: freed allocations, scratch and mapped files."""

import tempfile
import threading

import numpy as np
import pytest

import shmem
from shmem import kernels

pytestmark = [pytest.mark.pes(2), pytest.mark.multi_host(2)]

ALIASES = {
    "frombuffer": lambda array: np.frombuffer(array.data),
    "as_strided": lambda array: np.lib.stride_tricks.as_strided(array, array.shape),
    "dlpack": np.from_dlpack,
}


@pytest.mark.parametrize("kind", ALIASES)
def test_free_alias_on_one_pe_keeps_the_addresses_unused(kind):
    array = shmem.zeros(8)
    alias = ALIASES[kind](array) if shmem.my_pe() == 1 else None
    address = array.ctypes.data
    shmem.free(array)
    del array
    for _ in range(3):
        shmem.free(shmem.empty(8))
    assert shmem.zeros(8).ctypes.data != address
    if alias is not None:
        with pytest.raises(ValueError, match="freed"):
            shmem.copy(np.zeros(8), alias, stream=shmem.Stream())
        assert not shmem.addr_accessible(alias, 0)


def test_free_second_time_through_an_alias_raises():
    alias = np.from_dlpack(shmem.zeros(8))
    shmem.free(alias)
    successor = shmem.zeros(8)
    with pytest.raises(ValueError, match="freed"):
        shmem.free(alias)
    assert shmem.addr_accessible(successor, 0)


def test_free_in_a_loop_cycles_through_two_addresses():
    addresses = set()
    for _ in range(100):
        array = shmem.empty(1000)
        addresses.add(array.ctypes.data)
        shmem.free(array)
    assert len(addresses) == 2


def test_empty_full_heap_reuses_addresses_except_under_an_opaque_alias():
    shmem.init(heap_size="1MiB")
    small = [shmem.empty(1000) for _ in range(100)]
    for array in small:
        shmem.free(array)
    for _ in range(3):
        array = shmem.empty(100_000)
        shmem.free(array)
    alias = np.from_dlpack(shmem.empty(100_000))
    shmem.free(alias)
    with pytest.raises(shmem.HeapError, match="views of freed"):
        shmem.empty(100_000)
    del alias
    assert shmem.ones(100_000).all()


def test_scratch_pending_or_held_arrays_share_no_memory():
    release, results = threading.Event(), np.zeros((2, 4))
    with shmem.Stream() as stream:
        shmem.host_call(release.wait, 60, stream=stream)
        for index, result in enumerate(results):
            array = shmem.scratch(4, stream=stream)
            array[:] = 1 + index
            shmem.copy(result, array, stream)
            del array
        release.set()
    assert results[:, 0].tolist() == [1, 2]
    assert not np.shares_memory(shmem.scratch(4), shmem.scratch(4))


def map_file_twice(count):
    with tempfile.TemporaryFile() as file:
        first = np.memmap(file, "f8", "w+", shape=count)
        first[:] = np.arange(count)
        return first, np.memmap(file, "f8", "r+", shape=count)


def test_replay_two_mappings_of_one_file_matches_eager_order():
    (first, second), result = map_file_twice(20_000), np.zeros(19_000)
    with shmem.capture() as graph:
        kernels.add(first[:19_000], 1.0, out=first[:19_000])
        kernels.add(second[1000:], 0.0, out=result)
    graph.replay()
    assert np.array_equal(result, first[1000:])


@pytest.mark.parametrize("call", [shmem.copy, shmem.allreduce])
def test_call_two_mappings_of_one_file_reads_the_source_first(call):
    count = 300_000
    first, second = map_file_twice(count)
    call(second[1000:], first[:-1000])
    assert np.array_equal(first[1000:], np.arange(count - 1000) * (1 if call is shmem.copy else 2))


def test_prepare_two_mappings_raises_only_where_they_overlap():
    (first, second), (other, _) = map_file_twice(8), map_file_twice(8)
    with shmem.CommQueue() as queue:
        with pytest.raises(ValueError, match="overlaps"):
            queue.allreduce(second[1:], first, 4)
        queue.allreduce(second[4:], first[:4], 4, commit=True).wait()
        queue.allreduce(other, first, 8, commit=True).wait()
    assert other.tolist() == [0, 2, 4, 6, 0, 4, 8, 12]


@pytest.mark.parametrize("kind", ALIASES)
def test_cached_calls_alias_of_freed_array_raise(kind):
    arrays = [shmem.zeros(8) for _ in range(5)]
    aliases = [ALIASES[kind](array) for array in arrays]
    remote, ones, peer = shmem.zeros(8), np.ones(8), 1 - shmem.my_pe()
    for array in (arrays[3], arrays[0], arrays[1]):
        shmem.free(array)
    successor = shmem.zeros(8)
    for call in (
        lambda array: shmem.allreduce(array, ones),
        lambda array: shmem.copy(array, ones),
        lambda array: shmem.get(array, remote, peer),
        lambda array: shmem.sendrecv(array, ones, peer, peer),
        lambda array: kernels.add(ones, ones, out=array),
    ):
        for index in (2, 4, 2):
            call(aliases[index])
        for index in (0, 1, 3):
            with pytest.raises(ValueError, match="freed"):
                call(aliases[index])
    assert not successor.any()


@pytest.mark.parametrize("call", ["copy", "allreduce", "alltoallv", "sendrecv", "add"])
def test_cached_call_two_mappings_of_one_file_reads_the_source_first(call):
    count, pe = 300_000, shmem.my_pe()
    issue_call = {
        "copy": shmem.copy,
        "allreduce": lambda target, source: shmem.allreduce(target, source, "max"),
        "alltoallv": lambda *arrays: shmem.alltoallv(*arrays, np.roll([count, 0], pe)),
        "sendrecv": lambda target, source: shmem.sendrecv(target, source, 1 - pe, 1 - pe),
        "add": lambda target, source: kernels.add(source, 0.0, out=target),
    }[call]
    for _ in range(2):
        issue_call(np.zeros(count), np.zeros(count))
    first, second = map(np.asarray, map_file_twice(count + 1000))
    issue_call(second[1000:], first[:count])
    assert np.array_equal(first[1000:], np.arange(count))
