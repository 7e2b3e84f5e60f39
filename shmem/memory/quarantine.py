"""Freed allocations whose addresses are not reused yet, since some PE may hold an alias.

An alias such as a DLPack view does not lead back to its allocation, so only its address can show
that it was freed. Every alias does keep the allocation's Python object alive.
"""

import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

# One exchanged word has a bit for this many entries.
BATCH_SIZE = 62
_CAPACITY = 1 << 20


class FreedRange(NamedTuple):
    start: int  # offsets within the heap
    stop: int
    allocation: weakref.ref[np.ndarray]

    def is_unreferenced(self) -> bool:
        return self.allocation() is None


class Quarantine:
    """All PEs hold the same entries in the same order."""

    def __init__(self) -> None:
        self._entries: deque[FreedRange] = deque()
        # For compiled code: the number of bounds, then every entry's start and stop, ascending.
        # It never moves, since readers may lack the GIL. Only the part in use takes memory.
        self.table = np.zeros(1 + 2 * _CAPACITY, np.int64)
        self._words: Any = self.table.data  # indexed much faster than the array

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, entry: FreedRange) -> list[FreedRange]:
        """Append `entry`. Return the entries that were evicted to stay within the capacity."""
        evicted = self.remove_batch(1) if len(self._entries) == _CAPACITY else []
        self._entries.append(entry)
        words, index, end = self._locate(entry)
        words[index + 2 : end + 2] = words[index:end]
        words[index], words[index + 1] = entry.start, entry.stop
        words[0] += 2
        return evicted

    def test_batch(self, is_reusable: Callable[[FreedRange], bool]) -> int:
        """Return a mask of the first `BATCH_SIZE` entries that satisfy `is_reusable`."""
        mask, bit = 0, 1
        for entry in islice(self._entries, BATCH_SIZE):
            mask, bit = mask | bit * is_reusable(entry), 2 * bit
        return mask

    def remove_batch(self, mask: int) -> list[FreedRange]:
        """Remove the entries of the first batch that `mask` selects. The others move to the end."""
        removed = []
        for index in range(min(BATCH_SIZE, len(self._entries))):
            entry = self._entries.popleft()
            if mask >> index & 1:
                words, start, end = self._locate(entry)
                words[start : end - 2] = words[start + 2 : end]
                words[0] -= 2
                removed.append(entry)
            else:
                self._entries.append(entry)
        return removed

    def _locate(self, entry: FreedRange) -> tuple[Any, int, int]:
        """Return the table, the index in it of the bounds of `entry`, and the end of all bounds."""
        end = 1 + self._words[0]
        # The stop of an adjacent range equals `entry.start`, and has an even index.
        return self._words, bisect_left(self._words, entry.start, 1, end) | 1, end
