"""A thread that makes the blocking MPI calls, so that their callers stay interruptible.

Some libraries wait for the target even in a request-based access, and a flush has no request form.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any

from shmem.job.job import Job
from shmem.job.wait_monitor import PendingWait
from shmem.system.errors import WaitTimeoutError
from shmem.system.thread_states import start_idle_thread

WAIT_CHECK_SECONDS = 0.05


class _ProxyRequest:
    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments = function, arguments
        self.is_done = False
        self.result: Any = None
        self.running = threading.Lock()  # an Event takes several times as long
        self.running.acquire()

    def run(self, job: Job) -> None:
        try:
            self.result = self._function(*self._arguments)
        except BaseException as error:
            job.abort(error)  # the access may be half done
        del self._function, self._arguments  # the idle thread must keep no array alive
        self.is_done = True
        self.running.release()


class ProxyThread:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._requests: queue.SimpleQueue[_ProxyRequest | None] = queue.SimpleQueue()
        # While the thread is busy, its caller counts as running.
        self._thread = start_idle_thread("shmem-mpi-proxy", self._serve_requests)

    def run(self, call: str, pe: int, function: Callable[..., Any], *arguments: Any) -> Any:
        job, request = self._job, _ProxyRequest(function, arguments)
        job.check()
        try:
            self._requests.put(request)
            if not request.running.acquire(timeout=WAIT_CHECK_SECONDS):
                # The wait lists no needed PE, since a finalized PE still replies.
                wait = PendingWait(f"{call} to PE {pe}", lambda: None, lambda: request.is_done)
                while not request.running.acquire(timeout=WAIT_CHECK_SECONDS):
                    job.check()
                    job.monitor.check_timeout(wait)
        except BaseException as error:
            # An access that outlives its call would be out of order with all that follows.
            if isinstance(error, WaitTimeoutError) or not (
                request.is_done or request.running.acquire(timeout=WAIT_CHECK_SECONDS)
            ):
                job.abort(error)
            raise
        job.check()
        return request.result

    def stop(self) -> None:
        self._requests.put(None)
        self._thread.join()

    def _serve_requests(self) -> None:
        while request := self._requests.get():
            request.run(self._job)
