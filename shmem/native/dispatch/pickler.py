"""A pickler for objects made of a few built-in values and plain arrays.

Setting up the standard pickler takes longer than sending such an object. This one has no memo, so
it falls back for an object that refers to a container twice. No Python code runs during a call.

The frame of an object with long strings, `bytes` or arrays is a list, in which those alternate with
the opcodes between them. Only strings are copied.
"""

from ctypes import Structure
from typing import Any

import numpy as np

from shmem.abi.executor import C_CONTIGUOUS, OBJECT_HEADER, WRITEABLE
from shmem.abi.layout import WORD, make_int64_fields
from shmem.abi.p2p import MAX_EAGER_BYTES
from shmem.abi.tuning import OUT_OF_BAND_BYTES
from shmem.native.cpython import (
    append_item,
    as_array,
    as_dtype,
    call_function,
    clear_error,
    decref,
    fall_back,
    from_word,
    get_bytes_data,
    get_bytes_size,
    get_type,
    list_item,
    list_size,
    make_bytes,
    make_list,
    make_string,
    new_reference,
    next_dict_item,
    tuple_item,
    tuple_size,
)
from shmem.native.dispatch.arguments import get_valid_size, is_fast_path_blocked, read_integer
from shmem.native.dispatch.pickle_format import (
    BYTE,
    BYTEARRAY,
    BYTES,
    DICT,
    FALSE,
    FLOAT,
    FLOAT64,
    INT64,
    LIST,
    LONG,
    MARK,
    MAX_STACK_DEPTH,
    NDARRAY,
    NONE,
    NUMPY,
    PROTOCOL,
    REDUCE,
    STOP,
    STRING,
    TRUE,
    TUPLE,
    TUPLE1,
    TUPLE3,
)
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    get_runtime,
    make_accessor,
    make_stack_allocator,
    memmove,
)
from shmem.native.toolchain import export, external, native


class _Output(Structure):
    _fields_ = make_int64_fields(
        *("start", "position", "stop"),  # `start` is that of the opcodes that are in no part yet
        *("containers", "container_count"),
        "parts",  # a list, or 0
    )


_MAX_DEPTH = 16
_MAX_SHARED_CONTAINERS = 32
# `write_value` checks for room once, and then writes at most this much besides its items or data.
_SLACK_BYTES = 128
_MAX_ARRAY_DIMENSIONS = 8
_MIN_PART_BYTES = 8 << 10  # a message has at least one packet for each part
_UINT8_CODE = ord("B")
_MAX_WORD = (1 << 63) - 1
_BIG_ENDIAN = ord(">")
_LAST_NUMBER_TYPE, _HALF = np.dtype(np.clongdouble).num, np.dtype(np.half).num

_as_output = make_accessor(_Output)
_alloca_frame = make_stack_allocator((MAX_EAGER_BYTES + _MAX_DEPTH + _SLACK_BYTES) // WORD)
_alloca_containers = make_stack_allocator(_MAX_SHARED_CONTAINERS)
_count_references = external("Py_REFCNT", 1)
_read_utf8 = external("PyUnicode_AsUTF8AndSize", 2)


@native
def _write(output: Any, word: int, nbytes: int = 1) -> None:
    """Write the low `nbytes` of `word`."""
    source = alloca_words()
    as_words(source)[0] = word
    memmove(output.position, source, WORD)
    output.position += nbytes


@export
def _append_part(output_address: int, part: int) -> int:
    """Steal the reference `part`. Return 0 if that is 0, or if there is no memory."""
    output = _as_output(output_address)
    output.parts = output.parts or make_list(0)
    is_appended = part != 0 and output.parts != 0 and append_item(output.parts, part) == 0
    decref(part)
    return is_appended


@native
def _append_opcodes(output_address: int) -> bool:
    output = _as_output(output_address)
    start, output.start = output.start, output.position
    return bool(_append_part(output_address, make_bytes(start, output.position - start)))


@native
def _view_as_bytes(array: int, nbytes: int) -> int:
    """Return `ndarray(nbytes, "B", array)`."""
    address = alloca_words()
    arguments = as_words(address)
    arguments[3] = _UINT8_CODE
    arguments[0], arguments[1] = from_word(nbytes), make_string(address + 3 * WORD, 1)
    arguments[2] = array
    view = call_function(get_runtime().ndarray, address, 3, 0) if arguments[0] else 0
    decref(arguments[0])
    return int(view)


@export
def _write_data(output_address: int, opcode: int, value: int, data: int, nbytes: int) -> int:
    """Write the `data` of the string, `bytes` or array `value`, or refer to it as a part."""
    output, is_array = _as_output(output_address), opcode == BYTEARRAY
    if output.position > output.stop:
        return 0
    _write(output, opcode)
    _write(output, nbytes, WORD if is_array else 4)
    if nbytes <= output.stop - output.position:
        memmove(output.position, data, nbytes)
        output.position += nbytes
        return 1
    if not _MIN_PART_BYTES <= nbytes < (OUT_OF_BAND_BYTES if is_array else 1 << 32):
        return 0
    if not ((is_array or _is_first_visit(output, value)) and _append_opcodes(output_address)):
        return 0
    if opcode == STRING:
        return int(_append_part(output_address, make_bytes(data, nbytes)))
    part = _view_as_bytes(value, nbytes) if is_array else new_reference(value)
    return int(_append_part(output_address, part))


@native
def _write_integer(output: Any, number: int) -> None:
    if 0 <= number < 256:
        _write(output, BYTE | number << 8, 2)
    else:
        nbytes = 4 if number >> 31 == number >> 63 else WORD
        _write(output, LONG | nbytes << 8, 2)
        _write(output, number, nbytes)


@native
def swap_bytes(word: int) -> int:
    swapped = 0
    for index in range(WORD):
        swapped = swapped << 8 | word >> 8 * index & 0xFF
    return swapped


@native
def _write_float(output: Any, bits: int) -> None:
    _write(output, FLOAT)
    _write(output, swap_bytes(bits), WORD)


@native
def _write_numpy_name(output: Any, name: int, nbytes: int) -> None:
    _write(output, NUMPY, 7)
    _write(output, name, nbytes)


@native
def _is_first_visit(output: Any, container: int) -> bool:
    if _count_references(container) == 1:
        return True
    visited = as_words(output.containers)
    for index in range(output.container_count):
        if visited[index] == container:
            return False
    if output.container_count == _MAX_SHARED_CONTAINERS:
        return False
    visited[output.container_count] = container
    output.container_count += 1
    return True


@native
def _write_array(output_address: int, value: int) -> bool:
    """Write the call `ndarray(shape, code, bytearray)`. A stream may still be writing the array."""
    output = _as_output(output_address)
    size, array = get_valid_size(value, C_CONTIGUOUS | WRITEABLE), as_array(value)
    dtype = as_dtype(array.dtype)
    is_number = dtype.number <= _LAST_NUMBER_TYPE or dtype.number == _HALF
    is_plain = is_number and dtype.byte_order != _BIG_ENDIAN and dtype.metadata == 0
    if (
        size < 0
        or not is_plain
        or array.ndim > _MAX_ARRAY_DIMENSIONS
        or is_fast_path_blocked(False)
    ):
        return False
    _write_numpy_name(output, NDARRAY, 8)
    _write(output, MARK)
    for axis in range(array.ndim):
        _write_integer(output, as_words(array.shape)[axis])
    _write(output, TUPLE | STRING << 8 | 1 << 16 | np.int64(dtype.code) << 48, 7)
    if not _write_data(output_address, BYTEARRAY, value, array.data, size * dtype.itemsize):
        return False
    _write(output, TUPLE3 | REDUCE << 8, 2)
    return True


@native
def _write_container(output_address: int, value: int, depth: int) -> bool:
    runtime, output, value_type = get_runtime(), _as_output(output_address), get_type(value)
    _write(output, MARK)
    if value_type == runtime.dict:
        cursor = alloca_words()  # the position, the key and the value
        as_words(cursor)[0] = 0
        while next_dict_item(value, cursor, cursor + WORD, cursor + 2 * WORD):
            for index in range(1, 3):
                if not write_value(output_address, as_words(cursor)[index], depth + 1):
                    return False
        _write(output, DICT)
        return True
    is_list = value_type == runtime.list
    length = list_size(value) if is_list else tuple_size(value)
    if length > MAX_STACK_DEPTH:
        return False
    for index in range(length):
        item = list_item(value, index) if is_list else tuple_item(value, index)
        if not write_value(output_address, item, depth + 1):
            return False
    _write(output, LIST if is_list else TUPLE)
    return True


@export
def write_value(output_address: int, value: int, depth: int) -> int:
    """Append the opcodes of `value`. Return 0 to fall back."""
    runtime, output, value_type = get_runtime(), _as_output(output_address), get_type(value)
    words = alloca_words()
    if output.position > output.stop or depth == _MAX_DEPTH:
        return 0
    if value_type == runtime.int:
        if not read_integer(value, -_MAX_WORD, _MAX_WORD, words):
            return 0
        _write_integer(output, as_words(words)[0])
    elif value_type == runtime.float:
        _write_float(output, as_words(value + OBJECT_HEADER)[0])
    elif value_type == runtime.str:
        data = _read_utf8(value, words)
        if data == 0:  # it has a surrogate
            return 0
        return int(_write_data(output_address, STRING, value, data, as_words(words)[0]))
    elif value_type == runtime.bytes:
        data = get_bytes_data(value)
        return int(_write_data(output_address, BYTES, value, data, get_bytes_size(value)))
    elif value == runtime.none:
        _write(output, NONE)
    elif value == runtime.true or value == runtime.false:
        _write(output, TRUE if value == runtime.true else FALSE)
    elif value_type == runtime.float64:
        _write_numpy_name(output, FLOAT64, 8)
        _write_float(output, as_words(value + OBJECT_HEADER)[0])
        _write(output, TUPLE1 | REDUCE << 8, 2)
    elif value_type == runtime.int64:
        _write_numpy_name(output, INT64, 6)
        _write_integer(output, as_words(value + OBJECT_HEADER)[0])
        _write(output, TUPLE1 | REDUCE << 8, 2)
    elif value_type == runtime.ndarray:
        return _is_first_visit(output, value) and _write_array(output_address, value)
    elif value_type == runtime.list or value_type == runtime.tuple or value_type == runtime.dict:
        return _is_first_visit(output, value) and _write_container(output_address, value, depth)
    else:
        return 0
    return 1


@export
def pickle_plain_object(self: int, arguments: int, n_arguments: int) -> int:
    """(value) -> its frame, or None"""
    frame, output_address = _alloca_frame(), alloca_words()
    output = _as_output(output_address)
    output.start, output.position, output.stop = frame, frame, frame + MAX_EAGER_BYTES
    output.containers, output.container_count, output.parts = _alloca_containers(), 0, 0
    _write(output, PROTOCOL, 2)
    if write_value(output_address, as_words(arguments)[0], 0):
        _write(output, STOP)
        if output.parts == 0:
            return int(make_bytes(frame, output.position - frame))
        if _append_opcodes(output_address):
            return int(output.parts)
    clear_error()
    decref(output.parts)
    return fall_back()
