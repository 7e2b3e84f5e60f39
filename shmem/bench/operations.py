"""What each operation reads and writes, described without any library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class ProblemSize:
    """One PE's view of a call. `count` is the number of elements in a block."""

    pe: int
    n_pes: int
    count: int
    root: int = 0

    @property
    def pes(self) -> range:
        return range(self.n_pes)

    @property
    def is_root(self) -> bool:
        return self.pe == self.root

    @property
    def left(self) -> int:
        return (self.pe - 1) % self.n_pes

    @property
    def right(self) -> int:
        return (self.pe + 1) % self.n_pes


class Segment(NamedTuple):
    """A range of the target: the reduction over `pes` of `source[start : start + length]`."""

    pes: Sequence[int]
    start: int
    length: int


@dataclass(frozen=True)
class Operation:
    """A call that all PEs make. `result` lists the segments of a PE's target, in order."""

    name: str
    input_length: Callable[[ProblemSize], int]
    result: Callable[[ProblemSize], list[Segment]]
    block_per_pe: bool = False
    reduces: bool = False
    rooted: bool = False
    in_place: bool = False
    remote: str | None = None  # the array that a one-sided call accesses on another PE

    def count_blocks(self, n_pes: int) -> int:
        """Return the number of blocks in a size, which is the larger buffer's as in nccl-tests."""
        return n_pes if self.block_per_pe else 1

    def get_bus_factor(self, n_pes: int) -> float:
        """Return the ratio of bus bandwidth to algorithm bandwidth, as nccl-tests defines it."""
        remote_fraction = (n_pes - 1) / n_pes
        if self.name == "allreduce":
            return 2 * remote_fraction
        return remote_fraction if self.block_per_pe else 1.0


def get_variable_counts(shape: ProblemSize) -> list[int]:
    """Return the alltoallv counts to each PE, which are also the counts from each PE.

    Blocks alternate between a half and one and a half times `count`.
    """
    half = shape.count // 2
    return [2 * shape.count - half if (shape.pe + pe) % 2 else half for pe in shape.pes]


def _expect_alltoallv(shape: ProblemSize) -> list[Segment]:
    return [
        Segment([pe], sum(get_variable_counts(replace(shape, pe=pe))[: shape.pe]), length)
        for pe, length in enumerate(get_variable_counts(shape))
    ]


def _get_block_length(shape: ProblemSize) -> int:
    return shape.count


def _get_total_length(shape: ProblemSize) -> int:
    return shape.count * shape.n_pes


def _expect_gather(shape: ProblemSize) -> list[Segment]:
    return [Segment([pe], 0, shape.count) for pe in shape.pes]


def _expect_reduce(shape: ProblemSize) -> list[Segment]:
    return [Segment(shape.pes, 0, shape.count)]


def _expect_ring_shift(shape: ProblemSize) -> list[Segment]:
    return [Segment([shape.left], 0, shape.count)]


def _expect_collect(shape: ProblemSize) -> list[Segment]:
    lengths = get_variable_counts(replace(shape, pe=0))
    return [Segment([pe], 0, length) for pe, length in enumerate(lengths)]


_OPERATIONS = [
    Operation("barrier", lambda s: 0, lambda s: []),
    Operation("allgather", _get_block_length, _expect_gather, block_per_pe=True),
    Operation(
        "collect", lambda s: _expect_collect(s)[s.pe].length, _expect_collect, block_per_pe=True
    ),
    Operation("allreduce", _get_block_length, _expect_reduce, reduces=True),
    Operation(
        "reduce_scatter",
        _get_total_length,
        lambda s: [Segment(s.pes, s.pe * s.count, s.count)],
        block_per_pe=True,
        reduces=True,
    ),
    Operation(
        "alltoall",
        _get_total_length,
        lambda s: [Segment([pe], s.pe * s.count, s.count) for pe in s.pes],
        block_per_pe=True,
    ),
    Operation(
        "alltoallv", lambda s: sum(get_variable_counts(s)), _expect_alltoallv, block_per_pe=True
    ),
    Operation(
        "broadcast",
        lambda s: s.count if s.is_root else 0,
        lambda s: [Segment([s.root], 0, s.count)],
        rooted=True,
        in_place=True,
    ),
    Operation(
        "gather",
        _get_block_length,
        lambda s: _expect_gather(s) if s.is_root else [],
        block_per_pe=True,
        rooted=True,
    ),
    Operation(
        "scatter",
        lambda s: _get_total_length(s) if s.is_root else 0,
        lambda s: [Segment([s.root], s.pe * s.count, s.count)],
        block_per_pe=True,
        rooted=True,
    ),
    Operation(
        "reduce_to",
        _get_block_length,
        lambda s: _expect_reduce(s) if s.is_root else [],
        reduces=True,
        rooted=True,
    ),
    Operation(
        "scan", _get_block_length, lambda s: [Segment(range(s.pe + 1), 0, s.count)], reduces=True
    ),
    Operation("sendrecv", _get_block_length, _expect_ring_shift),
    Operation("put", _get_block_length, _expect_ring_shift, remote="target"),
    Operation("get", _get_block_length, _expect_ring_shift, remote="source"),
]
OPERATIONS = {operation.name: operation for operation in _OPERATIONS}
