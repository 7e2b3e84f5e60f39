"""The limit on the number of tasks that a stream holds."""

import time
from collections.abc import Callable, Sized
from ctypes import addressof, c_int64

from shmem.job.job import Job
from shmem.scheduling.wait import wait_for_count

SOFT_LIMIT = 1024
HARD_LIMIT = 1 << 18
_STALL_SECONDS = 0.5
_POLL_SECONDS = 0.001


class Backpressure:
    """Blocks the submitter while the stream is full and makes progress.

    A stalled stream may be waiting for something that the submitter does later, so each stall
    doubles the limit. At `HARD_LIMIT` the submitter blocks in a wait that the monitor reports.
    """

    def __init__(self, job: Job, tasks: Sized, finished: c_int64) -> None:
        self.limit = SOFT_LIMIT
        self.last_task_seconds = 0.0
        self._job, self._tasks, self._finished = job, tasks, finished

    def wait_for_capacity(self, check_failure: Callable[[], None]) -> None:
        finished_count, progress_time = -1, 0.0
        while len(self._tasks) >= self.limit:
            check_failure()
            timeout = _STALL_SECONDS + 2 * self.last_task_seconds
            if finished_count != self._finished.value:
                finished_count, progress_time = self._finished.value, time.monotonic()
            elif time.monotonic() - progress_time < timeout:
                time.sleep(_POLL_SECONDS)
            elif self.limit < HARD_LIMIT:
                self.limit *= 2
            else:
                call = f"a call on a stream that has {self.limit} calls pending"
                wait_for_count(self._job, call, None, addressof(self._finished), finished_count + 1)
        check_failure()  # a failure empties the stream too
