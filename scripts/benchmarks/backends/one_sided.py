"""One-sided calls. shmem and shmem4py run the same code, since their calls are the same."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from benchmarks.measurement import Measurement
from shmem.bench.timing import BoundCall, Case, Group

from .data import bind_read

STRIDE = 2
LOCK_CHECK_COUNT = 100


class OneSidedWorkloads(Group):
    """All PEs access their right neighbors concurrently. `memory` is that of the local array."""

    library: Any

    def _make_zeros(self, length: int, cleanup: ExitStack) -> np.ndarray:
        array: np.ndarray = self.library.zeros(length, np.int64)
        cleanup.callback(self.library.free, array)
        return array

    def _make_local(self, length: int, measurement: Measurement, cleanup: ExitStack) -> np.ndarray:
        is_in_heap = measurement.memory == "heap"
        return self._make_zeros(length, cleanup) if is_in_heap else np.zeros(length, np.int64)

    def _bind_put_signal(
        self, target: np.ndarray, source: np.ndarray, pe: int, cleanup: ExitStack
    ) -> tuple[Callable[[], None], Callable[[int], object]]:
        """Return a put that also increments a signal, and a wait on this PE's signal."""
        library, signal = self.library, self.library.new_signal()
        cleanup.callback(library.del_signal, signal)
        send = partial(library.put_signal, target, source, pe, signal, 1, library.SIGNAL_ADD)
        return send, partial(library.signal_wait_until, signal, library.CMP_GE)

    def make_one_sided_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        name = measurement.operation
        if name.startswith("atomic"):
            return self._make_atomic_case(measurement, cleanup)
        if name == "lock":
            return self._make_lock_case(cleanup)
        length, step = -(-measurement.size // 8), STRIDE if name in ("iput", "iget") else 1
        remote = self._make_zeros(length * step, cleanup)
        local = self._make_local(length * step, measurement, cleanup)
        is_put = "put" in name
        target, source = (remote, local) if is_put else (local, remote)
        right, indices = (self.pe + 1) % self.n_pes, np.arange(length * step)
        sender = (self.pe - 1) % self.n_pes if is_put else right

        def write_input() -> None:
            np.add(indices, 1 + self.pe, out=source)

        def count_errors() -> int:
            self.barrier()
            return int(np.count_nonzero((target != indices + 1 + sender)[::step]))

        write_input()
        self.barrier()
        if name == "put_signal":
            send, wait = self._bind_put_signal(target, source, right, cleanup)
            call, args = self._bind_ping_pong(send, wait)
        else:
            strides = (step, step, length) if step > 1 else ()
            call, args = getattr(self.library, name), (target, source, right, *strides)
        read_target = bind_read(target[::step])

        def read_after_barrier() -> None:  # the sender's put has completed only then
            self.barrier()
            read_target()

        read = read_after_barrier if name in ("put", "iput") else read_target
        return Case(call, args, measurement.size, write_input, count_errors, 1, read)

    def _bind_ping_pong(self, send: Callable[[], None], wait: Callable[[int], object]) -> BoundCall:
        """Bind a call that passes a block once around the ring, starting at PE 0."""
        rounds = count(1)

        def send_and_wait() -> None:
            send()
            wait(next(rounds))

        def wait_and_send() -> None:
            wait(next(rounds))
            send()

        return wait_and_send if self.pe else send_and_wait, ()

    def _make_lock_case(self, cleanup: ExitStack) -> Case:
        """Return a case in which all PEs acquire and release one lock."""
        library, lock, total = (self.library, self.library.new_lock(), self._make_zeros(1, cleanup))
        cleanup.callback(library.del_lock, lock)

        def acquire_and_release() -> None:
            library.set_lock(lock)
            library.clear_lock(lock)

        def count_errors() -> int:
            for _ in range(LOCK_CHECK_COUNT):
                library.set_lock(lock)
                library.atomic_set(total, library.atomic_fetch(total, 0) + 1, 0)
                library.quiet()
                library.clear_lock(lock)
            self.barrier()
            return int(self.pe == 0 and total[0] != LOCK_CHECK_COUNT * self.n_pes)

        return Case(acquire_and_release, (), 0, lambda: None, count_errors)

    def make_allocation_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        """Return a case that allocates a symmetric array, writes all of it, and frees it."""
        allocate, free = getattr(self.library, measurement.operation), self.library.free
        size = measurement.size

        def count_errors() -> int:
            array = allocate(size, np.uint8)
            is_wrong = array.size != size or (measurement.operation == "zeros" and array.any())
            free(array)
            return int(is_wrong)

        def allocate_write_and_free() -> None:
            array = allocate(size, np.uint8)
            array.fill(1)
            free(array)

        return Case(allocate_write_and_free, (), 0, lambda: None, count_errors)

    def _make_atomic_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        element, name = self._make_zeros(1, cleanup), measurement.operation
        values = (0, 3) if name == "atomic_compare_swap" else (3,)

        def count_errors() -> int:
            self.barrier()
            return int(element[0] == 0 or element[0] % 3 != 0 if "add" in name else element[0] != 3)

        arguments = (element, *values, (self.pe + 1) % self.n_pes)
        call = getattr(self.library, name)
        return Case(call, arguments, 8, lambda: None, count_errors, 1, bind_read(element))
