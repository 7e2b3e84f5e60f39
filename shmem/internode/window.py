"""The MPI window that gives remote PEs access to each other's heaps.

The window is dynamic, with one passive epoch for the whole job. Every access is flushed before its
call returns, which gives the ordering of fences and barriers. Offsets are segment offsets.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shmem.abi.layout import PE_STATE_BYTES, PeState
from shmem.internode.eager import EagerChannel
from shmem.internode.proxy import ProxyThread
from shmem.internode.registration import RegisteredRegions
from shmem.job.job import Job
from shmem.memory.heap import Allocation, find_base_allocation, get_exposure_slot
from shmem.system.errors import ShmemError
from shmem.system.interrupts import defer_signals

# Open MPI makes one access per row, which costs more than reading a gap of this size.
_BYTES_PER_ACCESS = 1024
_WAKEUP_INTERVAL_SECONDS = 200e-6  # the target polls actively for a little longer
_ONE_BYTE = np.ones(1, np.uint8)
_CLAIMED, _FREE = np.ones(1, np.int64), np.zeros(1, np.int64)


class Window:
    def __init__(
        self, mpi: Any, communicator: Any, eager: EagerChannel, segment_address: int
    ) -> None:
        """Collective. If MPI cannot create a window, only one-sided calls fail."""
        self._mpi = mpi
        self._eager = eager
        error_message = None
        try:
            self._window = mpi.Win.Create_dynamic(comm=communicator)
            self._window.Set_errhandler(mpi.ERRORS_RETURN)
            if self._window.model != mpi.WIN_UNIFIED:
                error_message = "its windows are copies of the memory"
            self._window.Lock_all(mpi.MODE_NOCHECK)
        except mpi.Exception as error:
            error_message = str(error)
        results = communicator.allgather((segment_address, error_message))
        self._segments, error_messages = zip(*results, strict=True)
        self._error_message = next(filter(None, error_messages), None)
        self._integers = {1: mpi.INT8_T, 2: mpi.INT16_T, 4: mpi.INT32_T, 8: mpi.INT64_T}
        self._proxy: ProxyThread | None = None
        self._wakeup_times: dict[int, float] = {}

    def attach(self, job: Job, allocation: Allocation) -> bool:
        """Attach this PE's copy of `allocation`, and return whether that succeeded."""
        if self._error_message:
            return False
        try:
            if not self._proxy:
                with defer_signals():  # the threads start together or not at all
                    self._open(job)
            self._regions.attach(allocation.offset, allocation.offset + allocation.length)
        except self._mpi.Exception:
            return False
        return True

    def _open(self, job: Job) -> None:
        self._job, layout, memory = job, job.layout, job.segment.buffer
        self._state = memory[layout.get_pe_state_offset(job.pe) :][:PE_STATE_BYTES]
        self._window.Attach(self._state)
        heap = memory[layout.heap(job.pe) : layout.arena(job.pe)]
        self._regions = RegisteredRegions(self._window, heap, layout.heap_size)
        job.heap.deregister = self._regions.detach
        self._eager.serve_window(self._window)
        self._proxy = ProxyThread(job)

    def stop_accessing(self) -> None:
        """End the epoch. Every PE must have finalized, and must still be serving its window."""
        if self._proxy:
            self._proxy.stop()
            self._eager.stop_syncing()
        for pe in self._wakeup_times:
            self._eager.send_final_wakeup(pe)
        if not self._error_message:
            self._window.Unlock_all()

    def free(self) -> None:
        """Free the window. Collective, after `stop_accessing` on every PE."""
        if self._proxy:
            self._regions.detach(0, self._job.layout.heap_size)
            self._window.Detach(self._state)
        if not self._error_message:
            self._window.Free()

    def access[T](
        self, call: str, pe: int, remote: np.ndarray, method: Callable[..., T], *arguments: Any
    ) -> T:
        """Run `method(pe, allocation, *arguments)`, a method below, on the proxy thread."""
        allocation = find_base_allocation(remote)
        assert allocation is not None
        if self._error_message:
            raise ShmemError(
                f"{call} cannot reach PE {pe} on another host, since the MPI library makes no "
                f"usable window ({self._error_message}). Enable its one-sided support, or use "
                "collectives and messages."
            )
        if pe in allocation.unattached or not self._proxy:
            raise ShmemError(
                f"{call} cannot reach PE {pe} on another host, since MPI could not attach the "
                "array to its window. Raise `ulimit -l` on the hosts, or allocate less."
            )
        self._eager.sync_window()  # a write may be the flag for this PE's earlier stores
        result: T = self._proxy.run(call, pe, method, pe, allocation, *arguments)
        self._eager.sync_window()  # a read may have seen the flag for a write to this PE
        return result

    def read(self, pe: int, allocation: Allocation, starts: np.ndarray, rows: np.ndarray) -> None:
        """Fill each row of bytes in `rows` from its offset in `starts`."""
        low, high = starts.min(keepdims=True), starts.max() + rows.shape[1]
        if starts.size > 1 and high - low <= starts.size * _BYTES_PER_ACCESS:
            span = np.empty((1, high - low[0]), np.uint8)
            self._copy(self._window.Rget, pe, low, span)
            rows[:] = sliding_window_view(span[0], rows.shape[1])[starts - low]
        else:
            self._copy(self._window.Rget, pe, starts, rows)

    def write(self, pe: int, allocation: Allocation, starts: np.ndarray, rows: np.ndarray) -> None:
        self._mark_exposed(pe, allocation)
        self._copy(self._window.Rput, pe, starts, rows)
        self._send_wakeup(pe, has_written=True)

    def store(self, pe: int, allocation: Allocation, offset: int, word: np.ndarray) -> None:
        """Write an aligned integer, which may be a flag."""
        self._mark_exposed(pe, allocation)
        self._replace(pe, offset, self._load(pe, offset, word.dtype), word)
        self._send_wakeup(pe, has_written=True)

    def modify(
        self,
        pe: int,
        allocation: Allocation,
        offset: int,
        dtype: np.dtype,
        update: Callable[[np.ndarray], Any],
        reads_first: bool,
    ) -> Any:
        """Apply `update` to an integer atomically, through a copy, and return its result.

        With `reads_first`, no lock is taken if `update` leaves the value unchanged, as in polling.
        """
        if reads_first:
            old = self._load(pe, offset, dtype)
            result = update(new := old.copy())
            if new[0] == old[0]:
                return result
        self._mark_exposed(pe, allocation)
        state = self._job.layout.get_pe_state_offset(pe)
        claim = state + PeState.atomic_claim.offset
        user_count = state + PeState.atomic_user_count.offset
        # A remote PE holds the claim for a few accesses; a local PE counts for one instruction.
        self._wait_until_zero(lambda: self._swap(pe, claim, _CLAIMED))
        self._wait_until_zero(lambda: self._load(pe, user_count, _FREE.dtype)[0])
        old = self._load(pe, offset, dtype)
        result = update(new := old.copy())
        self._replace(pe, offset, old, new)
        self._swap(pe, claim, _FREE)
        self._send_wakeup(pe, has_written=True)
        return result

    def _mark_exposed(self, pe: int, allocation: Allocation) -> None:
        """Do what `Heap.expose` does, on a remote PE."""
        if pe not in allocation.exposed_on:
            state = self._job.layout.get_pe_state_offset(pe)
            slot = state + PeState.exposed.offset + get_exposure_slot(allocation)
            self._complete(pe, self._window.Rput(_ONE_BYTE, pe, self._prepare_access(pe, slot)))
            allocation.exposed_on |= {pe}

    def _copy(
        self, transfer: Callable[..., Any], pe: int, starts: np.ndarray, rows: np.ndarray
    ) -> None:
        heap, length = self._job.layout.heap(pe), rows.shape[1]
        starts = starts - heap
        low = int(starts.min())
        for start, stop in self._regions.split(low, int(starts.max()) + length):
            if starts.size == 1:
                chunk = rows[0, start - low : stop - low]
                self._complete(pe, transfer(chunk, pe, self._prepare_access(pe, heap + start)))
                continue
            begins, ends = starts.clip(start, stop), (starts + length).clip(start, stop)
            if (indices := np.flatnonzero(begins < ends)).size:
                lengths, begins = (ends - begins)[indices].tolist(), begins[indices]
                origin_type, target_type = (
                    self._mpi.BYTE.Create_hindexed(lengths, offsets.tolist()).Commit()
                    for offsets in (indices * length + begins - starts[indices], begins - start)
                )
                target = self._prepare_access(pe, heap + start), 1, target_type
                self._complete(pe, transfer((rows, 1, origin_type), pe, target))
                origin_type.Free()
                target_type.Free()

    def _load(self, pe: int, offset: int, dtype: np.dtype) -> np.ndarray:
        """Use a get: MPI may implement an atomic fetch as a swap, which could undo a CPU write."""
        word = np.empty(1, dtype)
        self._eager.wait_until(self._window.Rget(word, pe, self._prepare_access(pe, offset)).Test)
        return word

    def _replace(self, pe: int, offset: int, old: np.ndarray, new: np.ndarray) -> None:
        """Use an accumulate: a put's memcpy can store twice, and so undo the owner's reset."""
        if new[0] != old[0]:
            operator = self._mpi.MAX if new[0] > old[0] else self._mpi.MIN
            value, target = (new, self._integers[new.itemsize]), self._prepare_access(pe, offset)
            self._complete(pe, self._window.Raccumulate(value, pe, target, operator))

    def _swap(self, pe: int, offset: int, word: np.ndarray) -> int:
        old, target = np.empty_like(word), self._prepare_access(pe, offset)
        self._complete(pe, self._window.Rget_accumulate(word, old, pe, target, self._mpi.REPLACE))
        return int(old[0])

    def _prepare_access(self, pe: int, offset: int) -> int:
        """Wake `pe` if it may be idle, and return the address of `offset` in its process."""
        if time.monotonic() - self._wakeup_times.get(pe, 0) > _WAKEUP_INTERVAL_SECONDS:
            self._send_wakeup(pe, has_written=False)
        address: int = self._segments[pe] + offset
        return address

    def _send_wakeup(self, pe: int, has_written: bool) -> None:
        self._eager.send_wakeup(pe, has_written)
        self._wakeup_times[pe] = time.monotonic()

    def _complete(self, pe: int, request: Any) -> None:
        self._eager.wait_until(request.Test)
        self._window.Flush(pe)

    def _wait_until_zero(self, read_word: Callable[[], int]) -> None:
        def is_over() -> bool:
            if failure := self._job.failure():
                raise failure
            return not read_word()

        self._eager.wait_until(is_over)
