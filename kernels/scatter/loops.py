"""The compiled loops of scatter_reduce, built for one mode and dtype at a time.

Arrays are passed flat, and represent three dimensions: those before `dim`, `dim`, and those after.

slab     one index in the dimensions before `dim`.
row      one index along `dim`, within a slab.
column   one index in the dimensions after `dim`.
strip    adjacent columns, which get all their passes while they are in the cache.
element  the flat index of an output element.
slot     the index of an element's count: the element, or its row if `index` is broadcast.

Slabs are independent, and so are columns. Each column is processed in order, so results have the
same bits with any number of blocks. Indices are unsigned, which removes Numba's test for a negative
index from every access, and turns a negative entry of `index` into one that is too large.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

import shmem
from shmem.kernels.operands import Function, get_accumulator_spec, is_half

# The items of a pass's `state`.
_OUT, _INPUT, _COUNTS, _TOTALS = range(4)
_GROUP_ELEMENTS = 2048
_MIN_COLUMNS = 64  # for a block, so that blocks seldom share a cache line


def make_combiner(mode: str, dtype: np.dtype) -> tuple[Function, Any]:
    """Return the function that combines two values in `mode`, and its identity."""
    if mode == "none":
        return lambda old, new: new, 0
    if dtype.kind == "b":
        if mode in ("add", "max"):
            return lambda old, new: old | new, False
        return lambda old, new: old & new, True
    if mode == "mul":
        return lambda old, new: old * new, 1
    if mode in ("add", "mean"):
        return lambda old, new: old + new, 0

    # `old + new` is NaN too. Given `old`, LLVM would merge both tests into an unpredictable branch.
    def maximum(old: Any, new: Any) -> Any:
        larger = old if old > new else new
        return old + new if old != old else larger

    def minimum(old: Any, new: Any) -> Any:
        smaller = old if old < new else new
        return old + new if old != old else smaller

    is_float = dtype.kind == "f"
    if mode == "max":
        return maximum, -np.inf if is_float else np.iinfo(dtype).min
    return minimum, np.inf if is_float else np.iinfo(dtype).max


def make_divider(dtype: np.dtype) -> Function:
    if dtype.kind in "iu":
        integer = np.int64 if dtype.kind == "i" else np.uint64
        return lambda total, count: total // integer(count)
    real = np.finfo(dtype).dtype.type
    return lambda total, count: total / real(count)


def _make_indexed_pass(step: Function, slot_step: Any = None) -> Function:
    """Build a pass over the index of a group of slabs. It returns False for an invalid entry.

    It calls `step(state, element, slot, value)` per value and `slot_step(state, slot)` per entry.
    """
    has_slot_step = slot_step is not None
    uint64 = np.uint64
    zero, one, two, three, four, eight = map(uint64, (0, 1, 2, 3, 4, 8))

    def load_four(array: Any, start: Any) -> Any:
        return array[start], array[start + one], array[start + two], array[start + three]

    def run_span(state: Any, index: Any, src: Any, starts: Any, count: Any, grid: Any) -> bool:
        """Process `count` adjacent entries. Entry k selects `base + k * slope + row * width`.

        Unrolled by eight: LLVM unrolls no loop with two exits, and after a repeated element the CPU
        delays each load until the addresses of all earlier stores are known, so loads come first.
        """
        entry, offset, base = starts
        rows, width, slope = grid
        for _ in range(count // eight):
            batch = load_four(index, entry) + load_four(index, entry + four)
            values = load_four(src, offset) + load_four(src, offset + four)
            for row in batch:
                if uint64(row) >= rows:
                    return False
            for lane in range(len(batch)):
                element = base + uint64(batch[lane]) * width
                step(state, element, element, values[lane])
                if has_slot_step:
                    slot_step(state, element)
                base += slope
            entry, offset = entry + eight, offset + eight
        for tail in range(count % eight):
            row = uint64(index[entry + tail])
            if row >= rows:
                return False
            element = base + tail * slope + row * width
            step(state, element, element, src[offset + tail])
            if has_slot_step:
                slot_step(state, element)
        return True

    def run_indexed(state: Any, index: Any, src: Any, extents: Any) -> bool:
        slabs, rows, src_rows, columns, by_row, index_step, first, stop = extents
        for slab in range(slabs):
            base_row, entry, offset = slab * rows, slab * index_step, slab * src_rows
            if columns == 1:
                starts = entry, offset, base_row
                if not run_span(state, index, src, starts, src_rows, (rows, one, zero)):
                    return False
            elif by_row:
                for src_row in range(src_rows):
                    row = uint64(index[entry + src_row])
                    if row >= rows:
                        return False
                    out_start, values = (base_row + row) * columns, (offset + src_row) * columns
                    for column in range(first, stop):
                        step(state, out_start + column, base_row + row, src[values + column])
                    if has_slot_step:
                        slot_step(state, base_row + row)
            else:
                for src_row in range(src_rows):
                    start = src_row * columns + first
                    starts = entry + start, offset * columns + start, base_row * columns + first
                    if not run_span(state, index, src, starts, stop - first, (rows, columns, one)):
                        return False
        return True

    return run_indexed


def _make_dense_pass(step: Function, slot_step: Any, skips_indexed_rows: bool = False) -> Function:
    """Build a vectorized pass over every element, for a `step` that ignores the value."""
    has_slot_step, one = slot_step is not None, np.uint64(1)

    def run_dense(state: Any, index: Any, src: Any, extents: Any) -> bool:
        slabs, rows, _, columns, by_row, _, first, stop = extents
        rows *= slabs
        if by_row:
            for row in range(rows):
                if skips_indexed_rows and state[_COUNTS][row]:
                    continue
                for column in range(first, stop):
                    step(state, row * columns + column, row, 0)
                if has_slot_step:
                    slot_step(state, row)
            return True
        if stop - first == columns:
            rows, stop = one, rows * columns
        for row in range(rows):
            for column in range(first, stop):
                element = row * columns + column
                step(state, element, element, 0)
                if has_slot_step:
                    slot_step(state, element)
        return True

    return run_dense


def _make_select(dtype: np.dtype) -> Function:
    """Build `new if mask else old` for a mask of -1 or 0, in the only form that LLVM vectorizes."""
    if dtype.kind == "c":
        return lambda mask, new, old: new if mask else old
    if dtype.char not in "fd":
        return lambda mask, new, old: new & mask | old & ~mask
    real, bits = dtype.type, np.dtype(f"i{dtype.itemsize}").type

    def select(mask: Any, new: Any, old: Any) -> Any:
        return bits(real(new).view(bits) & mask | real(old).view(bits) & ~mask).view(real)

    return select


class KernelVariant(NamedTuple):
    mode: str
    dtype: np.dtype
    include_self: bool
    is_sparse: bool  # so few elements are indexed that no pass may visit all
    count_type: type  # wide enough to count an element's entries

    @property
    def is_counted(self) -> bool:
        """Whether a last pass finishes the indexed elements."""
        if self.mode == "none":
            return False
        if self.mode == "mean" or is_half(self.dtype):
            return True
        return not (self.include_self or self.is_sparse)

    @property
    def writes_all(self) -> bool:
        """Whether the passes write every element. If not, `input` is copied first."""
        return self.is_counted and not self.is_sparse


def _make_direct_passes(variant: KernelVariant) -> tuple[Any, Any, Any]:
    combine, start = make_combiner(variant.mode, variant.dtype)
    identity = 0 if variant.mode == "none" else variant.dtype.type(start)

    def reset(out: Any, element: Any, slot: Any, value: Any) -> None:
        out[element] = identity

    def update(out: Any, element: Any, slot: Any, value: Any) -> None:
        out[element] = combine(out[element], value)

    reset_pass = None if variant.include_self else _make_indexed_pass(reset)
    return reset_pass, _make_indexed_pass(update), None


def _make_counted_passes(variant: KernelVariant, totals: int) -> tuple[Any, Any, Any]:
    total_dtype, widen, narrow = get_accumulator_spec(variant.dtype)
    combine, start = make_combiner(variant.mode, total_dtype)
    include_self, is_mean = variant.include_self, variant.mode == "mean"
    identity = total_dtype.type(start)
    divide: Any = make_divider(total_dtype) if is_mean else None
    count_type, select = variant.count_type, _make_select(variant.dtype)

    def begin(state: Any, element: Any, slot: Any, value: Any) -> None:
        state[totals][element] = widen(state[_INPUT][element]) if include_self else identity

    def clear(state: Any, slot: Any) -> None:
        state[_COUNTS][slot] = 0

    def update(state: Any, element: Any, slot: Any, value: Any) -> None:
        state[totals][element] = combine(state[totals][element], widen(value))

    def count(state: Any, slot: Any) -> None:
        state[_COUNTS][slot] = state[_COUNTS][slot] + 1 if is_mean else 1

    def finish(state: Any, element: Any, slot: Any, value: Any) -> None:
        total, original = state[totals][element], state[_INPUT][element]
        entries = state[_COUNTS][slot]
        if is_mean:
            total = divide(total, count_type(entries + 1 if include_self else max(entries, 1)))
        state[_OUT][element] = select(-min(entries, 1), narrow(total), original)

    total_pass = _make_indexed_pass(update, None if is_mean else count)
    count_pass = _make_indexed_pass(lambda state, element, slot, value: None, count)

    # Totals and counts together may overflow a cache that holds either.
    def run_both(state: Any, index: Any, src: Any, extents: Any) -> Any:
        return total_pass(state, index, src, extents) and count_pass(state, index, src, extents)

    update_pass = run_both if is_mean else total_pass
    if variant.is_sparse:
        return _make_indexed_pass(begin, clear), update_pass, _make_indexed_pass(finish)
    are_totals_final = totals == _OUT and not is_mean
    finish_pass = _make_dense_pass(finish, None, are_totals_final)
    return _make_dense_pass(begin, clear), update_pass, finish_pass


def _copy_strip(out: Any, input: Any, start: Any, extents: Any) -> None:
    slabs, rows, _, columns, _, _, first, stop = extents
    rows *= slabs
    if stop - first == columns:
        rows, stop = np.uint64(1), rows * columns
    for row in range(rows):
        for element in range(start + row * columns + first, start + row * columns + stop):
            out[element] = input[element]


@cache
def make_scatter_kernel(variant: KernelVariant) -> Any:
    is_counted, total_dtype = variant.is_counted, get_accumulator_spec(variant.dtype)[0]
    # A sparse pass finishes an element once for each entry, so it cannot do that in place.
    has_totals = is_counted and (variant.is_sparse or total_dtype != variant.dtype)
    if is_counted:
        begin, update, finish = _make_counted_passes(variant, _TOTALS if has_totals else _OUT)
    else:
        begin, update, finish = _make_direct_passes(variant)
    has_begin, count_type = begin is not None, variant.count_type
    is_copied = not variant.writes_all
    # Each launch checks that the kernel's variables are unchanged, which is faster for closures.
    uint64, empty, group_elements, min_columns = np.uint64, np.empty, _GROUP_ELEMENTS, _MIN_COLUMNS

    @shmem.kernel(writes="out", boundscheck=False)
    def scatter_reduce(
        block: int, n_blocks: int, out: Any, input: Any, index: Any, src: Any, sizes: Any
    ) -> None:
        slabs, rows, src_rows, columns = sizes[0], sizes[1], sizes[2], sizes[3]
        by_row, index_step = sizes[4] < columns, sizes[5]
        first_slab, stop_slab, first, stop = 0, slabs, 0, columns
        if slabs < n_blocks and columns >= n_blocks * min_columns:
            first, stop = columns * block // n_blocks, columns * (block + 1) // n_blocks
        else:
            first_slab, stop_slab = slabs * block // n_blocks, slabs * (block + 1) // n_blocks
        # Group slabs up to the cache size, to amortize the overhead of a pass over short slabs.
        group = min(slabs, 1 + group_elements // (1 + rows * columns))
        if is_counted:
            counts = empty(group * rows * (1 if by_row else columns), count_type)
            totals = empty(group * rows * columns, total_dtype) if has_totals else None
        strip, is_in_place = sizes[6], out.ctypes.data == input.ctypes.data
        for slab in range(first_slab, stop_slab, group):
            start = slab * rows * columns
            state = (out[start:], input[start:], counts, totals) if is_counted else out[start:]
            entries, values = index[slab * index_step :], src[slab * src_rows * columns :]
            column = first
            while column < stop:
                extents = (
                    uint64(min(group, stop_slab - slab)), uint64(rows), uint64(src_rows),
                    uint64(columns), by_row, uint64(index_step),
                    uint64(column), uint64(min(column + strip, stop)),
                )  # fmt: skip
                if is_copied and not is_in_place:
                    _copy_strip(out, input, uint64(start), extents)
                is_valid = begin(state, entries, values, extents) if has_begin else True
                if not (is_valid and update(state, entries, values, extents)):
                    raise IndexError("scatter_reduce: an index is out of range")
                if is_counted:
                    finish(state, entries, values, extents)
                column += strip

    return scatter_reduce
