"""One-sided operations on a remote PE, through its MPI window.

A remote array is a view of the replica, and provides only addresses. Atomic and lock operations
apply the shared-memory primitives to a copy of the word, under the PE's atomic domain lock.
"""

import ctypes
import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from shmem.abi.rma import Atomic, LockOperation, LockStatus
from shmem.internode.active_messages import sleep_with_backoff
from shmem.internode.connection import get_connection
from shmem.internode.proxy import WAIT_CHECK_SECONDS
from shmem.jit.rma_library import get_rma_library
from shmem.job.job import Job
from shmem.job.wait_monitor import PendingWait
from shmem.memory.addresses import get_address
from shmem.memory.dtype_gaps import split_at_gaps
from shmem.rma.operations import (
    AtomicOperation,
    ElementSelection,
    LockWord,
    RmaOperation,
    copy_elements,
)
from shmem.scheduling.operation import LoweringContext

_BATCH_SIZE = 4096  # runs in one access
_INTEGER_DTYPES = {width: np.dtype(f"i{width}") for width in (1, 2, 4, 8)}


def _find_contiguous_runs(job: Job, elements: ElementSelection) -> tuple[int, Iterator[np.ndarray]]:
    """Return the length of the contiguous runs in `elements`, and batches of their offsets."""
    view, part = elements
    shape, strides, length = list(view.shape), list(view.strides), view.itemsize
    while shape and not part and (strides[-1] == length or shape[-1] == 1):
        length *= shape.pop()
        strides.pop()
    start = get_address(view) - job.segment.address
    if not shape:
        return length, iter([np.array([start])])
    runs = range(math.prod(shape))[part or slice(None)]
    batches = (runs[first : first + _BATCH_SIZE] for first in range(0, len(runs), _BATCH_SIZE))
    indices = (np.arange(batch.start, batch.stop, batch.step) for batch in batches)
    return length, (start + np.dot(strides, np.unravel_index(each, shape)) for each in indices)


class MpiRma(RmaOperation):
    def emit(self, lowering: LoweringContext) -> None:
        lowering.builder.call(lambda: self.run(lowering.job))

    def run(self, job: Job) -> None:
        owner = job.heap.locate(get_address(self._target.view))
        is_put = owner is not None and owner[0] == self._pe
        remote, local = (self._target, self._source) if is_put else (self._source, self._target)
        # A window access moves whole elements, so each run of fields is a separate transfer.
        for views in zip(split_at_gaps(remote.view), split_at_gaps(local.view), strict=True):
            remote, local = remote._replace(view=views[0]), local._replace(view=views[1])
            self._transfer(job, remote, local, is_put)

    def _transfer(
        self, job: Job, remote: ElementSelection, local: ElementSelection, is_put: bool
    ) -> None:
        if not (nbytes := self._count * local.view.itemsize):
            return
        # A word may be a flag, so the local side is read or written in one step, through a copy.
        in_place = local.view.flags.c_contiguous and nbytes not in _INTEGER_DTYPES
        packed = local if in_place else ElementSelection(np.empty(self._count, local.view.dtype))
        if is_put and not in_place:
            copy_elements(packed, local)
        self._transfer_runs(job, remote, packed.view.view(np.uint8), is_put)
        if not is_put and not in_place:
            copy_elements(local, packed)

    def _transfer_runs(
        self, job: Job, remote: ElementSelection, data: np.ndarray, is_put: bool
    ) -> None:
        window = get_connection(job).window
        access = partial(window.access, self._call, self._pe, remote.view)
        length, batches = _find_contiguous_runs(job, remote)
        rows = data.reshape(-1, length)
        for starts in batches:
            batch, rows = rows[: starts.size], rows[starts.size :]
            if not is_put:
                access(window.read, starts, batch)
            elif data.size == length and length in _INTEGER_DTYPES and starts[0] % length == 0:
                access(window.store, int(starts[0]), data.view(_INTEGER_DTYPES[length]))
            else:
                access(window.write, starts, batch)


def _modify_element(
    job: Job,
    call: str,
    pe: int,
    element: np.ndarray,
    primitive: Callable[[int, int], object],
    reads_first: bool,
) -> int:
    """Return the result of `primitive(element address, result address)` on a copy of `element`.

    `primitive` takes the replica's atomic domain lock, which is never contended.
    """

    def update_copy(copy: np.ndarray) -> int:
        result = ctypes.c_int64()
        primitive(get_address(copy), ctypes.addressof(result))
        return result.value

    window = get_connection(job).window
    offset, dtype = get_address(element) - job.segment.address, _INTEGER_DTYPES[element.itemsize]
    return window.access(call, pe, element, window.modify, offset, dtype, update_copy, reads_first)


class MpiAtomic(AtomicOperation):
    def emit(self, lowering: LoweringContext) -> None:
        lowering.builder.call(lambda: self.run(lowering.job))

    def _fetch_word(self, job: Job) -> int:
        def update(element: int, result: int) -> None:
            library = get_rma_library()
            library.apply(library.try_update, *self.arguments(element), self.pe, result)

        # An addition seldom leaves the value unchanged, and a set only when it polls a spin lock.
        reads_first = self.operation != Atomic.ADD and (
            self.operation != Atomic.SET or self.is_fetching
        )
        return _modify_element(job, self.call, self.pe, self.element, update, reads_first)


class MpiLockWord(LockWord):
    def apply(self, operation: LockOperation) -> int:
        run = self._poll if operation == LockOperation.TRY else self._run_primitive
        return run(get_rma_library().try_lock_operation, int(operation))

    def wait_for_ticket(self, ticket: int) -> int:
        """Poll the lock, so that its holder need not know the waiters of other hosts."""
        is_over = False
        wait = PendingWait(self.call, lambda: None, lambda: is_over)
        checked_at = wait.started
        try:
            while not (status := self._poll(get_rma_library().poll_lock_ticket, ticket)):
                if (now := time.monotonic()) - checked_at > WAIT_CHECK_SECONDS:
                    checked_at = now
                    self.job.monitor.check_wait(wait)
                sleep_with_backoff(now - wait.started)
        finally:
            is_over = True
        return status

    def _poll(self, primitive: int, argument: int) -> int:
        """Confirm ABANDONED with a second read: the holder may have unlocked, then finalized."""
        previous_status = LockStatus.BUSY.value
        while True:
            status = self._run_primitive(primitive, argument, reads_first=True)
            if status < LockStatus.ABANDONED or status == previous_status:
                return status
            previous_status = status

    def _run_primitive(self, primitive: int, argument: int, reads_first: bool = False) -> int:
        def update(word: int, result: int) -> None:
            get_rma_library().apply(primitive, word, argument, result)

        return _modify_element(self.job, self.call, 0, self.word, update, reads_first)
