"""The part of a job that the monitors and the transport need: PE states and the failure record."""

import contextlib
import threading
from collections.abc import Callable
from ctypes import addressof
from itertools import compress
from typing import NoReturn, Protocol

from shmem.abi.layout import PE_STATE_BYTES, WORD, JobState, PeState, SegmentLayout
from shmem.memory.heap import Allocation
from shmem.memory.segment import Segment
from shmem.system import errors
from shmem.system.errors import DeadlockError, GlobalExit, MismatchError, PeerError, ShmemError
from shmem.system.failure_report import report_failure
from shmem.system.settings import Settings
from shmem.system.user_frames import find_call_site


class Atomics(Protocol):
    """Sequentially consistent operations on the word at an address."""

    load: Callable[[int], int]
    exchange: Callable[[int, int], int]
    compare_exchange: Callable[[int, int, int], int]
    fetch_add: Callable[[int, int], int]
    signal: Callable[[int, int, int], None]  # adds, then rings the doorbell at the last address


class AsyncResource(Protocol):
    """An object, such as a stream or queue, that uses arrays after the submitting call returns.

    A resource whose tasks may use other resources, as a stream's do, sets `shuts_down_first`.
    """

    def quiesce(self, allocation: Allocation, /) -> None:
        """Wait for all uses of `allocation`, which is about to be freed, or raise."""

    def shut_down(self) -> None:
        """Complete the submitted work, unless the job has failed, and stop."""

    @property
    def is_busy(self) -> bool: ...


class JobStatus:
    def __init__(
        self, pe: int, layout: SegmentLayout, segment: Segment, settings: Settings, atomics: Atomics
    ) -> None:
        self.pe = pe
        self.n_pes = layout.n_pes
        self.layout = layout
        self.segment = segment
        self.settings = settings
        self.atomics = atomics
        segment.reserve(0, layout.control_size)
        self._state = JobState.from_buffer(segment.buffer)
        offsets = map(layout.get_pe_state_offset, range(self.n_pes))
        self.states = [PeState.from_buffer(segment.buffer, offset) for offset in offsets]
        words = segment.buffer[: layout.control_size].cast("q")[
            layout.get_pe_state_offset(0) // WORD :
        ]
        stride = PE_STATE_BYTES // WORD
        # One field of every PE, for a quick test without ordering before the atomic loads.
        self._finalized_words = words[PeState.finalized.offset // WORD :: stride][: self.n_pes]
        self.blocked_words = words[PeState.blocked_state.offset // WORD :: stride][: self.n_pes]
        self.background: set[AsyncResource] = set()
        self.has_ended = False
        self.failure_was_raised = False  # on the main thread, where the user sees it
        self._is_failure_reported = False  # whether the launcher can classify this PE's failure
        self._failure_lock = threading.RLock()

    def doorbell(self, pe: int) -> int:
        return addressof(self.states[pe]) + PeState.doorbell.offset

    def has_finalized(self, pe: int) -> bool:
        return bool(self.atomics.load(addressof(self.states[pe]) + PeState.finalized.offset))

    def list_finalized_pes(self) -> list[int]:
        return list(filter(self.has_finalized, compress(range(self.n_pes), self._finalized_words)))

    @property
    def has_failed(self) -> bool:
        return bool(self._state.failure_reporter)

    def failure(self) -> BaseException | None:
        if not (reporter := self.atomics.load(addressof(self._state))):
            return None
        report = self.states[reporter - 1]
        error_type: type[BaseException] = getattr(errors, report.failure_type.decode())
        return error_type(report.failure.decode(errors="replace"))

    def check(self) -> None:
        """Raise if the job has ended or failed."""
        if self.has_ended:
            raise ShmemError(
                "this belongs to a job that was finalized, or that this process left by forking"
            )
        if self._state.failure_reporter:
            self._raise_failure()

    def check_during_call(self) -> None:
        """Raise as `check` does, but prefer the failure if another thread has since finalized."""
        self._raise_failure()
        self.check()

    def _raise_failure(self) -> None:
        if error := self.failure():
            self.mark_failure_raised()
            if isinstance(error, PeerError | MismatchError) and (site := find_call_site()).location:
                error.call_site = str(site)
            if isinstance(error, PeerError) and not (self._is_failure_reported or self.has_ended):
                # The program may catch the error and exit with a status of its own.
                self._is_failure_reported = True
                report_failure(error)
            raise error

    def mark_failure_raised(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.failure_was_raised = True

    def fail(self, error: PeerError | MismatchError | DeadlockError) -> NoReturn:
        """Fail the job, so that every PE raises `error`, unless it has already failed."""
        self.report(error)
        self.check()
        raise error

    def abort(self, error: BaseException) -> None:
        """Fail the job with a `PeerError` that names this PE and `error`."""
        self.mark_failure_raised()
        if self.has_failed or self.has_ended:
            return
        self._is_failure_reported = True  # the exit status identifies a root cause
        cause = type(error).__name__
        with contextlib.suppress(Exception):
            cause = f"{cause}: {error}".removesuffix(": ")
        self.report(PeerError(f"PE {self.pe} failed with {cause}"))

    def report(self, error: ShmemError | GlobalExit) -> None:
        if self.has_ended:  # in a forked child, a thread that no longer exists may hold the lock
            return
        with self._failure_lock:
            if self.has_failed:
                return
            state = self.states[self.pe]
            # Peers can construct only the runtime's own error types, not their subclasses.
            error_type = next(t for t in type(error).__mro__ if t.__module__ == errors.__name__)
            state.failure_type = error_type.__name__.encode()
            state.failure = str(error).encode(errors="replace")[: PeState.failure.size - 1]
            self.atomics.compare_exchange(addressof(self._state), 0, 1 + self.pe)
