"""An `isend` or `irecv` that depends on pending work, and still returns at once."""

from collections.abc import Callable, Hashable, Sequence
from weakref import WeakValueDictionary

from shmem.abi.p2p import MessageStatus
from shmem.job.job import Job, JobLocal
from shmem.p2p.request import Request
from shmem.scheduling.footprint import Footprint
from shmem.scheduling.operation import Operation
from shmem.scheduling.pending import Dependency
from shmem.scheduling.recording import find_used_allocations, forbid_capture
from shmem.scheduling.stream import Stream, get_task_queue
from shmem.system.errors import ShmemError

_channel_streams = JobLocal(lambda job: WeakValueDictionary[Hashable, Stream]())


class DeferredRequest(Request):
    """A request posted by an internal stream, one per `channel` so that none delays another."""

    def __init__(
        self,
        job: Job,
        channel: Hashable,
        operations: Sequence[Operation],
        dependencies: Sequence[Dependency],
        post: Callable[[], Request],
    ) -> None:
        streams = _channel_streams.get(job)
        self._stream = streams[channel] = streams.get(channel) or Stream()
        posted = self._posted = list[Request]()

        def work() -> None:
            for wait in dependencies:
                wait()
            posted.append(post())

        queue = get_task_queue(self._stream)
        queue.submit(work, (), find_used_allocations(job, operations), Footprint(operations))
        self._event = self._stream.record_event()

    def wait(self) -> None:
        forbid_capture("Request.wait")
        self._event.synchronize()
        self._posted[0].wait()

    def test(self) -> bool:
        forbid_capture("Request.test")
        return self._event.query() and self._posted[0].test()

    def cancel(self) -> bool:
        forbid_capture("Request.cancel")
        self._event.synchronize()
        return self._posted[0].cancel()

    def _get_status(self) -> MessageStatus:
        if not self._posted:
            raise ShmemError("the request is not done: wait for it first")
        return self._posted[0]._get_status()

    def __del__(self) -> None:
        """The posted request owns the transfer record."""
