"""The entry points for messages. They handle only valid calls, and otherwise have no effect."""

from typing import Any

from numba import types

from shmem.abi.executor import OBJECT_HEADER
from shmem.abi.p2p import (
    CANCELLED,
    CHECKED,
    HOLDS,
    ITEMSIZE_SHIFT,
    MAX_LISTED_MESSAGES,
    MPI_RULES,
    OBJECT,
    PEEKS,
    POLLS,
    RECEIVES,
    REMOTE,
    Command,
    EndpointState,
    RequestObject,
)
from shmem.native.cpython import (
    allocate_object,
    call_function,
    decref,
    fall_back,
    from_word,
    get_type,
    incref,
    new_reference,
    read_argument,
    take_frame_function,
    to_word,
)
from shmem.native.dispatch.p2p_requests import (
    CALL,
    COMM_INFO,
    OPTION,
    as_comm_info,
    call_with_words,
    fill_status,
    has_finalized,
    is_call_blocked,
    is_status,
    release_request,
    start_requests,
    take_frame,
)
from shmem.native.driver import handle_error
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    get_runtime,
    make_accessor,
)
from shmem.native.p2p_matching import accept_packet, cancel_receive, list_unexpected
from shmem.native.p2p_progress import (
    is_done,
    lock_endpoint,
    needs_python,
    poll_request,
    progress_with_lock,
    progress_without_gil,
    record_progress,
    unlock_endpoint,
    wait_briefly,
)
from shmem.native.p2p_queues import (
    as_endpoint,
    as_request,
    complete_transfer,
    pop_record,
    push_record,
    unlink_record,
)
from shmem.native.p2p_tables import free_table
from shmem.native.toolchain import export, external, native

_as_slots = make_accessor(RequestObject)
_add_to_set = external("PySet_Add", 2, types.int32)
_discard_from_set = external("PySet_Discard", 2, types.int32)
_is_true = external("PyObject_IsTrue", 1, types.int32)

_RELAYED = EndpointState.relayed.offset


@native
def _from_bool(value: bool) -> int:
    return int(new_reference(get_runtime().true if value else get_runtime().false))


@export
def finish_in_python(
    endpoint_address: int, call: int, send: int, receive: int, run_in_frame: int
) -> int:
    """Let Python serve the endpoint and wait. Return 0 if that raised, which aborts the job."""
    endpoint = as_endpoint(endpoint_address)
    result = call_with_words(run_in_frame, endpoint.finish_call, call, send, receive)
    if result == 0:
        handle_error(endpoint.abort, endpoint.owner)
    decref(result)
    return int(result)


@export
def cancel_with_lock(endpoint_address: int, address: int) -> int:
    """Return whether the request is a receive that no message will match."""
    lock_endpoint(endpoint_address)
    cancel_receive(endpoint_address, address)
    record_progress(as_endpoint(endpoint_address))
    unlock_endpoint(endpoint_address)
    return as_request(address).mode & CANCELLED


@native
def _get_mpi_result(address: int) -> int:
    """Return True, or the size of a message that its target could not hold."""
    record = as_request(address)
    if record.nbytes > record.capacity:
        return int(from_word(record.nbytes))
    return int(_from_bool(True))


@native
def _get_result(endpoint_address: int, address: int) -> int:
    record = as_request(address)
    if record.mode & CANCELLED:
        return _from_bool(False)
    if record.mode & HOLDS and record.pe >= 0:
        return from_word(record.held_message)
    if record.mode & (PEEKS | HOLDS) or not record.mode & RECEIVES:
        return _from_bool(True)
    if record.mode & OBJECT:
        return take_frame(endpoint_address, address, record.mode)
    if record.mode & MPI_RULES:
        return _get_mpi_result(address)
    return from_word(record.nbytes // max(record.dtype >> ITEMSIZE_SHIFT, 1))


@native
def _complete_call(endpoint_address: int, call: int, send: int, receive: int) -> bool:
    endpoint, run_in_frame = as_endpoint(endpoint_address), take_frame_function()
    if not as_request(receive or send).mode & POLLS:
        if wait_briefly(endpoint_address, send, receive) and not endpoint.needs_relay:
            return True
        return finish_in_python(endpoint_address, call, send, receive, run_in_frame) != 0
    is_served = not (needs_python(endpoint) or as_request(receive).mode & REMOTE)
    if not (is_served or finish_in_python(endpoint_address, call, 0, 0, run_in_frame)):
        return False
    if not poll_request(endpoint_address, receive):
        cancel_with_lock(endpoint_address, receive)
    return True


@native
def _raise_truncation(comm_info: Any, arguments: Any, nbytes: int) -> int:
    address = alloca_words()
    values = as_words(address)
    values[0], values[1] = comm_info.channel, arguments[CALL]
    values[2], values[3] = nbytes, arguments[OPTION]
    result = call_function(comm_info.raise_truncation, address, 4, 0)
    decref(nbytes)
    return int(result)


@export
def transfer_blocking(self: int, arguments: int, n_arguments: int) -> int:
    """(comm_info, mode, call, status, *specs) -> a result, or None

    The result of a send is True. That of a receive is its count, its frame, or for MPI True. That
    of a probe is False, True, or the address of the held message.
    """
    comm_info, requests = read_argument(arguments, COMM_INFO), alloca_words()
    if comm_info == 0:
        return fall_back()
    endpoint_address, status = as_comm_info(comm_info).endpoint, as_words(arguments)[OPTION]
    if not is_status(as_endpoint(endpoint_address), status):
        return fall_back()
    if not start_requests(comm_info, arguments, requests):
        return fall_back()
    send, receive = as_words(requests)[0], as_words(requests)[1]
    channel = new_reference(as_comm_info(comm_info).channel)  # another thread may destroy the team
    if not _complete_call(endpoint_address, as_words(arguments)[CALL], send, receive):
        # Another thread may be copying for these requests, so they keep their arrays alive.
        decref(channel)
        return 0
    record = receive or send
    if status != get_runtime().none and not as_request(record).mode & CANCELLED:
        fill_status(comm_info, record, status)
    result = _get_result(endpoint_address, record)
    mode = as_request(record).mode & (MPI_RULES | HOLDS)
    release_request(endpoint_address, send)
    release_request(endpoint_address, receive)
    if result and mode == MPI_RULES and get_type(result) == get_runtime().int:
        result = _raise_truncation(as_comm_info(comm_info), as_words(arguments), result)
    decref(channel)
    return int(result)


@export
def transfer_nonblocking(self: int, arguments: int, n_arguments: int) -> int:
    """(comm_info, mode, call, unpacking, array, pe, tag) -> a Request, or None

    No Python runs in between, so a request that has started always has its array kept alive.
    """
    values, requests = as_words(arguments), alloca_words()
    comm_info_address = to_word(values[COMM_INFO])
    if not (comm_info_address and start_requests(comm_info_address, arguments, requests)):
        return fall_back()
    comm_info = as_comm_info(comm_info_address)
    endpoint_address, send = comm_info.endpoint, as_words(requests)[0]
    endpoint, address = as_endpoint(endpoint_address), send | as_words(requests)[1]
    if send and comm_info.completed and is_done(send):
        release_request(endpoint_address, send)
        return int(new_reference(comm_info.completed))
    record = from_word(address)
    request = allocate_object(get_runtime().request_type, 0) if record else 0
    if request:
        slots = _as_slots(request + OBJECT_HEADER)
        slots.array = as_request(address).array or new_reference(get_runtime().none)
        slots.call, as_request(address).array = new_reference(values[CALL]), 0
        slots.channel, slots.record = new_reference(comm_info.channel), record
        slots.comm_info = new_reference(values[COMM_INFO])
        slots.unpacking = new_reference(values[OPTION])
    is_pending = not is_done(address) or _is_true(values[OPTION]) != 0
    if request == 0 or (is_pending and _add_to_set(endpoint.pending, request)):  # out of memory
        incref(request)  # keeps the array alive
        handle_error(endpoint.abort, endpoint.owner)
        return 0
    if is_pending and not endpoint.is_notified:
        endpoint.is_notified = 1
        decref(call_function(endpoint.wake_thread, 0, 0, 0))
    is_served = not (endpoint.needs_pages | endpoint.needs_relay)
    if not (
        is_served or finish_in_python(endpoint_address, values[CALL], 0, 0, take_frame_function())
    ):
        decref(request)
        return 0
    return int(request)


@native
def _may_never_complete(endpoint: Any, record: Any) -> bool:
    """An MPI program may test a receive that it cancels later, after the sender has finished."""
    is_mpi_receive = record.mode & RECEIVES and record.mode & MPI_RULES
    return record.pe >= 0 and not is_mpi_receive and has_finalized(endpoint, record.pe)


@export
def finish_request(self: int, arguments: int, n_arguments: int) -> int:
    """(request, mode, status) -> True if done, False if `mode` POLLS and it is not, or None

    PEEKS makes no progress. With CHECKED, the request must be done. With OBJECT, the result for an
    OBJECT receive is its frame. That for a truncated message is its size.
    """
    request, status = as_words(arguments)[0], as_words(arguments)[2]
    if get_type(request) != get_runtime().request_type:
        return fall_back()
    slots, mode = _as_slots(request + OBJECT_HEADER), read_argument(arguments, 1)
    comm_info, address = to_word(slots.comm_info), to_word(slots.record)
    endpoint_address = as_comm_info(comm_info).endpoint
    endpoint, record = as_endpoint(endpoint_address), as_request(address)
    if not mode & CHECKED:
        is_blocked = is_call_blocked(endpoint, MPI_RULES)  # it has no dependencies left
        if is_blocked or _is_true(slots.unpacking) or not is_status(endpoint, status):
            return fall_back()
        if not mode & POLLS:
            if not wait_briefly(endpoint_address, address, 0):
                return fall_back()
        elif mode & PEEKS and not is_done(address):
            return _from_bool(False)
        elif not (is_done(address) or poll_request(endpoint_address, address)):
            if needs_python(endpoint) or record.mode & REMOTE:
                return fall_back()
            return fall_back() if _may_never_complete(endpoint, record) else _from_bool(False)
        _discard_from_set(endpoint.pending, request)
    if status != get_runtime().none:
        fill_status(comm_info, address, status)
    if mode & record.mode & OBJECT and record.mode & RECEIVES:
        return int(take_frame(endpoint_address, address, mode))
    return int(_get_mpi_result(address))


@export
def finalize_request(self: int, arguments: int, n_arguments: int) -> int:
    """`Request.__del__`. The endpoint's `pending` keeps an unfinished request alive."""
    slots = _as_slots(self + OBJECT_HEADER)
    if slots.record:
        endpoint_address = as_comm_info(to_word(slots.comm_info)).endpoint
        if not as_endpoint(endpoint_address).is_closed:
            release_request(endpoint_address, to_word(slots.record))
    return fall_back()


@export
def has_progress(arguments: int) -> int:
    """For WAIT: (endpoint, last `progress_count`, request)."""
    values = as_words(arguments)
    endpoint = as_endpoint(values[0])
    progress_with_lock(values[0])
    return endpoint.progress_count != values[1] or needs_python(endpoint) or is_done(values[2])


@export
def progress_messages(endpoint_address: int) -> int:
    """For waits of any kind: make one pass if requests may be pending."""
    return progress_with_lock(endpoint_address) if as_endpoint(endpoint_address).is_notified else 0


@export
def run_command(self: int, arguments: int, n_arguments: int) -> int:
    """(endpoint, Command, first, second) -> an integer: see `abi.p2p.Command`"""
    endpoint_address, command = read_argument(arguments, 0), read_argument(arguments, 1)
    first, second = read_argument(arguments, 2), read_argument(arguments, 3)
    endpoint, result = as_endpoint(endpoint_address), 0
    if command == Command.PROGRESS.value:
        return from_word(progress_without_gil(endpoint_address, first, 0, second))
    if command == Command.CANCEL.value:
        return from_word(cancel_with_lock(endpoint_address, first))
    lock_endpoint(endpoint_address)
    if command == Command.PUSH_FREE.value:
        push_record(endpoint_address + first, second)
    elif command == Command.POP_FREE.value:
        result = pop_record(endpoint_address + first)
    elif command == Command.LIST_UNEXPECTED.value:
        result = list_unexpected(endpoint, first, second, MAX_LISTED_MESSAGES)
    elif command == Command.POP_RELAYED.value:
        result = endpoint.relayed
        if result:
            unlink_record(endpoint_address + _RELAYED, endpoint_address + _RELAYED, result)
    elif command == Command.ACCEPT_PACKET.value:
        accept_packet(endpoint_address, first, second)
        record_progress(endpoint)
    elif command == Command.COMPLETE.value:
        complete_transfer(first)
        record_progress(endpoint)
    else:
        free_table(endpoint.posted, 0)
        free_table(endpoint.unexpected, 1)
    unlock_endpoint(endpoint_address)
    return from_word(result)
