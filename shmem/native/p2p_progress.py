"""The writing and reading of packets, and the passes that make progress on all of a PE's messages.

Up to `progress_endpoint`, the caller holds the endpoint's lock and nothing waits.
"""

from typing import Any

from shmem.abi.layout import LINE_PAIR, WORD
from shmem.abi.p2p import (
    CREDIT_PAGES,
    FRAGMENT_BYTES,
    HAS_ITEMS,
    MAX_EAGER_BYTES,
    MIN_STREAMED_BYTES,
    MIN_SWAPPED_BYTES,
    PAGE_BYTES,
    PREFERS_STREAMED,
    QUEUE_FULL,
    REMOTE,
    SYNCHRONOUS,
    CopyMethod,
    Directory,
    EndpointState,
    PacketType,
    PeerState,
)
from shmem.native.backoff import ring_doorbell
from shmem.native.cpython import acquire_gil, release_gil
from shmem.native.intrinsics import (
    as_words,
    atomic_add,
    atomic_exchange,
    cpu_relax,
    get_runtime,
    load_acquire,
    read_clock,
    sched_yield,
    store_release,
)
from shmem.native.memcpy import PEER_STORES, STREAMING_STORES, copy_bytes
from shmem.native.p2p_costs import choose_method, locate_costs, record_cost
from shmem.native.p2p_matching import accept_packet, relay_request
from shmem.native.p2p_queues import (
    DONE,
    append_record,
    as_endpoint,
    as_packet,
    as_request,
    copy_items,
    get_packet_bytes,
    get_payload_offset,
    get_peer,
    get_stored_bytes,
    locate_flags,
    locate_peer,
    peek_packet,
    publish_flag,
    publish_packet,
    reclaim_pages,
    reserve_packet,
    unlink_record,
    wake_peer,
)
from shmem.native.p2p_rendezvous import (
    advance_reader,
    advance_writer,
    get_long_send_bytes,
    process_answers,
    receive_fragment,
)
from shmem.native.p2p_swap import (
    expect_swap_buffer,
    get_swapped_fragment_bytes,
    is_first_flight,
    is_swap_buffer_due,
    keep_swap_buffer,
    take_swap_buffer,
)
from shmem.native.toolchain import export, native

_, _CACHED, _STREAMED, _SWAPPED = map(int, CopyMethod)
_EAGER, _RTS, _FRAGMENT = map(int, (PacketType.EAGER, PacketType.RTS, PacketType.FRAGMENT))
_TIMED = 1 << 8  # added to a kind of store
_MAX_SWAP_CREDIT = 4
_LOCK = EndpointState.lock.offset
_SENDS = PeerState.sends.offset
_PARTS_READ = Directory.parts_read.offset
_WAITER_COUNT = Directory.waiter_count.offset
# The limit of one pass for one peer, so that no thread holds the lock for long.
_MAX_PASS_PACKETS = 16
# A pass alternates between the two directions of an exchange after this many fragments.
_MAX_PASS_FRAGMENTS = 2
_TIMED_FRACTION = 4  # only the packets that start in the first quarter of a page are timed
# From this message size, reducing the fragments' overhead outweighs the slower start.
_MIN_LONG_FRAGMENT_BYTES = 256 << 10
# Python gets control after this many passes that made progress: for Ctrl-C, or for other threads.
_MAX_PASSES = 128
_MAX_PASSES_WITH_GIL = 4
# Polls that yield the core before Python takes over the wait: the peer may need that core.
_IDLE_YIELDS = 16
_BUSY_YIELDS = 200  # after any progress, or for a long message
# An idle pass takes as long as several of the polls that `RuntimeState.spin_count` counts.
_POLLS_PER_PASS = 3


@native
def _select_fragment(send: Any, is_swapped: bool) -> int:
    """Return the size of the next fragment, after moving on to the part of a frame that has it."""
    while send.transferred == send.part_stop:
        part = as_words(send.next_part)
        send.data, send.part_stop = part[0] - send.transferred, send.transferred + part[1]
        send.next_part += 2 * WORD
    limit = FRAGMENT_BYTES
    if send.nbytes >= _MIN_LONG_FRAGMENT_BYTES:
        limit *= 4 if send.method == _STREAMED else 2  # `copy_bytes` interleaves the former
    limit = get_swapped_fragment_bytes(send.nbytes) if is_swapped else limit
    return int(min(send.part_stop - send.transferred, limit))


@native
def _fill_packet(packet_address: int, address: int, kind: int, payload: int, stores: int) -> None:
    """Write all of a packet but its kind. With `stores` of TIMED, it reports the copy's time."""
    packet, send = as_packet(packet_address), as_request(address)
    target = packet_address + get_payload_offset(payload)
    start_time = read_clock() if stores & _TIMED else 0
    if send.mode & HAS_ITEMS:
        copy_items(address, send.transferred, target, payload)
    else:
        copy_bytes(target, send.data + send.transferred, payload, stores & ~_TIMED)
    elapsed = read_clock() - start_time + 1 if stores & _TIMED else 0
    packet.context, packet.dtype, packet.tag = send.context, send.dtype, send.tag
    packet.nbytes, packet.link = payload, -elapsed if stores & STREAMING_STORES else elapsed
    if kind == _FRAGMENT:
        packet.tag, packet.link = elapsed, send.peer_request
    elif kind == _RTS:
        packet.nbytes, packet.link = send.nbytes, address - get_runtime().segment_start
    send.transferred += payload


@export
def write_packets(endpoint_address: int, pe: int) -> int:
    """Write the packets that the sends to `pe` have ready, and return how many."""
    endpoint = as_endpoint(endpoint_address)
    queue = locate_peer(endpoint, pe) + _SENDS
    peer = get_peer(endpoint, pe)
    flags = load_acquire(locate_flags(endpoint.directory, pe))
    written, limit = 0, _MAX_PASS_PACKETS
    while peer.sends and written < limit:
        address = peer.sends
        send, buffer = as_request(address), 0
        is_streamed = flags & PREFERS_STREAMED != 0 and send.nbytes >= MIN_STREAMED_BYTES
        kind, payload = _EAGER, send.nbytes
        if send.peer_request:
            if send.method == _SWAPPED:
                buffer = take_swap_buffer(endpoint_address, is_first_flight(send))
                if buffer == 0 and is_swap_buffer_due(endpoint_address):
                    break
            kind, limit, is_streamed = _FRAGMENT, _MAX_PASS_FRAGMENTS, send.method == _STREAMED
            payload = _select_fragment(send, buffer != 0)
        elif payload > MAX_EAGER_BYTES or send.mode & SYNCHRONOUS or flags & QUEUE_FULL:
            kind, payload, endpoint.last_long_send = _RTS, 0, address
        elif payload >= MIN_SWAPPED_BYTES and endpoint.swap_credit:
            buffer = take_swap_buffer(endpoint_address, True)
            endpoint.swap_credit -= 1
        nbytes = get_packet_bytes(0 if buffer else payload)
        packet_address = reserve_packet(endpoint_address, pe, nbytes, kind != _FRAGMENT)
        if packet_address == 0:
            if buffer:
                keep_swap_buffer(endpoint_address, buffer)
            break
        stores = STREAMING_STORES if is_streamed else PEER_STORES
        is_timed = packet_address - peer.newest_page < PAGE_BYTES // _TIMED_FRACTION - LINE_PAIR
        stores |= _TIMED if is_timed and payload >= MIN_STREAMED_BYTES else 0
        _fill_packet(buffer or packet_address, address, kind, payload, 0 if buffer else stores)
        if buffer:
            as_packet(buffer).kind = kind
            as_packet(packet_address).link = buffer - get_runtime().segment_start
        is_done = kind != _RTS and send.transferred == send.nbytes
        if is_done or kind == _RTS:
            unlink_record(queue, queue, address)  # before the receiver may link an RTS elsewhere
        publish_packet(peer, PacketType.SWAPPED.value if buffer else kind, nbytes)
        if is_done:
            store_release(address + DONE, 1)
        written += 1
    if written:
        wake_peer(peer.state)
    return written


@native
def start_send(endpoint_address: int, address: int) -> None:
    send = as_request(address)
    if send.mode & REMOTE:
        relay_request(endpoint_address, address)
    else:
        append_record(locate_peer(as_endpoint(endpoint_address), send.pe) + _SENDS, address)
        write_packets(endpoint_address, send.pe)


@native
def _accept_and_time(endpoint_address: int, pe: int, packet_address: int) -> None:
    """Accept a packet, and tell the sender how to write the next long eager payload."""
    packet = as_packet(packet_address)
    is_timed = packet.kind == _EAGER and packet.link != 0
    if packet.kind == _EAGER and packet.nbytes >= MIN_SWAPPED_BYTES:
        endpoint = as_endpoint(endpoint_address)
        endpoint.swap_credit = min(endpoint.swap_credit + 1, _MAX_SWAP_CREDIT)
    start_time = read_clock() if is_timed else 0
    accept_packet(endpoint_address, pe, packet_address)
    if is_timed:
        peer = get_peer(as_endpoint(endpoint_address), pe)
        costs = locate_costs(peer.costs, packet.nbytes, 0)
        elapsed = read_clock() - start_time + abs(packet.link)
        record_cost(costs, _STREAMED if packet.link < 0 else _CACHED, elapsed, packet.nbytes)
        method = choose_method(costs, packet.nbytes * _TIMED_FRACTION, 0)
        publish_flag(peer, PREFERS_STREAMED, method == _STREAMED)


@export
def read_packets(endpoint_address: int, pe: int) -> int:
    """Read a PE's packets for as long as a receive needs them, and return how many."""
    endpoint = as_endpoint(endpoint_address)
    peer = get_peer(endpoint, pe)
    read_count, limit = 0, _MAX_PASS_PACKETS
    while (peer.pending_receives or endpoint.any_pe_receives) and read_count < limit:
        packet_address = 0 if endpoint.failed_allocation_bytes else peek_packet(peer)
        if packet_address == 0:
            break
        stored_bytes = get_stored_bytes(as_packet(packet_address))
        is_swapped = as_packet(packet_address).kind == PacketType.SWAPPED.value
        if is_swapped:
            packet_address = get_runtime().segment_start + as_packet(packet_address).link
        if as_packet(packet_address).kind == _FRAGMENT:
            limit = 1 if is_swapped else _MAX_PASS_FRAGMENTS  # to refill it while it is cached
            has_more = receive_fragment(peer, as_packet(packet_address).link, packet_address)
            expect_swap_buffer(endpoint_address, is_swapped and has_more)
        else:
            _accept_and_time(endpoint_address, pe, packet_address)
            endpoint.first_pe = pe + 1
        if is_swapped:
            keep_swap_buffer(endpoint_address, packet_address)
        peer.read_address += stored_bytes
        read_count += 1
    return read_count


@native
def record_progress(endpoint: Any) -> None:
    """Wake this PE's other threads. They poll under the lock, which takes the place of a fence."""
    endpoint.progress_count += 1
    ring_doorbell(get_runtime().doorbell)


@native
def progress_endpoint(endpoint_address: int) -> bool:
    """Make one pass over this PE's pending requests, and return whether any made progress."""
    endpoint = as_endpoint(endpoint_address)
    runtime = get_runtime()
    if as_words(runtime.failure_reporter)[0]:
        return False
    if load_acquire(endpoint.directory):
        process_answers(endpoint_address)
    parts_read = load_acquire(endpoint.directory + _PARTS_READ)
    if parts_read != endpoint.parts_read:  # so that a send that makes progress does not time out
        endpoint.parts_read, endpoint.progress_count = parts_read, endpoint.progress_count + 1
    progress = has_sends = 0
    for index in range(endpoint.first_pe, endpoint.first_pe + runtime.n_pes):
        pe = index if index < runtime.n_pes else index - runtime.n_pes
        peer = get_peer(endpoint, pe)
        if peer.pages > CREDIT_PAGES:
            reclaim_pages(endpoint_address, pe)
        has_sends |= peer.sends
        if peer.pending_receives or endpoint.any_pe_receives:
            progress += read_packets(endpoint_address, pe)
    if endpoint.readers:
        progress += advance_reader(endpoint_address)
    # Last, so that the receives of an exchange are planned while its sends are still pending.
    for pe in range(runtime.n_pes if has_sends else 0):
        if get_peer(endpoint, pe).sends:
            progress += write_packets(endpoint_address, pe)
    if endpoint.writers and not progress:  # what a PE reads itself ends up in its own cache
        progress += advance_writer(endpoint_address)
    if progress:
        record_progress(endpoint)
    return progress != 0


@export
def lock_endpoint(endpoint_address: int) -> int:
    """The holder never needs the GIL, so a thread may keep the GIL while it waits here."""
    while atomic_exchange(endpoint_address + _LOCK, 1):
        sched_yield()
    return 0


@native
def unlock_endpoint(endpoint_address: int) -> None:
    store_release(endpoint_address + _LOCK, 0)


@export
def progress_with_lock(endpoint_address: int) -> int:
    lock_endpoint(endpoint_address)
    has_progressed = progress_endpoint(endpoint_address)
    unlock_endpoint(endpoint_address)
    return int(has_progressed)


@native
def is_done(address: int) -> bool:
    return address == 0 or load_acquire(address + DONE) != 0


@native
def needs_python(endpoint: Any) -> bool:
    errors = endpoint.mismatched_receive | endpoint.failed_allocation_bytes
    return bool(endpoint.needs_pages | endpoint.needs_relay | errors)


@export
def progress_until_complete(
    endpoint_address: int, first: int, second: int, max_passes: int, spin_count: int, yields: int
) -> int:
    """Make progress until `first` and `second` (0: none) are done, or briefly. Return 1 if done."""
    idle = pass_count = 0
    while not (is_done(first) and is_done(second)):
        if needs_python(as_endpoint(endpoint_address)) or pass_count == max_passes:
            return 0
        if progress_with_lock(endpoint_address):
            idle, pass_count, yields = 0, pass_count + 1, _BUSY_YIELDS if yields else 0
            continue
        idle += 1
        if idle <= spin_count // _POLLS_PER_PASS:
            cpu_relax()
        elif idle <= spin_count // _POLLS_PER_PASS + yields:
            sched_yield()
        else:
            return is_done(first) and is_done(second)
    return 1


@export
def progress_without_gil(endpoint_address: int, first: int, second: int, may_wait: int) -> int:
    """Release the GIL for `progress_until_complete`."""
    runtime, waiter_count = get_runtime(), as_endpoint(endpoint_address).directory + _WAITER_COUNT
    spin_count = yields = 0
    if may_wait:
        atomic_add(waiter_count, 1)
        spin_count = runtime.spin_count
        yields = _BUSY_YIELDS if _is_long(first) or _is_long(second) else _IDLE_YIELDS
        yields = 0 if runtime.profiler else yields  # it sees only Python's waits
    thread = release_gil()
    done = progress_until_complete(endpoint_address, first, second, _MAX_PASSES, spin_count, yields)
    if may_wait:
        atomic_add(waiter_count, -1)
    acquire_gil(thread)
    return int(done)


@native
def _is_long(address: int) -> bool:
    return address != 0 and as_request(address).capacity > MAX_EAGER_BYTES


@native
def _is_remote(address: int) -> bool:
    return not is_done(address) and as_request(address).mode & REMOTE != 0


@export
def poll_request(endpoint_address: int, address: int) -> int:
    """Return whether the request is done. If not, yield the core if a peer may need it."""
    endpoint, passes = as_endpoint(endpoint_address), _MAX_PASSES_WITH_GIL
    progress_count = endpoint.progress_count
    if progress_until_complete(endpoint_address, address, 0, passes, 0, 0):
        return 1
    if endpoint.progress_count != progress_count:
        return int(progress_without_gil(endpoint_address, address, 0, 0))
    if get_runtime().spin_count == 0:
        sched_yield()
    return 0


@export
def wait_briefly(endpoint_address: int, first: int, second: int) -> int:
    """Return whether both requests complete without Python. A short wait keeps the GIL."""
    if _is_remote(first) or _is_remote(second):
        return 0
    if is_done(first) and is_done(second):
        return 1
    if not (
        _is_long(first) or _is_long(second) or get_long_send_bytes(as_endpoint(endpoint_address))
    ):
        spin_count, passes = get_runtime().spin_count, _MAX_PASSES_WITH_GIL
        if progress_until_complete(endpoint_address, first, second, passes, spin_count, 0):
            return 1
    return int(progress_without_gil(endpoint_address, first, second, 1))
