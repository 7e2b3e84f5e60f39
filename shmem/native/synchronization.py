"""Synchronization: each member posts a header with the call's signature, and compares its peers'.

With a lag of L, a member may be L + 1 synchronizations ahead of the latest that it has verified,
and its peers as far ahead of it. So a ring of 2L + 2 staging buffers holds every header in use.
"""

from typing import Any

from shmem.abi.layout import LINE_PAIR, MAX_STAGING_COUNT, WORD, CommState, SyncHeader
from shmem.abi.signature import PROTOCOL_MASK
from shmem.native.backoff import back_off, finish_wait, ring_doorbell
from shmem.native.intrinsics import (
    as_words,
    atomic_add,
    full_fence,
    get_runtime,
    load_acquire,
    make_accessor,
    prefetch_for_write,
    store_release,
)
from shmem.native.toolchain import export, native

as_comm = make_accessor(CommState)
as_header = make_accessor(SyncHeader)

# Outcomes of a wait.
MATCHED, PROTOCOLS_DIFFER, SIGNATURES_DIFFER, STILL_WAITING = range(4)
_SEQUENCE = SyncHeader.sequence_number.offset
_HISTORY = CommState.history.offset
_HEADER_BYTES = len(SyncHeader._fields_) * WORD
_DIFFERS = 1 << 32  # added to a tree node's arrival count for a subtree that is not uniform


@native
def _locate_header(comm: Any, member: int, sequence: int) -> int:
    index = (sequence - 1) & comm.staging_mask
    return int(as_words(comm.headers)[member] + index * comm.staging_bytes)


@native
def _locate_node(comm: Any, member: int, sequence: int) -> int:
    return int(_locate_header(comm, member, sequence) + comm.staging_bytes - LINE_PAIR)


@native
def _locate_history(comm_address: int, sequence: int) -> int:
    """Locate the private copy of a posted header. Readers take the shared one from this cache."""
    return comm_address + _HISTORY + (sequence & (MAX_STAGING_COUNT - 1)) * _HEADER_BYTES


@native
def _compare_headers(first_address: int, second_address: int) -> int:
    first, second = as_header(first_address), as_header(second_address)
    difference = first.context ^ second.context
    if first.call != second.call or first.count != second.count or difference & ~PROTOCOL_MASK:
        return SIGNATURES_DIFFER
    return PROTOCOLS_DIFFER if difference else MATCHED


@native
def ring_members(comm: Any) -> None:
    full_fence()
    for member in range(comm.size):
        if member != comm.rank:
            ring_doorbell(as_words(comm.doorbells)[member])


@export
def _arrive_in_tree(comm_address: int) -> int:
    """Count this PE in its group. The last to arrive compares the group's headers and ascends.

    The node of a group is in the staging buffer of its second child. Member 0's holds the result:
    twice the sequence number, plus 1 if members must compare the headers themselves.
    """
    comm = as_comm(comm_address)
    own_header = _locate_history(comm_address, comm.sequence)
    stride, differs = 1, 0
    while stride < comm.size:
        span = stride * comm.group_members
        first = comm.rank - comm.rank % span
        child_count = (min(span, comm.size - first) + stride - 1) // stride
        if child_count > 1:
            node = _locate_node(comm, first + stride, comm.sequence)
            arrivals = atomic_add(node, 1 + differs * _DIFFERS) + 1
            if arrivals % _DIFFERS < child_count:
                return 0
            as_words(node)[0] = 0
            differs |= arrivals >= _DIFFERS
            for child in range(child_count):
                header = _locate_header(comm, first + child * stride, comm.sequence)
                differs |= _compare_headers(header, own_header) != MATCHED
        stride = span
    # A member that fails invalidates its header, possibly after its group was compared.
    differs |= load_acquire(get_runtime().failure_reporter) != 0
    store_release(_locate_node(comm, 0, comm.sequence), 2 * comm.sequence + differs)
    ring_members(comm)
    return 0


@native
def post_header(comm_address: int, call: int, count: int, context: int) -> None:
    comm = as_comm(comm_address)
    address = as_words(comm.headers)[comm.rank] + comm.next_staging
    comm.sequence += 1
    shared, private = as_header(address), as_header(_locate_history(comm_address, comm.sequence))
    shared.call = private.call = call
    shared.count = private.count = count
    shared.context = private.context = context
    store_release(address + _SEQUENCE, comm.sequence)
    comm.next_staging = (comm.sequence & comm.staging_mask) * comm.staging_bytes
    comm.next_tile = comm.tile_bytes - comm.next_tile
    if comm.group_members:
        _arrive_in_tree(comm_address)


@native
def _await_members(execution: Any, sequence: int, first: int, stop: int) -> int:
    comm, own_header = as_comm(execution.comm), _locate_history(execution.comm, sequence)
    outcome = MATCHED
    for member in range(first, stop):
        if member != comm.rank:
            header = _locate_header(comm, member, sequence)
            while load_acquire(header + _SEQUENCE) < sequence:
                if not back_off(execution.backoff):
                    return STILL_WAITING
            outcome = max(outcome, _compare_headers(header, own_header))
            if outcome == SIGNATURES_DIFFER:
                execution.detail = member
                break
    return outcome


@native
def await_synchronization(execution: Any, lag: int, first: int, stop: int) -> int:
    """Verify all but the latest `lag` synchronizations, and the latest for range(first, stop)."""
    comm, outcome = as_comm(execution.comm), MATCHED
    while comm.verified < comm.sequence - lag:
        sequence, member_count = comm.verified + 1, comm.size
        if comm.group_members:
            result = _locate_node(comm, 0, sequence)
            while load_acquire(result) < 2 * sequence:
                if not back_off(execution.backoff):
                    return STILL_WAITING
            member_count *= load_acquire(result) & 1
        outcome = _await_members(execution, sequence, 0, member_count)
        if outcome >= SIGNATURES_DIFFER:
            return outcome
        comm.verified = sequence
    if lag:
        outcome = _await_members(execution, comm.sequence, first, stop)
        if outcome >= SIGNATURES_DIFFER:
            return outcome
    execution.comm = 0
    finish_wait(execution.backoff)
    # A sleeper awaits some member's header, which that member posted without having to wait.
    if comm.group_members == 0 or first <= comm.rank < stop:
        ring_members(comm)
    # Taking the line from its readers now overlaps that with the caller's next steps.
    prefetch_for_write(as_words(comm.headers)[comm.rank] + comm.next_staging)
    return outcome
