"""The fast paths of `MPI.Request` and `Prequest`. See `mpi4py.request` for their states."""

from shmem.abi.executor import OBJECT_HEADER
from shmem.abi.layout import WORD
from shmem.abi.p2p import PEEKS, POLLS
from shmem.native.cpython import (
    append_item,
    call_function,
    call_unary,
    decref,
    error_occurred,
    fall_back,
    from_word,
    get_item,
    get_length,
    get_type,
    is_subtype,
    list_size,
    make_list,
    make_tuple,
    new_reference,
)
from shmem.native.dispatch.arguments import read_index
from shmem.native.intrinsics import alloca_words, as_words, get_runtime
from shmem.native.toolchain import export, native

# The slots of a `_Persistent`, which CPython lays out in alphabetical order.
_ACTIVE, _FAST_START, _FREE, _START = range(4)


@native
def _get_slot(python_object: int, index: int) -> int:
    return int(as_words(python_object + OBJECT_HEADER)[index])


@native
def _replace_first_slot(python_object: int, value: int) -> None:
    """Steal the reference to `value`."""
    previous = _get_slot(python_object, 0)
    as_words(python_object + OBJECT_HEADER)[0] = value
    decref(previous)


@native
def _get_state(handle: int) -> int:
    """Return the state of an `MPI.Request`, or 0 for any other object."""
    request_type = get_runtime().mpi_request_type
    is_request = get_type(handle) == request_type or is_subtype(get_type(handle), request_type)
    return _get_slot(handle, 0) if is_request else 0


@export
def finish_handle(self: int, argument_address: int, n_arguments: int) -> int:
    """finish_handle(request, mode, status, finish_request) -> True, or False if it is pending"""
    runtime, arguments = get_runtime(), as_words(argument_address)
    holder, state = arguments[0], _get_state(arguments[0])
    if state and get_type(state) == runtime.persistent_type:
        holder, state = state, _get_slot(state, _ACTIVE)
    if state == 0:
        return fall_back()
    holder, call_address = new_reference(holder), alloca_words()  # other threads run in a wait
    if state == runtime.none or state == runtime.completed:
        result = runtime.true if arguments[2] == runtime.none else runtime.none
    else:
        call = as_words(call_address)
        call[0], call[1], call[2] = new_reference(state), arguments[1], arguments[2]
        result = call_function(arguments[3], call_address, 3, 0)
        decref(state)
    if result == runtime.true:  # True, False and None are immortal
        _replace_first_slot(holder, runtime.none)
    elif result and result != runtime.false:  # the slow path reports a truncated message
        decref(result)
        result = runtime.none
    decref(holder)
    return int(result)


@export
def finish_handles(self: int, argument_address: int, n_arguments: int) -> int:
    """As `finish_handle`, for a list or tuple. The slow path continues after a fallback."""
    runtime, requests, call = get_runtime(), as_words(argument_address)[0], alloca_words()
    result, index = runtime.true if get_length(requests) >= 0 else runtime.none, 0
    for position in range(1, n_arguments):
        as_words(call)[position] = as_words(argument_address + WORD * position)[0]
    while result == runtime.true and index < get_length(requests):
        as_words(call)[0] = get_item(requests, index)
        result, index = finish_handle(0, call, n_arguments), index + 1
    return int(result)


@export
def test_handles(self: int, argument_address: int, n_arguments: int) -> int:
    """test_handles(requests, limit, finish_request): `_test_requests` for plain messages"""
    runtime, arguments, call_address = get_runtime(), as_words(argument_address), alloca_words()
    requests, limit, call = arguments[0], read_index(arguments[1]), as_words(call_address)
    indices = make_list(0) if get_length(requests) >= 0 else 0
    result, index, mode = runtime.true if indices else runtime.none, 0, POLLS
    while result and result != runtime.none and index < get_length(requests):
        state = _get_state(get_item(requests, index))
        if state and get_type(state) == runtime.persistent_type:
            state = _get_slot(state, _ACTIVE)
        if state == 0:
            result = runtime.none
        elif state != runtime.none and list_size(indices) != limit:
            result = runtime.true
            if state != runtime.completed:
                call[0], call[1], call[2] = new_reference(state), from_word(mode), runtime.none
                result = call_function(arguments[2], call_address, 3, 0) if call[1] else 0
                decref(state)
                decref(call[1])
                decref(result)  # only its identity is used
            if result == runtime.false:
                mode = POLLS | PEEKS
            elif result and result != runtime.none:
                number = from_word(index)
                result = runtime.true if number and append_item(indices, number) == 0 else 0
                decref(number)
        index += 1
    if result and result != runtime.none:
        call[0], call[1] = indices, runtime.false if mode == POLLS else runtime.true
        result = make_tuple(call_address, 2)
    decref(indices)
    return 0 if error_occurred() else int(result)


@export
def start_handle(self: int, arguments: int, n_arguments: int) -> int:
    """start_handle(request) -> True"""
    runtime, state = get_runtime(), _get_state(as_words(arguments)[0])
    if state == 0 or get_type(state) != runtime.persistent_type:
        return fall_back()
    if _get_slot(state, _ACTIVE) != runtime.none:
        return fall_back()
    state, start = new_reference(state), new_reference(_get_slot(state, _FAST_START))
    result = call_function(start, 0, 0, 0)
    if result and result != runtime.none:
        _replace_first_slot(state, result)
        result = runtime.true
    decref(start)
    decref(state)
    return int(result)


@export
def start_handles(self: int, argument_address: int, n_arguments: int) -> int:
    """start_handles(requests, slow_path) -> True. `slow_path(request)` starts each other one."""
    arguments, request, index = as_words(argument_address), alloca_words(), 0
    if get_length(arguments[0]) < 0:
        return fall_back()
    while index < get_length(arguments[0]):
        as_words(request)[0] = handle = new_reference(get_item(arguments[0], index))
        result = start_handle(0, request, 1)
        if result == get_runtime().none:
            result = call_unary(arguments[1], handle)
        decref(handle)
        if result == 0:
            return 0
        index += 1
    return int(get_runtime().true)
