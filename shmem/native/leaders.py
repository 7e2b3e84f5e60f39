"""The exchange among one leader per host: an allgather of small blocks, by Bruck's algorithm.

Each block starts with its call's signature. A message is received at its actual size, so calls that
differ are detected before anything depends on their size. A collective of MPI's cannot do that.
"""

from typing import Any

from shmem.abi.mpi import Exchange, ExchangeStage
from shmem.abi.signature import ARGUMENT_ERRORS_SHIFT
from shmem.native.cpython import acquire_gil, holds_gil, release_gil
from shmem.native.intrinsics import alloca_words, as_words, make_accessor, read_clock, sched_yield
from shmem.native.mpi import as_eager_state, call_mpi, check_status, sync_window
from shmem.native.synchronization import as_comm, as_header, post_header
from shmem.native.toolchain import export, native

_as_exchange = make_accessor(Exchange)
_SEND_REQUEST, _RECEIVE_REQUEST = Exchange.send_request.offset, Exchange.receive_request.offset
_SEND, _MATCH, _RECEIVE, _COMPLETE_SEND, _DONE, _MISMATCH = map(int, ExchangeStage)
_POLL_NS = 2_000_000


@export
def enter_call(arguments: int) -> int:
    """For CALL: (Exchange, call, count, context). Post the call's signature, and keep a copy.

    No member waits for this sync header. It shows the call to those that made a different one.
    """
    values = as_words(arguments)
    exchange = _as_exchange(values[0])
    comm, header = as_comm(exchange.comm), as_header(exchange.buffer)
    header.call, header.count = values[1], values[2]
    header.context = values[3] + (comm.call_argument_errors << ARGUMENT_ERRORS_SHIFT)
    post_header(exchange.comm, header.call, header.count, header.context)
    comm.verified = comm.sequence
    if exchange.host_comm:
        as_comm(exchange.host_comm).call_argument_errors = comm.call_argument_errors
    return sync_window(exchange.eager)


@native
def _test_request(eager: Any, request: int) -> bool:
    is_complete, status = alloca_words(), alloca_words()
    as_words(is_complete)[0] = 0
    check_status(eager, call_mpi(eager.test, (request, is_complete, status)))
    return bool(as_words(is_complete)[0])


@native
def _advance_stage(address: int) -> None:
    """In each round, send the blocks so far `distance` hosts back, and append as many."""
    exchange = _as_exchange(address)
    eager, distance, n_hosts = as_eager_state(exchange.eager), exchange.distance, exchange.n_hosts
    offset = distance * exchange.stride
    if exchange.stage == _SEND:
        nbytes = min(distance, n_hosts - distance) * exchange.stride
        receiver, tag = as_words(exchange.pes)[n_hosts - distance], as_words(exchange.tags)[0]
        send = exchange.buffer, nbytes, eager.byte, receiver, tag, exchange.communicator
        check_status(eager, call_mpi(eager.isend, (*send, address + _SEND_REQUEST)))
        exchange.stage = _MATCH
    elif exchange.stage == _MATCH:
        has_message, message, status = alloca_words(), alloca_words(), alloca_words()
        as_words(has_message)[0] = 0
        sender, tag = as_words(exchange.pes)[distance], as_words(exchange.tags)[distance]
        probe = sender, tag, exchange.communicator, has_message, message, status
        if check_status(eager, call_mpi(eager.improbe, probe)) and as_words(has_message)[0]:
            receive = exchange.buffer + offset, exchange.capacity - offset, eager.byte, message
            check_status(eager, call_mpi(eager.imrecv, (*receive, address + _RECEIVE_REQUEST)))
            exchange.stage = _RECEIVE
    elif exchange.stage == _RECEIVE:
        if _test_request(eager, address + _RECEIVE_REQUEST):
            own, other = as_header(exchange.buffer), as_header(exchange.buffer + offset)
            is_equal = own.call == other.call and own.count == other.count
            is_equal = is_equal and own.context == other.context
            exchange.stage = _COMPLETE_SEND if is_equal else _MISMATCH
    elif _test_request(eager, address + _SEND_REQUEST):
        exchange.distance = 2 * distance
        exchange.stage = _SEND if 2 * distance < n_hosts else _DONE


@export
def progress_exchange(address: int, timeout_ns: int) -> int:
    """Advance the exchange until it ends, MPI fails or `timeout_ns` passes. Return its stage."""
    exchange, deadline = _as_exchange(address), read_clock() + timeout_ns
    while exchange.stage < _DONE and not as_eager_state(exchange.eager).error:
        stage = exchange.stage
        _advance_stage(address)
        if exchange.stage == stage:
            if read_clock() > deadline:
                break
            sched_yield()
    return int(exchange.stage)


@export
def start_exchange(arguments: int) -> int:
    """For CALL: (Exchange, stride). Python continues the exchange if it does not end soon."""
    address = as_words(arguments)[0]
    exchange = _as_exchange(address)
    exchange.stride, exchange.distance, exchange.stage = as_words(arguments)[1], 1, _SEND
    thread = release_gil() if holds_gil() else 0
    progress_exchange(address, _POLL_NS)
    if thread:
        acquire_gil(thread)
    return 0
