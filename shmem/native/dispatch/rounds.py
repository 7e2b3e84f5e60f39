"""The queue of prepared collectives, whose rounds pass between the threads of a PE.

The calls on an inline handle run its rounds themselves, as far as they can without waiting, and
wake the queue's thread for the rest. Each entry point takes a Handle first. A
further argument at the end tells that Python has checked the queue, so that it need not fall back.
"""

from typing import Any

from numba import types

from shmem.abi.executor import OBJECT_HEADER, PENDING_TASK, Status
from shmem.abi.layout import WORD
from shmem.abi.persistent import (
    ALL_ROUNDS,
    HANDLE_SLOTS,
    NO_ROUNDS,
    QueueState,
    RoundState,
)
from shmem.native.backoff import YIELD_NS, as_backoff, signal_counter
from shmem.native.cpython import (
    allocate_object,
    as_array,
    call_function,
    decref,
    fall_back,
    from_word,
    get_thread_id,
    make_bytearray,
    new_reference,
    read_argument,
    tuple_item,
    tuple_size,
)
from shmem.native.dispatch.arguments import is_fast_path_blocked, is_freed
from shmem.native.dispatch.kernel_table import alloca_record, as_lookup
from shmem.native.dispatch.repeated_calls import look_up_call
from shmem.native.driver import finish_run, handle_error, reset_context
from shmem.native.executor import as_context, execute_program
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    get_runtime,
    load_acquire,
    make_accessor,
    memmove,
    read_clock,
    sched_yield,
)
from shmem.native.synchronization import as_comm
from shmem.native.toolchain import export, external, native

_get_bytearray_data = external("PyByteArray_AsString", 1)
_new_tuple = external("PyTuple_New", 1)
_set_tuple_item = external("PyTuple_SetItem", 3, types.int32)

_STATE_BYTES = WORD * len(RoundState._fields_)
_ARRAYS_SLOT, _PLAN_SLOT, _STATE_SLOT = range(len(HANDLE_SLOTS))
_as_rounds, _as_queue = make_accessor(RoundState), make_accessor(QueueState)
_DONE, _COMMITTED = RoundState.done.offset, RoundState.committed.offset
_VARIANT = RoundState.variant.offset
# A call that must not block runs at most the round left over and its own.
_MAX_NONBLOCKING_ROUNDS = 2
_VARIANT_MASK = (1 << 32) - 1
_HASH_FACTORS = 0x9E3779B1, 0x85EBCA6B


@native
def _get_slot(arguments: int, index: int) -> int:
    """Return a slot of the handle that is the first of `arguments`."""
    return int(as_words(as_words(arguments)[0] + OBJECT_HEADER)[index])


@native
def _get_rounds_address(arguments: int) -> int:
    return int(_get_bytearray_data(_get_slot(arguments, _STATE_SLOT)))


@export
def yield_until(arguments: int) -> int:
    """For WAIT: (address, value, 0). As `has_reached`, but yields the core to the other thread.

    Yielding for the whole spin would take seconds on a busy core, so the last word is a deadline.
    """
    words = as_words(arguments)
    address, value = words[0], words[1]
    if load_acquire(address) < value:
        words[2] = words[2] or read_clock() + YIELD_NS
        if read_clock() < words[2]:
            sched_yield()
    return load_acquire(address) >= value


@native
def _call_method(method: int, argument: int) -> bool:
    """Call `method` with `argument`, or without one if that is 0. Return False if it raised."""
    arguments = alloca_words()
    as_words(arguments)[0] = argument
    result = call_function(method, arguments, argument != 0, 0)
    decref(result)
    return bool(result != 0)


@native
def _try_round(queue: Any, address: int, may_spin: bool) -> int:
    """Run the next round with the GIL held until it must wait, and return its Status."""
    rounds = _as_rounds(address)
    context = as_context(rounds.context)
    if not queue.has_started:
        queue.has_started = 1
        reset_context(rounds.context)
        as_words(context.registers)[0] = rounds.done - rounds.start
        memmove(context.registers + WORD, address + _VARIANT, WORD * (1 + rounds.n_inputs))
        as_comm(queue.comm).call_argument_errors = rounds.argument_errors
    elif context.status != Status.RELEASE_GIL.value:
        return int(context.status)
    backoff = as_backoff(context.backoff)
    backoff.holds_gil, backoff.poll_count = 1, 0 if may_spin else get_runtime().spin_count
    context.status = execute_program(rounds.context)
    backoff.holds_gil = 0
    return int(context.status)


@native
def _offload_rest(queue: Any) -> bool:
    """Leave the rounds that could run to the queue's thread. Return False if that raised."""
    runtime, first = get_runtime(), _as_rounds(queue.first)
    has_work = queue.first != 0 and (not first.is_inline or first.done < first.committed)
    is_pending = has_work and not queue.is_stopped
    if is_pending != (queue.is_pending != 0):
        queue.is_pending = is_pending
        if is_pending or runtime.fast_path_blockers >= PENDING_TASK:  # a failed job clears it
            runtime.fast_path_blockers += PENDING_TASK if is_pending else -PENDING_TASK
    if not is_pending or queue.is_running or (first.is_inline and as_words(queue.is_notified)[0]):
        return True
    return bool(_call_method(queue.wake, runtime.false if first.is_inline else runtime.true))


@export
def _run_rounds(queue_address: int, awaited: int, round_count: int) -> int:
    """Run inline rounds in order, and retire handles. Return 0 after an error, which fails the job.

    This blocks until `awaited` has `round_count` rounds done, unless another thread must run one.
    """
    runtime, queue = get_runtime(), _as_queue(queue_address)
    budget, succeeded = _MAX_NONBLOCKING_ROUNDS, True
    while queue.first and not queue.is_stopped:
        address = queue.first
        rounds = _as_rounds(address)
        if load_acquire(address + _DONE) >= rounds.limit:
            queue.first = rounds.next
            _call_method(queue.popleft, 0)
            continue
        if queue.is_running or not rounds.is_inline or rounds.done == rounds.committed:
            break
        if awaited > ALL_ROUNDS and _as_rounds(awaited).done >= round_count:
            break
        if awaited == NO_ROUNDS and budget == 0:
            break
        budget -= 1
        status = _try_round(queue, address, awaited != NO_ROUNDS)
        if status != Status.DONE.value:
            if awaited == NO_ROUNDS:
                break
            queue.is_running = 1
            succeeded = finish_run(rounds.context, status) != 0
            if not succeeded:
                break
            queue.is_running = 0
        runtime.round_hits += 1
        queue.has_started = 0
        signal_counter(address + _DONE, 1, runtime.doorbell)
    if succeeded and _offload_rest(queue):
        return 1
    handle_error(queue.abort, queue.job)  # after Ctrl-C, no thread may be left to run the rounds
    return 0


@native
def _is_eligible(rounds: Any, is_checked: bool) -> bool:
    is_open = _as_queue(rounds.queue).failure_reporter == get_runtime().failure_reporter
    return bool(is_checked or (is_open and not is_fast_path_blocked(True)))


@native
def _start_rounds(rounds: Any) -> int:
    """Run what needs no waiting, and return the result of an entry point."""
    return new_reference(get_runtime().true) if _run_rounds(rounds.queue, NO_ROUNDS, 0) else 0


@native
def _are_live(arrays: int) -> bool:
    for index in range(tuple_size(arrays)):
        if is_freed(as_array(tuple_item(arrays, index))):
            return False
    return True


@export
def enqueue_rounds(self: int, arguments: int, n_arguments: int) -> int:
    """enqueue_rounds(handle[, commit]) -> True: prepare or restart a handle"""
    runtime, values, address = get_runtime(), as_words(arguments), _get_rounds_address(arguments)
    rounds, arrays = _as_rounds(address), _get_slot(arguments, _ARRAYS_SLOT)
    commit = values[1] if n_arguments > 1 else runtime.false
    if not _is_eligible(rounds, n_arguments > 2) or not _are_live(arrays):
        return fall_back()
    if load_acquire(address + _DONE) < rounds.limit:
        return fall_back()
    if commit != runtime.true and commit != runtime.false:
        return fall_back()
    queue = _as_queue(rounds.queue)
    if queue.first == address:  # the queue's thread has run its last round, but needs the GIL
        queue.first = rounds.next
        _call_method(queue.popleft, 0)
    if not _call_method(queue.append, values[0]):
        return 0
    if rounds.limit == 0:
        rounds.id, rounds.preparing_thread = queue.handle_count, get_thread_id()
        rounds.identity += _HASH_FACTORS[0] * queue.collective_count
        queue.handle_count += 1
        if rounds.binds_arrays:
            rounds.input_0 = as_array(tuple_item(arrays, 0)).data
            rounds.input_1 = as_array(tuple_item(arrays, 1)).data
    rounds.variant = (rounds.identity + _HASH_FACTORS[1] * queue.collective_count) & _VARIANT_MASK
    queue.collective_count += rounds.is_collective
    rounds.start = rounds.waited = rounds.limit
    rounds.limit += rounds.repeat
    rounds.committed = rounds.limit if commit == runtime.true else rounds.start
    rounds.committing_thread, rounds.next = get_thread_id(), 0
    rounds.argument_errors = as_comm(queue.comm).argument_errors
    if queue.first:
        _as_rounds(queue.last).next = address
    else:
        queue.first = address
    queue.last = address
    return int(_start_rounds(rounds))


@export
def prepare_cached(self: int, arguments: int, n_arguments: int) -> int:
    """prepare_cached(handle_class, owner, target, source, commit, *options) -> a queued Handle

    On a miss it returns the key, as `find_call` does. A binder is the RoundState of a RoundPlan.
    """
    values, lookup_address = as_words(arguments), alloca_record()
    result = look_up_call(values[1], arguments + 2 * WORD, n_arguments - 2, lookup_address)
    lookup = as_lookup(lookup_address)
    if lookup.entry == 0:
        return int(result)
    get_runtime().layout_hits += 1
    state, arrays = make_bytearray(lookup.binder, _STATE_BYTES), _new_tuple(2)
    handle = allocate_object(values[0], 0) if state and arrays else 0
    if handle:
        _set_tuple_item(arrays, 0, new_reference(values[2]))
        _set_tuple_item(arrays, 1, new_reference(values[3]))
        slots = as_words(handle + OBJECT_HEADER)
        slots[_ARRAYS_SLOT], slots[_STATE_SLOT] = new_reference(arrays), new_reference(state)
        slots[_PLAN_SLOT] = new_reference(tuple_item(lookup.entry, 0))
        call = alloca_words()
        as_words(call)[0], as_words(call)[1] = handle, values[4]
        result = enqueue_rounds(0, call, 2)
    is_queued = result == get_runtime().true
    decref(0 if is_queued else handle)
    decref(state)
    decref(arrays)
    decref(lookup.entry)
    return int(handle if is_queued else result)


@export
def commit_round(self: int, arguments: int, n_arguments: int) -> int:
    """commit_round(handle) -> True"""
    address = _get_rounds_address(arguments)
    rounds = _as_rounds(address)
    if not _is_eligible(rounds, n_arguments > 1) or rounds.committed >= rounds.limit:
        return fall_back()
    rounds.committing_thread = get_thread_id()
    if rounds.is_inline:
        rounds.committed += 1
    else:
        signal_counter(address + _COMMITTED, 1, get_runtime().doorbell)
    return int(_start_rounds(rounds))


@export
def query_rounds(self: int, arguments: int, n_arguments: int) -> int:
    """query_rounds(handle) -> the number of rounds done"""
    address = _get_rounds_address(arguments)
    rounds = _as_rounds(address)
    if not _is_eligible(rounds, n_arguments > 1):
        return fall_back()
    if not _run_rounds(rounds.queue, NO_ROUNDS, 0):
        return 0
    return int(from_word(load_acquire(address + _DONE) - rounds.start))


@export
def wait_round(self: int, arguments: int, n_arguments: int) -> int:
    """wait_round(handle) -> True; None also if the round is left to another thread"""
    address = _get_rounds_address(arguments)
    rounds = _as_rounds(address)
    round_count = rounds.waited + 1
    if not _is_eligible(rounds, False) or round_count > rounds.committed:
        return fall_back()
    earlier = _as_queue(rounds.queue).first if rounds.done < round_count else address
    while earlier != address:
        if _as_rounds(earlier).committed < _as_rounds(earlier).limit:
            return fall_back()
        earlier = _as_rounds(earlier).next
    if not _run_rounds(rounds.queue, address, round_count):
        return 0
    if load_acquire(address + _DONE) < round_count:
        return fall_back()
    rounds.waited = max(rounds.waited, round_count)
    return int(new_reference(get_runtime().true))


@export
def run_rounds(self: int, arguments: int, n_arguments: int) -> int:
    """run_rounds(queue, awaited, round_count), as `_run_rounds`"""
    queue, awaited = read_argument(arguments, 0), read_argument(arguments, 1)
    succeeded = _run_rounds(queue, awaited, read_argument(arguments, 2))
    return new_reference(get_runtime().none) if succeeded else 0
