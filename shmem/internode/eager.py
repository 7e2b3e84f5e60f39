"""The Python side of `native.mpi`, whose eager packets are received without the GIL."""

import ctypes
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from shmem.abi.layout import WORD
from shmem.abi.mpi import MPI_FUNCTIONS, EagerPacket, EagerState, SendSlot, Tag
from shmem.jit.library import Library
from shmem.job.job import Job
from shmem.system.thread_states import start_idle_thread

_UnaryFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_BinaryFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


@cache
def _get_library() -> Library:
    exports = "send_step receive_eager_packet pause serve_window sync_window call_sync_window"
    exports += " enter_call start_exchange progress_exchange"
    return Library("mpi", ["mpi", "leaders"], exports.split())


class EagerChannel:
    def __init__(self, mpi: Any, communicator: Any) -> None:
        self._mpi = mpi
        self._communicator = communicator
        # Message counts by PE. Wakeups are excluded, or polling a lock would hide a deadlock.
        self.sent, self.handled = np.zeros((2, communicator.size), np.int64)
        self._send_slots = (SendSlot * communicator.size)()
        for slot in self._send_slots:
            slot.request = mpi.REQUEST_NULL.handle
        self._state = state = EagerState(
            communicator=communicator.handle,
            byte=mpi.BYTE.handle,
            any_source=mpi.ANY_SOURCE,
            my_pe=communicator.rank,
            send_slots=ctypes.addressof(self._send_slots),
            sent=self.sent.ctypes.data,
            handled=self.handled.ctypes.data,
        )
        library = ctypes.CDLL(mpi.__file__)
        for name in MPI_FUNCTIONS:
            function = library[f"MPI_{name.capitalize()}"]
            setattr(state, name, ctypes.cast(function, ctypes.c_void_p).value)
        self.address = ctypes.addressof(state)
        self._wakeup_packets = [bytes(EagerPacket(state.my_pe, sequence_number=n)) for n in (0, 1)]
        self._thread: threading.Thread | None = None

    def load_library(self) -> None:
        get_symbol = _get_library().address
        self.send_step = get_symbol("send_step")
        self._receive_packet = _UnaryFunction(get_symbol("receive_eager_packet"))
        self.call_sync_window = get_symbol("call_sync_window")
        self._sync_window = _UnaryFunction(get_symbol("sync_window"))
        self.enter_call, self.start_exchange = (
            get_symbol("enter_call"),
            get_symbol("start_exchange"),
        )
        self.progress_exchange = _BinaryFunction(get_symbol("progress_exchange"))
        self._pause = _BinaryFunction(get_symbol("pause"))
        self._serve_window = _UnaryFunction(get_symbol("serve_window"))

    def start(self, job: Job) -> None:
        self._job, state = job, self._state
        self._doorbells = np.array([job.doorbell(pe) for pe in job.local_pes])
        state.doorbells, state.n_doorbells = self._doorbells.ctypes.data, self._doorbells.size
        state.segment = job.segment.address

    def count_sent(self, pe: int) -> None:
        self._job.atomics.fetch_add(self._state.sent + pe * WORD, 1)

    def count_handled(self, pe: int) -> None:
        self._job.atomics.fetch_add(self._state.handled + pe * WORD, 1)

    def send_wakeup(self, pe: int, has_written: bool) -> None:
        """Make `pe` serve its window now, and wake its host if `has_written`. This may block."""
        self._communicator.Send(self._wakeup_packets[has_written], pe, Tag.EAGER)

    def send_final_wakeup(self, pe: int) -> None:
        """Return once `pe` has received all wakeup messages, so that none stays unmatched."""
        self.wait_until(self._communicator.Issend(self._wakeup_packets[False], pe, Tag.EAGER).Test)

    def poll(self) -> None:
        while self._receive_packet(self.address):
            pass
        self.raise_error()

    def raise_error(self) -> None:
        """Raise the error of an MPI call that compiled code made, if any."""
        if error := self._state.error:
            self._state.error = 0
            raise self._mpi.Exception(error)

    def wait_until(self, is_over: Callable[[], bool]) -> None:
        """Poll `is_over` with backoff: MPI's own waits spin on a core that the target may need."""
        started = time.monotonic_ns()
        while not is_over():
            self._pause(self.address, started)

    def sync_window(self) -> None:
        """Call before notifying other hosts of this PE's stores, and after being notified."""
        self._sync_window(self.address)

    def stop_syncing(self) -> None:
        """Disable `sync_window` and wait for running calls, before the window's epoch ends."""
        atomics = self._job.atomics
        atomics.exchange(self.address + EagerState.window.offset, 0)
        self.wait_until(lambda: not atomics.load(self.address + EagerState.active_syncs.offset))

    def serve_window(self, window: Any) -> None:
        """Start a thread that makes progress on `window` without the GIL."""
        self._state.window = window.handle
        # The thread wakes a wait only for a sender that is not idle.
        self._thread = start_idle_thread("shmem-window", lambda: self._serve_window(self.address))

    def stop(self) -> None:
        """Stop the window thread and complete the sends. All packets must have been received."""
        if self._thread:
            self._state.stop = 1
            self._thread.join()
        for slot in self._send_slots:
            self._mpi.Request.fromhandle(slot.request).Wait()
