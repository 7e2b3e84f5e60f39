"""Opening and closing the communicators of teams and queues."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from shmem import dispatch
from shmem.abi.layout import CommHeader
from shmem.abi.signature import Signature
from shmem.collectives.control_exchange import exchange_words
from shmem.collectives.lowering import complete_synchronizations
from shmem.job.communicator import Communicator
from shmem.job.job import Job, JobLocal
from shmem.job.tuning import Tuning
from shmem.scheduling.call_scope import exclude_error
from shmem.scheduling.ordering import run_in_order
from shmem.system.error_scope import call_on_error
from shmem.system.errors import HeapError, format_pes
from shmem.teams.handshake import TeamHandshake

MAX_COMMS = 4096
# MPI programs may hold thousands of communicators. So on one host, all but a PE's first ones are
# *compact*: they have small tile buffers. Each member marks its offset if it has too many.
_FULL_SIZE_COMMS = 64
_COMPACT_TILE = 16 << 10
_COMPACT_FLAG = 1
# Committing and releasing pages is most of a communicator's cost. Peers may still hold the latest.
_MAX_FREE_COMMS = 2
_NO_OFFSET = -1
_REFCOUNT_OFFSET = CommHeader.reference_count.offset

_handshake = JobLocal(TeamHandshake)
_free_offsets = JobLocal(lambda job: deque[int]())  # of the most recently closed communicators


def open_comm(
    job: Job, members: Sequence[int], call: str, timeout: float | None = None
) -> Communicator:
    """Create a communicator of `members`. Collective over `members` only."""
    exchange = partial(_handshake.get(job).exchange, call, members, timeout)
    comm = _create_comm(job, members, call, hash(tuple(members)), exchange)
    comm.timeout = timeout
    return comm


def split_comm(
    job: Job, parent: Communicator, ranks: Sequence[int], signature: Signature, count: int = 0
) -> Communicator | None:
    """Return a communicator of the members `ranks` of `parent`, or None on the other members.

    Collective over `parent`, whose order ticket the caller holds. So this call needs no ordering
    against other threads' calls on other teams.
    """
    if parent.rank not in ranks:
        exchange_words(job, parent, signature, count, _NO_OFFSET)
        make_comm_name(job, parent.name, ())
        return None

    def exchange(own_offset: int) -> list[int]:
        offsets = exchange_words(job, parent, signature, count, own_offset)
        return [offsets[rank] for rank in ranks]

    members = [parent.members[rank] for rank in ranks]
    try:
        return _create_comm(job, members, signature.call, parent.name, exchange)
    except HeapError as error:  # after the exchange, which non-members have completed too
        exclude_error(error, parent)
        raise


def make_comm_name(job: Job, origin: int, members: Sequence[int]) -> int:
    """Return a new name that is equal on all members, since they count an `origin` alike."""
    count = job.opened_comm_counts[origin] = job.opened_comm_counts[origin] + 1
    return hash((origin, count, *members))


def _create_comm(
    job: Job, members: Sequence[int], call: str, origin: int, exchange: Callable[[int], list[int]]
) -> Communicator:
    """Allocate buffers and `exchange` their offsets."""
    name = make_comm_name(job, origin, members)
    offset, heap_error = _NO_OFFSET, None
    is_compact = len(job.comms) > _FULL_SIZE_COMMS and job.world.shares_memory
    with call_on_error(job.abort):
        try:
            offset = _allocate_comm(job, len(members), is_compact)
        except HeapError as error:
            heap_error = error
        else:
            job.transport.prepare_comm(members, call, offset)
        offsets = exchange(offset | _COMPACT_FLAG * is_compact)
    if _NO_OFFSET in offsets:
        if offset != _NO_OFFSET:
            job.transport.discard_comm(offset)
            job.arena.free(offset)
        pes = format_pes([members[rank] for rank, each in enumerate(offsets) if each == _NO_OFFSET])
        raise heap_error or HeapError(f"{call}: {pes} cannot hold another team or queue")
    tuning = _get_tuning(job, any(each & _COMPACT_FLAG for each in offsets))
    comm = job.make_comm(members, [each & ~_COMPACT_FLAG for each in offsets], name, tuning)
    job.comms[comm.address] = comm
    return comm


def _get_tuning(job: Job, is_compact: bool) -> Tuning:
    return replace(job.tuning, tile=_COMPACT_TILE) if is_compact else job.tuning


def _pop_free_comm(job: Job) -> int | None:
    free_offsets = _free_offsets.get(job)
    for offset in free_offsets.copy():
        with suppress(ValueError):  # another thread took it
            free_offsets.remove(offset)
            if not job.atomics.load(job.segment.address + offset + _REFCOUNT_OFFSET):
                return offset
            free_offsets.append(offset)
    return None


def _allocate_comm(job: Job, n_members: int, is_compact: bool) -> int:
    if len(job.comms) - job.transport.count_host_comms() >= MAX_COMMS:
        raise HeapError(
            f"PE {job.pe} is in {MAX_COMMS} teams and queues, which is the limit. Destroy some."
        )
    if (offset := _pop_free_comm(job)) is None:
        nbytes = _get_tuning(job, is_compact).comm_bytes
        offset = job.arena.allocate(nbytes)
        try:
            job.arena.reserve(offset, nbytes, sharers=n_members)
        except HeapError:
            job.arena.free(offset)
            raise
    CommHeader.from_address(job.segment.address + offset).reference_count = n_members
    job.clear_headers(offset)
    return offset


def release_comm(job: Job, comm: Communicator) -> None:
    """Give up the memory of the closed `comm`."""
    comm.programs.clear()
    for pe, header_address in zip(comm.members, comm.comm_headers, strict=True):
        job.transport.release_comm(pe, header_address)
    offset, free_offsets = (
        comm.comm_headers[comm.rank] - job.segment.address,
        _free_offsets.get(job),
    )
    if comm.shape.tuning.tile < job.tuning.tile:
        return job.arena.retire_comm(offset)
    free_offsets.append(offset)
    if len(free_offsets) > _MAX_FREE_COMMS:
        with suppress(IndexError):
            job.arena.retire_comm(free_offsets.popleft())


def close_comm(
    job: Job, comm: Communicator, release: Callable[[Job, Communicator], None] = release_comm
) -> None:
    """Close `comm` after this PE's own calls on it, and pass it to `release`."""

    def close() -> None:
        complete_synchronizations(job, comm)
        comm.closed = True
        dispatch.forget_comm(comm)
        del job.comms[comm.address], job.opened_comm_counts[comm.name]
        release(job, comm)

    # Cleanup must not mask a failure; the memory is then released with the job.
    if not (comm.closed or job.has_ended or job.has_failed):
        run_in_order(job, [comm], close)
