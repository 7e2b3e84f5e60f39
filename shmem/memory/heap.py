"""This PE's bookkeeping of the symmetric heap and of its arena. Nothing here communicates."""

import sys
import threading
import weakref
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable

import numpy as np

from shmem.abi.layout import EXPOSURE_SLOTS, LINE_PAIR, CommHeader, PeState, SegmentLayout, round_up
from shmem.abi.state import process
from shmem.memory.aliasing import iterate_bases
from shmem.memory.allocator import GRANULE, Allocator
from shmem.memory.quarantine import FreedRange, Quarantine
from shmem.memory.segment import Segment
from shmem.system.errors import HeapError

# Smaller free ranges keep their pages, which the next allocation would only fault back in.
_RELEASE_BYTES = 1 << 20
# So do the most recently freed allocations, up to this size, for loops that allocate and free.
_MIN_RETENTION_LIMIT = 32 << 20
# A program that allocates again what it has just released raises the limit, up to this size and to
# this fraction of the PE's share of the free memory.
_MAX_RETENTION_LIMIT, _MAX_RETAINED_FRACTION = 512 << 20, 1 / 8
_BYTE = np.dtype(np.uint8)


class Allocation(np.ndarray):
    """One symmetric allocation, spanning every PE's copy.

    It is the `base` of all arrays on the allocation, which distinguishes a stale array from a new
    one at the same address. Freeing makes it read-only, which compiled code can see too.
    """

    offset: int  # within the heap
    length: int  # of one PE's copy
    stop: int  # the offset at which the next allocation may start
    is_committed = False
    # Of the remote PEs: those that failed to register it, and those on which this PE exposed it.
    unattached: frozenset[int] = frozenset()
    exposed_on: frozenset[int] = frozenset()

    @property
    def is_freed(self) -> bool:
        return not self.flags.writeable


def find_base_allocation(array: np.ndarray) -> Allocation | None:
    if type(array.base) is Allocation:
        return array.base
    return next((base for base in iterate_bases(array) if isinstance(base, Allocation)), None)


class Heap:
    def __init__(
        self, segment: Segment, layout: SegmentLayout, pe: int, states: list[PeState]
    ) -> None:
        self._segment = segment
        self._layout = layout
        self._pe = pe
        self._states = states
        self._allocator = Allocator(layout.heap_size)
        self.allocations: dict[int, Allocation] = {}
        self.offsets: list[int] = []  # the keys of `allocations`, ascending
        self.quarantine = Quarantine()
        # Set once a transport has registered heap pages. It deregisters what it can of a free
        # (start, stop) range, and returns the bounds of the pages that may be released.
        self.deregister: Callable[[int, int], tuple[int, int]] | None = None
        self._slot_counts = [0] * EXPOSURE_SLOTS
        self._exposed = states[pe].exposed
        # The latest reusable range. It bypasses the allocator if the next request has its size.
        self._spare: FreedRange | None = None
        self._buffer = memoryview(segment.buffer)[layout.heap(0) :]
        self._peer_span = (layout.n_pes - 1) * layout.stride
        self._start = segment.address + layout.heap(0)
        self._retained = range(0)  # heap offsets whose pages are committed, in use or not
        self._retention_limit = _MIN_RETENTION_LIMIT
        self._released_length = 0  # of the latest allocation that the limit made `free` release
        self.free_count = process.allocation_count = 0

    def allocate(self, nbytes: int, alignment: int) -> Allocation:
        """Allocate address space, which `reserve` then backs with memory."""
        length, spare = round_up(nbytes or 1, GRANULE), self._spare
        if spare and spare.stop - spare.start == length and spare.start % alignment == 0:
            offset, self._spare = spare.start, None
        else:
            offset = self._allocate_range(nbytes, alignment)
        allocation = Allocation(self._peer_span + nbytes, _BYTE, self._buffer, offset)
        allocation.offset, allocation.length, allocation.stop = offset, nbytes, offset + length
        self.allocations[offset] = allocation
        insort(self.offsets, offset)
        process.allocation_count += 1
        self._slot_counts[get_exposure_slot(allocation)] += 1
        return allocation

    def _allocate_range(self, nbytes: int, alignment: int) -> int:
        self._replace_spare(None)
        offset = self._allocator.allocate(nbytes, alignment)
        if offset is None:
            raise HeapError(
                f"cannot allocate {nbytes} bytes: the symmetric heap has "
                f"{self._allocator.free_bytes} of {self._layout.heap_size} bytes free (largest "
                f"range {self._allocator.largest_free_bytes}). Free arrays, delete other "
                "libraries' views of freed ones, or raise SHMEM_SYMMETRIC_SIZE or init(heap_size=)."
            )
        return offset

    def _replace_spare(self, entry: FreedRange | None) -> None:
        if self._spare:
            self._allocator.free(self._spare.start)
        self._spare = entry

    def get_available_bytes(self, allocation: Allocation) -> int:
        """Return the memory that this host has for the PEs' copies of the new `allocation`."""
        return sys.maxsize if self._is_retained(allocation) else self._segment.get_available_bytes()

    def reserve(self, allocation: Allocation) -> None:
        if not self._is_retained(allocation):
            if self._released_length // 2 < allocation.length < 2 * self._released_length:
                self._raise_retention_limit(allocation.length)
            offset = self._layout.heap(self._pe) + allocation.offset
            try:
                self._segment.reserve(offset, allocation.length)
            except HeapError:  # the retained pages may lie at quarantined addresses
                self._set_retained_range(range(0))
                self._segment.reserve(offset, allocation.length)
        allocation.is_committed = allocation.length > 0

    def _raise_retention_limit(self, nbytes: int) -> None:
        """Make room for two allocations: a loop's variable keeps the last one in quarantine."""
        share = self._segment.get_available_bytes() // self._layout.n_pes
        limit = min(
            2 * (nbytes + GRANULE), _MAX_RETENTION_LIMIT, int(share * _MAX_RETAINED_FRACTION)
        )
        self._retention_limit = max(self._retention_limit, limit)

    def _is_retained(self, allocation: Allocation) -> bool:
        return self._retained.start <= allocation.offset <= self._retained.stop - allocation.length

    def _set_retained_range(self, offsets: range) -> None:
        """Retain `offsets`, and release the free ranges that overlap the old retained range."""
        for start, end in self._find_unused_ranges(self._retained):
            self._release(start, end)
        self._retained = offsets

    def _find_unused_ranges(self, offsets: range) -> list[tuple[int, int]]:
        """Return the bounds of the gaps between live allocations that overlap `offsets`."""
        starts, ranges = self.offsets, []
        first, last = bisect_right(starts, offsets.start), bisect_left(starts, offsets.stop)
        for index in range(first, last + 1):
            start = self.allocations[starts[index - 1]].stop if index else 0
            stop = starts[index] if index < len(starts) else self._allocator.size
            if max(start, offsets.start) < min(stop, offsets.stop):
                ranges.append((start, stop))
        return ranges

    def _release(self, start: int, end: int) -> None:
        if self.deregister:
            start, end = self.deregister(start, end)
        if end - start >= _RELEASE_BYTES:
            self._segment.release(self._layout.heap(self._pe) + start, end - start)

    def free(self, allocation: Allocation) -> None:
        """Release the memory now. The addresses stay in quarantine until `reuse` receives them."""
        self._remove_allocation(allocation)
        freed_range = FreedRange(allocation.offset, allocation.stop, weakref.ref(allocation))
        if evicted := self.quarantine.add(freed_range):
            self.reuse(evicted)

    def discard(self, allocation: Allocation) -> None:
        """Free `allocation` without quarantine. If uncommitted, release all retained pages."""
        self._remove_allocation(allocation)
        self._allocator.free(allocation.offset)

    def reuse(self, entries: Iterable[FreedRange]) -> None:
        for entry in entries:
            self._replace_spare(entry)

    def _remove_allocation(self, allocation: Allocation) -> None:
        allocation.setflags(write=False)
        self.free_count += 1
        process.allocation_count -= 1
        slot = get_exposure_slot(allocation)
        self._slot_counts[slot] -= 1
        if not self._slot_counts[slot]:
            self._exposed[slot] = 0
        retained, start, end = self._retained, allocation.offset, allocation.stop
        limit = self._retention_limit
        may_retain = allocation.is_committed and end - start <= limit and not self.deregister
        if not (may_retain and retained.start <= start and end <= retained.stop):
            merged = range(min(start, retained.start), max(end, retained.stop))
            if may_retain and len(merged) <= min(len(retained) + end - start, limit):
                self._retained = merged
            else:
                self._released_length = allocation.length if 2 * (end - start) > limit else 0
                self._set_retained_range(range(start, end) if may_retain else range(0))
        del self.offsets[bisect_left(self.offsets, start)], self.allocations[start]
        if not may_retain:
            self._release(*self._find_unused_ranges(range(start, end))[0])

    def locate(self, address: int) -> tuple[int, int] | None:
        """Return the PE whose heap contains `address`, and the offset within that heap."""
        pe, offset = divmod(address - self._start, self._layout.stride)
        if 0 <= pe < self._layout.n_pes and offset < self._layout.heap_size:
            return pe, offset
        return None

    def get_allocation(self, array: np.ndarray, address: int, role: str) -> Allocation | None:
        """Return the allocation of `array`, or None for private memory. Raise if it was freed."""
        if (location := self.locate(address)) is None:
            return None
        _, offset = location
        if (owner := find_base_allocation(array)) is not None:
            if not owner.is_freed:
                return owner
        elif index := bisect_right(self.offsets, offset):  # the array came through another library
            owner = self.allocations[self.offsets[index - 1]]
            if offset - owner.offset < max(owner.length, 1):
                return owner
        raise ValueError(f"{role} is a symmetric array that was freed")

    def expose(self, allocation: Allocation, pe: int) -> None:
        """Record that other PEs may write to the copy of `allocation` on `pe` from now on."""
        self._states[pe].exposed[get_exposure_slot(allocation)] = 1

    def is_exposed(self, allocation: Allocation) -> bool:
        """May return a false positive, since allocations share slots, but no false negative."""
        return bool(self._exposed[get_exposure_slot(allocation)])


def get_exposure_slot(allocation: Allocation) -> int:
    return allocation.offset % EXPOSURE_SLOTS


class Arena:
    """Memory that this PE allocates alone and its peers can address, at segment offsets."""

    def __init__(self, segment: Segment, layout: SegmentLayout, pe: int) -> None:
        self._segment = segment
        self._start = layout.arena(pe)
        self._allocator = Allocator(layout.arena_size)
        self._retired_comms: list[int] = []
        self._deferred_frees: list[int] = []
        self._lock = threading.RLock()

    def allocate(self, nbytes: int) -> int:
        """Allocate address space, which `reserve` then backs with memory."""
        with self._lock:
            self._reclaim()
            offset = self._allocator.allocate(nbytes, LINE_PAIR)
        if offset is None:
            raise HeapError(
                f"cannot allocate {nbytes} bytes: this PE's arena for teams, messages and graph "
                f"temporaries has {self._allocator.free_bytes} bytes free. Close graphs and "
                "destroy teams, or raise SHMEM_SYMMETRIC_SIZE: the arena grows with the heap."
            )
        return self._start + offset

    def reserve(self, offset: int, nbytes: int, sharers: int = 1) -> None:
        """Commit the pages of a range, given that `sharers` PEs each request `nbytes`."""
        if nbytes >= _RELEASE_BYTES and nbytes * sharers > (
            available := self._segment.get_available_bytes()
        ):
            raise HeapError(
                f"cannot allocate {nbytes} bytes on {sharers} PE(s): only {available} bytes of "
                "memory are free"
            )
        self._segment.reserve(offset, nbytes)

    def free(self, offset: int) -> None:
        with self._lock:
            start, length = self._allocator.free(offset - self._start)
            if length >= _RELEASE_BYTES:
                self._segment.release(self._start + start, length)

    def discard(self, offset: int, nbytes: int) -> None:
        """Release the pages of part of an allocation, and of adjacent free ranges."""
        with self._lock:
            start = offset - self._start
            start, end = self._allocator.extend_over_free_ranges(start, start + nbytes)
            self._segment.release(self._start + start, end - start)

    def defer_free(self, offset: int) -> None:
        """Queue `offset` for `free`: the garbage collector may interrupt the allocator itself."""
        self._deferred_frees.append(offset)

    def retire_comm(self, offset: int) -> None:
        """Free the communicator at `offset` once its other members have released it too."""
        with self._lock:
            self._retired_comms.append(offset)
            self._reclaim()

    def _reclaim(self) -> None:
        while self._deferred_frees:
            self.free(self._deferred_frees.pop())
        for offset in list(self._retired_comms):
            if not CommHeader.from_buffer(self._segment.buffer, offset).reference_count:
                self._retired_comms.remove(offset)
                self.free(offset)
