"""The matching of messages with receives and probes. The caller holds the endpoint's lock.

A message matches the oldest posted receive that accepts it, and a new receive the oldest unexpected
message. A probe is a receive that leaves its message.
"""

import mmap
from typing import Any

from numba import types

from shmem.abi.layout import HUGE_PAGE, WORD
from shmem.abi.p2p import (
    ANY_PE,
    ANY_TAG,
    CANCELLED,
    CREDIT_BYTES,
    HELD,
    HOLDS,
    MAX_UNEXPECTED_BYTES,
    MPI_RULES,
    OBJECT,
    PEEKS,
    QUEUE_FULL,
    EndpointState,
    PacketType,
)
from shmem.native.intrinsics import as_words, free, get_runtime, malloc, store_release
from shmem.native.memcpy import copy_bytes
from shmem.native.p2p_queues import (
    DONE,
    append_record,
    as_endpoint,
    as_packet,
    as_request,
    complete_transfer,
    get_payload_offset,
    get_peer,
    get_stored_bytes,
    publish_flag,
    write_target,
)
from shmem.native.p2p_tables import (
    UNEXPECTED_HEADER_BYTES,
    choose_older,
    find_record,
    insert_record,
    is_empty,
    remove_record,
)
from shmem.native.toolchain import export, external, native

_madvise = external("madvise", 3, types.int32)

_MADV_HUGEPAGE = mmap.MADV_HUGEPAGE
_READERS = EndpointState.readers.offset
_RELAYED = EndpointState.relayed.offset


@export
def allocate_payload(endpoint_address: int, nbytes: int) -> int:
    """Return memory for a message, or 0 after asking Python to fail the job."""
    address = malloc(max(nbytes, 1))
    if address == 0:
        as_endpoint(endpoint_address).failed_allocation_bytes = max(nbytes, 1)
    elif nbytes >= 2 * HUGE_PAGE:  # as NumPy does: page faults would take longer than the copy
        start = (address + HUGE_PAGE - 1) & -HUGE_PAGE
        _madvise(start, (address + nbytes - start) & -HUGE_PAGE, _MADV_HUGEPAGE)
    return int(address)


@native
def relay_request(endpoint_address: int, address: int) -> None:
    append_record(endpoint_address + _RELAYED, address)
    as_endpoint(endpoint_address).needs_relay = 1


@native
def _count_posted(endpoint: Any, receive: Any, change: int) -> None:
    if receive.pe == ANY_PE:
        endpoint.any_pe_receives += change
    else:
        get_peer(endpoint, receive.pe).pending_receives += change
    if receive.tag == ANY_TAG:
        endpoint.any_tag_receives += change


@export
def remove_posted(endpoint_address: int, address: int) -> int:
    """Return whether the receive was still waiting for a message."""
    endpoint = as_endpoint(endpoint_address)
    if not remove_record(endpoint.posted, address):
        return 0
    _count_posted(endpoint, as_request(address), -1)
    return 1


@native
def cancel_receive(endpoint_address: int, address: int) -> None:
    if remove_posted(endpoint_address, address):
        as_request(address).mode |= CANCELLED
        store_release(address + DONE, 1)


@native
def _count_unexpected_bytes(peer: Any, message: int, sign: int) -> None:
    packet = as_packet(message + UNEXPECTED_HEADER_BYTES)
    if packet.kind == PacketType.EAGER.value and not peer.is_remote:
        peer.unexpected_bytes += sign * get_stored_bytes(packet)
        publish_flag(peer, QUEUE_FULL, peer.unexpected_bytes >= MAX_UNEXPECTED_BYTES)


@native
def _insert_unexpected(endpoint: Any, message: int) -> None:
    record = as_request(message)
    peer = get_peer(endpoint, record.pe)
    record.older, record.newer = peer.newest_unexpected, 0
    if record.older:
        as_request(record.older).newer = message
    else:
        peer.oldest_unexpected = message
    peer.newest_unexpected = message
    insert_record(endpoint.unexpected, message)
    _count_unexpected_bytes(peer, message, 1)


@native
def _remove_unexpected(endpoint: Any, message: int) -> None:
    record = as_request(message)
    peer = get_peer(endpoint, record.pe)
    if record.older:
        as_request(record.older).newer = record.newer
    else:
        peer.oldest_unexpected = record.newer
    if record.newer:
        as_request(record.newer).older = record.older
    else:
        peer.newest_unexpected = record.older
    remove_record(endpoint.unexpected, message)
    _count_unexpected_bytes(peer, message, -1)


@native
def _get_senders(pe: int) -> Any:
    return range(get_runtime().n_pes) if pe == ANY_PE else range(pe, pe + 1)


@native
def _find_unexpected(endpoint: Any, receive: Any) -> int:
    oldest = 0
    for pe in _get_senders(receive.pe):
        message = get_peer(endpoint, pe).oldest_unexpected
        if receive.tag == ANY_TAG:
            while message and as_request(message).context != receive.context:
                message = as_request(message).newer
        elif message:
            message = find_record(endpoint.unexpected, receive.context, receive.tag, pe)
        oldest = choose_older(oldest, message)
    return oldest


@native
def list_unexpected(endpoint: Any, sender: int, target: int, capacity: int) -> int:
    """Store the (pe, context, tag) of up to `capacity` messages at `target`; return how many."""
    count = 0
    for pe in _get_senders(sender):
        message = get_peer(endpoint, pe).oldest_unexpected
        while message and count < capacity:
            record, entry = as_request(message), as_words(target + 3 * WORD * count)
            entry[0], entry[1], entry[2] = pe, record.context, record.tag
            message, count = record.newer, count + 1
    return count


@native
def _find_posted(endpoint: Any, packet: Any, pe: int) -> int:
    table, context = endpoint.posted, packet.context
    oldest = find_record(table, context, packet.tag, pe)
    if endpoint.any_pe_receives:
        oldest = choose_older(oldest, find_record(table, context, packet.tag, ANY_PE))
    if endpoint.any_tag_receives:
        oldest = choose_older(oldest, find_record(table, context, ANY_TAG, pe))
        if endpoint.any_pe_receives:
            oldest = choose_older(oldest, find_record(table, context, ANY_TAG, ANY_PE))
    return oldest


@export
def deliver_packet(endpoint_address: int, address: int, pe: int, packet_address: int) -> int:
    """Deliver an eager packet or an RTS to the receive or probe at `address`, which matches it."""
    endpoint = as_endpoint(endpoint_address)
    receive, packet, peer = as_request(address), as_packet(packet_address), get_peer(endpoint, pe)
    receive.pe, receive.tag = pe, packet.tag
    receive.nbytes, receive.sent_dtype = packet.nbytes, packet.dtype
    if receive.mode & (PEEKS | HOLDS):
        store_release(address + DONE, 1)
        return 0
    if receive.mode & OBJECT:
        receive.data = receive.allocation = allocate_payload(endpoint_address, packet.nbytes)
        receive.capacity = packet.nbytes
        if receive.data == 0:
            return 0
    fits = packet.nbytes <= receive.capacity
    if not (receive.mode & MPI_RULES or (fits and packet.dtype == receive.dtype)):
        endpoint.mismatched_receive = address
    elif packet.kind == PacketType.EAGER.value:
        source = packet_address + get_payload_offset(packet.nbytes)
        write_target(address, 0, source, packet.nbytes if fits else 0)
        complete_transfer(address)
        if peer.is_remote:
            if peer.consumed_bytes % CREDIT_BYTES + get_stored_bytes(packet) >= CREDIT_BYTES:
                endpoint.needs_credits = endpoint.needs_relay = 1
            peer.consumed_bytes += get_stored_bytes(packet)
    elif peer.is_remote:
        receive.peer_request = packet.link
        relay_request(endpoint_address, address)
    else:
        receive.peer_request = get_runtime().segment_start + packet.link
        receive.costs = receive.deadline = 0
        append_record(endpoint_address + _READERS, address)
    return 0


@export
def start_receive(endpoint_address: int, address: int) -> int:
    endpoint, receive = as_endpoint(endpoint_address), as_request(address)
    if receive.mode & HELD:
        message = receive.held_message
    else:
        message = 0 if is_empty(endpoint.unexpected) else _find_unexpected(endpoint, receive)
        if message == 0:
            insert_record(endpoint.posted, address)
            _count_posted(endpoint, receive, 1)
            return 0
        if not receive.mode & PEEKS:
            _remove_unexpected(endpoint, message)
    receive.held_message = message
    pe = as_request(message).pe
    deliver_packet(endpoint_address, address, pe, message + UNEXPECTED_HEADER_BYTES)
    if not receive.mode & (PEEKS | HOLDS):
        free(message)
    return 0


@export
def accept_packet(endpoint_address: int, pe: int, packet_address: int) -> int:
    """Deliver an eager packet or an RTS from `pe`, or keep a copy for a later receive."""
    endpoint, packet = as_endpoint(endpoint_address), as_packet(packet_address)
    while True:
        address = _find_posted(endpoint, packet, pe)
        if address == 0:
            break
        mode = as_request(address).mode  # a completed record may be reused at once
        remove_posted(endpoint_address, address)
        if mode & HOLDS:
            break
        deliver_packet(endpoint_address, address, pe, packet_address)
        if not mode & PEEKS:
            return 0
    nbytes = get_stored_bytes(packet)
    message = allocate_payload(endpoint_address, UNEXPECTED_HEADER_BYTES + nbytes)
    if message == 0:
        return 0
    as_request(message).pe = pe
    copy_bytes(message + UNEXPECTED_HEADER_BYTES, packet_address, nbytes, False)
    if address:
        as_request(address).held_message = message
        deliver_packet(endpoint_address, address, pe, packet_address)
    else:
        _insert_unexpected(endpoint, message)
    return 0
