"""The loop nest around an element-wise kernel's row loop: see `abi.kernels.LoopNest`.

An axis is an extent, followed by each operand's stride.
"""

from typing import Any

from shmem.abi.kernels import MAX_OPERANDS, LoopNest
from shmem.abi.layout import WORD
from shmem.native.intrinsics import as_words, call_pointer, make_accessor, make_stack_allocator
from shmem.native.thread_pool import as_block_call
from shmem.native.toolchain import export, native

LOOP_NEST_BYTES = WORD * len(LoopNest._fields_)
# Blocks start at multiples of this many elements, so that two rarely share a cache line.
_BLOCK_ALIGNMENT = 64
_SHORT_ROW = 12  # elements, too few to amortize a call of the row loop
_STRIP_ROWS = 256  # rows, which stay in the cache for all their columns

as_loop_nest = make_accessor(LoopNest)
_MAX_ADDRESSES = MAX_OPERANDS + 1  # with the run-time scalars
_alloca_row = make_stack_allocator(1 + 2 * _MAX_ADDRESSES)  # count, addresses, strides
_alloca_starts = make_stack_allocator(_MAX_ADDRESSES)


@native
def _run_rows(loop_nest: Any, starts: Any, inner: Any, length: int, outer: Any, n_rows: int) -> int:
    """Run `n_rows` rows of `length` elements, by strips of columns if the rows are short."""
    address, n_operands = _alloca_row(), loop_nest.n_operands
    by_columns, strip = length < min(n_rows, _SHORT_ROW), length
    for operand in range(1, 1 + n_operands if by_columns else 0):
        by_columns &= inner[operand] != 0 or outer[operand] == 0  # else it is read once a call
    if by_columns:
        inner, length, outer, n_rows, strip = outer, n_rows, inner, length, _STRIP_ROWS

    row, column = as_words(address), 0
    while column < length:
        row[0] = min(strip, length - column)
        for operand in range(1, 1 + n_operands):
            row[operand] = starts[operand - 1] + column * inner[operand]
            row[n_operands + operand] = inner[operand]
        for _ in range(n_rows):
            error = call_pointer(loop_nest.row_loop, address)
            if error:
                return int(error)
            for operand in range(1, 1 + n_operands):
                row[operand] += outer[operand]
        column += strip
    return 0


@export
def run_loop_nest(arguments: int) -> int:
    """A block function: run a LoopNest's row loop over this block's range of the elements."""
    call = as_block_call(arguments)
    loop_nest = as_loop_nest(call.arguments)
    n_operands, bases = loop_nest.n_operands, as_words(call.arguments + LOOP_NEST_BYTES)
    axes, axis_bytes = call.arguments + LOOP_NEST_BYTES + WORD * n_operands, WORD * (1 + n_operands)
    first, second = as_words(axes), as_words(axes + axis_bytes * min(loop_nest.n_axes - 1, 1))
    if loop_nest.n_axes == 1 and call.n_blocks == 1:
        row = _alloca_row()
        as_words(row)[0] = loop_nest.size
        for operand in range(1, 1 + n_operands):
            as_words(row)[operand] = bases[operand - 1]
            as_words(row)[n_operands + operand] = first[operand]
        return int(call_pointer(loop_nest.row_loop, row))
    block_size = -(-loop_nest.size // (call.n_blocks * _BLOCK_ALIGNMENT)) * _BLOCK_ALIGNMENT
    position = call.block * block_size
    stop = min(position + block_size, loop_nest.size)

    starts = as_words(_alloca_starts())
    while position < stop:
        quotient, length, rows = position, first[0], 1
        for operand in range(n_operands):
            starts[operand] = bases[operand]
        for number in range(loop_nest.n_axes):
            axis = as_words(axes + number * axis_bytes)
            quotient, index = quotient // axis[0], quotient % axis[0]
            for operand in range(n_operands):
                starts[operand] += index * axis[1 + operand]
            if number == 0:
                length = min(length - index, stop - position)
            elif number == 1 and length == first[0]:
                rows = min(axis[0] - index, (stop - position) // length)
        error = _run_rows(loop_nest, starts, first, length, second, rows)
        if error:
            return int(error)
        position += length * rows
    return 0
