"""The lists and page chains that carry messages. The caller holds the endpoint's lock."""

from ctypes import sizeof
from typing import Any

from shmem.abi.layout import CACHE_LINE, LINE_PAIR, WORD, PeState
from shmem.abi.p2p import (
    BACKLOG_PAGES,
    CREDIT_PAGES,
    HAS_ITEMS,
    INLINE_PAYLOAD_BYTES,
    PAGE_BYTES,
    UNPACKS,
    Directory,
    EndpointState,
    FreeList,
    LinkedList,
    PacketHeader,
    PacketType,
    PageHeader,
    PeerState,
    RequestState,
)
from shmem.native.backoff import ring_doorbell
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    call_pointer,
    full_fence,
    get_runtime,
    load_acquire,
    make_accessor,
    prefetch_for_write,
    store_release,
)
from shmem.native.memcpy import copy_bytes
from shmem.native.toolchain import export, native

as_directory = make_accessor(Directory)
as_endpoint = make_accessor(EndpointState)
_as_peer = make_accessor(PeerState)
as_packet = make_accessor(PacketHeader)
as_request = make_accessor(RequestState)
_as_list = make_accessor(LinkedList)
_as_page = make_accessor(PageHeader)
_as_free_list = make_accessor(FreeList)

DONE = RequestState.done.offset
_PACKET_BYTES = sizeof(PacketHeader)
_PEER_BYTES = sizeof(PeerState)
_FREE_PAGES = EndpointState.free_pages.offset
_AGING_PAGES = EndpointState.aging_pages.offset
_WAS_READ = PageHeader.was_read.offset
_DIRECTORY = PeState.messages.offset
_DOORBELL = PeState.doorbell.offset


@native
def get_next(record: int) -> int:
    return as_words(record)[0]


@native
def append_record(queue_address: int, record: int) -> None:
    queue = _as_list(queue_address)
    as_words(record)[0] = 0
    as_words(queue.last if queue.first else queue_address)[0] = record
    queue.last = record


@native
def unlink_record(queue_address: int, previous: int, record: int) -> None:
    """Remove `record`. `previous` is the record before it, or the list itself for the first."""
    as_words(previous)[0] = get_next(record)
    if _as_list(queue_address).last == record:
        _as_list(queue_address).last = previous


@native
def push_record(list_address: int, record: int) -> None:
    free_list = _as_free_list(list_address)
    as_words(record)[0] = free_list.top
    free_list.top = record
    free_list.count += 1


@native
def pop_record(list_address: int) -> int:
    free_list = _as_free_list(list_address)
    record = free_list.top
    if record:
        free_list.top = get_next(record)
        free_list.count -= 1
    return record


@native
def locate_peer(endpoint: Any, pe: int) -> int:
    return endpoint.peers + pe * _PEER_BYTES


@native
def get_peer(endpoint: Any, pe: int) -> Any:
    return _as_peer(locate_peer(endpoint, pe))


@native
def get_directory(peer: Any) -> int:
    """Return the address of `peer`'s directory; 0 until that PE has made its first call."""
    offset = load_acquire(peer.state + _DIRECTORY)
    return get_runtime().segment_start + offset if offset else 0


@export
def wake_peer(pe_state: int) -> int:
    full_fence()
    ring_doorbell(pe_state + _DOORBELL)
    return 0


@native
def get_payload_offset(nbytes: int) -> int:
    return _PACKET_BYTES if nbytes <= INLINE_PAYLOAD_BYTES else CACHE_LINE


@native
def get_packet_bytes(payload_bytes: int) -> int:
    return (get_payload_offset(payload_bytes) + payload_bytes + CACHE_LINE - 1) & -CACHE_LINE


@native
def get_stored_bytes(packet: Any) -> int:
    has_payload = packet.kind == PacketType.EAGER.value or packet.kind == PacketType.FRAGMENT.value
    return get_packet_bytes(packet.nbytes if has_payload else 0)


@export
def copy_items(address: int, start: int, packed: int, nbytes: int) -> int:
    """Copy a range of the strided items of the request at `address` to or from `packed`."""
    arguments = alloca_words()
    values = as_words(arguments)
    values[0], values[1], values[2], values[3] = address, start, packed, nbytes
    return int(call_pointer(as_request(address).copy_items, arguments))


@export
def write_target(address: int, start: int, source: int, nbytes: int) -> int:
    """Copy `source` to a range of the message of the receive at `address`."""
    receive = as_request(address)
    if receive.mode & HAS_ITEMS and (start == 0 or not receive.mode & UNPACKS):
        receive.mode &= ~UNPACKS
        return int(copy_items(address, start, source, nbytes))
    is_non_temporal = receive.nbytes >= get_runtime().streaming_bytes
    return int(copy_bytes(receive.data + start, source, nbytes, is_non_temporal))


@native
def complete_transfer(address: int) -> None:
    """Unpack first, since a program may learn of the completion without testing the request."""
    record = as_request(address)
    if record.mode & UNPACKS and record.nbytes <= record.capacity:
        write_target(address, 0, record.data, record.nbytes)
    store_release(address + DONE, 1)


@native
def locate_flags(sender_directory: int, receiver: int) -> int:
    return sender_directory + LINE_PAIR + WORD * (get_runtime().n_pes + receiver)


@native
def publish_flag(sender: Any, flag: int, is_set: bool) -> None:
    """Write the sender's word only when it changes, so that it stays in the sender's cache."""
    if (sender.flags & flag != 0) != is_set:
        sender.flags ^= flag
        store_release(locate_flags(get_directory(sender), get_runtime().my_pe), sender.flags)


@export
def reclaim_pages(endpoint_address: int, pe: int) -> int:
    """A page ages before it is reused, so that it has left its reader's private cache."""
    endpoint, aging = as_endpoint(endpoint_address), endpoint_address + _AGING_PAGES
    peer = get_peer(endpoint, pe)
    while peer.pages > 1 and load_acquire(peer.oldest_page + _WAS_READ):
        page = peer.oldest_page
        peer.oldest_page = _as_page(page).next
        peer.pages -= 1
        endpoint.pages_in_use -= 1
        append_record(aging, page)
        if endpoint.aging_page_count < endpoint.max_aging_pages:
            endpoint.aging_page_count += 1
        else:
            page = endpoint.aging_pages
            unlink_record(aging, aging, page)
            push_record(endpoint_address + _FREE_PAGES, page)
    return 0


@export
def reserve_packet(endpoint_address: int, pe: int, nbytes: int, may_exceed_credit: int) -> int:
    """Return the address for a packet of `nbytes` to `pe`, or 0 if the packet must wait."""
    endpoint = as_endpoint(endpoint_address)
    peer = get_peer(endpoint, pe)
    # One line stays free, for the NEXT_PAGE packet.
    if peer.pages and peer.write_address + nbytes < peer.newest_page + PAGE_BYTES:
        return peer.write_address
    reclaim_pages(endpoint_address, pe)
    if peer.pages >= CREDIT_PAGES and not (
        may_exceed_credit and endpoint.pages_in_use < BACKLOG_PAGES
    ):
        return 0
    page = pop_record(endpoint_address + _FREE_PAGES)
    if page == 0:
        endpoint.needs_pages = 1
        return 0
    _as_page(page).was_read = 0
    as_packet(page + LINE_PAIR).kind = PacketType.UNWRITTEN.value
    offset = page - get_runtime().segment_start
    if peer.pages:
        _as_page(peer.newest_page).next = page
        as_packet(peer.write_address).link = offset
        store_release(peer.write_address, PacketType.NEXT_PAGE.value)
    else:
        peer.oldest_page = page
        store_release(endpoint.directory + LINE_PAIR + WORD * pe, offset)
    peer.newest_page, peer.write_address = page, page + LINE_PAIR
    peer.pages += 1
    endpoint.pages_in_use += 1
    return peer.write_address


@native
def publish_packet(peer: Any, kind: int, nbytes: int) -> None:
    """Publish the packet just written. Stale payload after it must not look like a packet."""
    packet = peer.write_address
    peer.write_address += nbytes
    as_packet(peer.write_address).kind = PacketType.UNWRITTEN.value
    store_release(packet, kind)
    prefetch_for_write(peer.write_address + nbytes)  # where an equal packet would end


@native
def peek_packet(peer: Any) -> int:
    """Return the address of the first unread packet from `peer`, or 0."""
    if peer.read_address == 0:
        directory = get_directory(peer)
        if directory == 0:
            return 0
        offset = load_acquire(directory + LINE_PAIR + WORD * get_runtime().my_pe)
        if offset == 0:
            return 0
        peer.read_page = get_runtime().segment_start + offset
        peer.read_address = peer.read_page + LINE_PAIR
    kind = load_acquire(peer.read_address)
    if kind == PacketType.NEXT_PAGE.value:
        page = get_runtime().segment_start + as_packet(peer.read_address).link
        store_release(peer.read_page + _WAS_READ, 1)
        wake_peer(peer.state)
        peer.read_page, peer.read_address = page, page + LINE_PAIR
        kind = load_acquire(peer.read_address)
    return 0 if kind == PacketType.UNWRITTEN.value else peer.read_address
