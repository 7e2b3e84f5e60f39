"""The timing loop, which is the same for every library."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from time import perf_counter
from typing import Any, Protocol

# From this block size up, the input is rewritten before every call. Unchanged input would stay in
# the reader's cache and bias the result toward shared memory.
REWRITE_BYTES = 32 * 1024

type BoundCall = tuple[Callable[..., object], tuple[Any, ...]]  # a function and its arguments


class Group(Protocol):
    """The interface that the timing loop requires of a library."""

    pe: int
    n_pes: int
    barrier: Callable[[], object]

    def reduce_max(self, value: float) -> float:
        """Return the maximum of `value` over all PEs."""


@dataclass(frozen=True)
class Case:
    """A call to time. `args` is stored separately, so that no wrapper is timed with it."""

    call: Callable[..., object]
    args: tuple[Any, ...]
    block_bytes: int
    write_input: Callable[[], object]
    count_errors: Callable[[], int]
    operations_per_call: int = 1
    read_target: Callable[[], object] | None = None  # for `scripts/compare.py`


def time_calls(group: Group, case: Case, calls: int) -> float:
    """Return the mean seconds per operation over `calls` calls, on the slowest PE."""
    return group.reduce_max(time_own_calls(group, case, calls))


def time_own_calls(group: Group, case: Case, calls: int) -> float:
    """Return the mean seconds per operation over `calls` calls, on this PE."""
    loop = _time_back_to_back if case.block_bytes < REWRITE_BYTES else _time_with_rewrite
    gc.disable()
    try:
        return loop(group.barrier, case, calls) / (calls * case.operations_per_call)
    finally:
        gc.enable()


def _time_back_to_back(barrier: Callable[[], object], case: Case, calls: int) -> float:
    call, args = case.call, case.args
    barrier()
    start = perf_counter()
    for _ in repeat(None, calls):
        call(*args)
    return perf_counter() - start


def _time_with_rewrite(barrier: Callable[[], object], case: Case, calls: int) -> float:
    call, args = case.call, case.args
    seconds = 0.0
    for _ in repeat(None, calls):
        case.write_input()
        barrier()
        start = perf_counter()
        call(*args)
        barrier()
        seconds += perf_counter() - start
    return seconds
