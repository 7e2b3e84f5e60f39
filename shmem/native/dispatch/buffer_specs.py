"""The decoder of the common forms of mpi4py's buffer specifications. It needs the GIL.

It never reads a layout. A specification's *key* is the object that determines its datatype,
and the slow path stores that datatype's extent in the call table under the key.
"""

from ctypes import Structure
from typing import Any

from shmem.abi.executor import C_CONTIGUOUS, F_CONTIGUOUS, OBJECT_HEADER, WRITEABLE
from shmem.abi.foreign import BufferFormat, BufferRecord
from shmem.abi.layout import make_int64_fields
from shmem.native.cpython import (
    as_array,
    as_dtype,
    clear_error,
    decref,
    from_word,
    get_buffer,
    get_item,
    get_length,
    get_type,
    has_buffer_protocol,
    new_memoryview,
    new_reference,
    release_buffer,
)
from shmem.native.dispatch.arguments import get_size, is_freed, read_index
from shmem.native.dispatch.variable_count import read_counts
from shmem.native.intrinsics import (
    alloca_words,
    alloca_zeroed,
    as_words,
    get_runtime,
    make_accessor,
)
from shmem.native.toolchain import export, native


class _Spec(Structure):
    _fields_ = make_int64_fields(
        "key",
        "owner",  # a new reference that keeps the memory valid, or 0
        "data",
        "length",  # in bytes; -1 if the slow path must decode the specification
        "count",  # a Python object
        "displacement",  # likewise; 0 unless the specification has four items
    )


as_spec = make_accessor(_Spec)
_as_buffer, _as_format = make_accessor(BufferRecord), make_accessor(BufferFormat)

_CONTIGUOUS_WITH_FORMAT = 0x9C  # PyBUF_ANY_CONTIGUOUS | PyBUF_FORMAT
# Larger values go to the slow path, so that no product of one with an extent overflows.
_MAX_COUNT = 1 << 31
_CANONICAL_SLOT = 1  # after `_state`


@export
def _export_buffer(address: int, value: int, is_written: int) -> int:
    """Fill a `_Spec` through the buffer protocol. Return the format's only character, or 0."""
    spec, record, code = as_spec(address), alloca_zeroed(), 0
    spec.owner = new_memoryview(value)
    if spec.owner and get_buffer(spec.owner, record, _CONTIGUOUS_WITH_FORMAT) == 0:
        buffer = _as_buffer(record)
        if not (is_written and buffer.is_read_only):
            spec.data, spec.length = buffer.data, buffer.nbytes
        if _as_format(buffer.format).terminator == 0:
            code = _as_format(buffer.format).code
        release_buffer(record)
    clear_error()
    return code


@native
def get_canonical(value: int) -> int:
    """Return the `_canonical` slot of a Datatype or Op that has one, else `value`."""
    if get_type(value) != get_runtime().datatype_type and get_type(value) != get_runtime().op_type:
        return value
    return int(as_words(value + OBJECT_HEADER)[_CANONICAL_SLOT] or value)


@export
def decode_spec(address: int, value: int, is_written: int) -> int:
    """Fill the `_Spec` at `address` from `value`. The caller must release its `owner`."""
    runtime, spec = get_runtime(), as_spec(address)
    spec.owner, spec.length, spec.count, spec.displacement = 0, -1, runtime.none, 0
    data, datatype, length = value, runtime.none, get_length(value)
    if 2 <= length <= 4:
        data, datatype = get_item(value, 0), get_item(value, length - 1)
        if length > 2:
            spec.count = get_item(value, 1)
        elif get_type(datatype) != runtime.datatype_type and (
            get_length(datatype) >= 0
            or get_type(datatype) == runtime.ndarray
            or read_index(datatype) >= 0
        ):
            spec.count, datatype = datatype, runtime.none
        if length == 4:
            spec.displacement = get_item(value, 2)

    spec.key = get_type(value)
    if get_type(data) == runtime.ndarray:
        array = as_array(data)
        spec.key, spec.owner, spec.data = array.dtype, new_reference(data), array.data
        is_permitted = not is_written or array.flags & WRITEABLE != 0
        if array.flags & (C_CONTIGUOUS | F_CONTIGUOUS) and is_permitted and not is_freed(array):
            spec.length = get_size(array) * as_dtype(array.dtype).itemsize
    elif data != runtime.in_place and has_buffer_protocol(data):
        code = _export_buffer(address, data, is_written)
        if 0 < code < 128:
            spec.key = from_word(code)  # a small integer, which is immortal
        elif datatype == runtime.none:
            spec.length = -1
    if datatype != runtime.none:
        spec.key = get_canonical(datatype)
    return 0


@export
def get_spec_key(self: int, arguments: int, n_arguments: int) -> int:
    """get_spec_key(specification) -> its key"""
    address = alloca_words()
    decode_spec(address, as_words(arguments)[0], 0)
    key = new_reference(as_spec(address).key)
    decref(as_spec(address).owner)
    return key


@native
def _split_count(spec: Any, allows_list: bool) -> tuple[int, int]:
    """Return the count and the displacement, which may be a pair in place of the count."""
    count = spec.count
    if spec.displacement:
        return count, spec.displacement
    if get_length(count) == 2 and (allows_list or get_type(count) == get_runtime().tuple):
        return get_item(count, 0), get_item(count, 1)
    return count, get_runtime().none


@export
def select_blocks(address: int, extent: int, block_count: int) -> int:
    """Return the bytes in each of the equal blocks of a `_Spec`, or -1. Apply its displacement."""
    spec, none = as_spec(address), get_runtime().none
    count, displacement = _split_count(spec, True)
    if displacement != none:
        start = read_index(displacement)
        if not 0 <= start < _MAX_COUNT or start * extent > spec.length:
            return -1
        spec.data, spec.length = spec.data + start * extent, spec.length - start * extent
    if spec.length < 0:
        return -1
    if count != none:
        n_items = read_index(count)
        is_valid = 0 <= n_items < _MAX_COUNT and n_items * extent * block_count <= spec.length
        return n_items * extent if is_valid else -1
    if spec.length % (extent * block_count):
        return -1
    return int(spec.length if block_count == 1 else spec.length // block_count)


@export
def select_vector(address: int, extent: int, size: int, count_row: int, start_row: int) -> int:
    """Store the bytes and the offset of each of `size` blocks of a `_Spec`. Return 0 on failure."""
    spec, none = as_spec(address), get_runtime().none
    count, displacement = _split_count(spec, False)
    counts, starts = as_words(count_row), as_words(start_row)
    if spec.length < 0 or (count == none and spec.length % extent):
        return 0
    if count == none:
        for index in range(size):
            counts[index] = (spec.length // extent + size - 1 - index) // size
    elif not read_counts(count, size, count_row):
        for index in range(size):
            counts[index] = read_index(count)
    if displacement != none and not read_counts(displacement, size, start_row):
        stride = read_index(displacement)
        if not 0 <= stride < _MAX_COUNT:
            return 0
        for index in range(size):
            starts[index] = stride * index

    end = 0
    for index in range(size):
        # An empty block may be anywhere, so it is moved to where the program accepts it.
        has_start = displacement != none and counts[index] != 0
        if not 0 <= counts[index] < _MAX_COUNT or (
            has_start and not 0 <= starts[index] < _MAX_COUNT
        ):
            return 0
        counts[index] *= extent
        starts[index] = starts[index] * extent if has_start else end
        end = starts[index] + counts[index]
        if end > spec.length:
            return 0
    return 1
