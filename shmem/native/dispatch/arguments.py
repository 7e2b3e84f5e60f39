"""The argument decoder of all fast paths: integers, scalars, arrays and their allocations.

Nothing here needs the GIL or sets an exception. Each function has a result that means "fall back".
"""

import math
from typing import Any

import numpy as np

from shmem.abi.executor import (
    C_CONTIGUOUS,
    OBJECT_HEADER,
    ONE_DIGIT_LIMIT,
    PENDING_TASK,
    SIGN_MASK,
    WRITEABLE,
    IntObject,
)
from shmem.abi.layout import EXPOSURE_SLOTS, WORD, PeState
from shmem.abi.rma import Atomic, ResultType
from shmem.native.atomic_domain_lock import get_pe_state
from shmem.native.atomics import as_double, atomic_access, double_to_bits, single_to_bits
from shmem.native.cpython import (
    FLOAT,
    SIGNED,
    UNSIGNED,
    as_array,
    as_dtype,
    get_bytes_data,
    get_bytes_size,
    get_type,
    next_dict_item,
    tuple_item,
)
from shmem.native.intrinsics import alloca_words, as_words, get_runtime, make_accessor
from shmem.native.toolchain import export, external, native

_as_int_fields = make_accessor(IntObject)
_get_type_flags = external("PyType_GetFlags", 1)
_to_word_or_overflow = external("PyLong_AsLongLongAndOverflow", 2)

_MAX_WORD = (1 << 63) - 1
_LONG_SUBCLASS = 1 << 24
_VOID = np.dtype(np.void).num
_BIG_ENDIAN = ord(">")
_EXPOSED = PeState.exposed.offset


@native
def is_fast_path_blocked(ignores_pending: bool) -> bool:
    """Return whether Python must see the call: in a capture, say, or once the job has failed.

    `ignores_pending` is for a call that does not wait for the pending tasks of streams.
    """
    runtime = get_runtime()
    blockers = runtime.fast_path_blockers & (PENDING_TASK - 1 if ignores_pending else -1)
    return bool(blockers != 0 or as_words(runtime.failure_reporter)[0] != 0)


@native
def read_integer(value: int, lowest: int, highest: int, address: int) -> bool:
    """Return whether `value` is an integer from `lowest` to `highest`. Store it at `address`."""
    runtime, value_type = get_runtime(), get_type(value)
    if (value_type == runtime.int64) | (value_type == runtime.uint64):
        number = as_words(value + OBJECT_HEADER)[0]
        has_overflow = (number < 0) & (value_type == runtime.uint64)
    elif value_type == runtime.int32:
        number, has_overflow = as_words(value + OBJECT_HEADER)[0] << 32 >> 32, False
    elif value_type == runtime.int or _get_type_flags(value_type) & _LONG_SUBCLASS:
        as_words(address)[0] = 0  # receives the overflow flag, a C int
        number = _to_word_or_overflow(value, address)
        has_overflow = as_words(address)[0] != 0
    else:
        return False
    as_words(address)[0] = number
    return bool(not has_overflow and lowest <= number <= highest)


@export
def read_index(value: int) -> int:
    """Return `value` if it is a non-negative integer that fits a word, else -1."""
    fields = _as_int_fields(value + OBJECT_HEADER)
    if get_type(value) == get_runtime().int and fields.tag < ONE_DIGIT_LIMIT:  # needs no call
        sign = 1 - (fields.tag & SIGN_MASK)
        return max(sign * np.int64(fields.digit), -1)
    address = alloca_words()
    return as_words(address)[0] if read_integer(value, 0, _MAX_WORD, address) else -1


@export
def read_value(value: int, dtype: int, result: int) -> int:
    """Return whether the number `value` fits an element of `dtype`, and store it at `result`."""
    runtime, value_type = get_runtime(), get_type(value)
    kind, width = as_dtype(dtype).kind, as_dtype(dtype).itemsize
    is_float = (value_type == runtime.float) | (value_type == runtime.float64)
    if is_float | (value_type == runtime.uint64):
        word = as_words(value + OBJECT_HEADER)[0]
    elif read_integer(value, -_MAX_WORD - 1, _MAX_WORD, result):
        word = as_words(result)[0]
    else:
        return 0
    exceeds_int64 = (value_type == runtime.uint64) & (word < 0)
    if kind == FLOAT:
        number = as_double(word) if is_float else np.float64(word)
        single = np.float32(number)
        word = double_to_bits(number) if width == WORD else np.int64(single_to_bits(single))
        is_eligible = not exceeds_int64
        is_eligible &= (width == WORD) | (math.isinf(single) == math.isinf(number))
    elif kind == SIGNED:
        is_eligible = (not is_float | exceeds_int64) & (0 <= (word >> (8 * width - 1)) + 1 <= 1)
    else:
        is_eligible = not is_float
        is_eligible &= exceeds_int64 | (word >= 0) if width == WORD else word >> 8 * width == 0
    as_words(result)[0] = word
    return is_eligible


@native
def _is_record(dtype: int) -> bool:
    """Return whether `dtype`, or the element of a subarray `dtype`, has fields."""
    fields = as_dtype(dtype)
    while fields.number == _VOID and fields.subarray != 0:
        fields = as_dtype(as_words(fields.subarray)[0])
    return bool(fields.number == _VOID and fields.names != 0)


@export
def is_dense(dtype: int) -> int:
    """Return whether `dtype` has no gaps. Nested records are left to `memory.dtype_gaps`."""
    if not _is_record(dtype):
        return 1
    record, offset = as_dtype(dtype), 0
    cursor = alloca_words()  # the position, then the value
    as_words(cursor)[0] = 0
    while next_dict_item(record.fields, cursor, 0, cursor + WORD):
        field = as_words(cursor)[1]
        if _is_record(tuple_item(field, 0)) or read_index(tuple_item(field, 1)) != offset:
            return 0
        offset += as_dtype(tuple_item(field, 0)).itemsize
    return int(offset == record.itemsize)


@native
def _get_allocation(array: Any) -> int:
    """Return the `memory.heap.Allocation` that `array` is a view of, or 0."""
    runtime, owner = get_runtime(), array.base
    while owner != 0 and get_type(owner) == runtime.ndarray:
        owner = as_array(owner).base
    return int(owner) if owner != 0 and get_type(owner) == runtime.allocation_type else 0


@export
def _is_quarantined(address: int) -> int:
    """Return whether an odd number of the bounds in `Quarantine.table` are up to `address`."""
    runtime = get_runtime()
    table = as_words(runtime.freed_ranges)
    low, high = 0, table[0]
    offset = (address - runtime.heap_start) % runtime.stride if high else 0
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if table[1 + middle] <= offset else (low, middle)
    return low % 2


@native
def is_freed(array: Any) -> bool:
    if not get_runtime().segment_start <= array.data < get_runtime().segment_end:
        return False
    allocation = _get_allocation(array)
    if allocation:
        return not as_array(allocation).flags & WRITEABLE
    return bool(_is_quarantined(array.data))


@native
def get_size(array: Any) -> int:
    size = 1
    for axis in range(array.ndim):
        size *= as_words(array.shape)[axis]
        if size == 0:  # also keeps LLVM from vectorizing, which would prevent inlining
            break
    return size


@export
def get_valid_size(value: int, required_flags: int) -> int:
    """Return the size of an evenly strided ndarray with `required_flags`, unless freed; else -1."""
    if get_type(value) != get_runtime().ndarray:
        return -1
    array = as_array(value)
    if array.ndim != 1:
        required_flags |= C_CONTIGUOUS
    if array.flags & required_flags != required_flags or is_freed(array):
        return -1
    return int(get_size(array))


@export
def get_stride(array: int) -> int:
    """Return the bytes from one element of `array` to the next."""
    fields = as_array(array)
    if fields.flags & C_CONTIGUOUS:
        return as_dtype(fields.dtype).itemsize
    return as_words(fields.strides)[0]


@export
def get_remote_address(array: int, size: int, pe: int, writes: int) -> int:
    """Return the address on `pe` of the symmetric `array` of `size` elements, or 0."""
    runtime = get_runtime()
    if size < 0 or not runtime.local_pe_start <= pe < runtime.local_pe_stop:
        return 0
    allocation = _get_allocation(as_array(array))
    if allocation == 0:
        return 0
    allocation_offset = as_array(allocation).data - runtime.heap_start
    length = as_words(as_array(allocation).shape)[0] - (runtime.n_pes - 1) * runtime.stride
    first = as_array(array).data - as_array(allocation).data - runtime.my_pe * runtime.stride
    last = first + max(size - 1, 0) * get_stride(array)
    end = max(first, last) + min(size, 1) * as_dtype(as_array(array).dtype).itemsize
    if not ((0 <= allocation_offset < runtime.stride) & (min(first, last) >= 0) & (end <= length)):
        return 0
    exposed = get_pe_state(pe) + _EXPOSED + allocation_offset % EXPOSURE_SLOTS
    if writes and not atomic_access(Atomic.FETCH.value, exposed, 1, 0, 0):
        atomic_access(Atomic.SET.value, exposed, 1, 1, 0)
    return as_array(array).data + (pe - runtime.my_pe) * runtime.stride


@export
def get_element_type(array: int) -> int:
    """Return the ResultType of `array`'s elements; FALLBACK unless they can be atomic."""
    dtype = as_dtype(as_array(array).dtype)
    width = dtype.itemsize
    is_misaligned = (as_array(array).data | get_stride(array)) & (width - 1) != 0
    if (dtype.byte_order == _BIG_ENDIAN) | is_misaligned:
        return ResultType.FALLBACK.value
    if dtype.kind == FLOAT and width == WORD:
        return ResultType.FLOAT64.value
    if dtype.kind == FLOAT and width == WORD // 2:
        return ResultType.FLOAT32.value
    if dtype.kind == SIGNED:
        return ResultType.SIGNED.value
    return ResultType.UNSIGNED.value if dtype.kind == UNSIGNED else ResultType.FALLBACK.value


@export
def get_remote_element(array: int, pe: int, writes: int) -> int:
    """Return the address on `pe` of an `array` of one atomic element, or 0."""
    if get_valid_size(array, WRITEABLE if writes else 0) != 1 or not get_element_type(array):
        return 0
    return get_remote_address(array, 1, pe, writes)


@native
def read_part(part: int, pair: int) -> int:
    """Store the address and size of a frame's `part` at `pair`, and return the size."""
    if get_type(part) == get_runtime().ndarray:
        as_words(pair)[0], as_words(pair)[1] = as_array(part).data, get_size(as_array(part))
    else:
        as_words(pair)[0], as_words(pair)[1] = get_bytes_data(part), get_bytes_size(part)
    return as_words(pair)[1]
