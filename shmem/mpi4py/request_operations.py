"""The operations behind `MPI.Request`, and waits for the first of several."""

import os
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.p2p import CHECKED, OBJECT, POLLS
from shmem.collectives.frames import load_frame
from shmem.job.job import get_active_job
from shmem.job.wait_monitor import PendingWait
from shmem.mpi4py import pickling
from shmem.mpi4py.errors import unsupported
from shmem.mpi4py.status import Status
from shmem.p2p import request as native

_YIELD_SECONDS = 0.001
_SLEEP_RATIO, _MAX_SLEEP_SECONDS = 1 / 8, 0.004
_CHECK_SECONDS = 0.05


class Operation:
    """The work of an active request. This base class is already complete."""

    __slots__ = ()

    def wait(self) -> None:
        pass

    def test(self) -> bool:
        """Make progress, and return whether the operation is complete."""
        return True

    def describe(self, status: Status) -> None:
        """Fill in an empty `status` for the completed operation."""

    def finish(self, status: Status | None) -> Any:
        """Run once, in the call that completes the request. Return the result of `wait`."""

    def cancel(self) -> None:
        pass

    def free(self) -> None:
        """Run when the program frees the request while it is active."""


COMPLETED = Operation()


def load_object(pickle: pickling.Pickle, frame: bytes | np.ndarray | tuple[Any]) -> Any:
    if isinstance(frame, tuple):  # see LOADS
        return frame[0]
    return load_frame(frame, pickle._load_frame) if len(frame) else None


class Transfer(Operation):
    """A send or a receive of the runtime."""

    def __init__(self, request: native.Request) -> None:
        self.request = request

    def wait(self) -> None:
        if dispatch.finish_request(self.request, 0, None) is None:
            self.request._finish("Wait", is_blocking=True)

    def test(self, mode: int = POLLS) -> bool:
        if (result := dispatch.finish_request(self.request, mode, None)) is None:
            return self.request._finish("Test", is_blocking=False)
        return result is not False

    def describe(self, status: Status) -> None:
        dispatch.finish_request(self.request, CHECKED, status)

    def finish(self, status: Status | None) -> Any:
        request = self.request
        result = dispatch.finish_request(request, CHECKED | OBJECT, None)
        if type(result) is int:
            request._channel.raise_truncation(request._call, result, status)
        return None if result is True else self.load(result)

    def load(self, frame: bytes | np.ndarray) -> Any:
        return load_object(pickling.pickle, frame)

    def cancel(self) -> None:
        self.request.cancel()

    def free(self) -> None:
        if self.request._unpacking and not self.test():
            feature = (
                "freeing of incomplete receives whose datatype has over 65,536 irregular parts"
            )
            unsupported("Request.Free", feature)()


def as_operation(state: Any) -> Operation:
    """A plain message's request holds the runtime's request itself, which saves an object."""
    return Transfer(state) if type(state) is native.Request else state


def wait_until(call: str, operations: Collection[Operation], is_done: Callable[[], bool]) -> None:
    """Wait until `is_done`, which tests `operations`, returns True."""
    if is_done():
        return
    transfers = [operation for operation in operations if isinstance(operation, Transfer)]
    if len(operations) == 1:
        next(iter(operations)).wait()
        is_done()
    elif len(transfers) == len(operations):
        transfers[0].request._channel.endpoint.wait_until(call, is_done)
    else:
        poll_until(call, is_done)


def poll_until(call: str, is_done: Callable[[], bool]) -> None:
    """Poll with a backoff, in a wait that the deadlock detector sees."""
    job, is_over = get_active_job(), False
    wait = PendingWait(call, lambda: None, lambda: is_over)
    start_time = check_time = time.monotonic()
    try:
        while not is_done():
            now = time.monotonic()
            if job and now - check_time > _CHECK_SECONDS:
                check_time = now
                job.monitor.check_wait(wait)
            if now - start_time < _YIELD_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min((now - start_time) * _SLEEP_RATIO, _MAX_SLEEP_SECONDS))
    finally:
        is_over = True
