"""An unpickler for what `pickler` writes. Setting up the standard one takes three times as long.

It falls back for any other pickle, and for a malformed one. No Python code runs during a call.
"""

from ctypes import Structure
from typing import Any

from shmem.abi.layout import WORD, make_int64_fields
from shmem.native.atomics import as_double
from shmem.native.cpython import (
    call_function,
    clear_error,
    decref,
    fall_back,
    from_double,
    from_word,
    get_bytearray_data,
    get_bytes_data,
    get_bytes_size,
    get_type,
    list_item,
    list_size,
    make_bytearray,
    make_bytes,
    make_list,
    make_string,
    make_tuple,
    new_reference,
    set_item,
    set_list_item,
    try_unpickle,
)
from shmem.native.dispatch.arguments import read_part
from shmem.native.dispatch.pickle_format import (
    BYTE,
    BYTEARRAY,
    BYTES,
    DICT,
    FALSE,
    FLOAT,
    FLOAT64,
    GLOBAL,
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
from shmem.native.dispatch.pickler import swap_bytes
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    get_runtime,
    make_accessor,
    make_stack_allocator,
    memmove,
    move_word,
)
from shmem.native.memcpy import copy_bytes
from shmem.native.toolchain import export, external, native


class _Input(Structure):
    _fields_ = make_int64_fields("position", "stop", "stack", "depth", "parts", "part_index")


_MARKER = 0  # on the stack, for a MARK. Each other entry is an owned reference
_as_input, _allocate_stack = make_accessor(_Input), make_stack_allocator(MAX_STACK_DEPTH)
_make_dict = external("PyDict_New", 0)


@export
def _read(address: int, nbytes: int) -> int:
    """Return 1 to 8 bytes as a word. Past the end, the position is beyond `stop`."""
    source, word = _as_input(address), alloca_words()
    start, source.position = source.position, source.position + nbytes
    if source.position > source.stop:
        return 0
    if start + WORD <= source.stop:
        move_word(word, start)
    else:
        memmove(word, start, nbytes)
    return int(as_words(word)[0] & ~(-2 << 8 * nbytes - 1))


@export
def _select_bytes(address: int, frame: int) -> int:
    """Read on in `frame`. Return 0 unless it is `bytes`."""
    source = _as_input(address)
    if get_type(frame) != get_runtime().bytes:
        return 0
    source.position = get_bytes_data(frame)
    source.stop = source.position + get_bytes_size(frame)
    return 1


@native
def _read_data(address: int, opcode: int) -> int:
    source, nbytes = _as_input(address), _read(address, WORD if opcode == BYTEARRAY else 4)
    data, index = source.position, source.part_index
    if 0 <= nbytes <= source.stop - data:
        source.position += nbytes
    elif data == source.stop and source.parts and index + 2 < list_size(source.parts):
        part, pair = list_item(source.parts, index + 1), alloca_words()
        next_opcodes, source.part_index = list_item(source.parts, index + 2), index + 2
        if read_part(part, pair) != nbytes or not _select_bytes(address, next_opcodes):
            return 0
        if opcode == BYTES and get_type(part) == get_runtime().bytes:
            return int(new_reference(part))
        data = as_words(pair)[0]
    else:
        return 0
    if opcode == STRING:
        return int(make_string(data, nbytes))
    result = make_bytes(0, nbytes) if opcode == BYTES else make_bytearray(0, nbytes)
    if result:
        target = get_bytes_data(result) if opcode == BYTES else get_bytearray_data(result)
        copy_bytes(target, data, nbytes, False)
    return int(result)


@native
def _read_numpy_type(address: int) -> int:
    runtime = get_runtime()
    name = _read(address, 6) if _read(address, 6) == NUMPY >> 8 else 0
    if name == INT64:
        return int(new_reference(runtime.int64))
    name |= _read(address, 2) << 48
    if name == FLOAT64 or name == NDARRAY:
        return int(new_reference(runtime.float64 if name == FLOAT64 else runtime.ndarray))
    return 0


@native
def _pop_items(source: Any, count: int, opcode: int) -> int:
    """Return a container of the topmost `count` objects."""
    address = source.stack + WORD * (source.depth - count)
    items = as_words(address)
    if opcode == DICT:
        result = 0 if count % 2 else _make_dict()
    else:
        result = make_list(count) if opcode == LIST else make_tuple(address, count)
    for index in range(count):
        if result and opcode == LIST:
            set_list_item(result, index, new_reference(items[index]))
        is_key = opcode == DICT and index % 2 == 0
        if result and is_key and set_item(result, items[index], items[index + 1]):
            decref(result)
            result = 0
        decref(items[index])
    source.depth -= count
    return int(result)


@native
def _call_numpy_type(source: Any, count: int) -> int:
    """Replace a type and its `count` arguments."""
    if source.depth <= count:
        return 0
    runtime, address = get_runtime(), source.stack + WORD * (source.depth - count - 1)
    values = as_words(address)
    is_scalar = values[0] == runtime.float64 or values[0] == runtime.int64
    is_valid = is_scalar if count == 1 else values[0] == runtime.ndarray
    for index in range(count):
        is_valid &= values[1 + index] != _MARKER
    result = call_function(values[0], address + WORD, count, 0) if is_valid else 0
    for index in range(count + 1):
        decref(values[index])
    source.depth -= count + 1
    return int(result)


@native
def _read_object(address: int, opcode: int) -> int:
    """Return a new reference to the object that `opcode` pushes, or 0."""
    runtime, source = get_runtime(), _as_input(address)
    if opcode == BYTE:
        return int(from_word(_read(address, 1)))
    if opcode == STRING or opcode == BYTES or opcode == BYTEARRAY:
        return int(_read_data(address, opcode))
    if opcode == FLOAT:
        return int(from_double(as_double(swap_bytes(_read(address, WORD)))))
    if opcode == LONG:
        nbytes = _read(address, 1)
        shift = 8 * (WORD - nbytes)
        return int(from_word(_read(address, nbytes) << shift >> shift)) if 0 < nbytes <= WORD else 0
    if opcode == TUPLE or opcode == LIST or opcode == DICT:
        count = 0
        while count < source.depth and as_words(source.stack)[source.depth - count - 1] != _MARKER:
            count += 1
        if count == source.depth:
            return 0
        container = _pop_items(source, count, opcode)
        source.depth -= 1
        return int(container)
    if (opcode == TUPLE1 or opcode == TUPLE3) and _read(address, 1) == REDUCE:
        return int(_call_numpy_type(source, 1 if opcode == TUPLE1 else 3))
    if opcode == GLOBAL:
        return int(_read_numpy_type(address))
    if opcode == TRUE or opcode == FALSE:  # these and None are immortal
        return int(runtime.true if opcode == TRUE else runtime.false)
    return int(runtime.none) if opcode == NONE else 0


@export
def unpickle_frame(arguments: int) -> int:
    """(frame or 0, address, nbytes): return the object in `frame` or at `address`, or 0."""
    frame, address = as_words(arguments)[0], alloca_words()
    source = _as_input(address)
    source.position = as_words(arguments)[1]
    source.stop = source.position + as_words(arguments)[2]
    source.stack, source.depth, source.parts, source.part_index = _allocate_stack(), 0, 0, 0
    if frame and get_type(frame) == get_runtime().list and list_size(frame):
        source.parts, frame = frame, list_item(frame, 0)
    if frame and not _select_bytes(address, frame):
        return 0
    stack = as_words(source.stack)
    opcode = _read(address, 1) if _read(address, 2) == PROTOCOL else 0
    while opcode != STOP and source.depth < MAX_STACK_DEPTH:
        value = _MARKER if opcode == MARK else _read_object(address, opcode)
        if value == 0 and opcode != MARK:
            break
        stack[source.depth] = value
        source.depth += 1
        opcode = _read(address, 1)
    if opcode == STOP and source.depth == 1 and stack[0] != _MARKER:
        return int(stack[0])
    clear_error()
    for index in range(source.depth):
        decref(stack[index])
    return 0


@export
def unpickle_plain_object(self: int, arguments: int, n_arguments: int) -> int:
    """(frame) -> its object, or None"""
    return int(try_unpickle(as_words(arguments)[0], 0, 0) or fall_back())
