"""The keys of eager kernel calls in the call table, and running a cached launch.

On a miss, a kernel fast path returns the key as bytes, for Python to insert once it has accepted
the call. An owner is the tuple (number, watched variables) of `compute.call_cache.create_owner`.
"""

from ctypes import Structure
from typing import Any

from numba import types

from shmem.abi.executor import C_CONTIGUOUS, F_CONTIGUOUS, OBJECT_HEADER, WRITEABLE
from shmem.abi.kernels import ArgumentSpec, CachedLaunch, LaunchDescriptor
from shmem.abi.layout import WORD, make_int64_fields
from shmem.abi.tuning import MIN_PARALLEL_BYTES
from shmem.native.cpython import (
    acquire_gil,
    as_array,
    decref,
    dict_item,
    fall_back,
    get_type,
    make_bytes,
    new_reference,
    release_gil,
    to_word,
    tuple_item,
    tuple_size,
)
from shmem.native.dispatch.arguments import is_fast_path_blocked, is_freed, read_integer
from shmem.native.dispatch.table import as_slot, find_slot, get_bytes_data
from shmem.native.intrinsics import (
    as_words,
    call_pointer,
    get_runtime,
    make_accessor,
    make_stack_allocator,
)
from shmem.native.thread_pool import as_block_call, as_launch
from shmem.native.toolchain import export, external, native

_set_error = external("PyErr_SetObject", 2, types.none)
_compare_memory = external("memcmp", 3, types.int32)
_get_code = external("PyFunction_GetCode", 1)
_get_defaults = external("PyFunction_GetDefaults", 1)

# Among the free variables of a wrapper from `compute.vectorcall`, which CPython sorts by name.
WRAPPER_SITE, WRAPPER_FUNCTION = 0, 3
LAUNCH_BYTES = WORD * len(CachedLaunch._fields_)
SPEC_BYTES = WORD * len(ArgumentSpec._fields_)
_ALIGNED = 0x0100
_CHECKED_FLAGS = C_CONTIGUOUS | F_CONTIGUOUS | _ALIGNED | WRITEABLE
# Calls past these limits exceed the stack buffers, and take the slow path.
MAX_FLAT_ARGUMENTS, _MAX_AXES, _MAX_WATCHED = 48, 8, 128
_BUFFER_WORDS = MAX_FLAT_ARGUMENTS * (4 + 2 * _MAX_AXES) + _MAX_WATCHED


class _Lookup(Structure):
    """A key holds each operand's type, an array's dtype, rank and flags, and these fields."""

    _fields_ = make_int64_fields(
        "operands",  # address of the argument objects
        "n_operands",
        "option",  # an object whose identity is part of the key
        "details",  # 0, or address of one more word for each operand
        "has_shapes",  # whether shapes and strides are part of it, except for
        "dynamic_axes",  # the first extent of each operand whose bit is set
        "entry",  # on a hit, a new reference to the slot's program; else 0
        "binder",
    )


as_cached_launch = make_accessor(CachedLaunch)
as_lookup = make_accessor(_Lookup)
_as_spec = make_accessor(ArgumentSpec)
alloca_packed = make_stack_allocator(_BUFFER_WORDS)
alloca_operands = make_stack_allocator(MAX_FLAT_ARGUMENTS)
alloca_record = make_stack_allocator(max(len(LaunchDescriptor._fields_), len(_Lookup._fields_)))


@native
def append_axes(array: Any, address: int) -> int:
    for axis in range(array.ndim):
        as_words(address)[axis] = as_words(array.shape)[axis]
        as_words(address)[array.ndim + axis] = as_words(array.strides)[axis]
    return int(2 * array.ndim)


@native
def get_bounds(array: Any, itemsize: int) -> tuple[int, int]:
    low, high = array.data, array.data + itemsize
    for axis in range(array.ndim):
        extent = (as_words(array.shape)[axis] - 1) * as_words(array.strides)[axis]
        low, high = low + min(extent, 0), high + max(extent, 0)
    return low, high


@native
def begin_lookup(address: int, operands: int, n_operands: int) -> Any:
    lookup = as_lookup(address)
    lookup.operands, lookup.n_operands, lookup.entry = operands, n_operands, 0
    lookup.option, lookup.details, lookup.has_shapes, lookup.dynamic_axes = 0, 0, 0, 0
    return lookup


@native
def _read_variable(holder: int, name: int) -> int:
    """Return a word that identifies the value of a `compute.dependencies.Variable`."""
    if get_type(holder) == get_runtime().ndarray:
        size = as_words(as_array(holder).shape)[0]
        return int(_compare_memory(as_array(holder).data, get_bytes_data(name), size) == 0)
    if name == get_runtime().none:
        return int(as_words(holder + OBJECT_HEADER)[0])
    if name == get_runtime().true:
        return int(_get_code(holder))
    return int(_get_defaults(holder) if name == get_runtime().false else dict_item(holder, name))


@export
def look_up_launch(owner: int, blocks: int, lookup_address: int) -> int:
    """Set the lookup's `entry` and `binder` and return 0; on a miss, return the key or None."""
    runtime, lookup = get_runtime(), as_lookup(lookup_address)
    watched, address = tuple_item(owner, 1), alloca_packed()
    key = as_words(address)
    key[0], key[1], key[2] = to_word(tuple_item(owner, 0)), lookup.option, 0
    is_eligible = not is_fast_path_blocked(False)
    if blocks != runtime.none:
        is_eligible &= read_integer(blocks, 1, 1 << 62, address + 2 * WORD)
    n_watched = tuple_size(watched) // 2
    if not is_eligible or n_watched > _MAX_WATCHED:
        return fall_back()
    for index in range(n_watched):
        holder, name = tuple_item(watched, 2 * index), tuple_item(watched, 2 * index + 1)
        key[3 + index] = _read_variable(holder, name)

    length = 3 + n_watched
    for index in range(lookup.n_operands):
        value = as_words(lookup.operands)[index]
        key[length] = get_type(value)
        key[length + 1] = as_words(lookup.details)[index] if lookup.details else 0
        length += 2
        if get_type(value) == runtime.ndarray:
            array = as_array(value)
            if array.ndim > _MAX_AXES or is_freed(array):
                return fall_back()
            key[length] = array.dtype
            flags = array.flags & _CHECKED_FLAGS
            key[length + 1] = flags | array.ndim << 16 | lookup.has_shapes << 32
            length += 2
            if lookup.has_shapes:
                n_words = append_axes(array, address + WORD * length)
                if lookup.dynamic_axes >> index & 1:
                    key[length] = -1
                length += n_words
    slot = as_slot(find_slot(address, length))
    if slot.key == 0:
        return int(make_bytes(address, WORD * length))
    lookup.binder = slot.binder
    lookup.entry = new_reference(slot.program)  # another thread may clear the table
    return 0


@native
def get_spec(launch: int, index: int) -> Any:
    return _as_spec(launch + LAUNCH_BYTES + index * SPEC_BYTES)


@export
def run_launch(launch_address: int, packed: int, nbytes: int, keep_gil: int) -> int:
    """Run a CachedLaunch. Return 1, or 0 with the kernel's exception set."""
    launch, address = as_cached_launch(launch_address), alloca_record()
    descriptor = as_launch(address)
    descriptor.function, descriptor.n_blocks = launch.function, launch.n_blocks
    descriptor.arguments, descriptor.spans = packed, 0
    descriptor.pool = 0 if keep_gil else launch.pool
    descriptor.history = 0 if nbytes >= MIN_PARALLEL_BYTES else launch.history
    thread = 0 if keep_gil else release_gil()
    if keep_gil and launch.n_blocks == 1:
        call = as_block_call(address)
        call.block, call.n_blocks, call.arguments = 0, 1, packed
        error = call_pointer(launch.function, address)
    else:
        error = call_pointer(launch.run_blocks, address)
    if thread:
        acquire_gil(thread)
    if error:
        _set_error(get_type(error), error)
        decref(error)
    return error == 0
