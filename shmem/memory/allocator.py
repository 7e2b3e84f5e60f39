"""The allocator of a heap. Equal call sequences give equal offsets on every PE."""

from bisect import bisect_left, bisect_right, insort

from shmem.abi.layout import round_up

GRANULE = 64  # a cache line, so that no two allocations share one
_MAX_BEST_FIT_PROBES = 8


class Allocator:
    """Best fit, lowest offset first, with coalescing of adjacent free ranges."""

    def __init__(self, size: int) -> None:
        self.size = self.free_bytes = size - size % GRANULE
        self._requested_sizes: dict[int, int] = {}
        self._allocation_starts: list[int] = []
        self._free_ranges: list[tuple[int, int]] = []  # (length, start), sorted
        self._free_ends: dict[int, int] = {}  # by start
        self._free_starts: dict[int, int] = {}  # by end
        self._add_free_range(0, self.free_bytes)

    @property
    def largest_free_bytes(self) -> int:
        """The size of the largest allocation that fits at the default alignment."""
        return self._free_ranges[-1][0] if self._free_ranges else 0

    def allocate(self, nbytes: int, alignment: int = GRANULE) -> int | None:
        """Return the offset of a new allocation, or None if no free range fits it."""
        if nbytes < 0:
            raise ValueError(f"`nbytes` cannot be negative, got {nbytes}")
        if alignment < 1 or alignment & (alignment - 1):
            raise ValueError(f"`alignment` must be a power of two, got {alignment}")
        length = _round_to_granule(nbytes)
        start = self._find_free_range(length, max(alignment, GRANULE))
        if start is None:
            return None
        end = self._remove_free_range(start)
        offset = round_up(start, alignment)
        self._add_free_range(start, offset)
        self._add_free_range(offset + length, end)
        self._requested_sizes[offset] = nbytes
        insort(self._allocation_starts, offset)
        self.free_bytes -= length
        return offset

    def free(self, offset: int) -> tuple[int, int]:
        """Free the allocation at `offset`. Return the (offset, nbytes) of the merged free range."""
        if offset not in self._requested_sizes:
            raise ValueError(f"no allocation starts at offset {offset}")
        length = _round_to_granule(self._requested_sizes.pop(offset))
        del self._allocation_starts[bisect_left(self._allocation_starts, offset)]
        self.free_bytes += length
        start, end = offset, offset + length
        if start in self._free_starts:
            start = self._free_starts[start]
            self._remove_free_range(start)
        if end in self._free_ends:
            end = self._remove_free_range(end)
        self._add_free_range(start, end)
        return start, end - start

    def extend_over_free_ranges(self, start: int, end: int) -> tuple[int, int]:
        """Return [`start`, `end`) of an allocation, extended over the adjacent free ranges."""
        if self.find_allocation(end) is None:
            end = self._free_ends.get(round_up(end, GRANULE), end)
        return self._free_starts.get(start, start), end

    def find_allocation(self, offset: int) -> tuple[int, int] | None:
        """Return the (start, requested size) of the allocation at `offset`, which may be empty."""
        index = bisect_right(self._allocation_starts, offset)
        if index == 0:
            return None
        start = self._allocation_starts[index - 1]
        nbytes = self._requested_sizes[start]
        return (start, nbytes) if offset - start < max(nbytes, 1) else None

    def _find_free_range(self, length: int, alignment: int) -> int | None:
        first_fit = bisect_left(self._free_ranges, (length, 0))
        aligned_fit = bisect_left(self._free_ranges, (length + alignment - GRANULE, 0))
        # Free ranges in this size interval fit only if their start is suitably aligned.
        # All of them are probed only if no larger range exists.
        has_aligned_fit = aligned_fit < len(self._free_ranges)
        max_probes = _MAX_BEST_FIT_PROBES if has_aligned_fit else aligned_fit
        for index in range(first_fit, min(aligned_fit, first_fit + max_probes)):
            free_length, start = self._free_ranges[index]
            if round_up(start, alignment) + length <= start + free_length:
                return start
        return self._free_ranges[aligned_fit][1] if has_aligned_fit else None

    def _add_free_range(self, start: int, end: int) -> None:
        if start < end:
            insort(self._free_ranges, (end - start, start))
            self._free_ends[start] = end
            self._free_starts[end] = start

    def _remove_free_range(self, start: int) -> int:
        end = self._free_ends.pop(start)
        del self._free_starts[end]
        del self._free_ranges[bisect_left(self._free_ranges, (end - start, start))]
        return end


def _round_to_granule(nbytes: int) -> int:
    return round_up(max(nbytes, 1), GRANULE)
