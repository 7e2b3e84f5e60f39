"""The transfer of a matched long message. The caller holds the endpoint's lock; nothing waits.

The receiver reads the source in place, with CMA unless it is in the segment. That needs nothing of
the sender. If the sender is polling, the receiver may instead answer with a CTS, and the source
follows in fragments, which both copy at the same time: see `p2p_costs` and `p2p_swap`. That also
happens wherever CMA fails.

For a very long read with CMA, the receiver offers a *shared copy*: each PE claims chunks of the
message and copies them. The send completes once both have left the copy.
"""

from typing import Any

from shmem.abi.p2p import (
    HAS_ITEMS,
    MAX_EAGER_BYTES,
    SENDS,
    SHARES_COPY,
    CopyMethod,
    Directory,
    EndpointState,
    PeerState,
    RequestState,
)
from shmem.native.cma import read_cma, write_cma
from shmem.native.intrinsics import (
    atomic_add,
    atomic_compare_exchange,
    atomic_exchange,
    full_fence,
    get_runtime,
    load_acquire,
    read_clock,
    store_release,
)
from shmem.native.p2p_costs import choose_method, locate_costs, record_cost
from shmem.native.p2p_queues import (
    DONE,
    append_record,
    as_directory,
    as_endpoint,
    as_packet,
    as_request,
    complete_transfer,
    get_directory,
    get_payload_offset,
    get_peer,
    locate_peer,
    unlink_record,
    wake_peer,
    write_target,
)
from shmem.native.p2p_swap import expect_swap_buffer
from shmem.native.toolchain import export, native

_READERS = EndpointState.readers.offset
_WRITERS = EndpointState.writers.offset
_SENDS = PeerState.sends.offset
_PARTS_READ = Directory.parts_read.offset
_WAITER_COUNT = Directory.waiter_count.offset
_PARTICIPANTS = RequestState.participants.offset
_CLAIMED = RequestState.claimed.offset
_COPIED = RequestState.copied.offset
_HAS_FAILED = RequestState.has_failed.offset
# The limit of one pass, so that no thread holds the lock for long.
_MAX_CHUNK_BYTES = 1 << 20
# A sender that has just called `isend` reaches its wait within the least of these times. A longer
# message can wait longer, by about a tenth of its copy.
_MIN_SENDER_DELAY_NS, _MAX_SENDER_DELAY_NS, _BYTES_PER_DELAY_NS = 1500, 15_000, 64
_MIN_SHARED_CHUNK_BYTES = 64 << 10
_SHARED_CHUNK_COUNT = 8
_DIRECT = CopyMethod.DIRECT.value


@native
def _has_job_failed() -> bool:
    return bool(load_acquire(get_runtime().failure_reporter))


@native
def _complete_receive(address: int) -> None:
    receive = as_request(address)
    if receive.costs and receive.timed_bytes:
        elapsed = max(receive.read_ns, receive.write_ns)  # the two copies overlap
        record_cost(receive.costs, receive.method, elapsed, receive.timed_bytes)
    complete_transfer(address)


@native
def receive_fragment(sender: Any, address: int, packet_address: int) -> bool:
    """Return whether more fragments follow."""
    receive, packet = as_request(address), as_packet(packet_address)
    nbytes, write_ns = packet.nbytes, packet.tag
    start_time = read_clock() if write_ns else 0
    write_target(address, receive.transferred, packet_address + get_payload_offset(nbytes), nbytes)
    if write_ns:
        receive.read_ns += read_clock() - start_time
        receive.write_ns += write_ns
        receive.timed_bytes += nbytes
    receive.transferred += nbytes
    if receive.transferred < receive.nbytes:
        return True
    sender.pending_receives -= 1
    _complete_receive(address)
    return False


@export
def answer_send(directory: int, send_address: int) -> int:
    """Push a send on the CTS stack of its PE's `directory`."""
    offset = send_address - get_runtime().segment_start
    while True:
        top = load_acquire(directory)
        as_request(send_address).next = top
        if atomic_compare_exchange(directory, top, offset) == top:
            return 0


@export
def process_answers(endpoint_address: int) -> int:
    """Queue the sends that their receivers have answered."""
    endpoint = as_endpoint(endpoint_address)
    offset = atomic_exchange(endpoint.directory, 0)
    while offset:
        address = get_runtime().segment_start + offset
        offset = as_request(address).next
        if load_acquire(address + _PARTICIPANTS):
            append_record(endpoint_address + _WRITERS, address)
        else:
            append_record(locate_peer(endpoint, as_request(address).pe) + _SENDS, address)
    return 0


@native
def _claim_chunk(send_address: int) -> tuple[int, int]:
    """Return the start and size of the next chunk of a shared copy; no positive size if none."""
    nbytes = as_request(send_address).nbytes
    size = min(max(nbytes // _SHARED_CHUNK_COUNT, _MIN_SHARED_CHUNK_BYTES), _MAX_CHUNK_BYTES)
    start = atomic_add(send_address + _CLAIMED, size) if _has_chunks(send_address) else nbytes
    return start, min(size, nbytes - start)


@native
def _has_chunks(send_address: int) -> bool:
    is_unclaimed = load_acquire(send_address + _CLAIMED) < as_request(send_address).nbytes
    return bool(is_unclaimed and not load_acquire(send_address + _HAS_FAILED))


@native
def _record_chunk(send_address: int, nbytes: int, was_copied: bool) -> None:
    if was_copied:
        atomic_add(send_address + _COPIED, nbytes)
    else:
        atomic_exchange(send_address + _HAS_FAILED, 1)


@export
def leave_shared_copy(sender_directory: int, send_address: int) -> int:
    """The last PE to leave completes the send, or queues its fragments."""
    if atomic_add(send_address + _PARTICIPANTS, -1) == 1:
        if load_acquire(send_address + _HAS_FAILED):
            answer_send(sender_directory, send_address)
        else:
            store_release(send_address + DONE, 1)
    return 0


@export
def advance_writer(endpoint_address: int) -> int:
    """Write a chunk of the first shared copy, or leave it."""
    endpoint = as_endpoint(endpoint_address)
    address, writers = endpoint.writers, endpoint_address + _WRITERS
    send = as_request(address)
    receiver = get_peer(endpoint, send.pe)
    start = nbytes = 0
    if not get_runtime().is_cma_denied:
        start, nbytes = _claim_chunk(address)
    if nbytes <= 0:
        unlink_record(writers, writers, address)
        leave_shared_copy(endpoint.directory, address)
        return 1
    pid = as_directory(get_directory(receiver)).pid
    _record_chunk(address, nbytes, write_cma(pid, send.target + start, send.data + start, nbytes))
    wake_peer(receiver.state)
    return 1


@native
def get_long_send_bytes(endpoint: Any) -> int:
    """Return the size of this PE's latest long send if that is pending, else 0."""
    send = endpoint.last_long_send
    is_pending = send != 0 and as_request(send).mode & SENDS != 0 and not load_acquire(send + DONE)
    return as_request(send).nbytes if is_pending else 0


@export
def plan_transfer(endpoint_address: int, address: int) -> int:
    """Choose the method of a receive. Return 0 to try again, while its sender may start to poll."""
    runtime, endpoint, receive = get_runtime(), as_endpoint(endpoint_address), as_request(address)
    send, sender = as_request(receive.peer_request), get_peer(endpoint, receive.pe)
    directory, nbytes = get_directory(sender), receive.nbytes
    is_local = send.offset != 0 or receive.pe == runtime.my_pe
    # Only fragments gather the parts of a frame, or strided items.
    is_contiguous = send.allocation == 0 and not send.mode & HAS_ITEMS
    allows_direct = is_contiguous and (is_local or not runtime.is_cma_denied)
    receive.method = _DIRECT if allows_direct else CopyMethod.CACHED.value
    if not runtime.spin_count or nbytes <= MAX_EAGER_BYTES or receive.pe == runtime.my_pe:
        return 1
    sent_bytes = receive.exchanged_bytes or get_long_send_bytes(endpoint)
    is_exchange = 2 * sent_bytes >= nbytes
    # Where no cache holds the message, one copy is no slower than two, and trials would be long.
    limit = endpoint.min_exchange_cma_bytes if is_exchange else endpoint.min_shared_copy_bytes
    needs_scratch = receive.mode & HAS_ITEMS != 0 and not is_local
    has_choice = needs_scratch or (nbytes < limit and not (is_exchange and is_local))
    if not allows_direct or (has_choice and load_acquire(directory + _WAITER_COUNT)):
        if is_exchange:
            receive.method = CopyMethod.SWAPPED.value
            expect_swap_buffer(endpoint_address, True)
        else:
            receive.costs = locate_costs(sender.costs, nbytes, send.offset)
            receive.method = choose_method(
                receive.costs, nbytes, allows_direct and not needs_scratch
            )
            receive.timed_bytes = receive.read_ns = receive.write_ns = 0
    elif has_choice:
        delay = min(_MIN_SENDER_DELAY_NS + nbytes // _BYTES_PER_DELAY_NS, _MAX_SENDER_DELAY_NS)
        receive.deadline = receive.deadline or read_clock() + delay
        if read_clock() < receive.deadline:
            return 0
    elif not (is_local or sent_bytes > MAX_EAGER_BYTES):
        receive.mode |= SHARES_COPY
        send.peer_request, send.target, send.participants = address, receive.data, 2
        send.claimed = send.copied = send.has_failed = 0
        send.method = CopyMethod.CACHED.value
        answer_send(directory, receive.peer_request)
        wake_peer(sender.state)
    return 1


@export
def read_source(address: int, directory: int, start: int, nbytes: int) -> int:
    """Copy a range of the source to the target, and return whether that was possible."""
    runtime, receive, start_time = get_runtime(), as_request(address), read_clock()
    send, was_copied = as_request(receive.peer_request), True
    if send.offset:
        write_target(address, start, runtime.segment_start + send.offset + start, nbytes)
    elif receive.pe == runtime.my_pe:
        write_target(address, start, send.data + start, nbytes)
    else:
        pid = as_directory(directory).pid
        was_copied = read_cma(pid, receive.data + start, send.data + start, nbytes)
    receive.read_ns += read_clock() - start_time
    receive.timed_bytes += nbytes
    return int(was_copied)


@native
def _read_shared_chunk(address: int, directory: int) -> bool:
    """Return whether the copy can go on."""
    receive = as_request(address)
    send_address = receive.peer_request
    start, nbytes = _claim_chunk(send_address)
    if nbytes > 0:
        _record_chunk(send_address, nbytes, read_source(address, directory, start, nbytes) != 0)
    receive.transferred = load_acquire(send_address + _COPIED)
    return not load_acquire(send_address + _HAS_FAILED)


@native
def _read_chunk(endpoint_address: int, address: int, directory: int) -> bool:
    """Take the next step of a receive. Return False if the rest must come in fragments."""
    receive = as_request(address)
    start = receive.transferred
    is_planned = start != 0 or receive.mode & SHARES_COPY != 0
    if not (is_planned or plan_transfer(endpoint_address, address)):
        return True
    if receive.mode & SHARES_COPY:
        return _read_shared_chunk(address, directory)
    nbytes = min(receive.nbytes - start, _MAX_CHUNK_BYTES)
    if receive.method != _DIRECT or not read_source(address, directory, start, nbytes):
        return False
    receive.transferred += nbytes
    return True


@export
def advance_reader(endpoint_address: int) -> int:
    """Take the next step of the first reader, and return whether there was one."""
    endpoint = as_endpoint(endpoint_address)
    address, readers = endpoint.readers, endpoint_address + _READERS
    receive = as_request(address)
    send_address, sender = receive.peer_request, get_peer(endpoint, receive.pe)
    directory, start, needs_fragments = get_directory(sender), receive.transferred, False
    if 0 < receive.nbytes <= receive.capacity:
        needs_fragments = not _read_chunk(endpoint_address, address, directory)
        if receive.transferred == start and not needs_fragments:  # it waits for the sender
            return 0
    else:
        receive.transferred = receive.nbytes
    # A sender that aborts fails the job before it releases its source.
    full_fence()
    is_complete = receive.transferred == receive.nbytes and not _has_job_failed()
    if needs_fragments or is_complete:
        unlink_record(readers, readers, address)
        if receive.mode & SHARES_COPY:
            receive.transferred = 0 if needs_fragments else receive.nbytes
            leave_shared_copy(directory, send_address)
        elif is_complete:
            store_release(send_address + DONE, 1)
        else:
            send = as_request(send_address)
            send.peer_request, send.transferred = address, receive.transferred
            send.method = receive.method
            answer_send(directory, send_address)
    if needs_fragments:
        sender.pending_receives += 1
    elif is_complete:
        _complete_receive(address)
    atomic_add(directory + _PARTS_READ, 1)
    wake_peer(sender.state)
    return 1
