"""The memory and the message channels that a call uses, and whether two calls conflict."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from shmem.job.communicator import Communicator
from shmem.memory.aliasing import find_file_range
from shmem.memory.intervals import AddressRange
from shmem.scheduling.operation import Operation

# Bounds the exact overlap test of strided views, which is NP-complete.
_MAX_OVERLAP_WORK = 10_000


@dataclass(eq=False)
class MemoryAccess(Operation):
    """An operation that lists its arrays. It also stands for work such as a cached program."""

    reads: Sequence[np.ndarray] = ()
    writes: Sequence[np.ndarray] = ()


def _has_shared_memory(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


class _ArraySet:
    """Arrays sorted by address, since a graph may have thousands of arrays."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        distinct = {(AddressRange.of(a), a.shape, a.strides): a for a in arrays if a.nbytes}
        self._entries = [(key[0], distinct[key]) for key in sorted(distinct)]
        self._starts = [extent.start for extent, _ in self._entries]
        self._max_stops = list(accumulate((extent.stop for extent, _ in self._entries), max))
        # For each (file, mapping), the range of file offsets that its arrays span.
        self._file_ranges: dict[tuple[object, int], AddressRange] = {}
        for part in filter(None, map(find_file_range, distinct.values())):
            key = part.file, part.displacement
            start, stop = self._file_ranges.get(key, (part.start, part.stop))
            self._file_ranges[key] = AddressRange(min(start, part.start), max(stop, part.stop))

    def overlaps(self, other: _ArraySet) -> bool:
        if len(other._entries) > len(self._entries):
            return other.overlaps(self)
        for extent, array in other._entries:
            index = bisect_left(self._starts, extent.stop) - 1
            while index >= 0 and self._max_stops[index] > extent.start:
                if _has_shared_memory(self._entries[index][1], array):
                    return True
                index -= 1
        return any(
            key[0] == other_key[0] and key != other_key and extent.overlaps(other_extent)
            for other_key, other_extent in other._file_ranges.items()
            for key, extent in self._file_ranges.items()
        )


class Footprint:
    """The accesses of `operations`, computed lazily: most calls are never compared."""

    def __init__(self, operations: Sequence[Operation] = ()) -> None:
        self._operations = operations

    def _get_data_operations(self) -> list[Operation]:
        return [each for each in self._operations if not each.allows_concurrent_access]

    @cached_property
    def _reads(self) -> _ArraySet:
        return _ArraySet(array for each in self._get_data_operations() for array in each.reads)

    @cached_property
    def _writes(self) -> _ArraySet:
        return _ArraySet(array for each in self._get_data_operations() for array in each.writes)

    @cached_property
    def channels(self) -> dict[tuple[Communicator, bool], dict[int | None, set[int | None]]]:
        """The ranks for each tag, by (comm, is_send). None is a receive's wildcard."""
        channels: dict[tuple[Communicator, bool], dict[int | None, set[int | None]]] = {}
        for each in self._operations:
            for comm, is_send, tag, rank in each.message_channels:
                channels.setdefault((comm, is_send), {}).setdefault(tag, set()).add(rank)
        return channels

    @cached_property
    def may_wait(self) -> bool:
        return any(each.may_wait for each in self._operations)

    @cached_property
    def is_put(self) -> bool:
        is_one_sided = all(each.is_one_sided for each in self._operations)
        return is_one_sided and any(each.is_fence for each in self._operations)

    def reads_output_of(self, other: Footprint) -> bool:
        return self._reads.overlaps(other._writes)

    def shares_data_with(self, other: Footprint) -> bool:
        """Return whether either writes an element that the other reads or writes."""
        return (
            self.reads_output_of(other)
            or other.reads_output_of(self)
            or self._writes.overlaps(other._writes)
        )

    def shares_channel_with(self, other: Footprint) -> bool:
        """Return whether the order of the two footprints decides which messages match."""
        return any(
            (others := other_tags.get(other_tag)) and (None in ranks | others or ranks & others)
            for key, tags in self.channels.items()
            if (other_tags := other.channels.get(key))
            for tag, ranks in tags.items()
            for other_tag in (other_tags if tag is None else (tag, None))
        )
