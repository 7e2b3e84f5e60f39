"""The counts and displacements of alltoallv, and their validation."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import accumulate, pairwise

import numpy as np

from shmem.abi.layout import WORD
from shmem.memory.addresses import get_address
from shmem.system.errors import MismatchError


class CountField(IntEnum):
    SEND_COUNTS = 0
    RECV_COUNTS = 1
    SEND_DISPLS = 2
    RECV_DISPLS = 3


class CountTable:
    """The memory from which a program reads the counts, and in which it stores `recv_counts`."""

    def __init__(
        self, call: str, members: Sequence[int], rank: int, counts: Mapping[CountField, np.ndarray]
    ) -> None:
        self.call = call
        self.members = members
        self.rank = rank
        self.field_mask = sum(1 << field for field in counts)
        self.values = np.zeros((len(CountField), len(members)), np.int64)
        self._start = get_address(self.values)
        self.fill(counts)

    def fill(self, counts: Mapping[CountField, np.ndarray]) -> None:
        for field, values in counts.items():
            self.values[field] = values

    def fill_displacements(self, repeat: int) -> None:
        """Store the default displacements of a prepared call with `repeat` rounds."""
        for counts, starts in (
            (CountField.SEND_COUNTS, CountField.SEND_DISPLS),
            (CountField.RECV_COUNTS, CountField.RECV_DISPLS),
        ):
            self.values[starts] = [start for start, _ in self.get_extents(counts, starts, repeat)]
            self.field_mask |= 1 << starts

    def is_given(self, field: CountField) -> bool:
        return bool(self.field_mask >> field & 1)

    def get_address(self, field: CountField, member: int = 0) -> int:
        return self._start + WORD * (field * len(self.members) + member)

    def get_extents(
        self, counts: CountField, starts: CountField, repeat: int = 1
    ) -> list[tuple[int, int]]:
        """Return the rows [start, stop) of each PE's block, over `repeat` rounds."""
        lengths = [repeat * count for count in self.values[counts].tolist()]
        firsts = self.values[starts].tolist()
        if not self.is_given(starts):
            firsts = list(accumulate(lengths[:-1], initial=0))
        return [(first, first + length) for first, length in zip(firsts, lengths, strict=True)]

    def check_arguments(self, target_rows: int, source_rows: int, repeat: int = 1) -> None:
        for field in filter(self.is_given, CountField):
            if self.values[field].min() < 0:
                name, values = field.name.lower(), self.values[field]
                raise ValueError(f"{self.call}: {name} has a negative entry: {values}")
        extents = self.get_extents(CountField.SEND_COUNTS, CountField.SEND_DISPLS, repeat)
        if error := _find_bounds_error(extents, source_rows):
            raise ValueError(f"{self.call}: in the source, {error}")
        if self.is_given(CountField.RECV_COUNTS) and (
            error := self._find_target_error(target_rows, repeat)
        ):
            raise ValueError(f"{self.call}: in the target, {error}")

    def check_received_counts(self, target_rows: int) -> None:
        if error := self._find_target_error(target_rows, 1):
            raise MismatchError(
                f"{self.call}: PE {self.members[self.rank]} is sent "
                f"{self.values[CountField.RECV_COUNTS].tolist()} rows, but in its target {error}. "
                "Give it a larger target or other displacements."
            )

    def raise_count_mismatch(self, sender: int, receiver: int, sent: int, expected: int) -> None:
        is_mpi = self.call.startswith("Comm.")
        unit, counts = (
            ("bytes", "the counts") if is_mpi else ("rows", "send_counts and recv_counts")
        )
        raise MismatchError(
            f"{self.call}: PE {self.members[sender]} sends {sent} {unit} to PE "
            f"{self.members[receiver]}, which expects {expected}. Make {counts} agree."
        )

    def _find_target_error(self, rows: int, repeat: int) -> str | None:
        extents = self.get_extents(CountField.RECV_COUNTS, CountField.RECV_DISPLS, repeat)
        nonempty = [(start, stop, pe) for pe, (start, stop) in enumerate(extents) if stop > start]
        for (_, stop, first_pe), (start, _, second_pe) in pairwise(sorted(nonempty)):
            if start < stop:
                return f"the blocks of members {first_pe} and {second_pe} overlap at row {start}"
        return _find_bounds_error(extents, rows)


def _find_bounds_error(extents: list[tuple[int, int]], rows: int) -> str | None:
    for member, (start, stop) in enumerate(extents):
        if stop > start and (start < 0 or stop > rows):
            return f"the block of member {member} needs rows {start} to {stop} of {rows}"
    return None
