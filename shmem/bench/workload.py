"""The buffers of one collective, their contents, and the check of the result.

A PE's input repeats a short random sequence, so inputs can be rewritten and results predicted at
memory bandwidth, without a second copy of either.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from shmem.abi.dtypes import is_half

from .operations import Operation, ProblemSize

type Allocate = Callable[[int, np.dtype], np.ndarray]

PERIOD = 2039  # a prime, so that misplaced blocks do not line up with it
REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "avg": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def fill_periodic(array: np.ndarray, period: np.ndarray) -> None:
    """Fill a flat array with repeats of `period`."""
    periods, tail = _split_periods(array)
    periods[...] = period
    tail[...] = period[: tail.size]


def count_mismatches(array: np.ndarray, period: np.ndarray) -> int:
    """Count the elements of a flat array that differ from repeats of `period`."""
    periods, tail = _split_periods(array)
    return int(np.count_nonzero(periods != period) + np.count_nonzero(tail != period[: tail.size]))


def _split_periods(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    tail_start = array.size - array.size % PERIOD
    return array[:tail_start].reshape(-1, PERIOD), array[tail_start:]


class Workload:
    """One PE's source and target for an operation."""

    def __init__(
        self,
        operation: Operation,
        shape: ProblemSize,
        dtype: np.dtype,
        allocate: Allocate,
        op: str = "sum",
        seed: int = 0,
        allocate_remote: Allocate | None = None,
    ) -> None:
        self.operation, self.shape, self.dtype, self.op = operation, shape, dtype, op
        # A symmetric allocation has one size, so every PE allocates the maximum over all PEs.
        shapes = [replace(shape, pe=pe) for pe in shape.pes]
        target_size = max(sum(segment.length for segment in operation.result(s)) for s in shapes)
        source_size = max(operation.input_length(s) for s in shapes)
        remote = allocate_remote or allocate
        self.target = (remote if operation.remote == "target" else allocate)(target_size, dtype)
        if operation.in_place:
            self.source = self.target
        else:
            self.source = (remote if operation.remote == "source" else allocate)(source_size, dtype)
        self.reset(seed)

    def reset(self, seed: int) -> None:
        """Clear the target and write a new input."""
        self._seed = seed
        self._period = self.make_period(self.shape.pe)
        self.target[...] = 0
        self.write_input()

    def write_input(self) -> None:
        fill_periodic(self.source[: self.operation.input_length(self.shape)], self._period)

    def count_errors(self) -> int:
        """Count the elements of this PE's target that differ from NumPy's result."""
        error_count = position = 0
        for pes, start, length in self.operation.result(self.shape):
            expected = np.roll(self._reduce_periods(pes), -start)
            error_count += count_mismatches(self.target[position : position + length], expected)
            position += length
        return error_count

    def make_period(self, pe: int) -> np.ndarray:
        """Return the sequence that the input of `pe` repeats."""
        # Small integers: every dtype holds them, and no reduction depends on its order.
        # Sums of 8 bits stay in range, since Open MPI's saturate where NumPy's wrap.
        is_narrow = self.op == "sum" and self.operation.reduces and self.dtype.itemsize == 1
        if is_narrow or self.op == "avg":
            max_value = max(1, 127 // self.shape.n_pes)
        else:
            max_value = 2 if self.op == "prod" else 100
        values = np.random.default_rng([self._seed, pe]).integers(1, max_value + 1, PERIOD)
        return (values % 2 if self.dtype == bool else values).astype(self.dtype)

    def _reduce_periods(self, pes: Sequence[int]) -> np.ndarray:
        accumulator = np.dtype(np.float32) if is_half(self.dtype) else self.dtype
        with np.errstate(over="ignore"):
            total = reduce(
                REDUCTIONS[self.op], (self.make_period(pe).astype(accumulator) for pe in pes)
            )
            if self.op == "avg":
                total = total.real / len(pes)  # NumPy's complex division rounds twice
            return total.astype(self.dtype)
