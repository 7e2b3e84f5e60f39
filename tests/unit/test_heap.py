"""Which pages the heap retains or releases, on a segment that only records those calls."""

import mmap

import pytest

from shmem.abi.layout import PeState, SegmentLayout
from shmem.memory.heap import Heap

MIB = 1 << 20
LAYOUT = SegmentLayout(1, 128 * MIB)


class FakeSegment:
    """Records (offset in the heap, nbytes) of each call."""

    def __init__(self):
        self.buffer, self.address = mmap.mmap(-1, LAYOUT.arena(0)), 0
        self.reserved, self.released = [], []

    def get_available_bytes(self):
        return 1024 * MIB

    def reserve(self, offset, nbytes):
        self.reserved.append((offset - LAYOUT.heap(0), nbytes))

    def release(self, offset, nbytes):
        self.released.append((offset - LAYOUT.heap(0), nbytes))


@pytest.fixture
def segment():
    return FakeSegment()


@pytest.fixture
def heap(segment):
    return Heap(segment, LAYOUT, 0, [PeState()])


def allocate_arrays(heap, *sizes):
    allocations = [heap.allocate(nbytes, 64) for nbytes in sizes]
    for allocation in allocations:
        heap.reserve(allocation)
    return allocations


def test_heap_allocate_free_loop_reserves_once_and_releases_nothing(heap, segment):
    for _ in range(3):
        heap.free(*allocate_arrays(heap, 32 * MIB))
        heap.reuse(heap.quarantine.remove_batch(1))
    assert (segment.reserved, segment.released) == ([(0, 32 * MIB)], [])


def test_heap_free_above_retention_limit_releases_pages_between_live_allocations(heap, segment):
    _, middle, _ = allocate_arrays(heap, MIB, 32 * MIB + 64, MIB)
    heap.free(middle)
    assert segment.released == [(MIB, 32 * MIB + 64)]


@pytest.mark.parametrize(("nbytes", "expected"), [(MIB - 64, []), (MIB, [(0, MIB)])])
def test_heap_second_nonadjacent_free_releases_first_if_large(heap, segment, nbytes, expected):
    first, _, second, _ = allocate_arrays(heap, nbytes, 64, 2 * MIB, 64)
    heap.free(first)
    assert segment.released == []
    heap.free(second)
    assert segment.released == expected


def test_heap_adjacent_frees_are_retained_up_to_limit(heap, segment):
    first, second, third, _ = allocate_arrays(heap, 16 * MIB, 16 * MIB, MIB, 64)
    heap.free(first)
    heap.free(second)
    assert segment.released == []
    heap.free(third)
    assert segment.released == [(0, 32 * MIB)]


@pytest.mark.parametrize(("nbytes", "reserve_count"), [(40 * MIB, 2), (128 * MIB + 64, 4)])
def test_heap_loop_above_retention_limit_raises_it_within_free_memory(
    segment, nbytes, reserve_count
):
    layout = SegmentLayout(1, 256 * MIB)
    segment.buffer = mmap.mmap(-1, layout.arena(0))
    heap = Heap(segment, layout, 0, [PeState()])
    for _ in range(4):
        heap.free(*allocate_arrays(heap, nbytes))
        heap.reuse(heap.quarantine.remove_batch(1))
    assert len(segment.reserved) == reserve_count


def test_heap_quarantined_address_is_not_reused(heap):
    heap.free(*allocate_arrays(heap, 64))
    assert heap.allocate(64, 64).offset == 64
    heap.reuse(heap.quarantine.remove_batch(1))
    assert heap.allocate(64, 64).offset == 0
