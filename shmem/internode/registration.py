"""The regions of a PE's heap that are attached to its MPI window.

Attaching may commit and pin memory, so the sparse heap cannot be attached whole. Nor can each
allocation be: Open MPI allows a few dozen attachments. So every heap is divided identically into
regions of growing size, and a region is attached while it contains an allocation.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

from shmem.abi.layout import HUGE_PAGE
from shmem.memory.allocator import GRANULE

_MAX_REGIONS = 30
_MAX_CHUNK_BYTES = 4 << 20  # far below MPI's largest count


class RegisteredRegions:
    """Offsets are within the heap."""

    def __init__(self, window: Any, heap: memoryview, usable_bytes: int) -> None:
        self._window = window
        self._heap = heap
        self._usable_bytes = usable_bytes - usable_bytes % GRANULE  # the rest pads the last page
        page_count = len(heap) // HUGE_PAGE
        ends = (round(page_count ** (step / (_MAX_REGIONS - 1))) for step in range(_MAX_REGIONS))
        self._bounds = sorted({0, *(end * HUGE_PAGE for end in ends)})
        self._attached: dict[int, memoryview] = {}  # by start

    def split(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the bounds of a range's chunks. One access must not span two attachments."""
        while start < stop:
            region_stop = self._bounds[bisect_right(self._bounds, start)]
            end = min(stop, start + _MAX_CHUNK_BYTES, region_stop)
            yield start, end
            start = end

    def attach(self, start: int, stop: int) -> None:
        for chunk_start, _ in self.split(start, stop):
            index = bisect_right(self._bounds, chunk_start)
            region_start, region_stop = self._bounds[index - 1 : index + 1]
            if region_start not in self._attached:
                self._window.Attach(self._heap[region_start:region_stop])
                self._attached[region_start] = self._heap[region_start:region_stop]

    def detach(self, start: int, stop: int) -> tuple[int, int]:
        """Detach the regions inside a free range, and return their overall bounds.

        Only these may be released to the kernel: a NIC would keep using an attached region's pages.
        """
        if stop >= self._usable_bytes:
            stop = len(self._heap)
        start = self._bounds[bisect_left(self._bounds, start)]
        stop = self._bounds[bisect_right(self._bounds, stop) - 1]
        for region_start in [key for key in self._attached if start <= key < stop]:
            self._window.Detach(self._attached.pop(region_start))
        return start, stop
