"""Windows: memory of any size on each member of a communicator, with locks and epochs.

An access is complete when it returns. `native.dispatch.window_sync` has fast paths.
"""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from shmem.abi.signature import Signature
from shmem.abi.window import (
    COMPLETIONS,
    MEMBER_BYTES,
    PEER_COUNTER_BYTES,
    PEER_COUNTERS,
    POSTS,
    STATE_BYTES,
    LockType,
    WindowControl,
    WindowMember,
    WindowState,
)
from shmem.collectives.control_exchange import exchange_words
from shmem.job.communicator import Communicator
from shmem.job.job import Job, JobLocal
from shmem.job.wait_monitor import format_pes
from shmem.memory.addresses import get_address
from shmem.memory.heap import Allocation
from shmem.rma.operations import FenceOperation
from shmem.scheduling.ordering import run_in_order
from shmem.scheduling.wait import wait_for_count
from shmem.system import linux
from shmem.system.error_scope import call_on_error
from shmem.system.errors import HeapError, PeerError

_NEXT_TICKET, _ACCUMULATE_LOCK = (
    WindowControl.next_ticket.offset,
    WindowControl.accumulate_lock.offset,
)
_READ_TURN, _WRITE_TURN = WindowControl.read_turn.offset, WindowControl.write_turn.offset
_FENCE_COUNT, _WAITER_COUNT = WindowControl.fence_count.offset, WindowControl.waiter_count.offset
_LEFT_COUNT = WindowControl.left_count.offset
_FAILED = -1  # in place of an offset


def allocate_shared_bytes(job: Job, nbytes: int, sharers: int = 1) -> np.ndarray:
    """Return zeros in this PE's arena, which its peers can address while the array lives."""
    offset = job.arena.allocate(nbytes)
    memory = np.ndarray(nbytes, np.uint8, job.segment.buffer, offset)
    weakref.finalize(memory, job.arena.defer_free, offset).atexit = False
    job.arena.reserve(offset, nbytes, sharers)
    memory.fill(0)
    return memory


def get_control_bytes(size: int) -> int:
    return PEER_COUNTERS + PEER_COUNTER_BYTES * size


class _OpenWindows:
    """Keeps a job's windows alive, and this PE's private memory in them until no peer needs it."""

    is_busy = False

    def __init__(self, job: Job) -> None:
        self.job, self.windows = job, set[Window]()
        job.background.add(self)

    def quiesce(self, allocation: Allocation) -> None:
        """No access outlasts its call."""

    def shut_down(self) -> None:
        windows = [] if self.job.has_failed else [each for each in self.windows if each.is_local]
        for window in windows:
            window.leave()
        for window in windows:
            if window.is_private:
                call = "finalize, with a window that was not freed"
                window.wait(call, window.rank, _LEFT_COUNT, window.size)


_open_windows = JobLocal(_OpenWindows)


class Window:
    """A window whose members share a host. One of the `open_` methods gives it memory."""

    is_local = True
    is_private = False  # whether peers reach this PE's memory only through the kernel

    def __init__(self, job: Job, comm: Communicator, call: str) -> None:
        self.job, self.rank, self.size, self._comm, self._call = (
            job,
            comm.rank,
            comm.size,
            comm,
            call,
        )
        self.record = np.zeros(STATE_BYTES + comm.size * MEMBER_BYTES, np.uint8)
        self.state = WindowState.from_buffer(self.record)
        self.state.size, self.state.rank = comm.size, comm.rank
        self.members = list((WindowMember * comm.size).from_buffer(self.record, STATE_BYTES))
        self.ranks = {pe: rank for rank, pe in enumerate(comm.members)}
        self.memory = np.empty(0, np.uint8)
        self._owners: list[np.ndarray] = []  # of memory that the members access

    def _exchange(self, *words: int) -> list[list[int]]:
        """Return, for each of `words`, its value on every member."""
        job, comm, signature = self.job, self._comm, Signature(self._call)
        values = run_in_order(job, [comm], lambda: exchange_words(job, comm, signature, 0, *words))
        return [values[index :: len(words)] for index in range(len(words))]

    def _allocate(self, nbytes: int, sharers: int) -> list[int]:
        """Allocate on every member, and return the addresses. Raise on all if any member fails."""
        heap_error, offset = None, _FAILED
        try:
            self._owners.append(memory := allocate_shared_bytes(self.job, nbytes, sharers))
            offset = get_address(memory) - self.job.segment.address
        except HeapError as error:
            heap_error = error
        [offsets] = self._exchange(offset)
        if _FAILED in offsets:
            pes = [pe for pe, rank in self.ranks.items() if offsets[rank] == _FAILED]
            raise heap_error or HeapError(f"there is no memory for the window on {format_pes(pes)}")
        return [self.job.segment.address + offset for offset in offsets]

    def _open(self, addresses: Sequence[int], sizes: Sequence[int], units: Sequence[int]) -> None:
        controls = self._allocate(get_control_bytes(self.size), 1)
        self._set_members(addresses, sizes, units, controls)
        self.state.segment_start = self.job.segment.address

    def _set_members(self, *columns: Sequence[int]) -> None:
        for member, *values in zip(self.members, self.ranks, *columns, strict=True):
            member.pe, member.address, member.nbytes, member.unit, member.control = values
        _open_windows.get(self.job).windows.add(self)

    def open_allocated(self, nbytes: int, unit: int, is_contiguous: bool) -> None:
        """Allocate the memory. With `is_contiguous`, the members' ranges are adjacent."""
        sizes, units = self._exchange(nbytes, unit)
        if is_contiguous:
            start = self._allocate(0 if self.rank else sum(sizes), 1)[0]
            addresses = [start + sum(sizes[:rank]) for rank in range(self.size)]
        else:
            addresses = self._allocate(nbytes, max(1, sum(sizes) // max(nbytes, 1)))
        self._open(addresses, sizes, units)
        self.memory = self._view_shared(self.rank)

    def open_existing(self, memory: np.ndarray, unit: int) -> None:
        """Use the bytes `memory`. Raise NotImplementedError on all members if one is refused."""
        job, address = self.job, get_address(memory)
        is_shared = address in job.addresses or not memory.size
        if (allocation := job.heap.get_allocation(memory, address, "memory")) is not None:
            job.heap.expose(allocation, job.pe)
        probe = np.zeros(1, np.uint8)
        pids, locations, sizes, units, probes = self._exchange(
            0 if is_shared else os.getpid(),
            address - job.segment.address if is_shared else address,
            memory.size,
            unit,
            get_address(probe),
        )
        addresses = [
            location if pid else job.segment.address + location
            for pid, location in zip(pids, locations, strict=True)
        ]
        pids[self.rank] = 0
        try:
            for pid, remote_probe in zip(pids, probes, strict=True):
                for is_write in (False, True) if pid else ():
                    linux.copy_process_memory(
                        pid, get_address(probe), remote_probe, [(0, 1)], is_write
                    )
            error_number = 0
        except OSError as error:
            error_number = error.errno or 1
        if error_number := max(self._exchange(error_number)[0]):
            raise NotImplementedError(
                f"{self._call} on private memory needs process_vm_readv and process_vm_writev, "
                f"which the kernel refuses ({os.strerror(error_number)}). Use Win.Allocate, or "
                "memory from MPI.Alloc_mem."
            )
        for member, pid in zip(self.members, pids, strict=True):
            member.pid = pid
        self.memory, self.is_private = memory, not is_shared
        self._open(addresses, sizes, units)

    def close(self, call: str) -> None:
        """Wait for all members, and release the memory once no view of it remains. Collective."""
        with call_on_error(self.job.abort):
            self.leave()
            self.wait(call, self.rank, _LEFT_COUNT, self.size)
        self._release()

    def leave(self) -> None:
        """Release this PE's locks, and tell each member that this PE is done with its memory."""
        for rank, member in enumerate(self.members):
            if member.lock_type:
                self.unlock(rank)
            self.advance(rank, _LEFT_COUNT)

    def _release(self) -> None:
        self.state.segment_start = 0
        _open_windows.get(self.job).windows.discard(self)
        self.memory, self._owners = np.empty(0, np.uint8), []

    def _view_shared(self, rank: int) -> np.ndarray:
        member, segment = self.members[rank], self.job.segment
        for owner in self._owners:  # a view of it keeps it allocated
            if 0 <= (start := member.address - get_address(owner)) <= len(owner) - member.nbytes:
                return owner[start : start + member.nbytes]
        offset = member.address - segment.address if member.nbytes else 0
        return np.ndarray(member.nbytes, np.uint8, segment.buffer, offset)

    def get_memory(self, rank: int) -> np.ndarray | None:
        """Return the bytes of `rank`, or None if only `transfer` reaches them."""
        if rank == self.rank:
            return self.memory
        return None if self.members[rank].pid else self._view_shared(rank)

    def transfer(
        self,
        call: str,
        rank: int,
        offset: int,
        data: np.ndarray,
        is_put: bool,
        ranges: Iterable[tuple[int, int]] | None = None,
    ) -> None:
        """Copy `data`, or its (offset, nbytes) `ranges`, to or from byte `offset` of `rank`."""
        member = self.members[rank]
        try:
            local, remote = get_address(data), member.address + offset
            linux.copy_process_memory(member.pid, local, remote, ranges or [(0, data.size)], is_put)
        except OSError as error:
            self.job.fail(PeerError(f"{call} cannot reach the memory of PE {member.pe}: {error}"))

    def add(self, rank: int, offset: int, amount: int) -> int:
        """Add `amount` to a control word of `rank`, and return its old value."""
        return self.job.atomics.fetch_add(self.members[rank].control + offset, amount)

    def swap(self, rank: int, offset: int, value: int) -> int:
        return self.job.atomics.exchange(self.members[rank].control + offset, value)

    def advance(self, rank: int, offset: int) -> None:
        """Add 1 to a control word of `rank`, and wake the PEs that wait for it."""
        self.add(rank, offset, 1)
        if self.job.atomics.load(self.members[rank].control + _WAITER_COUNT):
            for pe in self.ranks:
                FenceOperation(pe).run(self.job)

    def wait(self, call: str, rank: int, offset: int, value: int, actor: int | None = None) -> None:
        """Wait until a control word of `rank` reaches `value`. Only rank `actor` adds to it."""
        address = self.members[rank].control + offset
        if self.job.atomics.load(address) < value:
            needs = None if actor is None else [self.members[actor].pe]
            self.add(rank, _WAITER_COUNT, 1)
            try:
                wait_for_count(self.job, call, needs, address, value)
            finally:
                self.add(rank, _WAITER_COUNT, -1)

    def fence(self, call: str, count: int | None = None) -> None:
        """Wait for all members. `count` is the fence count, if the fast path has advanced it."""
        with call_on_error(self.job.abort):
            if count is None:
                count = self.add(self.rank, _FENCE_COUNT, 0) + 1
                self.advance(self.rank, _FENCE_COUNT)
            for rank in range(self.size):
                self.wait(call, rank, _FENCE_COUNT, count, rank)

    def lock(self, call: str, rank: int, lock_type: int, ticket: int | None = None) -> None:
        """Acquire the lock of `rank`, with the `ticket` that the fast path has taken, if any."""
        self.members[rank].lock_type = lock_type
        if lock_type == LockType.UNCHECKED:
            return
        with call_on_error(self.job.abort):  # all later tickets wait for this one
            ticket = self.add(rank, _NEXT_TICKET, 1) if ticket is None else ticket
            is_shared = lock_type == LockType.SHARED
            self.wait(
                f"{call}(rank={rank})", rank, _READ_TURN if is_shared else _WRITE_TURN, ticket
            )
            if is_shared:
                self.advance(rank, _READ_TURN)

    def unlock(self, rank: int) -> None:
        member = self.members[rank]
        lock_type, member.lock_type = member.lock_type, LockType.NONE
        if lock_type == LockType.EXCLUSIVE:
            self.add(rank, _READ_TURN, 1)
        if lock_type == LockType.UNCHECKED:
            FenceOperation().run(self.job)
        else:
            self.advance(rank, _WRITE_TURN)

    @contextmanager
    def exclude_accumulates(self, call: str, rank: int) -> Iterator[None]:
        while self.swap(rank, _ACCUMULATE_LOCK, -1):
            self.wait(call, rank, _ACCUMULATE_LOCK, 0)
        try:
            yield
        finally:
            self.advance(rank, _ACCUMULATE_LOCK)

    def post(self, ranks: Sequence[int]) -> None:
        """Let `ranks` access this PE's memory, until each has called `complete`."""
        self.state.is_exposing = True
        for rank in ranks:
            self.members[rank].expected_completions += 1
            self.advance(rank, POSTS + self.rank * PEER_COUNTER_BYTES)

    def start(self, ranks: Sequence[int]) -> None:
        """Open an epoch of accesses to `ranks`, which may begin after `await_posts`."""
        self.state.is_accessing = True
        for rank in ranks:
            self.members[rank].expected_posts += 1
            self.members[rank].is_target = True

    def await_posts(self, call: str) -> None:
        with call_on_error(self.job.abort):
            for rank, member in enumerate(self.members):
                offset = POSTS + rank * PEER_COUNTER_BYTES
                self.wait(call, self.rank, offset, member.expected_posts, rank)

    def complete(self) -> None:
        self.state.is_accessing = False
        for rank, member in enumerate(self.members):
            if member.is_target:
                member.is_target = False
                self.advance(rank, COMPLETIONS + self.rank * PEER_COUNTER_BYTES)

    def await_completions(self, call: str) -> None:
        for rank, member in enumerate(self.members):
            offset = COMPLETIONS + rank * PEER_COUNTER_BYTES
            self.wait(call, self.rank, offset, member.expected_completions, rank)
        self.state.is_exposing = False

    def has_completions(self) -> bool:
        counters, load = self.members[self.rank].control + COMPLETIONS, self.job.atomics.load
        return all(
            load(counters + rank * PEER_COUNTER_BYTES) >= member.expected_completions
            for rank, member in enumerate(self.members)
        )
