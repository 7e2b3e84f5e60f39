"""The background thread and the task queue behind all work that outlives its call.

A small task takes less time than waking a thread. So a submitter or a waiter runs what it can
inline, and calls `wake` for the rest, which the thread takes over after `OFFLOAD_DELAY_SECONDS`.
"""

import threading
from collections import deque
from contextlib import suppress
from ctypes import addressof, c_int64
from queue import Empty, SimpleQueue

from shmem.job.job import Job
from shmem.job.status import AsyncResource
from shmem.scheduling.ordering import thread_state
from shmem.scheduling.parking import is_parked
from shmem.scheduling.wait import advance_counter, wait_for_count
from shmem.system.interrupts import defer_signals
from shmem.system.thread_states import mark_idle_thread

OFFLOAD_DELAY_SECONDS = 0.001
# In a failed job, how long `finalize` waits for a task that it cannot interrupt.
_JOIN_TIMEOUT_SECONDS = 1.0


class Worker(AsyncResource):
    """A thread that calls `_run_pending` after each `wake`. An exception there aborts the job.

    No method takes a lock, since a signal handler may reenter any of them.
    """

    allows_collectives = True  # False if the thread's own work holds order tickets

    def __init__(self, job: Job, name: str) -> None:
        self.job = job
        self._thread = threading.Thread(target=self._serve, name=f"shmem-{name}", daemon=True)
        self._wakeups: SimpleQueue[bool] = SimpleQueue()  # whether each is urgent
        self._is_notified = c_int64()  # whether a pass will start. Compiled code reads it
        self._is_serving = False
        self._is_stopped = False
        self._pass_count: c_int64 | None = None  # counted only while `shut_down` waits
        self._pending_error: BaseException | None = None

    def _run_pending(self) -> None:
        raise NotImplementedError

    def _is_idle(self) -> bool:
        """Tell the deadlock detector whether the thread cannot end any wait."""
        return not (self._is_notified or self._is_serving) or is_parked(self._thread.ident)

    def start(self) -> None:
        mark_idle_thread(self._thread, self._is_idle)
        try:
            with defer_signals():  # a half-started thread would hide every later deadlock
                self._thread.start()
                self.job.background.add(self)
        except BaseException:
            self.stop()
            raise

    def wake(self, is_urgent: bool) -> None:
        """Schedule a pass: at once if `is_urgent`, or else after `OFFLOAD_DELAY_SECONDS`."""
        # Two queued wakeups already end the delay.
        if not self._is_notified or (is_urgent and self._wakeups.qsize() < 2):
            self._is_notified.value = True  # no signal handler runs between this and `put`
            self._wakeups.put(is_urgent)

    def stop(self) -> None:
        """Let the thread exit after one more pass. The garbage collector may call this."""
        self._is_stopped = True
        self._wakeups.put(True)

    def _join(self, timeout: float | None = None) -> None:
        self.stop()
        # The thread may never have started, or may be running the callback that stops it.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _serve(self) -> None:
        thread_state.is_worker = not self.allows_collectives
        is_last_pass = False
        while not is_last_pass:
            if not (self._is_stopped or self._wakeups.get()):
                with suppress(Empty):
                    self._wakeups.get(timeout=OFFLOAD_DELAY_SECONDS)
            is_last_pass, self._is_serving = self._is_stopped, True
            try:
                self._clear_wakeups()
                self._run_pending()
            except BaseException as error:
                self._record_error(error)
            if self._pass_count is not None:
                advance_counter(self.job, addressof(self._pass_count))
            self._is_serving = False
        if self._pending_error is None:
            self.job.background.discard(self)
        mark_idle_thread(self._thread)  # breaks the reference cycle through `_is_idle`

    def _clear_wakeups(self) -> None:
        """Merge all wakeups into the current pass, which must look for work afterward."""
        while not self._wakeups.empty():
            self._wakeups.get()
        self._is_notified.value = False

    def _record_error(self, error: BaseException) -> None:
        self._pending_error = self._pending_error or error
        self.job.abort(error)  # later tasks, and peers, depend on the failed one

    def check_failure(self) -> None:
        """Raise if the job has failed: with the task's own exception, if that was the cause."""
        error, self._pending_error = self._pending_error, None
        if error:
            self.job.mark_failure_raised()
            raise error
        self.job.check()


class TaskQueue[Task](Worker):
    """Tasks that run in order. A subclass defines how to resume one, and on which threads."""

    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job, name)
        self.tasks: deque[Task] = deque()  # each stays until it has finished

    @property
    def is_busy(self) -> bool:
        return bool(self.tasks)

    def shut_down(self) -> None:
        """Finish all tasks, unless the job has failed, and stop the thread."""
        job = self.job
        if job.has_ended:
            return
        try:
            if (pass_count := self._pass_count) is None:
                pass_count = self._pass_count = c_int64()
            # Read the count before `is_busy`: a stopped thread may exit after its current pass.
            count = pass_count.value
            while self.is_busy and not job.has_failed:  # a task may submit another
                self.wake(is_urgent=True)
                wait_for_count(job, "finalize", [], addressof(pass_count), count + 1)
                count = pass_count.value
        except BaseException as error:
            job.abort(error)
            if self._pending_error:
                self.check_failure()
            raise
        finally:
            self._join(_JOIN_TIMEOUT_SECONDS if self.is_busy else None)
        if (self._pending_error or self._thread.is_alive()) and not job.failure_was_raised:
            self.check_failure()
