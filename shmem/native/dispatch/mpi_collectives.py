"""The fast path of the MPI interface's collectives on buffers. See `table`."""

from typing import Any

from shmem.abi.executor import CollectiveRegisters, Status
from shmem.abi.layout import WORD
from shmem.abi.mpi_collectives import ALL_PEERS, InPlace, MpiBinder
from shmem.abi.tuning import MAX_INLINE_BYTES
from shmem.native.backoff import as_backoff
from shmem.native.cpython import (
    call_function,
    decref,
    error_occurred,
    fall_back,
    get_bytes_data,
    get_type,
    make_bytes,
    new_reference,
    read_argument,
)
from shmem.native.dispatch.aliasing import has_overlap, may_map_one_file
from shmem.native.dispatch.arguments import is_fast_path_blocked
from shmem.native.dispatch.buffer_specs import as_spec, decode_spec, select_blocks, select_vector
from shmem.native.dispatch.collectives import (
    SOURCE,
    TARGET,
    TEAM,
    as_inputs,
    find_binder,
    is_comm_idle,
    run_in_order,
)
from shmem.native.driver import handle_error, reset_context
from shmem.native.executor import as_context, execute_program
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
from shmem.system.settings import MAX_PES

as_mpi_binder = make_accessor(MpiBinder)

OFFLOAD = TEAM + 1
# A call's *inputs* are its registers, followed by the four rows of its count table, if it has one.
_REGISTER_WORDS = len(CollectiveRegisters._fields_)
allocate_inputs = make_stack_allocator(_REGISTER_WORDS + 4 * MAX_PES)


@native
def _copy_source(source: Any, data: int, nbytes: int) -> bool:
    """Make `source` a private copy of the bytes at `data`. On failure a MemoryError is pending."""
    decref(source.owner)
    source.owner = make_bytes(data, nbytes)
    source.data = get_bytes_data(source.owner) if source.owner else 0
    return bool(source.owner != 0)


@native
def _may_alias(target: Any, source: Any) -> bool:
    ndarray = get_runtime().ndarray
    are_arrays = get_type(target.owner) == ndarray == get_type(source.owner)
    if are_arrays and may_map_one_file(target.owner, source.owner):
        return True
    return bool(has_overlap(target.data, target.length, source.data, source.length))


@native
def _bind_blocks(binder: Any, target_spec: int, source_spec: int, input_address: int) -> int:
    """Compute the inputs of a fixed-count call. Return about the bytes that it moves, or -1."""
    target, source, nbytes = as_spec(target_spec), as_spec(source_spec), 0
    if binder.target_blocks:
        nbytes = select_blocks(target_spec, binder.target_extent, binder.target_blocks)
        target.length = nbytes * binder.target_blocks
    if binder.source_blocks:
        source_bytes = select_blocks(source_spec, binder.source_extent, binder.source_blocks)
        nbytes = source_bytes if source_bytes == nbytes or not binder.target_blocks else -1
        source.length = nbytes * binder.source_blocks
    if nbytes < 0:
        return -1
    offset = binder.own_block * nbytes
    if binder.in_place == InPlace.SOURCE_COPY.value:
        if not _copy_source(source, target.data, target.length):
            return -1
    elif not binder.source_blocks:
        source.data = target.data + offset
    elif not binder.target_blocks:
        target.data = source.data - offset
    else:
        is_in_place = binder.allows_in_place != 0 and source.data == target.data + offset
        if not is_in_place and _may_alias(target, source):
            return -1
    inputs = as_inputs(input_address)
    inputs.target, inputs.source, inputs.nbytes = target.data, source.data, nbytes
    return int(nbytes * max(binder.target_blocks, binder.source_blocks))


@export
def _fill_rows(spec: int, extent: int, size: int, peer: int, counts: int, starts: int) -> int:
    """Store one block, for `peer` or ALL_PEERS, or none if `extent` is 0. Return 0 on failure."""
    nbytes = select_blocks(spec, extent, 1) if extent else 0
    as_spec(spec).length = nbytes
    for index in range(size):
        as_words(counts)[index] = nbytes if (peer == index) | (peer == ALL_PEERS) else 0
        as_words(starts)[index] = nbytes if peer < index and peer != ALL_PEERS else 0
    return nbytes >= 0


@native
def _bind_vectors(binder: Any, target_spec: int, source_spec: int, input_address: int) -> int:
    """As `_bind_blocks`, for a variable-count call."""
    target, source = as_spec(target_spec), as_spec(source_spec)
    size, rank, peer = as_comm(binder.comm).size, as_comm(binder.comm).rank, binder.peer
    sent = input_address + WORD * _REGISTER_WORDS
    received, sent_starts, received_starts = (
        sent + WORD * size,
        sent + 2 * WORD * size,
        sent + 3 * WORD * size,
    )
    if binder.target_is_vector:
        is_valid = select_vector(target_spec, binder.target_extent, size, received, received_starts)
    else:
        is_valid = _fill_rows(
            target_spec, binder.target_extent, size, peer, received, received_starts
        )
    if binder.source_is_vector:
        is_valid &= select_vector(source_spec, binder.source_extent, size, sent, sent_starts)
    else:
        is_valid &= _fill_rows(source_spec, binder.source_extent, size, peer, sent, sent_starts)
    if not is_valid or (
        binder.target_blocks and binder.source_blocks and _may_alias(target, source)
    ):
        return -1

    if binder.in_place == InPlace.SOURCE_COPY.value:
        if not _copy_source(source, target.data, target.length):
            return -1
        source.length = target.length
        memmove(sent, received, WORD * size)
        memmove(sent_starts, received_starts, WORD * size)
    elif binder.in_place == InPlace.SOURCE.value and peer == ALL_PEERS:
        source.data = target.data + as_words(received_starts)[rank]
        source.length = as_words(received)[rank]
        for index in range(size):
            as_words(sent)[index] = source.length
    if binder.in_place != InPlace.NEITHER.value:
        as_words(sent)[rank] = as_words(received)[rank] = 0
    inputs = as_inputs(input_address)
    inputs.target = target.data if target.length else 0
    inputs.source = source.data if source.length else 0
    inputs.nbytes, inputs.target_rows, inputs.source_rows = 1, target.length, source.length
    return int(max(target.length, source.length))


@native
def get_input_bytes(binder: Any) -> int:
    return int(WORD * (_REGISTER_WORDS + (4 * as_comm(binder.comm).size if binder.table else 0)))


@native
def load_inputs(binder: Any, input_address: int) -> None:
    registers = as_words(as_context(binder.context).registers)
    for index in range(_REGISTER_WORDS):
        registers[index] = as_words(input_address)[index]
    if binder.table:
        offset = WORD * _REGISTER_WORDS
        memmove(binder.table, input_address + offset, get_input_bytes(binder) - offset)


@export
def _advance_inline(context_address: int, is_new: int) -> int:
    """Run with the GIL held until a peer is late. Unless it returns 1, `resume` must follow."""
    context = as_context(context_address)
    if is_new:
        reset_context(context_address)
    elif context.status != Status.RELEASE_GIL.value:
        return 0
    backoff = as_backoff(context.backoff)
    backoff.holds_gil, backoff.poll_count = 1, 0 if is_new else get_runtime().spin_count
    context.status = execute_program(context_address)
    backoff.holds_gil = 0
    return context.status == Status.DONE.value


@export
def advance_program(self: int, arguments: int, n_arguments: int) -> int:
    """advance_program(context) -> whether the started program has finished. It never blocks."""
    runtime = get_runtime()
    if is_fast_path_blocked(False):
        return fall_back()
    is_done = _advance_inline(read_argument(arguments, 0), 0)
    return new_reference(runtime.true if is_done else runtime.false)


@export
def start_program(self: int, arguments: int, n_arguments: int) -> int:
    """start_program(context, start of the job's segment, offload) -> COMPLETED, or `offload()`"""
    runtime = get_runtime()
    if is_fast_path_blocked(False) or read_argument(arguments, 1) != runtime.segment_start:
        return fall_back()
    if _advance_inline(read_argument(arguments, 0), 1):
        return new_reference(runtime.completed)
    return int(call_function(as_words(arguments)[2], 0, 0, 0))


@native
def start_call(
    binder: Any, arguments: Any, target: int, source: int, input_address: int, nbytes: int
) -> int:
    """Return COMPLETED, or else `offload(program, target, source, inputs)`, under the lock.

    `target` and `source` own the memory. `inputs` is None if the program has started.
    """
    runtime, comm = get_runtime(), as_comm(binder.comm)
    program, has_started = new_reference(as_context(binder.context).owner), False
    comm.issue_lock = 1
    if nbytes <= MAX_INLINE_BYTES and is_comm_idle(binder):
        load_inputs(binder, input_address)
        comm.call_argument_errors = comm.argument_errors
        has_started = True
        if _advance_inline(binder.context, 1):
            comm.issue_lock = 0
            decref(program)
            return new_reference(runtime.completed)

    offload_address = alloca_words()
    offload = as_words(offload_address)
    offload[0] = program
    offload[1], offload[2] = target, source
    offload[3] = (
        new_reference(runtime.none)
        if has_started
        else make_bytes(input_address, get_input_bytes(binder))
    )
    result = call_function(arguments[OFFLOAD], offload_address, 4, 0) if offload[3] else 0
    if result == 0:
        handle_error(runtime.handle_error, program)
    comm.issue_lock = 0
    decref(offload[3])
    decref(program)
    return int(result)


@export
def run_mpi(self: int, argument_address: int, n_arguments: int) -> int:
    """run_mpi(call, recvbuf, sendbuf, op, root, team[, offload]) -> True

    With `offload` the call does not block: see `start_call`.
    """
    runtime, arguments = get_runtime(), as_words(argument_address)
    target_spec, source_spec, input_address = alloca_words(), alloca_words(), allocate_inputs()
    target, source = as_spec(target_spec), as_spec(source_spec)
    decode_spec(target_spec, arguments[TARGET], 1)
    decode_spec(source_spec, arguments[SOURCE], 0)
    address = find_binder(argument_address, target.key, source.key)
    is_blocking = n_arguments == OFFLOAD
    binder, nbytes = as_mpi_binder(address), -1
    if address and runtime.fast_path_blockers == 0 and (is_comm_idle(binder) or not is_blocking):
        if binder.table:
            nbytes = _bind_vectors(binder, target_spec, source_spec, input_address)
        else:
            nbytes = _bind_blocks(binder, target_spec, source_spec, input_address)

    runtime.mpi_collective_hits += nbytes >= 0
    if nbytes < 0:
        result = 0 if error_occurred() else fall_back()
    elif is_blocking:
        load_inputs(binder, input_address)
        result = new_reference(runtime.true) if run_in_order(binder, nbytes) else 0
    else:
        owners = target.owner or runtime.none, source.owner or runtime.none
        result = start_call(binder, arguments, owners[0], owners[1], input_address, nbytes)
    decref(target.owner)
    decref(source.owner)
    return int(result)
