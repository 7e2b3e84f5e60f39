"""A window in the symmetric heap, for members on several hosts: only the heap is in their reach."""

import time
from collections.abc import Iterable
from functools import partial

import numpy as np

from shmem.abi.layout import CACHE_LINE, WORD, round_up
from shmem.abi.rma import Atomic
from shmem.abi.signature import Signature
from shmem.collectives.allocation import allocate_array, free_allocation
from shmem.job.wait_monitor import PendingWait
from shmem.memory.addresses import get_address
from shmem.rma.operations import FenceOperation
from shmem.rma.transfers import issue_transfer, make_atomic
from shmem.rma.window import Window, get_control_bytes
from shmem.scheduling.operands import get_allocation
from shmem.scheduling.ordering import run_in_order
from shmem.scheduling.wait import wait_for_count
from shmem.teams.communicators import close_comm, split_comm

_MAX_POLL_SECONDS, _CHECK_SECONDS = 1e-3, 0.05


class HeapWindow(Window):
    """Its members must be all PEs, since the heap's allocations are collective over the job."""

    is_local = False

    def open_allocated(self, nbytes: int, unit: int, is_contiguous: bool) -> None:
        if self.size < self.job.n_pes:
            raise NotImplementedError(
                f"{self._call} across hosts needs a communicator of all {self.job.n_pes} ranks"
            )
        sizes, units = self._exchange(nbytes, unit)
        start = round_up(get_control_bytes(self.size), CACHE_LINE)
        self._array = allocate_array(start + max(sizes), np.uint8, "C", 0, None)
        self._words, self._data = self._array[:start].view(np.int64), self._array[start:]
        self._set_members([0] * self.size, sizes, units, [get_address(self._array)] * self.size)
        self.memory = self._data[:nbytes]
        # Fences have no order with the calls on the program's communicator, which it may also free.
        split = partial(split_comm, self.job, self._comm, range(self.size), Signature(self._call))
        fence_comm = run_in_order(self.job, [self._comm], split)
        assert fence_comm
        fence_comm.timeout, self._comm = self._comm.timeout, fence_comm

    def open_existing(self, memory: np.ndarray, unit: int) -> None:
        raise NotImplementedError(f"{self._call} does not work across hosts: use Win.Allocate")

    def close(self, call: str) -> None:
        self.leave()
        free_allocation(self.job, get_allocation(self.job, self._array, call))
        close_comm(self.job, self._comm)
        self._release()

    def get_memory(self, rank: int) -> np.ndarray | None:
        return self.memory if rank == self.rank else None

    def transfer(
        self,
        call: str,
        rank: int,
        offset: int,
        data: np.ndarray,
        is_put: bool,
        ranges: Iterable[tuple[int, int]] | None = None,
    ) -> None:
        for start, nbytes in ranges or [(0, data.size)]:
            local, remote = data[start:][:nbytes], self._data[offset + start :][:nbytes]
            operands = (remote, local) if is_put else (local, remote)
            issue_transfer(call, None, *operands, self.members[rank].pe, is_put=is_put)

    def _apply(self, operation: Atomic, rank: int, offset: int, value: int) -> int:
        word, pe = self._words[offset // WORD :][:1], self.members[rank].pe
        update = make_atomic(
            self.job, self._call, "window", operation, word, pe, value, is_fetching=True
        )
        old_value = int(update.fetch(self.job))
        FenceOperation(pe).run(self.job)
        return old_value

    def add(self, rank: int, offset: int, amount: int) -> int:
        return self._apply(Atomic.ADD, rank, offset, amount)

    def swap(self, rank: int, offset: int, value: int) -> int:
        return self._apply(Atomic.SET, rank, offset, value)

    def advance(self, rank: int, offset: int) -> None:
        self.add(rank, offset, 1)

    def wait(self, call: str, rank: int, offset: int, value: int, actor: int | None = None) -> None:
        """Poll another member's word, since an atomic wakes only the PE that it changes."""
        needs = None if actor is None else [self.members[actor].pe]
        if rank == self.rank:
            return wait_for_count(self.job, call, needs, get_address(self._array) + offset, value)
        is_over = False
        wait = PendingWait(call, lambda: needs, lambda: is_over)
        checked_at = wait.started
        try:
            while self._apply(Atomic.FETCH, rank, offset, 0) < value:
                if (now := time.monotonic()) - checked_at > _CHECK_SECONDS:
                    checked_at = now
                    self.job.monitor.check_wait(wait)
                time.sleep(min((now - wait.started) / 8, _MAX_POLL_SECONDS))
        finally:
            is_over = True

    def fence(self, call: str, count: int | None = None) -> None:
        self._call = call
        self._exchange(0)
