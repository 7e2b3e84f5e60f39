"""The layout of a datatype: where its elements lie in memory, and in the packed message.

A layout is a short list of pieces, and each piece is one strided array in both. Packing therefore
takes one NumPy copy per piece, whatever the number of elements.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shmem.abi.strided import StridedLayout

# An indexed layout is a list of pieces if it has at most this many blocks, or if they are long.
_MAX_SHORT_BLOCKS = 8
_LONG_BLOCK_LENGTH = 512
_MAX_RUN_BYTES = 1 << 31  # NumPy's limit on an element; also the limit of compiled code
_MAX_LISTED_RUNS = 1 << 16  # with more, the overhead of packing with NumPy is negligible


class _Axis(NamedTuple):
    length: int
    stride: int
    packed_stride: int


class _Piece(NamedTuple):
    dtype: np.dtype
    offset: int = 0
    packed_offset: int = 0
    axes: tuple[_Axis, ...] = ()  # outermost first
    # An irregular axis: the further offsets of each repetition, in memory and in the message.
    index: tuple[np.ndarray, np.ndarray] | None = None  # type: ignore[assignment]

    def add_axis(self, axis: _Axis) -> _Piece:
        if self.axes:
            length, stride, packed_stride = inner = self.axes[0]
            if axis[1:] == (length * stride, length * packed_stride):
                merged = inner._replace(length=length * axis.length)
                return self._replace(axes=(merged, *self.axes[1:]))
        return self._replace(axes=(axis, *self.axes))

    def add_index(self, offsets: np.ndarray, packed_offsets: np.ndarray) -> _Piece:
        if self.index is not None:
            offsets = np.add.outer(offsets, self.index[0]).ravel()
            packed_offsets = np.add.outer(packed_offsets, self.index[1]).ravel()
        return self._replace(index=(offsets, packed_offsets))

    def merge_run(self) -> _Piece:
        """Return the piece whose elements are this one's contiguous innermost rows."""
        if not (self.axes and self.axes[-1][1:] == (self.dtype.itemsize,) * 2):
            return self
        run_bytes = self.axes[-1].length * self.dtype.itemsize
        if run_bytes >= _MAX_RUN_BYTES:
            return self
        return self._replace(dtype=np.dtype((np.void, run_bytes)), axes=self.axes[:-1])

    def count_elements(self) -> int:
        repetitions = 1 if self.index is None else len(self.index[0])
        return repetitions * math.prod(axis.length for axis in self.axes)

    def list_offsets(self) -> np.ndarray:
        """Return a row for each element: its offset in the message, and that in memory."""
        rows = np.array([[self.packed_offset, self.offset]])
        if self.index is not None:
            rows = rows + np.column_stack(self.index[::-1])
        for length, stride, packed_stride in self.axes:
            rows = (rows[:, None] + np.outer(range(length), (packed_stride, stride))).reshape(-1, 2)
        return rows

    def make_selector(self, is_packed: bool) -> Selector:
        shape = tuple(axis.length for axis in self.axes)
        strides = tuple(axis[1 + is_packed] for axis in self.axes)
        offset = self.packed_offset if is_packed else self.offset
        if self.index is None:
            return Selector(shape, self.dtype, offset, strides, ...)
        start = int(self.index[is_packed].min())
        distances = self.index[is_packed] - start
        step = int(np.gcd.reduce(distances)) or 1
        indices = distances // step
        key = ... if np.array_equal(indices, np.arange(len(indices))) else indices
        length = int(indices.max()) + 1
        return Selector((length, *shape), self.dtype, offset + start, (step, *strides), key)


class Selector(NamedTuple):
    """The elements of a piece in a byte array: `view(...)[key]`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    strides: tuple[int, ...]
    key: Any

    def view(self, data: np.ndarray, offset: int = 0) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, data, self.offset + offset, self.strides)


@dataclass(eq=False)
class Layout:
    """Immutable, and in bytes. `true_lb` and `true_ub` bound the data, `lb` and `ub` the item."""

    pieces: tuple[_Piece, ...] = ()
    size: int = 0
    lb: int = 0
    ub: int = 0
    true_lb: int = 0
    true_ub: int = 0
    alignment: int = 1
    is_resized: bool = False  # whether `lb` and `ub` are explicit, and so override all others

    @classmethod
    def from_dtype(cls, dtype: np.dtype, alignment: int) -> Layout:
        size = dtype.itemsize
        return cls((_Piece(dtype),), size, 0, size, 0, size, alignment)

    @property
    def extent(self) -> int:
        return self.ub - self.lb

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether the message is the memory from `true_lb` to `true_ub`, as it is."""
        return all(
            piece.index is None
            and piece.offset - piece.packed_offset == self.true_lb
            and all(axis.stride == axis.packed_stride for axis in piece.axes)
            for piece in self.pieces
        )

    @cached_property
    def selectors(self) -> list[tuple[Selector, Selector]]:
        """Each piece in memory, and in the message."""
        return [(piece.make_selector(False), piece.make_selector(True)) for piece in self.pieces]

    @cached_property
    def _run_selectors(self) -> list[tuple[Selector, Selector]]:
        """As `selectors`, by runs: NumPy is slow to copy many short rows."""
        pieces = map(_Piece.merge_run, self.pieces)
        return [(piece.make_selector(False), piece.make_selector(True)) for piece in pieces]

    @cached_property
    def strided_layout(self) -> bytes | None:
        """The StridedLayout, unless the item is empty or very large, or has very many runs."""
        if not (self.pieces and 0 < self.extent < _MAX_RUN_BYTES and self.size < _MAX_RUN_BYTES):
            return None
        bounds = self.size, self.extent, self.true_lb, self.true_ub
        if self.is_contiguous:
            return bytes(StridedLayout(*bounds, self.true_lb, self.size))
        pieces = [piece.merge_run() for piece in self.pieces]
        if len(pieces) == 1 and pieces[0].index is None:
            dtype, offset, _, axes, _ = pieces[0]
            header = StridedLayout(*bounds, offset, dtype.itemsize, len(axes))
            return bytes(header) + np.array([axis[:2] for axis in axes[::-1]], np.int64).tobytes()
        if sum(piece.count_elements() for piece in pieces) > _MAX_LISTED_RUNS:
            return None
        runs = np.concatenate([piece.list_offsets() for piece in pieces])
        runs = runs[runs[:, 0].argsort()]
        gaps = runs[:, 1] - runs[:, 0]  # equal for adjacent runs
        runs = np.concatenate([runs[:1], runs[1:][gaps[1:] != gaps[:-1]], [[self.size, 0]]])
        return bytes(StridedLayout(*bounds, n_runs=len(runs) - 1)) + runs.tobytes()

    def resize(self, lb: int, extent: int) -> Layout:
        true_bounds = self.true_lb, self.true_ub
        return Layout(self.pieces, self.size, lb, lb + extent, *true_bounds, self.alignment, True)

    def pad(self) -> Layout:
        """Round the extent up to the alignment of the elements, as a C compiler pads a struct."""
        padding = 0 if self.is_resized else -self.extent % self.alignment
        return replace(self, ub=self.ub + padding) if padding else self

    def _spread(self, pieces: Iterator[_Piece], count: int, lowest: int, highest: int) -> Layout:
        """Return the layout of `count` copies at displacements from `lowest` to `highest`."""
        if not (self.size or self.is_resized):
            return self
        bounds = self.lb + lowest, self.ub + highest
        true_bounds = (self.true_lb + lowest, self.true_ub + highest) if self.size else (0, 0)
        size = count * self.size
        return Layout(tuple(pieces), size, *bounds, *true_bounds, self.alignment, self.is_resized)

    def shift(self, displacement: int) -> Layout:
        if not displacement:
            return self
        pieces = (piece._replace(offset=piece.offset + displacement) for piece in self.pieces)
        return self._spread(pieces, 1, displacement, displacement)

    def repeat(self, count: int, stride: int | None = None) -> Layout:
        """Return `count` copies that are `stride` bytes apart; by default, the extent."""
        if count < 2:
            return self if count else Layout()
        axis = _Axis(count, self.extent if stride is None else stride, self.size)
        last = (count - 1) * axis.stride
        pieces = (piece.add_axis(axis) for piece in self.pieces)
        return self._spread(pieces, count, min(0, last), max(0, last))

    def repeat_blocks(self, lengths: Sequence[int], displacements: Sequence[int]) -> Layout:
        """Return a block of `lengths[i]` copies at each of the byte `displacements`."""
        counts, starts = np.array(lengths, np.int64), np.array(displacements, np.int64)
        counts, starts = counts[counts > 0], starts[counts > 0]
        steps = np.diff(starts)
        if len(steps) and (counts == counts[0]).all() and (steps == steps[0]).all():
            block = self.repeat(int(counts[0]))
            return block.repeat(len(starts), int(steps[0])).shift(int(starts[0]))
        if len(counts) <= _MAX_SHORT_BLOCKS or counts.mean() >= _LONG_BLOCK_LENGTH:
            blocks = zip(counts.tolist(), starts.tolist(), strict=True)
            return concatenate([self.repeat(count).shift(start) for count, start in blocks])
        unit_length = math.gcd(*counts.tolist())
        unit, counts = self.repeat(unit_length), counts // unit_length
        indices = np.arange(counts.sum())
        indices_in_block = indices - np.repeat(counts.cumsum() - counts, counts)
        offsets = np.repeat(starts, counts) + indices_in_block * unit_length * self.extent
        pieces = (piece.add_index(offsets, indices * unit.size) for piece in unit.pieces)
        return unit._spread(pieces, len(offsets), int(offsets.min()), int(offsets.max()))

    def pack(self, packed: np.ndarray, memory: np.ndarray, offset: int) -> None:
        """Copy the item at `offset` in `memory` to `packed`."""
        for in_memory, in_message in self._run_selectors:
            in_message.view(packed)[in_message.key] = in_memory.view(memory, offset)[in_memory.key]

    def unpack(self, packed: np.ndarray, memory: np.ndarray, offset: int) -> None:
        """Copy `packed` to the item at `offset` in `memory`."""
        for in_memory, in_message in self._run_selectors:
            in_memory.view(memory, offset)[in_memory.key] = in_message.view(packed)[in_message.key]

    @cached_property
    def element_offsets(self) -> np.ndarray:
        """The offset of each element in the message, in order."""
        is_start = np.zeros(self.size, bool)
        for _, in_message in self.selectors:
            in_message._replace(dtype=is_start.dtype).view(is_start)[in_message.key] = True
        return np.flatnonzero(is_start)


def concatenate(parts: Sequence[Layout]) -> Layout:
    """Return the layout whose message is that of each of `parts` in turn."""
    pieces: list[_Piece] = []
    size = 0
    for part in parts:
        pieces += (
            piece._replace(packed_offset=piece.packed_offset + size) for piece in part.pieces
        )
        size += part.size
    filled = [part for part in parts if part.size]
    resized = [part for part in parts if part.is_resized]
    return Layout(
        tuple(pieces),
        size,
        min((part.lb for part in resized or filled), default=0),
        max((part.ub for part in resized or filled), default=0),
        min((part.true_lb for part in filled), default=0),
        max((part.true_ub for part in filled), default=0),
        max((part.alignment for part in filled), default=1),
        bool(resized),
    )
