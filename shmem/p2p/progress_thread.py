"""The thread that makes progress on non-blocking requests."""

import time
from functools import partial

import numpy as np

from shmem import dispatch
from shmem.abi.p2p import Command, RequestState
from shmem.abi.state import process
from shmem.job.job import Job, JobLocal
from shmem.memory.foreign import try_view_foreign
from shmem.memory.heap import Allocation
from shmem.p2p.endpoint import job_endpoint
from shmem.p2p.request import Request
from shmem.program.executable import wait_for_cma_writes
from shmem.scheduling.recording import find_allocations
from shmem.scheduling.task_queue import Worker
from shmem.system.error_scope import call_on_error

_MIN_SLEEP_SECONDS, _MAX_SLEEP_SECONDS = 0.001, 0.016
# While other threads make progress, each wake-up only takes the GIL and a core from them.
_BUSY_SLEEP_SECONDS = 0.004
# Limits the time spent scanning many requests to a few percent.
_REAP_SECONDS_PER_REQUEST = 1e-5


class ProgressThread(Worker):
    """Moves a PE's messages while its own threads compute or block in other calls.

    Any call on messages moves all of them, so the thread only polls, with a backoff.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job, "progress")
        self.endpoint = job_endpoint.get(job)
        self.endpoint.on_backlog = self._notify
        self._pending: set[Request] = self.endpoint.pending
        self._post_wakeup = partial(self._wakeups.put, True)
        self.endpoint.state.wake_thread = id(self._post_wakeup)
        self._last_progress_count = 0
        self._last_reap_time = 0.0
        dispatch.enable_messages(Request)
        self.start()
        process.message_endpoint = self.endpoint.address

    def _notify(self) -> None:
        if not self.endpoint.state.is_notified:
            self.endpoint.state.is_notified = True
            self._post_wakeup()

    def _run_pending(self) -> None:
        state, delay = self.endpoint.state, _MIN_SLEEP_SECONDS
        while not self._is_stopped:
            progress_count = state.progress_count
            time.sleep(delay)
            if is_busy := state.progress_count != progress_count:
                delay = _BUSY_SLEEP_SECONDS
            else:
                self._poll_until_idle()
                is_quiet = state.progress_count == progress_count
                delay = min(2 * delay, _MAX_SLEEP_SECONDS) if is_quiet else _MIN_SLEEP_SECONDS
            self._reap_completed()
            state.is_notified = False  # first, so that no new request is missed
            if not (is_busy or self._pending or self.endpoint.has_backlog):
                return
            state.is_notified = True

    def _poll_until_idle(self) -> None:
        progress_count = None
        while progress_count != self.endpoint.state.progress_count and not self._is_stopped:
            progress_count = self.endpoint.state.progress_count
            self.endpoint.poll_all(may_wait=True)

    def _reap_completed(self) -> None:
        """Release the completed requests, since the user need not wait for them."""
        self.endpoint.release_pages()
        if time.monotonic() < self._last_reap_time + len(self._pending) * _REAP_SECONDS_PER_REQUEST:
            return
        self._last_reap_time = time.monotonic()
        for request in list(self._pending):
            if self.job.atomics.load(request._record + RequestState.done.offset):
                request._complete()

    def _is_idle(self) -> bool:
        """Poll on behalf of the thread, which may be asleep, and return whether nothing moved."""
        self.endpoint.poll_all()
        previous_count = self._last_progress_count
        self._last_progress_count = self.endpoint.state.progress_count
        return bool(previous_count == self._last_progress_count)

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def quiesce(self, allocation: Allocation) -> None:
        for request in list(self._pending):
            arrays = [array for step in request._unpacking for array in step.writes]
            is_strided = type(request._array) is tuple  # see `stage_items`
            owner = try_view_foreign(request._array[0] if is_strided else request._array)
            arrays += [owner] * isinstance(owner, np.ndarray)
            if any(used is allocation for used in find_allocations(self.job, arrays)):
                request.wait()

    def shut_down(self) -> None:
        """Finish the sends, and the receives that a sender has matched. Cancel the others."""
        try:
            with call_on_error(self.job.abort):
                for request in list(self._pending):
                    if self.job.has_failed:
                        break
                    self.endpoint.poll(request._record)
                    if not self.endpoint.run(Command.CANCEL, request._record):
                        request.wait()
        finally:
            self._join()
            if self.job.has_failed:
                wait_for_cma_writes(self.job)


job_progress_thread = JobLocal(ProgressThread)
