"""The handles that torch's calls return, and the queue behind `async_op=True`."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import WorkResult
from torch.futures import Future

import shmem
from shmem.job.job import Job
from shmem.memory.heap import Allocation
from shmem.scheduling.task_queue import OFFLOAD_DELAY_SECONDS, TaskQueue
from shmem.scheduling.wait import advance_counter, wait_for_count
from shmem.system.interrupts import defer_signals
from shmem.torch.tensors import StorageGuard

_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 10e-6, 1e-3


def poll_until(predicate: Callable[[], bool], timeout: float) -> bool:
    """Return whether `predicate` became true within `timeout` seconds."""
    deadline, interval = time.monotonic() + timeout, _MIN_POLL_INTERVAL
    while not predicate():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval)
        interval = min(2 * interval, _MAX_POLL_INTERVAL)
    return True


class Work(dist.Work):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def _wait_with_timeout(self, timeout: timedelta) -> None:
        if not poll_until(self.is_completed, timeout.total_seconds()):
            raise shmem.WaitTimeoutError(
                f"Work.wait: the timeout of {timeout.total_seconds():g} s expired; the call is "
                "still running"
            )


class MessageWork(Work):
    def __init__(
        self,
        tensors: list[torch.Tensor],
        request: shmem.Request,
        end_event: Callable[[], None] | None,
    ) -> None:
        super().__init__(tensors)
        self._request = request
        self._end_event = end_event  # of torch's profiler

    def is_completed(self) -> bool:
        return self._request.test()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self._wait_with_timeout(timeout)
        self._request.wait()
        end_event, self._end_event = self._end_event, None
        if end_event:
            end_event()
        return True

    def source_rank(self) -> int | None:
        return self._request.pe


class QueuedWork(Work):
    def __init__(
        self, tensors: list[torch.Tensor], work_queue: WorkQueue, step: Callable[[], object]
    ) -> None:
        super().__init__(tensors)
        self._work_queue = work_queue
        self.step: Callable[[], object] | None = step  # None once it has run
        self.error: BaseException | None = None
        self._futures: list[Future] = []
        self._result_future: Future = Future()

    def is_completed(self) -> bool:
        return self.step is None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self.is_completed():
            self._work_queue.flush(self)
            self._wait_with_timeout(timeout)
        self._work_queue.run_until(self)
        if self.error:
            raise self.error
        return True

    def run(self) -> None:
        if self.step is None:  # Ctrl-C left it in the queue after it had run
            return
        outcome = WorkResult.SUCCESS
        try:
            self.step()
        except BaseException as error:
            is_timeout = isinstance(error, shmem.WaitTimeoutError)
            self.error, outcome = error, WorkResult.TIMEOUT if is_timeout else WorkResult.COMM_ERROR
        self.step = None
        self._result_future.set_result(outcome.value)

    def get_future(self) -> Future:
        started: Future = Future()
        # Only an exception in a callback marks a future as failed for C++, and so for DDP.
        future = started.then(lambda _: self.wait() and self._tensors)
        self._futures.append(started)
        if self.is_completed():
            self.resolve_futures()
        else:
            self._work_queue.flush(self)
        return future

    def get_future_result(self) -> Future:
        """The flight recorder asks for this at each call, so it does not start the call."""
        return self._result_future

    def resolve_futures(self) -> None:
        while self._futures:
            with contextlib.suppress(IndexError):  # another thread took it
                self._futures.pop().set_result(None)


class WorkQueue(TaskQueue[QueuedWork]):
    """A group's asynchronous calls, run in order by whichever thread waits for them first."""

    shuts_down_first = True  # its calls may send messages

    def __init__(self, job: Job) -> None:
        super().__init__(job, "torch")
        self._run_lock = threading.RLock()  # never acquired twice, but it records its owner
        self._release_count = ctypes.c_int64()  # of `_run_lock`

    def submit(
        self,
        tensors: list[torch.Tensor],
        function: Callable[..., object],
        operands: Sequence[object],
        guard: StorageGuard,
    ) -> QueuedWork:
        def step() -> None:
            try:
                guard.check()
            except ValueError as error:
                self.job.abort(error)  # later calls are issued, and would pair up wrongly
                raise
            function(*operands)

        self.job.check()
        work = QueuedWork(tensors, self, step)
        self.tasks.append(work)
        if not self._is_notified:
            if self._thread.ident is None:  # many groups make no asynchronous call
                with defer_signals():  # Ctrl-C in `start` would stop the thread for good
                    self.start()
            self.wake(is_urgent=False)
        return work

    def flush(self, work: QueuedWork) -> None:
        if threading.current_thread() is self._thread:  # in a callback, which may wait for it
            self.run_until(work)
        else:
            self.wake(is_urgent=True)

    def _is_reentered(self) -> bool:
        """Return whether this thread is inside a queued call, as a signal handler may be."""
        return bool(self._run_lock._is_owned())  # type: ignore[attr-defined]

    def run_until(self, work: QueuedWork) -> None:
        count_address = ctypes.addressof(self._release_count)
        while not work.is_completed():
            if self._is_reentered():
                raise shmem.ShmemError(
                    "a signal handler or callback cannot wait for a process group's calls while "
                    "its own thread is running one"
                )
            release_count, finished = self._release_count.value, None
            try:  # Ctrl-C can arrive as `acquire` returns, so only the lock knows if it is held
                if self._run_lock.acquire(blocking=False):
                    finished = work if work.is_completed() else self._run_first()
            finally:
                try:
                    self._run_lock.release()
                except RuntimeError:
                    pass
                else:
                    advance_counter(self.job, count_address)
            if finished is None:
                if self.job.has_failed:  # the call that is running is about to raise
                    time.sleep(OFFLOAD_DELAY_SECONDS)
                with contextlib.suppress(shmem.ShmemError):
                    wait_for_count(self.job, "Work.wait", [], count_address, release_count + 1)
                continue
            finished.resolve_futures()
            if finished.error and not isinstance(finished.error, Exception):
                raise finished.error

    def _run_first(self) -> QueuedWork:
        self.tasks[0].run()
        return self.tasks.popleft()

    def drain(self) -> None:
        for work in self.tasks.copy():
            self.run_until(work)

    _run_pending = drain

    def quiesce(self, allocation: Allocation) -> None:
        self.drain()

    def shut_down(self) -> None:
        if self._is_reentered():  # the interrupted call can only fail, after the handler returns
            self.job.abort(shmem.ShmemError("the process group's shutdown interrupted a call"))
            return self.stop()
        self.drain()
        self._join()
