"""The fast paths of fixed-count collectives, `copy` and graph replay. See `table`."""

from ctypes import sizeof
from typing import Any

from shmem.abi.executor import (
    C_CONTIGUOUS,
    F_CONTIGUOUS,
    STARTED,
    WRITEABLE,
    CollectiveBinder,
    CollectiveRegisters,
    Status,
)
from shmem.abi.layout import WORD
from shmem.abi.tuning import KEEP_GIL_BYTES, MAX_INLINE_BYTES
from shmem.native.cpython import (
    as_array,
    call_function,
    call_unary,
    clear_error,
    decref,
    fall_back,
    from_word,
    get_type,
    new_reference,
    set_item,
)
from shmem.native.dispatch.aliasing import has_overlap, may_map_one_file
from shmem.native.dispatch.arguments import (
    get_size,
    get_valid_size,
    is_fast_path_blocked,
    is_freed,
    read_index,
)
from shmem.native.dispatch.table import as_slot, find_slot
from shmem.native.driver import handle_error, run_program, try_run_inline
from shmem.native.executor import as_context
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    get_runtime,
    make_accessor,
    make_stack_allocator,
    memmove,
)
from shmem.native.synchronization import as_comm
from shmem.native.toolchain import export, native

as_binder = make_accessor(CollectiveBinder)
as_inputs = make_accessor(CollectiveRegisters)

# The indices of the arguments that all collective entry points start with. See `dispatch.Key`.
COLLECTIVE, TARGET, SOURCE, OPTION, ROOT, TEAM, STREAM, N_COMMON = range(8)
_KEY_LENGTH = STREAM
_HASH_MULTIPLIER = 0x5851F42D4C957F2D
_BINDER_BYTES = sizeof(CollectiveBinder)
_alloca_binder = make_stack_allocator(_BINDER_BYTES // WORD)
_SIZE, _STREAM_IS_IDLE, _OFFLOAD = range(N_COMMON, N_COMMON + 3)


@native
def _get_array_dtype(value: int) -> int:
    return as_array(value).dtype if get_type(value) == get_runtime().ndarray else 0


@export
def find_binder(argument_address: int, target_key: int, source_key: int) -> int:
    """Return the call's binder if the table has one and the call can be issued, else 0."""
    if is_fast_path_blocked(True):
        return 0
    key_address, arguments = alloca_words(), as_words(argument_address)
    key, root = as_words(key_address), arguments[ROOT]
    is_scalar = (get_type(root) == get_runtime().int64) | (get_type(root) == get_runtime().int32)
    if is_scalar and read_index(root) >= 0:
        root = 2 * read_index(root) + 1  # odd, unlike any address
    key[COLLECTIVE], key[OPTION] = arguments[COLLECTIVE], arguments[OPTION]
    key[TARGET], key[SOURCE] = target_key, source_key
    key[ROOT], key[TEAM] = root, arguments[TEAM]
    binder = as_slot(find_slot(key_address, _KEY_LENGTH)).binder
    return binder if binder and not as_comm(as_binder(binder).comm).issue_lock else 0


@native
def _find_binder(argument_address: int) -> int:
    target, source = as_words(argument_address)[TARGET], as_words(argument_address)[SOURCE]
    return int(find_binder(argument_address, _get_array_dtype(target), _get_array_dtype(source)))


@native
def is_comm_idle(binder: Any) -> bool:
    """Return whether no stream holds an order ticket. Streams complete them with the GIL held."""
    comm = as_comm(binder.comm)
    return bool(comm.issued == comm.completed)


@native
def find_ready_binder(arguments: int) -> int:
    """Return the binder of a blocking call that has no pending work to wait for, else 0."""
    if as_words(arguments)[STREAM] != get_runtime().none:
        return 0
    address = _find_binder(arguments)
    if address == 0 or not is_comm_idle(as_binder(address)):
        return 0
    has_pending_work = get_runtime().fast_path_blockers != 0
    return 0 if has_pending_work and not as_binder(address).is_nested else int(address)


@native
def run_in_order(binder: Any, nbytes: int) -> int:
    comm = as_comm(binder.comm)
    comm.issue_lock = 1
    comm.call_argument_errors = comm.argument_errors
    program = new_reference(as_context(binder.context).owner)  # another thread may clear the table
    succeeded = run_program(binder.context, nbytes <= KEEP_GIL_BYTES)
    comm.issue_lock = 0
    decref(program)
    return int(succeeded)


@native
def _get_block_bytes(binder: Any, arguments: Any, size: int) -> int:
    """Return the block size, or -1 unless the arrays are contiguous, large enough and disjoint.

    An in-place call counts as disjoint.
    """
    runtime = get_runtime()
    target_size = source_size = count = 0
    if binder.target_blocks:
        target_size = count = get_valid_size(arguments[TARGET], WRITEABLE | C_CONTIGUOUS)
    if binder.source_blocks:
        source_size = get_valid_size(arguments[SOURCE], C_CONTIGUOUS)
        count = source_size // binder.source_blocks
    is_eligible = (count >= 0) & (source_size == count * binder.source_blocks)
    if size != runtime.none:
        requested_count = read_index(size)
        is_eligible, count = (requested_count >= 0) & (requested_count <= count), requested_count
    if not is_eligible or target_size < count * binder.target_blocks:
        return -1
    nbytes = count * binder.itemsize
    return -1 if _has_conflict(binder, arguments, nbytes) else int(nbytes)


@native
def _has_conflict(binder: Any, arguments: Any, nbytes: int) -> bool:
    target, source = _get_addresses(binder, arguments)
    in_place = (binder.allows_in_place != 0) & (source == target + binder.own_block * nbytes)
    target_bytes, source_bytes = nbytes * binder.target_blocks, nbytes * binder.source_blocks
    overlaps = has_overlap(target, target_bytes, source, source_bytes)
    if binder.target_blocks and binder.source_blocks:
        overlaps |= may_map_one_file(arguments[TARGET], arguments[SOURCE])
    return bool(overlaps and not in_place)


@native
def _get_addresses(binder: Any, arguments: Any) -> tuple[int, int]:
    target = as_array(arguments[TARGET]).data if binder.target_blocks else 0
    return target, as_array(arguments[SOURCE]).data if binder.source_blocks else 0


@native
def _bind_inputs(binder: Any, arguments: Any, nbytes: int) -> None:
    inputs = as_inputs(as_context(binder.context).registers)
    inputs.target, inputs.source = _get_addresses(binder, arguments)
    inputs.nbytes = nbytes


@export
def run_cached(self: int, arguments: int, n_arguments: int) -> int:
    """run_cached(collective, target, source, option, root, team, stream[, size]) -> True"""
    runtime = get_runtime()
    result = run_unpacked(self, arguments, n_arguments)
    if result != runtime.none or (
        n_arguments > _SIZE and as_words(arguments)[_SIZE] != runtime.none
    ):
        return int(result)
    decref(result)
    address = find_ready_binder(arguments)
    return _run_packed(address, arguments) if address else fall_back()


@export
def run_unpacked(self: int, arguments: int, n_arguments: int) -> int:
    """As `run_cached`, but NumPy never sees the arrays, so they may be descriptors."""
    runtime = get_runtime()
    address = find_ready_binder(arguments)
    if address == 0:
        return fall_back()
    binder = as_binder(address)
    size = as_words(arguments)[_SIZE] if n_arguments > _SIZE else runtime.none
    nbytes = _get_block_bytes(binder, as_words(arguments), size)
    if nbytes < 0:
        return fall_back()
    runtime.collective_hits += 1
    _bind_inputs(binder, as_words(arguments), nbytes)
    return new_reference(runtime.true) if run_in_order(binder, nbytes) else 0


@native
def _try_call(function: int, argument: int) -> int:
    """Return `function(argument)`, or 0 if it raises; the exception is cleared."""
    result = call_unary(function, argument)
    if result == 0:
        clear_error()
    return int(result)


@native
def _is_exact_size(binder: Any, target: int, source: int) -> bool:
    """Return whether the call uses every element of `target` and `source`, and both are valid."""
    count = -1
    if binder.source_blocks:
        count = get_size(as_array(source)) // binder.source_blocks
        is_whole = get_size(as_array(source)) == count * binder.source_blocks
        if not is_whole or count > binder.max_packed or is_freed(as_array(source)):
            return False
    if binder.target_blocks:
        array = as_array(target)
        if not array.flags & WRITEABLE or is_freed(array):
            return False
        return bool(count < 0 or get_size(array) == count * binder.target_blocks)
    return True


@native
def _have_one_shape(first: Any, second: Any) -> bool:
    is_equal = first.ndim == second.ndim
    for axis in range(min(first.ndim, second.ndim)):
        is_equal &= as_words(first.shape)[axis] == as_words(second.shape)[axis]
    return bool(is_equal)


@native
def _get_fortran_layout(binder: Any, arguments: Any) -> int:
    """Return a hash of the shape if both arrays are in Fortran order and may be used so, else 0."""
    if binder.min_fortran_bytes == 0:
        return 0
    source = as_array(arguments[SOURCE])
    target = as_array(arguments[TARGET] if binder.target_blocks else arguments[SOURCE])
    nbytes = get_size(source) * binder.itemsize
    if source.flags & target.flags & F_CONTIGUOUS == 0 or source.flags & C_CONTIGUOUS:
        return 0
    if nbytes < binder.min_fortran_bytes or not _have_one_shape(source, target):
        return 0
    if _has_conflict(binder, arguments, nbytes):
        return 0
    layout = 1
    for axis in range(source.ndim):
        layout = (layout ^ layout >> 29 ^ as_words(source.shape)[axis]) * _HASH_MULTIPLIER
    return layout | 1


@native
def _run_in_fortran_order(binder: Any, arguments: Any, layout: int) -> int:
    """Return 1 if the call ran, 0 if it raised, and -1 if the members' layouts differ."""
    context, layouts_match = binder.context, alloca_words()
    program = new_reference(as_context(context).owner)
    nbytes = get_size(as_array(arguments[SOURCE])) * binder.itemsize
    inputs = as_inputs(as_context(binder.negotiation).registers)
    inputs.target, inputs.source, inputs.nbytes = layouts_match, layout, nbytes
    as_words(layouts_match)[0], binder.context = 0, binder.negotiation
    result = run_in_order(binder, nbytes)
    binder.context = context
    if result and as_words(layouts_match)[0]:
        get_runtime().collective_hits += 1
        _bind_inputs(binder, arguments, nbytes)
        result = run_in_order(binder, nbytes)
    elif result:
        result = -1
    decref(program)
    return int(result)


@export
def _run_packed(address: int, argument_address: int) -> int:
    """Run the call on contiguous copies of arrays that are strided, or that overlap.

    See `collectives.fortran_order` for the exception.
    """
    # While this waits, another thread may empty the table.
    runtime, binder = get_runtime(), as_binder(memmove(_alloca_binder(), address, _BINDER_BYTES))
    target, source = as_words(argument_address)[TARGET], as_words(argument_address)[SOURCE]
    if not _is_exact_size(binder, target, source):
        return fall_back()
    layout = _get_fortran_layout(binder, as_words(argument_address))
    if layout:
        if binder.negotiation == 0:
            return fall_back()
        outcome = _run_in_fortran_order(binder, as_words(argument_address), layout)
        if outcome >= 0:
            return new_reference(runtime.true) if outcome else 0
    packs_target = binder.target_blocks != 0 and not as_array(target).flags & C_CONTIGUOUS
    packs_source = binder.source_blocks != 0 and not (
        packs_target and as_array(source).flags & C_CONTIGUOUS
    )
    # One copy serves both. The allocator would return two large ones to the kernel at every call.
    is_in_place = packs_target and packs_source and binder.allows_in_place != 0
    is_in_place = is_in_place and _have_one_shape(as_array(target), as_array(source))

    # NumPy lets other threads run, so the entry is not used again: the copies find their own.
    packed = alloca_words()
    memmove(packed, argument_address, WORD * N_COMMON)
    arguments = as_words(packed)
    arguments[SOURCE] = _try_call(runtime.copy, source) if packs_source else new_reference(source)
    if not packs_target:
        arguments[TARGET] = new_reference(target)
    elif is_in_place:
        arguments[TARGET] = new_reference(arguments[SOURCE])
    else:
        arguments[TARGET] = _try_call(runtime.empty_like, target)
    if arguments[TARGET] and arguments[SOURCE]:
        result = run_unpacked(0, packed, N_COMMON)
        runtime.packed_hits += result == runtime.true
    else:
        result = fall_back()
    must_unpack = result == runtime.true and packs_target
    if must_unpack and set_item(target, runtime.ellipsis, arguments[TARGET]):
        decref(result)
        result = 0
    decref(arguments[TARGET])
    decref(arguments[SOURCE])
    return int(result)


@export
def start_cached(self: int, argument_address: int, n_arguments: int) -> int:
    """start_cached(*as for run_cached, stream_is_idle, offload) -> True

    A small call with nothing queued before it runs inline until a peer is late. The rest goes to
    `offload(stream, program, target, source, nbytes)`, while the issue lock is held.
    """
    runtime, arguments = get_runtime(), as_words(argument_address)
    address = _find_binder(argument_address)
    if address == 0:
        return fall_back()
    binder = as_binder(address)
    nbytes = _get_block_bytes(binder, arguments, arguments[_SIZE])
    if nbytes < 0:
        return fall_back()

    runtime.stream_hits += 1
    # A run across hosts releases the GIL, and another thread may then empty the table.
    comm, program = as_comm(binder.comm), new_reference(as_context(binder.context).owner)
    offload_address = alloca_words()
    offload = as_words(offload_address)
    offload[0], offload[1] = arguments[STREAM], program
    offload[2] = arguments[TARGET] if binder.target_blocks else runtime.none
    offload[3] = arguments[SOURCE] if binder.source_blocks else runtime.none
    comm.issue_lock = 1
    is_small = nbytes * (binder.target_blocks + binder.source_blocks) <= 2 * MAX_INLINE_BYTES
    if is_small and arguments[_STREAM_IS_IDLE] == runtime.true and is_comm_idle(binder):
        _bind_inputs(binder, arguments, nbytes)
        comm.call_argument_errors = comm.argument_errors
        if try_run_inline(binder.context) == Status.DONE.value:
            comm.issue_lock = 0
            decref(program)
            return new_reference(runtime.true)
        nbytes = STARTED

    offload[4] = from_word(nbytes)
    result = call_function(arguments[_OFFLOAD], offload_address, 5, 0) if offload[4] else 0
    if result == 0:
        handle_error(runtime.handle_error, program)
    comm.issue_lock = 0
    decref(offload[4])
    decref(result)
    decref(program)
    return new_reference(runtime.true) if result else 0
