"""The fast paths of `compute.repeater`, keyed on the layout of arguments. See `kernel_table`."""

from typing import Any

from shmem.abi.kernels import FlatArray
from shmem.abi.layout import WORD
from shmem.abi.tuning import KEEP_GIL_BYTES
from shmem.native.cpython import (
    as_array,
    as_dtype,
    call_function,
    decref,
    fall_back,
    get_type,
    new_reference,
    tuple_item,
    tuple_size,
)
from shmem.native.dispatch.aliasing import may_map_one_file
from shmem.native.dispatch.arguments import is_fast_path_blocked, is_freed, read_integer
from shmem.native.dispatch.kernel_table import (
    LAUNCH_BYTES,
    MAX_FLAT_ARGUMENTS,
    alloca_operands,
    alloca_packed,
    alloca_record,
    as_cached_launch,
    as_lookup,
    begin_lookup,
    get_bounds,
    look_up_launch,
    run_launch,
)
from shmem.native.intrinsics import as_words, get_runtime, make_accessor, memmove
from shmem.native.toolchain import export, native

_FLAT_ARRAY_BYTES = WORD * len(FlatArray._fields_)
_MAX_ARGUMENTS = 31  # for the bits of `_get_overlap_bits`
_as_flat_array = make_accessor(FlatArray)


@native
def _get_overlap_bits(operands: Any, index: int) -> int:
    """Return two bits for each earlier array: operand `index` overlaps it, and starts at it.

    The result is negative if the addresses do not decide that.
    """
    array, bits = as_array(operands[index]), 0
    low, high = get_bounds(array, as_dtype(array.dtype).itemsize)
    for earlier in range(index):
        if get_type(operands[earlier]) == get_runtime().ndarray:
            if may_map_one_file(operands[index], operands[earlier]):
                return -1
            other = as_array(operands[earlier])
            start, stop = get_bounds(other, as_dtype(other.dtype).itemsize)
            bits = 4 * bits + 2 * (start < high and low < stop) + (other.data == array.data)
    return bits


@export
def look_up_call(owner: int, operands: int, n_operands: int, lookup_address: int) -> int:
    runtime, lookup = get_runtime(), begin_lookup(lookup_address, operands, n_operands)
    if n_operands > _MAX_ARGUMENTS:
        return fall_back()
    lookup.has_shapes, lookup.details = 1, alloca_operands()
    is_eligible = True
    for index in range(n_operands):
        value, detail = as_words(operands)[index], lookup.details + WORD * index
        if get_type(value) == runtime.ndarray:
            is_eligible &= as_array(value).ndim > 0  # else the call may use its value
            as_words(detail)[0] = _get_overlap_bits(as_words(operands), index)
            is_eligible &= as_words(detail)[0] >= 0
        elif get_type(value) == runtime.int:
            is_eligible &= read_integer(value, -(1 << 62), 1 << 62, detail)
        else:
            as_words(detail)[0] = value
    if not is_eligible:
        return fall_back()
    return int(look_up_launch(owner, runtime.none, lookup_address))


@export
def find_call(self: int, arguments: int, n_arguments: int) -> int:
    """find_call(owner, args) -> the table's entry"""
    args, operands, lookup_address = as_words(arguments)[1], alloca_operands(), alloca_record()
    for index in range(min(tuple_size(args), MAX_FLAT_ARGUMENTS)):
        as_words(operands)[index] = tuple_item(args, index)
    miss_result = look_up_call(as_words(arguments)[0], operands, tuple_size(args), lookup_address)
    entry = as_lookup(lookup_address).entry
    get_runtime().layout_hits += entry != 0
    return int(entry or miss_result)


@export
def repeat_cached(self: int, arguments: int, n_arguments: int) -> int:
    """repeat_cached(owner, *args) -> the result of a call that a `Repeater` knows, or None"""
    lookup_address = alloca_record()
    owner, operands = as_words(arguments)[0], arguments + WORD
    miss_result = look_up_call(owner, operands, n_arguments - 1, lookup_address)
    lookup = as_lookup(lookup_address)
    if lookup.entry == 0:
        decref(miss_result)
        return fall_back() if miss_result else 0
    get_runtime().repeat_hits += 1
    launch, packed, nbytes = as_cached_launch(lookup.binder), alloca_packed(), 0
    result = call_function(launch.allocate, 0, 0, 0)
    if result:
        memmove(packed, lookup.binder + LAUNCH_BYTES, launch.packed_bytes)
        as_words(packed + launch.packed_bytes)[0] = launch.scalars
        for offset in range(0, launch.packed_bytes, _FLAT_ARRAY_BYTES):
            flat_array = _as_flat_array(packed + offset)
            if flat_array.address == 0:
                index = flat_array.parent
                flat_array.parent = result if index < 0 else as_words(operands)[index]
                flat_array.address = as_array(flat_array.parent).data
            nbytes += flat_array.size * flat_array.stride
        if not run_launch(lookup.binder, packed, nbytes, nbytes <= KEEP_GIL_BYTES):
            decref(result)
            result = 0
    decref(lookup.entry)
    return int(result)


@export
def are_eligible(self: int, arguments: int, n_arguments: int) -> int:
    """are_eligible(values) -> True if the fast path is enabled and all are live ndarrays"""
    runtime, values = get_runtime(), as_words(arguments)[0]
    is_eligible = not is_fast_path_blocked(False)
    for index in range(tuple_size(values) if is_eligible else 0):
        value = tuple_item(values, index)
        if get_type(value) != runtime.ndarray or is_freed(as_array(value)):
            is_eligible = False
    return new_reference(runtime.true if is_eligible else runtime.none)
