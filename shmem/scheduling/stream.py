"""Streams and events, and the submission of a call's operations."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from shmem import dispatch
from shmem.job.job import Job
from shmem.job.lifecycle import get_current_job
from shmem.scheduling import recording
from shmem.scheduling.footprint import Footprint
from shmem.scheduling.operation import Operation
from shmem.scheduling.ordering import run_in_order
from shmem.scheduling.pending import has_pending_work, wait_for_dependencies
from shmem.scheduling.recording import CaptureState, find_used_allocations, forbid_capture
from shmem.scheduling.stream_queue import StreamQueue
from shmem.system.errors import CaptureError


class Stream:
    """Runs the calls given to it in order, in the background.

    If one of them fails the job fails, and `synchronize` raises its exception.
    """

    def __init__(self) -> None:
        self._queue = StreamQueue(get_current_job())
        weakref.finalize(self, self._queue.stop).atexit = False

    def synchronize(self) -> None:
        """Wait for everything issued so far."""
        forbid_capture("Stream.synchronize")
        self._queue.wait_for_tasks("Stream.synchronize")

    def query(self) -> bool:
        """Return whether everything issued so far is done."""
        forbid_capture("Stream.query")
        is_done = not self._queue.is_busy
        self._queue.check_failure()
        return is_done

    def record_event(self, event: Event | None = None) -> Event:
        """Record `event`, or a new one, at the current end of the stream."""
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        """Delay later calls on this stream until `event` has been reached."""
        if not isinstance(event, Event):
            raise TypeError(f"event must be a shmem.Event, not {type(event).__name__}")
        if recording.state.recording is not event._recording:
            raise CaptureError("an event must be recorded and waited for in the same capture")
        # A graph runs in the order of capture, which satisfies every event in it.
        if (position := event._position) and position[0] is not self._queue:
            queue, count = position
            self._queue.submit(lambda: queue.wait_for_tasks("Stream.wait_event", count))

    def wait_stream(self, other: Stream) -> None:
        """Delay later calls on this stream until `other` has finished the calls issued so far."""
        self.wait_event(other.record_event())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is None:
            self.synchronize()


class Event:
    """A point on a stream. Until it is recorded, it counts as reached."""

    def __init__(self) -> None:
        self._position: tuple[StreamQueue, int] | None = None
        self._recording: CaptureState | None = None

    def record(self, stream: Stream) -> None:
        queue = get_task_queue(stream)
        self._recording = recording.state.recording
        self._position = None if self._recording else (queue, queue.submitted_count)

    def synchronize(self) -> None:
        forbid_capture("Event.synchronize")
        if self._position:
            self._position[0].wait_for_tasks("Event.synchronize", self._position[1])

    def query(self) -> bool:
        forbid_capture("Event.query")
        if self._position is None:
            return True
        queue, count = self._position
        is_reached = queue.finished_count >= count
        queue.check_failure()
        return is_reached


def start_cached(
    stream: object,
    key: dispatch.Key,
    size: object = None,
    offload: Callable[..., None] | None = None,
) -> bool | None:
    """Try the fast path of a call on `stream`. Return None to fall back."""
    return stream._queue.start_cached(key, size, offload) if type(stream) is Stream else None


def get_task_queue(stream: object) -> StreamQueue:
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be a shmem.Stream, not {type(stream).__name__}")
    stream._queue.check_failure()
    return stream._queue


def run_operations(job: Job, operations: Sequence[Operation]) -> None:
    for operation in operations:
        if job.profiler and operation.is_profiled:
            with job.profiler.span(operation.describe()):
                operation.run(job)
        else:
            operation.run(job)


def submit_operations(job: Job, operations: Sequence[Operation], stream: Stream | None) -> None:
    """Record `operations` if this thread is capturing; else run them, on `stream` or now."""
    queue = None if stream is None else get_task_queue(stream)
    if recording.state.recording:
        recording.state.recording.record(operations)
        return

    work = partial(run_operations, job, operations)
    comms = [*{operation.comm: None for operation in operations if operation.comm}]
    if queue:
        queue.submit(work, comms, find_used_allocations(job, operations), Footprint(operations))
    else:
        if has_pending_work():
            wait_for_dependencies(job, Footprint(operations))
        run_in_order(job, comms, work)
