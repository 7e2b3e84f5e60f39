"""Address ranges, and an interval map that keeps the passes linear in a graph's length."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from shmem.memory.addresses import get_address

NONE = -1
_MAX_INTERVALS = 256


class AddressRange(NamedTuple):
    start: int
    stop: int

    @classmethod
    def of(cls, array: np.ndarray) -> AddressRange:
        """Return the range from the lowest to the highest byte of `array`, including gaps."""
        if array.flags.c_contiguous:
            start = get_address(array)
            return cls(start, start + array.nbytes)
        return cls(*byte_bounds(array))

    def overlaps(self, other: AddressRange) -> bool:
        return self.start < other.stop and other.start < self.stop

    def overlaps_partly(self, other: AddressRange) -> bool:
        """Return whether the ranges overlap and are not equal."""
        return self != other and self.overlaps(other)

    def contains(self, other: AddressRange) -> bool:
        return self.start <= other.start and other.stop <= self.stop


def get_ranges(arrays: Iterable[np.ndarray]) -> tuple[AddressRange, ...]:
    return tuple(AddressRange.of(array) for array in arrays if array.size and array.itemsize)


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the union of the (start, stop) `ranges` as sorted, nonadjacent ranges."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


class RangeMap:
    """Maps every address to an integer, initially NONE."""

    def __init__(self) -> None:
        self._starts = [0]
        self._values = [NONE]

    def assign(self, spans: Iterable[AddressRange], value: int) -> None:
        starts, values = self._starts, self._values
        for start, stop in spans:
            first, last = bisect_left(starts, start), bisect_right(starts, stop)
            values[first:last] = value, values[last - 1]
            starts[first:last] = start, stop

    def get_values(self, span: AddressRange) -> list[int]:
        first = bisect_right(self._starts, span.start) - 1
        return self._values[first : bisect_left(self._starts, span.stop)]

    def get_max(self, spans: Iterable[AddressRange]) -> int:
        """Return the largest value in `spans`.

        A span of many intervals is overwritten with its maximum, which bounds the cost of later
        queries. So a larger value must always be the more conservative one.
        """
        maximum = NONE
        for span in spans:
            values = self.get_values(span)
            value = max(values)
            if len(values) > _MAX_INTERVALS:
                self.assign([span], value)
            maximum = max(maximum, value)
        return maximum
