"""Sending and receiving eager packets through MPI's C interface, without the GIL.

A packet is a wakeup for a window, or a small step of a collective: the fast path of
`internode.collectives`. Any thread may receive a packet, and their order does not matter.
"""

from ctypes import sizeof
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shmem.abi.layout import WORD, SyncHeader
from shmem.abi.mpi import (
    EAGER_PACKET_BYTES,
    REPLICA_PREFIX_BYTES,
    EagerPacket,
    EagerState,
    SendDescriptor,
    SendSlot,
    Tag,
)
from shmem.abi.signature import ARGUMENT_ERRORS_SHIFT
from shmem.native.backoff import ring_doorbell
from shmem.native.cpython import acquire_gil, holds_gil, release_gil
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    atomic_add,
    atomic_exchange,
    full_fence,
    load_acquire,
    make_accessor,
    make_stack_allocator,
    memmove,
    read_clock,
    sched_yield,
    store_release,
)
from shmem.native.synchronization import as_comm, as_header
from shmem.native.toolchain import export, external, native

_nanosleep = external("nanosleep", 2, types.int32)
as_eager_state = make_accessor(EagerState)
_as_packet, _as_send = make_accessor(EagerPacket), make_accessor(SendDescriptor)
_alloca_packet = make_stack_allocator(EAGER_PACKET_BYTES // WORD)
_STOP, _SEQUENCE = EagerState.stop.offset, SyncHeader.sequence_number.offset
_WINDOW, _ACTIVE_SYNCS = EagerState.window.offset, EagerState.active_syncs.offset
_IN_USE, _REQUEST, _PACKET = SendSlot.in_use.offset, SendSlot.request.offset, SendSlot.packet.offset
_SEND_SLOT_BYTES, _HEADER_BYTES = sizeof(SendSlot), sizeof(EagerPacket)
_FIRST_RANGE = 5  # among the arguments of `send_step`
_POLL_NS = 2_000_000
_YIELD_NS, _SLEEP_DIVISOR, _MAX_SLEEP_NS = 300_000, 8, 4_000_000
_BURST, _BURST_NS = 64, 50_000_000
_SLOW_YIELD_NS, _NO_YIELD_NS = 1_000_000, 50_000_000


@intrinsic
def call_mpi(typing: Any, function: Any, arguments: Any) -> Any:
    """Call a C function that returns an int. A word serves as an int, a handle or a pointer."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        words = cgutils.unpack_tuple(builder, values[1])
        function_type = ir.FunctionType(ir.IntType(32), [word.type for word in words])
        return builder.call(builder.inttoptr(values[0], function_type.as_pointer()), words)

    return types.int32(types.int64, types.UniTuple(types.int64, len(arguments))), codegen


@native
def check_status(eager: Any, error: int) -> bool:
    if error:
        eager.error = error
    return not error


@export
def sync_window(address: int) -> int:
    """Call MPI_Win_sync, which orders this PE's loads and stores against remote accesses.

    It is valid only inside the epoch, so the epoch's end waits until `active_syncs` is 0.
    """
    eager = as_eager_state(address)
    if load_acquire(address + _WINDOW):
        atomic_add(address + _ACTIVE_SYNCS, 1)
        full_fence()
        window = load_acquire(address + _WINDOW)
        if window:
            check_status(eager, call_mpi(eager.win_sync, (window,)))
        atomic_add(address + _ACTIVE_SYNCS, -1)
    return 0


@export
def call_sync_window(arguments: int) -> int:
    """For CALL: (EagerState)."""
    return sync_window(as_words(arguments)[0])


@export
def receive_eager_packet(address: int) -> int:
    """Return 1 if a packet was received. MPICH 5.0 can hang a late wildcard receive, so probe."""
    eager, buffer = as_eager_state(address), _alloca_packet()
    has_message, message, status = alloca_words(), alloca_words(), alloca_words()
    as_words(has_message)[0] = 0
    probe = eager.any_source, Tag.EAGER.value, eager.communicator, has_message, message, status
    if not (check_status(eager, call_mpi(eager.improbe, probe)) and as_words(has_message)[0]):
        return 0
    receive = buffer, EAGER_PACKET_BYTES, eager.byte, message, status
    if not check_status(eager, call_mpi(eager.mrecv, receive)):
        return 0
    packet, part = _as_packet(buffer), buffer + _HEADER_BYTES
    for _ in range(packet.n_parts):
        offset, nbytes = as_words(part)[0], as_words(part)[1]
        memmove(eager.segment + offset, part + 2 * WORD, nbytes)
        part += 2 * WORD + (nbytes + WORD - 1 & -WORD)
    if packet.header:
        header = as_header(eager.segment + packet.header)
        header.call, header.count, header.context = packet.call, packet.count, packet.context
        store_release(eager.segment + packet.header + _SEQUENCE, packet.sequence_number)
        atomic_add(eager.handled + packet.sender * WORD, 1)
    else:
        eager.last_wakeup_time = read_clock()
        if packet.sequence_number:
            sync_window(address)
    if packet.sequence_number:
        full_fence()
        for index in range(eager.n_doorbells):
            ring_doorbell(as_words(eager.doorbells)[index])
    return 1


@export
def pause(address: int, start_time: int) -> int:
    """Yield between polls at first, then sleep for a fraction of the time since `start_time`."""
    eager, timespec, now = as_eager_state(address), alloca_words(), read_clock()
    if now - start_time < _YIELD_NS and now > eager.yield_start_time:
        sched_yield()
        # A slow yield went to a compute-bound thread, which only a sleeping thread preempts.
        if read_clock() - now > _SLOW_YIELD_NS:
            eager.yield_start_time = read_clock() + _NO_YIELD_NS
    else:
        as_words(timespec)[0] = 0
        as_words(timespec)[1] = max(1, min((now - start_time) // _SLEEP_DIVISOR, _MAX_SLEEP_NS))
        _nanosleep(timespec, 0)
        # A large access may be in progress, of which one MPI call moves only a few KiB.
        for _ in range(_BURST if _YIELD_NS < now - start_time < _BURST_NS else 0):
            if receive_eager_packet(address):
                break
    return 0


@export
def serve_window(address: int) -> int:
    """Keep calling MPI: over TCP, it applies an access only while the target is in some call."""
    while not load_acquire(address + _STOP):
        if not receive_eager_packet(address):
            pause(address, as_eager_state(address).last_wakeup_time)
    return 0


@export
def _write_eager_packet(address: int, arguments: int, receiver: int) -> int:
    """Write the packet for `receiver`, and return its length, or 0 if the step is too large."""
    values, packet, length = as_words(arguments), _as_packet(address), _HEADER_BYTES
    descriptor = _as_send(values[0])
    eager, comm = as_eager_state(descriptor.eager), as_comm(descriptor.comm)
    packet.sender, packet.n_parts = eager.my_pe, 0
    packet.header, packet.sequence_number = descriptor.header + comm.next_staging, comm.sequence + 1
    packet.call, packet.count = values[1], values[2]
    packet.context = values[3] + (comm.call_argument_errors << ARGUMENT_ERRORS_SHIFT)
    for index in range(_FIRST_RANGE, _FIRST_RANGE + 3 * values[4], 3):
        start, nbytes, part = values[index + 1], values[index + 2], address + length
        if values[index] == receiver and nbytes > 0:
            length += 2 * WORD + (nbytes + WORD - 1 & -WORD)
            end = start + nbytes - eager.segment - packet.header
            if length > EAGER_PACKET_BYTES or end > REPLICA_PREFIX_BYTES:
                return 0
            as_words(part)[0], as_words(part)[1] = start - eager.segment, nbytes
            memmove(part + 2 * WORD, start, nbytes)
            packet.n_parts += 1
    return length


@export
def _send_eager_packet(address: int, arguments: int, receiver: int) -> int:
    eager, is_free, status = as_eager_state(address), alloca_words(), alloca_words()
    slot = eager.send_slots + receiver * _SEND_SLOT_BYTES
    if atomic_exchange(slot + _IN_USE, 1):
        return 0
    as_words(is_free)[0] = length = 0
    check_status(eager, call_mpi(eager.test, (slot + _REQUEST, is_free, status)))
    if as_words(is_free)[0]:
        length = _write_eager_packet(slot + _PACKET, arguments, receiver)
    if length:
        atomic_add(eager.sent + receiver * WORD, 1)
        send = slot + _PACKET, length, eager.byte, receiver, Tag.EAGER.value
        check_status(eager, call_mpi(eager.isend, (*send, eager.communicator, slot + _REQUEST)))
    store_release(slot + _IN_USE, 0)
    return length


@export
def _wait_for_step(address: int) -> int:
    """Return 1 once all incoming steps have arrived, or 0 on a timeout or an active message."""
    descriptor, has_message, status = _as_send(address), alloca_words(), alloca_words()
    eager, comm = as_eager_state(descriptor.eager), as_comm(descriptor.comm)
    probe = eager.any_source, Tag.HEADER.value, eager.communicator, has_message, status
    deadline, as_words(has_message)[0] = read_clock() + _POLL_NS, 0
    for index in range(descriptor.n_incoming):
        sequence_number = as_words(descriptor.incoming)[index] + comm.next_staging + _SEQUENCE
        while load_acquire(sequence_number) <= comm.sequence:
            if not receive_eager_packet(descriptor.eager):
                check_status(eager, call_mpi(eager.iprobe, probe))
                if as_words(has_message)[0] or read_clock() > deadline:
                    return 0
                sched_yield()
    return 1


@export
def send_step(arguments: int) -> int:
    """For CALL: (SendDescriptor, call, count, context, n), then n x (receiver, address, nbytes)."""
    descriptor = _as_send(as_words(arguments)[0])
    thread = release_gil() if holds_gil() else 0
    sync_window(descriptor.eager)
    all_sent = True
    for index in range(descriptor.n_receivers):
        receiver = as_words(descriptor.receivers)[index]
        length = _send_eager_packet(descriptor.eager, arguments, receiver)
        as_words(descriptor.sent)[index] = length
        all_sent &= length > 0
    descriptor.is_over = all_sent and _wait_for_step(as_words(arguments)[0])
    if thread:
        acquire_gil(thread)
    return 0
