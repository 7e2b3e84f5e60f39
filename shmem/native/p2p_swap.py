"""Swap buffers: pages that pass from each packet's sender to its receiver, for good.

A PE that sends about as much as it receives thus fills cache lines that it has just read, and need
not take them from another core's cache. A PE without a swap buffer writes into its queue instead.
The caller holds the endpoint's lock.
"""

from typing import Any

from shmem.abi.layout import LINE_PAIR
from shmem.abi.p2p import MAX_SWAP_BUFFERS, PAGE_BYTES, EndpointState
from shmem.native.intrinsics import read_clock
from shmem.native.p2p_queues import as_endpoint, pop_record, push_record
from shmem.native.toolchain import export, native

_SWAP_BUFFERS, _FREE_PAGES = EndpointState.swap_buffers.offset, EndpointState.free_pages.offset
_CAPACITY = PAGE_BYTES - LINE_PAIR
# With two in flight, a PE has one to read while its peer is a little late.
_FRAGMENTS_IN_FLIGHT = 2
# Longer than a fragment takes, and shorter than a wait polls before it sleeps.
_FRAGMENT_TIMEOUT_NS = 30_000


@export
def take_swap_buffer(endpoint_address: int, may_create: int) -> int:
    """Return the buffer that this PE has read last, or 0."""
    endpoint, buffer = as_endpoint(endpoint_address), pop_record(endpoint_address + _SWAP_BUFFERS)
    if buffer == 0 and may_create and endpoint.created_swap_buffers < MAX_SWAP_BUFFERS:
        buffer = pop_record(endpoint_address + _FREE_PAGES)
        endpoint.created_swap_buffers += buffer != 0
        endpoint.needs_pages |= buffer == 0
    return int(buffer)


@native
def keep_swap_buffer(endpoint_address: int, buffer: int) -> None:
    push_record(endpoint_address + _SWAP_BUFFERS, buffer)


@native
def get_swapped_fragment_bytes(nbytes: int) -> int:
    """Fragments are of equal size, so that each fills only lines that were just read."""
    count = max((nbytes + _CAPACITY - 1) // _CAPACITY, _FRAGMENTS_IN_FLIGHT)
    return ((nbytes - 1) // (count * LINE_PAIR) + 1) * LINE_PAIR


@native
def is_first_flight(send: Any) -> bool:
    """Return whether the next fragment of `send` is written before any of the peer's is read."""
    return bool(send.transferred < _FRAGMENTS_IN_FLIGHT * get_swapped_fragment_bytes(send.nbytes))


@native
def expect_swap_buffer(endpoint_address: int, is_expected: bool) -> None:
    as_endpoint(endpoint_address).swap_deadline = (
        read_clock() + _FRAGMENT_TIMEOUT_NS if is_expected else 0
    )


@native
def is_swap_buffer_due(endpoint_address: int) -> bool:
    deadline = as_endpoint(endpoint_address).swap_deadline
    return bool(deadline != 0 and read_clock() < deadline)
