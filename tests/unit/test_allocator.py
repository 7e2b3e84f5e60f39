import random

from shmem.memory.allocator import Allocator


def test_allocator_random_calls_never_overlap_and_coalesce():
    size, rng, live = 1 << 18, random.Random(1), {}
    allocator = Allocator(size)
    for _ in range(5000):
        if live and rng.random() < 0.45:
            offset = rng.choice(list(live))
            del live[offset]
            start, length = allocator.free(offset)
            assert start <= offset < start + length
            assert not any(start <= other < start + length for other in live)
            assert allocator.find_allocation(offset) is None
            continue
        nbytes, alignment = rng.choice([0, 1, 64, 100, 5000]), rng.choice([1, 64, 4096])
        offset = allocator.allocate(nbytes, alignment)
        if offset is None:
            assert allocator.largest_free_bytes < nbytes + alignment
            continue
        end = offset + max(nbytes, 1)
        assert offset % alignment == 0 and end <= size
        assert not any(other < end and offset < stop for other, stop in live.items())
        assert allocator.find_allocation(end - 1) == (offset, nbytes)
        live[offset] = end
    for offset in live:
        allocator.free(offset)
    assert allocator.free_bytes == allocator.largest_free_bytes == size
    assert allocator.allocate(size, 4096) == 0


def test_extend_over_free_ranges_live_neighbor_is_excluded():
    allocator = Allocator(1024)
    first, second = allocator.allocate(64), allocator.allocate(100)
    assert allocator.extend_over_free_ranges(second, second + 99) == (64, 163)
    allocator.free(first)
    assert allocator.extend_over_free_ranges(second, second + 100) == (0, 1024)
    assert allocator.extend_over_free_ranges(second + 1, second + 100) == (65, 1024)
