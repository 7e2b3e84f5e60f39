"""scatter_reduce of long rows that each have one index. `scatter.loops` defines the terms.

The rows of `src` are first linked into one list per target. Each row of `out` then gathers its
source rows in order and is written once: scattering would load and store it once per source row.
A pass reads four source rows, since several streams keep more loads in flight than one.
"""

from functools import cache
from typing import Any

import numpy as np

import shmem
from shmem.kernels.operands import Function, get_accumulator_spec
from shmem.kernels.scatter.loops import make_combiner, make_divider

_STRIP_BYTES = 16 << 10  # of totals, which stay in the first-level cache


def _link_rows(first: Any, next_rows: Any, counts: Any, index: Any) -> None:
    """Link source rows: `first[row]` is the head, and the tail's `next_rows` entry is itself."""
    for row in range(len(counts)):
        counts[row] = 0
    for src_row in range(len(next_rows) - 1, -1, -1):
        row = index[src_row]
        if not 0 <= row < len(counts):
            raise IndexError("scatter_reduce: an index is out of range")
        next_rows[src_row] = first[row] if counts[row] else src_row
        first[row] = src_row
        counts[row] += 1


def _copy_range(target: Any, target_start: int, source: Any, start: int, count: int) -> None:
    for offset in range(np.uint64(count)):
        target[np.uint64(target_start) + offset] = source[np.uint64(start) + offset]


def _make_pass(
    mode: str, dtype: np.dtype, include_self: bool, is_first: bool, is_last: bool
) -> Function:
    """Build a pass that reduces a strip of up to four source rows and returns the next row."""
    total_dtype, widen, narrow = get_accumulator_spec(dtype)
    combine, start = make_combiner(mode, total_dtype)
    identity, is_mean, uint64 = total_dtype.type(start), mode == "mean", np.uint64
    divide: Any = make_divider(total_dtype) if is_mean else None

    def reduce_rows(arrays: Any, strip: Any, src_row: int, remaining: int, count: int) -> int:
        out, input, src, totals, next_rows = arrays
        out_start, src_start, columns, width = strip
        second = next_rows[src_row]
        third = next_rows[second]
        fourth = next_rows[third]
        a, b = uint64(src_start + src_row * columns), uint64(src_start + second * columns)
        c, d = uint64(src_start + third * columns), uint64(src_start + fourth * columns)
        for offset in range(width):
            if is_first:
                total = widen(input[out_start + offset]) if include_self else identity
            else:
                total = totals[offset]
            # Surplus rows are computed and discarded, so that the loop has no branch.
            one = combine(total, widen(src[a + offset]))
            two = combine(one, widen(src[b + offset]))
            three = combine(two, widen(src[c + offset]))
            four = combine(three, widen(src[d + offset]))
            if is_first or is_last:
                total = one if remaining > 0 else total
                total = two if remaining > 1 else total
                total = three if remaining > 2 else total
                four = four if remaining > 3 else total
            if is_last:
                result = divide(four, count + include_self) if is_mean else four
                out[out_start + offset] = narrow(result)
            else:
                totals[offset] = four
        return int(next_rows[fourth])

    return reduce_rows


@cache
def make_gather_kernel(mode: str, dtype: np.dtype, include_self: bool) -> Any:
    """Return a kernel with the signature of `make_scatter_kernel`'s. `input` may be `out`."""
    single_pass, first_pass, middle_pass, last_pass = (
        _make_pass(mode, dtype, include_self, *ends)
        for ends in ((True, True), (True, False), (False, False), (False, True))
    )
    total_dtype, keeps_last = get_accumulator_spec(dtype)[0], mode == "none"
    uint64, empty, max_width = np.uint64, np.empty, _STRIP_BYTES // total_dtype.itemsize

    @shmem.kernel(writes="out", boundscheck=False)
    def scatter_reduce(
        block: int, n_blocks: int, out: Any, input: Any, index: Any, src: Any, sizes: Any
    ) -> None:
        slabs, rows, src_rows, columns = sizes[0], sizes[1], sizes[2], sizes[3]
        first, counts = empty(rows, np.int64), empty(rows, np.int64)
        next_rows = empty(src_rows, np.int64)
        arrays = out, input, src, empty(max_width, total_dtype), next_rows
        index_step, is_in_place = sizes[5], out.ctypes.data == input.ctypes.data
        begin, end = shmem.block_range(slabs * rows, block, n_blocks)
        for flat_row in range(begin, end):
            slab, row = divmod(flat_row, rows)
            if flat_row == begin or (row == 0 and index_step):
                _link_rows(first, next_rows, counts, index[slab * index_step :])
            count, out_start, src_start = counts[row], flat_row * columns, slab * src_rows * columns
            if count == 0:
                if not is_in_place:
                    _copy_range(out, out_start, input, out_start, columns)
            elif keeps_last:
                src_row = first[row]
                for _ in range(count - 1):
                    src_row = next_rows[src_row]
                _copy_range(out, out_start, src, src_start + src_row * columns, columns)
            else:
                for column in range(0, columns, max_width):
                    width = uint64(min(max_width, columns - column))
                    strip = uint64(out_start + column), src_start + column, columns, width
                    # LLVM falls back to a scalar loop if it reads and writes the same array.
                    if count <= 4 and not is_in_place:
                        single_pass(arrays, strip, first[row], count, count)
                        continue
                    src_row = first_pass(arrays, strip, first[row], count, count)
                    remaining = count - 4
                    while remaining > 4:
                        src_row = middle_pass(arrays, strip, src_row, remaining, count)
                        remaining -= 4
                    last_pass(arrays, strip, src_row, remaining, count)

    return scatter_reduce
