"""The fast path of MPI messages with a derived datatype.

Items are copied straight into and out of packets. Where they must be contiguous, as for CMA, they
pass through the request's scratch array. That follows an `_Items` header in a bytes object, and the
request's `array` keeps that and the program's memory alive.
"""

from ctypes import Structure, sizeof
from typing import Any

from shmem.abi.executor import C_CONTIGUOUS, F_CONTIGUOUS
from shmem.abi.layout import WORD, make_int64_fields
from shmem.abi.p2p import HAS_ITEMS, RECEIVES, REMOTE, UNPACKS, RequestState
from shmem.abi.strided import Run, StridedLayout
from shmem.native.cpython import (
    as_array,
    as_dtype,
    call_unary,
    clear_error,
    decref,
    get_bytes_data,
    get_type,
    make_bytes,
    make_tuple,
    to_word,
    tuple_item,
)
from shmem.native.dispatch.arguments import get_size, read_index
from shmem.native.dispatch.buffer_specs import as_spec, decode_spec
from shmem.native.intrinsics import (
    alloca_words,
    alloca_zeroed,
    as_words,
    get_runtime,
    make_accessor,
    memmove,
    move_half_line,
    move_word,
    move_word_pair,
)
from shmem.native.rma import copy_strided
from shmem.native.toolchain import export, native


class _Items(Structure):
    """A decoded buffer specification."""

    _fields_ = make_int64_fields(
        "owner", "layout", "origin", "count", "nbytes", "start", "stop", "is_contiguous"
    )


as_items, _as_layout = make_accessor(_Items), make_accessor(StridedLayout)
_as_request, _as_run = make_accessor(RequestState), make_accessor(Run)

_DATATYPE_CLASS, _GET_LAYOUT, _BYTE_CODE, _COPY_ADDRESS = range(4)  # in the context tuple
ITEMS_BYTES = sizeof(_Items)
_AXES = _RUNS = sizeof(StridedLayout)
_RUN_BYTES = sizeof(Run)
_BATCH_BYTES = 8 << 10  # of the items that stay in the first-level cache for all of their runs
_MAX_COUNT = 1 << 31  # as is each extent, so that no product overflows
# Above this size, contiguous items take the slow path, which does not copy them.
_MAX_CONTIGUOUS_BYTES = 64 << 10


@native
def _is_inside_base(owner: int, start: int, stop: int) -> bool:
    """Return whether the addresses are in the array that the ndarray `owner` is a view of."""
    ndarray = get_runtime().ndarray
    if get_type(owner) != ndarray or as_array(owner).base == 0:
        return False
    if get_type(as_array(owner).base) != ndarray:
        return False
    base = as_array(as_array(owner).base)
    end = base.data + get_size(base) * as_dtype(base.dtype).itemsize
    return bool(base.flags & (C_CONTIGUOUS | F_CONTIGUOUS) and base.data <= start and stop <= end)


@export
def locate_items(address: int, origin: int, count: int, length: int) -> int:
    """Fill the `_Items` at `address`, which have a layout. Return 0 if `count` is invalid.

    A `count` of -1 stands for as many items as fill `length` bytes.
    """
    items = as_items(address)
    layout = _as_layout(get_bytes_data(items.layout))
    if count == -1 and length % layout.extent == 0:
        count = length // layout.extent
    items.origin, items.count, items.nbytes = origin, count, count * layout.size
    items.start = items.stop = origin
    if count:
        items.start += layout.true_lb
        items.stop += (count - 1) * layout.extent + layout.true_ub
    is_dense = layout.run_bytes == layout.size and (count == 1 or layout.extent == layout.size)
    items.is_contiguous = is_dense or count == 0
    return 0 <= count < _MAX_COUNT


@export
def _decode_items(context: int, value: int, is_written: int, address: int) -> int:
    """Fill the zeroed `_Items` at `address`. Return 0 unless `value` is eligible and in bounds."""
    runtime, items, spec_address = get_runtime(), as_items(address), alloca_words()
    decode_spec(spec_address, value, is_written)
    spec = as_spec(spec_address)
    items.owner = spec.owner
    has_datatype = get_type(spec.key) == tuple_item(context, _DATATYPE_CLASS)
    if not has_datatype or spec.length < 0 or spec.displacement:
        return 0
    items.layout = call_unary(tuple_item(context, _GET_LAYOUT), spec.key)
    if items.layout == 0 or items.layout == runtime.none:
        clear_error()
        return 0
    count = read_index(spec.count)
    if count <= 0 and spec.count != runtime.none:
        return 0
    if not locate_items(address, spec.data, count, spec.length) or items.count == 0:
        return 0
    if items.is_contiguous and items.nbytes > _MAX_CONTIGUOUS_BYTES:
        return 0
    if spec.data <= items.start and items.stop <= spec.data + spec.length:
        return 1
    return _is_inside_base(spec.owner, items.start, items.stop)


@native
def _copy_runs(
    memory: int, packed: int, size: int, count: int, strides: tuple[int, int], unpacks: int
) -> None:
    """`strides` are those in memory and in the message."""
    if unpacks:
        copy_strided(memory, packed, size, count, strides[0], strides[1])
    else:
        copy_strided(packed, memory, size, count, strides[1], strides[0])


@native
def _copy_run(target: int, source: int, nbytes: int) -> None:
    """Copy a short run as its first and last part, which may overlap, without a call."""
    if nbytes < WORD or nbytes > 8 * WORD:
        memmove(target, source, nbytes)
    elif nbytes < 2 * WORD:
        move_word(target, source)
        move_word(target + nbytes - WORD, source + nbytes - WORD)
    elif nbytes < 4 * WORD:
        move_word_pair(target, source)
        move_word_pair(target + nbytes - 2 * WORD, source + nbytes - 2 * WORD)
    else:
        move_half_line(target, source)
        move_half_line(target + nbytes - 4 * WORD, source + nbytes - 4 * WORD)


@native
def find_last_start(first: int, stride: int, count: int, offset: int) -> int:
    """Return the index of the last of `count` ascending words that is at most `offset`, or 0."""
    low, high = 0, count if offset else 1
    while high - low > 1:
        middle = (low + high) // 2
        if as_words(first + stride * middle)[0] <= offset:
            low = middle
        else:
            high = middle
    return low


@native
def _copy_listed_runs(items: Any, start: int, packed: int, nbytes: int, unpacks: int) -> None:
    """Copy a part of one item, or a batch of whole items, at a time, run by run."""
    layout_address, stop = get_bytes_data(items.layout), start + nbytes
    layout = _as_layout(layout_address)
    size, strides = layout.size, (layout.extent, layout.size)
    while start < stop:
        memory, first = items.origin + start // size * layout.extent, start % size
        length = min(size - first, stop - start)
        count = min((stop - start) // size, _BATCH_BYTES // size + 1) if length == size else 1
        address, done = layout_address + _RUNS, 0
        address += _RUN_BYTES * find_last_start(address, _RUN_BYTES, layout.n_runs, first)
        while done < length:
            run, address = _as_run(address), address + _RUN_BYTES
            run_bytes = min(_as_run(address).packed_offset - first, length) - done
            offset = run.offset + first + done - run.packed_offset
            if count > 1:
                _copy_runs(memory + offset, packed + done, run_bytes, count, strides, unpacks)
            elif unpacks:
                _copy_run(memory + offset, packed + done, run_bytes)
            else:
                _copy_run(packed + done, memory + offset, run_bytes)
            done += run_bytes
        start, packed = start + count * length, packed + count * length


@export
def copy_packed(address: int, start: int, packed: int, nbytes: int, unpacks: int) -> int:
    """Copy `nbytes` from `start` of the `_Items` at `address` to or from `packed`, row by row."""
    items = as_items(address)
    layout_address = get_bytes_data(items.layout)
    layout, axes = _as_layout(layout_address), as_words(layout_address + _AXES)
    if layout.n_runs:
        _copy_listed_runs(items, start, packed, nbytes, unpacks)
        return 0
    run, length, stride = layout.run_bytes, items.count, layout.extent
    if layout.n_axes:
        length, stride = axes[0], axes[1]
    row = column = offset = 0  # the latter within a run
    if start:
        row, column, offset = start // run // length, start // run % length, start % run
    end = packed + nbytes
    while packed < end:
        memory, index = items.origin + layout.offset + column * stride + offset, row
        for axis in range(1, layout.n_axes):
            memory += index % axes[2 * axis] * axes[2 * axis + 1]
            index //= axes[2 * axis]
        size, count = min(run - offset, end - packed), 1
        if size == run:
            count = length - column
            count = count if packed + count * run <= end else (end - packed) // run
        _copy_runs(memory + index * layout.extent, packed, size, count, (stride, size), unpacks)
        packed, column, offset = packed + count * size, column + count, 0
        if column == length:
            row, column = row + 1, 0
    return 0


@export
def stage_items(arguments: int) -> int:
    """For (context, specification, RequestState): return the request's dtype code, or 0."""
    context, record = as_words(arguments)[0], _as_request(as_words(arguments)[2])
    address, objects = alloca_zeroed(), alloca_zeroed()
    items, references, holder = as_items(address), as_words(objects), 0
    is_written = record.mode & RECEIVES
    if not record.array and _decode_items(context, as_words(arguments)[1], is_written, address):
        references[0], references[1] = items.owner, items.layout
        references[2] = make_bytes(0, ITEMS_BYTES + items.nbytes)
        holder = make_tuple(objects, 3) if references[2] else 0
        clear_error()
    if holder:
        record.array, record.capacity = holder, items.nbytes
        record.data = get_bytes_data(references[2]) + ITEMS_BYTES
        record.copy_items = to_word(tuple_item(context, _COPY_ADDRESS))
        record.span_start, record.span_stop = items.start, items.stop
        memmove(record.data - ITEMS_BYTES, address, ITEMS_BYTES)
        if is_written or not record.mode & REMOTE:
            record.mode |= HAS_ITEMS | (UNPACKS if is_written else 0)
        else:
            copy_packed(address, 0, record.data, items.nbytes, 0)
    decref(items.owner)
    decref(items.layout)
    decref(references[2])
    return tuple_item(context, _BYTE_CODE) if holder else 0


@export
def copy_request_items(argument_address: int) -> int:
    """The `copy_items` of a RequestState."""
    arguments = as_words(argument_address)
    record = _as_request(arguments[0])
    items, unpacks = record.data - ITEMS_BYTES, record.mode & RECEIVES
    return copy_packed(items, arguments[1], arguments[2], arguments[3], unpacks)
