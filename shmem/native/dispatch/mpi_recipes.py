"""The fast path of MPI collectives that pack their data. See `mpi4py.collective_recipes`."""

from ctypes import sizeof
from typing import Any

from shmem.abi.layout import WORD
from shmem.abi.mpi_collectives import (
    FIXED_COUNT_CONTEXT,
    SCRATCH_BASE,
    SOURCE_BASE,
    TARGET_BASE,
    VARIABLE_COUNT_CONTEXT,
    VIRTUAL_SCRATCH,
    MpiBinder,
    Recipe,
    RecipeStep,
)
from shmem.native.cpython import (
    as_array,
    call_function,
    decref,
    fall_back,
    get_bytearray_data,
    get_bytes_data,
    get_type,
    make_bytearray,
    make_bytes,
    new_reference,
)
from shmem.native.dispatch.aliasing import may_map_one_file
from shmem.native.dispatch.arguments import is_fast_path_blocked, read_index
from shmem.native.dispatch.buffer_specs import (
    as_spec,
    decode_spec,
    get_canonical,
    get_item,
    get_length,
)
from shmem.native.dispatch.collectives import (
    COLLECTIVE,
    OPTION,
    ROOT,
    SOURCE,
    TARGET,
    TEAM,
    as_inputs,
    is_comm_idle,
    run_in_order,
)
from shmem.native.dispatch.mpi_collectives import (
    OFFLOAD,
    allocate_inputs,
    as_mpi_binder,
    get_input_bytes,
    load_inputs,
    start_call,
)
from shmem.native.dispatch.strided import as_items, copy_packed, find_last_start
from shmem.native.dispatch.table import as_slot, find_slot
from shmem.native.dispatch.variable_count import read_counts
from shmem.native.executor import as_comm
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    get_runtime,
    make_accessor,
    make_stack_allocator,
    memmove,
)
from shmem.native.memcpy import copy_for_peer
from shmem.native.toolchain import export, native
from shmem.system.settings import MAX_PES

_as_recipe, _as_step = make_accessor(Recipe), make_accessor(RecipeStep)

_RECIPE_OFFSET, _STEP_BYTES = sizeof(MpiBinder), sizeof(RecipeStep)
_STEPS_OFFSET = _RECIPE_OFFSET + sizeof(Recipe)
_STEP_START = RecipeStep.scratch_offset.offset
_DEFER = OFFLOAD + 1
_KEY_WORDS = 32 + 6 * MAX_PES  # enough for two specifications with three sequences each
_allocate_key = make_stack_allocator(_KEY_WORDS)
_BINDER = 3  # the context of `copy_virtual` is a call's three bases, and then its binder
_BUFFER_BYTES = 16 << 10
_allocate_buffer = make_stack_allocator(_BUFFER_BYTES // WORD)


@export
def _append_value(key_address: int, length: int, value: int) -> int:
    """Append words that determine `value`, and return the key's new length, or -1.

    Integers are odd, and the lengths of sequences are negative, unlike any address.
    """
    runtime, key, n_items = get_runtime(), as_words(key_address), get_length(value)
    if not 0 <= length < _KEY_WORDS:
        return -1
    number = read_index(value)
    if number >= 0:
        key[length] = 2 * number + 1
    elif value == runtime.none or get_type(value) in (runtime.datatype_type, runtime.str):
        key[length] = get_canonical(value)
    elif n_items >= 0:
        key[length] = -4 * n_items - (2 if get_type(value) == runtime.list else 4)
        length += 1
        for index in range(n_items):
            length = _append_value(key_address, length, get_item(value, index))
        return length
    elif get_type(value) == runtime.ndarray and as_array(value).ndim == 1:
        n_items, row = as_words(as_array(value).shape)[0], key_address + WORD * (length + 1)
        key[length] = -2 * n_items - 1
        fits = length + n_items < _KEY_WORDS and read_counts(value, n_items, row) != 0
        return length + 1 + n_items if fits else -1
    else:
        return -1
    return length + 1


@export
def _append_spec(key_address: int, length: int, value: int, spec_address: int) -> int:
    spec, n_items = as_spec(spec_address), get_length(value)
    if not 0 <= length < _KEY_WORDS - 3:
        return -1
    key = as_words(key_address + WORD * length)
    key[0], key[1], key[2] = 0 if get_length(spec.key) >= 0 else spec.key, spec.length, n_items
    length += 3
    for index in range(1, n_items):
        length = _append_value(key_address, length, get_item(value, index))
    return length


@export
def _build_key(key_address: int, argument_address: int, target_spec: int, source_spec: int) -> int:
    """Decode both specifications. Return the length of a key for all but their addresses, or -1."""
    arguments, key = as_words(argument_address), as_words(key_address)
    decode_spec(target_spec, arguments[TARGET], 1)
    decode_spec(source_spec, arguments[SOURCE], 0)
    target, source, ndarray = as_spec(target_spec), as_spec(source_spec), get_runtime().ndarray
    is_overlapping = False
    if target.length > 0 and source.length > 0:
        are_arrays = get_type(target.owner) == ndarray == get_type(source.owner)
        if are_arrays and may_map_one_file(target.owner, source.owner):
            return -1
        is_overlapping = -source.length < source.data - target.data < target.length
    key[0], key[1], key[2] = (
        arguments[COLLECTIVE],
        get_canonical(arguments[OPTION]),
        arguments[TEAM],
    )
    key[3] = 2 * (source.data - target.data) + 1 if is_overlapping else 0
    length = _append_value(key_address, 4, arguments[ROOT])
    length = _append_spec(key_address, length, arguments[TARGET], target_spec)
    return _append_spec(key_address, length, arguments[SOURCE], source_spec)


@export
def get_recipe_key(self: int, arguments: int, n_arguments: int) -> int:
    """get_recipe_key(*as for run_recipe) -> None, or bytes of the buffers' bounds and the key"""
    target_spec, source_spec, address = alloca_words(), alloca_words(), _allocate_key()
    length = _build_key(address, arguments, target_spec, source_spec)
    target, source = as_spec(target_spec), as_spec(source_spec)
    decref(target.owner)
    decref(source.owner)
    if length < 0:
        return fall_back()
    result = make_bytes(0, WORD * (4 + length))
    if result:
        words = as_words(get_bytes_data(result))
        words[0], words[1], words[2], words[3] = (
            target.data,
            target.length,
            source.data,
            source.length,
        )
        memmove(get_bytes_data(result) + 4 * WORD, address, WORD * length)
    return int(result)


@export
def _run_steps(
    binder_address: int, bases: int, start: int, packed: int, nbytes: int, unpacks: int
) -> int:
    """Pack or unpack the range from `start` of the scratch memory, which is at `packed`."""
    recipe, items_address = _as_recipe(binder_address + _RECIPE_OFFSET), alloca_words()
    items, steps = as_items(items_address), binder_address + _STEPS_OFFSET
    steps += _STEP_BYTES * recipe.n_packs if unpacks else 0
    count = recipe.n_steps - recipe.n_packs if unpacks else recipe.n_packs
    for index in range(find_last_start(steps + _STEP_START, _STEP_BYTES, count, start), count):
        step = _as_step(steps + _STEP_BYTES * index)
        if step.scratch_offset >= start + nbytes:
            break
        first = max(start, step.scratch_offset)
        length = min(start + nbytes, step.scratch_offset + step.nbytes) - first
        if length > 0:
            items.layout, items.count = step.layout_object, step.count
            items.origin = as_words(bases)[step.base] + step.offset
            offset = first - step.scratch_offset
            copy_packed(items_address, offset, packed + first - start, length, unpacks)
    return 0


@native
def _run_all_steps(binder_address: int, bases: int, unpacks: int) -> None:
    scratch_bytes = _as_recipe(binder_address + _RECIPE_OFFSET).scratch_bytes
    _run_steps(binder_address, bases, 0, as_words(bases)[SCRATCH_BASE], scratch_bytes, unpacks)


@export
def copy_virtual(argument_address: int) -> int:
    """For CALL: (context, *as for COPY). One or both addresses are in the virtual scratch."""
    arguments = as_words(argument_address)
    bases, target, source, nbytes = arguments[0], arguments[1], arguments[2], arguments[3]
    binder, buffer = as_words(bases)[_BINDER], _allocate_buffer()
    target_offset, source_offset = target - VIRTUAL_SCRATCH, source - VIRTUAL_SCRATCH
    if source_offset < 0:
        _run_steps(binder, bases, target_offset, source, nbytes, 1)
    elif target_offset < 0 and arguments[4] != get_runtime().streaming_bytes:
        _run_steps(binder, bases, source_offset, target, nbytes, 0)
    elif target != source:
        for start in range(0, nbytes, _BUFFER_BYTES):
            length = min(_BUFFER_BYTES, nbytes - start)
            _run_steps(binder, bases, source_offset + start, buffer, length, 0)
            if target_offset < 0:
                copy_for_peer(target + start, buffer, length)
            else:
                _run_steps(binder, bases, target_offset + start, buffer, length, 1)
    return 0


@export
def unpack_recipe(self: int, arguments: int, n_arguments: int) -> int:
    """unpack_recipe(bytes of the binder, bytes of the bases) -> None"""
    values = as_words(arguments)
    _run_all_steps(get_bytes_data(values[0]), get_bytes_data(values[1]), 1)
    return fall_back()


@native
def _defer_unpacking(arguments: Any, task: int, entry: int, bases: int, owners: Any) -> int:
    """Return `defer(task, entry, bytes of the bases, *owners)`, and release `task`."""
    address = alloca_words()
    values = as_words(address)
    values[0], values[1], values[2] = task, entry, make_bytes(bases, 3 * WORD)
    values[3], values[4], values[5] = owners[0], owners[1], owners[2]
    result = call_function(arguments[_DEFER], address, 6, 0) if values[2] else 0
    decref(values[2])
    decref(task)
    return int(result)


@native
def _follow_recipe(slot: Any, arguments: Any, is_blocking: bool, target: Any, source: Any) -> int:
    runtime, address = get_runtime(), slot.binder
    binder, recipe = as_mpi_binder(address), _as_recipe(address + _RECIPE_OFFSET)
    scratch = make_bytearray(0, recipe.scratch_bytes)
    if scratch == 0:
        return 0
    runtime.mpi_collective_hits += 1
    entry = new_reference(slot.program)  # another thread may clear the table
    base_address, input_address = alloca_words(), allocate_inputs()
    bases, owners = as_words(base_address), as_words(alloca_words())
    bases[TARGET_BASE], owners[TARGET_BASE] = target.data, target.owner or runtime.none
    bases[SOURCE_BASE], owners[SOURCE_BASE] = source.data, source.owner or runtime.none
    bases[SCRATCH_BASE], owners[SCRATCH_BASE] = get_bytearray_data(scratch), scratch
    first_input = address + _STEPS_OFFSET + _STEP_BYTES * recipe.n_steps
    memmove(input_address, first_input, get_input_bytes(binder))
    if recipe.is_fused:
        bases[SCRATCH_BASE], bases[_BINDER] = VIRTUAL_SCRATCH, address
        index = VARIABLE_COUNT_CONTEXT if binder.table else FIXED_COUNT_CONTEXT
        as_words(input_address)[index] = base_address
    as_inputs(input_address).target += bases[recipe.target_base]
    as_inputs(input_address).source += bases[recipe.source_base]

    _run_all_steps(address, base_address, 0)
    if is_blocking:
        load_inputs(binder, input_address)
        result = new_reference(runtime.true) if run_in_order(binder, recipe.nbytes) else 0
        if result and recipe.fold:
            call = alloca_words()
            values = as_words(call)
            values[0], values[1], values[2] = scratch, arguments[OPTION], arguments[TARGET]
            result = call_function(recipe.fold, call, 3, 0) and result  # None is immortal
    else:
        used = owners[recipe.target_base], owners[recipe.source_base]
        result = start_call(binder, arguments, used[0], used[1], input_address, recipe.nbytes)
    if result and (is_blocking or result == get_runtime().completed):
        _run_all_steps(address, base_address, 1)
    elif result and recipe.n_steps > recipe.n_packs:
        result = _defer_unpacking(arguments, result, entry, base_address, owners)
    decref(scratch)
    decref(entry)
    return int(result)


@export
def run_recipe(self: int, argument_address: int, n_arguments: int) -> int:
    """As `run_mpi`. A call that does not block has a last argument: see `_defer_unpacking`."""
    target_spec, source_spec, key = alloca_words(), alloca_words(), _allocate_key()
    length = _build_key(key, argument_address, target_spec, source_spec)
    slot, is_blocking = as_slot(find_slot(key, max(length, 0))), n_arguments == OFFLOAD
    target, source, binder = as_spec(target_spec), as_spec(source_spec), as_mpi_binder(slot.binder)
    is_ready = length >= 0 and slot.binder != 0 and not is_fast_path_blocked(False)
    if (
        is_ready
        and not as_comm(binder.comm).issue_lock
        and (is_comm_idle(binder) or not is_blocking)
    ):
        result = _follow_recipe(slot, as_words(argument_address), is_blocking, target, source)
    else:
        result = fall_back()
    decref(target.owner)
    decref(source.owner)
    return int(result)
