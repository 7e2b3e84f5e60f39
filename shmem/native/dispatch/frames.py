"""The fast path of collectives on objects. See `collectives.algorithms.frames`.

`frames` is one frame, or a tuple with one per member. A frame is `bytes`, or a list of parts that
are `bytes` or flat arrays of bytes.
"""

from typing import Any

from shmem.abi.frames import OVERFLOW, TABLE_WORDS
from shmem.abi.layout import WORD
from shmem.native.cpython import (
    call_unary,
    decref,
    fall_back,
    get_bytes_data,
    get_type,
    list_item,
    list_size,
    make_bytes,
    make_list,
    new_reference,
    read_argument,
    set_list_item,
    try_unpickle,
    tuple_item,
    tuple_size,
)
from shmem.native.dispatch.arguments import read_part
from shmem.native.dispatch.collectives import (
    N_COMMON,
    SOURCE,
    as_binder,
    as_inputs,
    find_ready_binder,
    run_in_order,
)
from shmem.native.executor import as_context
from shmem.native.intrinsics import alloca_words, as_words, get_runtime, make_stack_allocator
from shmem.native.memcpy import copy_bytes
from shmem.native.toolchain import export, native

_LOADED = -1  # replaces the length of a frame in the table
_allocate_table = make_stack_allocator(TABLE_WORDS)


@native
def _get_frame(frames: int, index: int) -> int:
    return int(tuple_item(frames, index)) if get_type(frames) == get_runtime().tuple else frames


@export
def _copy_frame(target: int, frame: int, is_non_temporal: int) -> int:
    """Return the length of `frame`, and copy it to `target` unless that is 0."""
    is_list, length, pair = get_type(frame) == get_runtime().list, 0, alloca_words()
    for index in range(list_size(frame) if is_list else 1):
        nbytes = read_part(list_item(frame, index) if is_list else frame, pair)
        if target:
            copy_bytes(target + length, as_words(pair)[0], nbytes, is_non_temporal)
        length += nbytes
    return length


@export
def pack_frames(argument_address: int) -> int:
    """For CALL: (frames, rank, header, inline capacity, buffer, capacity, streaming size).

    From the streaming size, stores bypass the cache. It needs no GIL.
    """
    arguments = as_words(argument_address)
    frames, rank, header = arguments[0], arguments[1], arguments[2]
    is_per_peer = get_type(frames) == get_runtime().tuple
    count, own_index = (tuple_size(frames), rank) if is_per_peer else (1, -1)
    length = offset = WORD * (count + 1) if is_per_peer else 0
    for index in range(count):
        length += 0 if index == own_index else _copy_frame(0, _get_frame(frames, index), 0)
    if length > arguments[5]:
        as_words(header)[0] = OVERFLOW
        return 0

    body = header + WORD if length <= arguments[3] else arguments[4]
    for index in range(count):
        if is_per_peer:
            as_words(body)[index] = offset
        if index != own_index:
            offset += _copy_frame(body + offset, _get_frame(frames, index), length >= arguments[6])
    if is_per_peer:
        as_words(body)[count] = offset
    as_words(header)[0] = length
    return 0


@native
def _join_frame(frame: int) -> int:
    if get_type(frame) != get_runtime().list:
        return int(new_reference(frame))
    joined = make_bytes(0, _copy_frame(0, frame, 0))
    if joined:
        _copy_frame(get_bytes_data(joined), frame, 0)
    return int(joined)


@native
def _read_frame(entry: Any, frames: int, load: int) -> int:
    """Return a copy of the frame of a table's `entry`, or its object if that is plain."""
    address, length = entry[0], entry[1]
    own_frame = 0 if address else _get_frame(frames, length)
    if load == get_runtime().deserialize:
        value = try_unpickle(own_frame, address, length)
        if value:
            entry[1] = _LOADED
            return int(value)
    if own_frame:
        return int(_join_frame(own_frame))
    frame = make_bytes(0, length)
    if frame:
        copy_bytes(get_bytes_data(frame), address, length, False)
    return int(frame)


@export
def _list_frames(table: int, frames: int, load: int) -> int:
    """Return a list of the frames in `table`, each passed to `load` unless that is None."""
    count = as_words(table)[0]
    if count == OVERFLOW:
        return new_reference(get_runtime().false)
    received = make_list(count)
    # All are read first: `load` may run a collective, which reuses the staging buffers.
    for step in range(count if load == get_runtime().none else 2 * count):
        index = step if step < count else step - count
        entry = as_words(table + WORD * (1 + 2 * index))
        if received == 0:
            break
        if step < count:
            item = _read_frame(entry, frames, load)
        elif entry[1] == _LOADED:
            continue
        else:
            item = call_unary(load, list_item(received, index))
        if item:
            set_list_item(received, index, item)
        else:
            decref(received)
            received = 0
    return int(received)


@export
def read_frames(self: int, arguments: int, n_arguments: int) -> int:
    """read_frames(address of the table, frames) -> as `exchange_frames`, without loading"""
    return _list_frames(read_argument(arguments, 0), as_words(arguments)[1], get_runtime().none)


@export
def exchange_frames(self: int, arguments: int, n_arguments: int) -> int:
    """exchange_frames(call, None, frames, None, root, team, stream, load) -> a list, or False"""
    address = find_ready_binder(arguments)
    if address == 0:
        return fall_back()
    get_runtime().frame_hits += 1
    binder, table, frames = as_binder(address), _allocate_table(), as_words(arguments)[SOURCE]
    inputs = as_inputs(as_context(binder.context).registers)
    inputs.target, inputs.source = table, frames
    # No Python code runs between these calls, so no other collective reuses the staging buffers.
    return (
        _list_frames(table, frames, as_words(arguments)[N_COMMON]) if run_in_order(binder, 0) else 0
    )
