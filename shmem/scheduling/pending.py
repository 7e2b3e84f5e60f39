"""The work that streams and queues have pending, and the calls that must wait for it.

While any is pending, `process.fast_path_blockers` sends blocking calls to the slow path, which
compares footprints. A call waits only for work that its own thread issued. So a step of a stream,
and any thread that the step starts, never waits for that step.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from shmem.abi.executor import PENDING_TASK
from shmem.abi.state import process
from shmem.job.job import Job, JobLocal
from shmem.job.lifecycle import on_fork
from shmem.memory.heap import Allocation
from shmem.scheduling.footprint import Footprint

type Dependency = Callable[[], None]  # blocks until one pending task allows the call to start


class DependencyQuery(NamedTuple):
    """A new call, to be compared with the pending tasks."""

    footprint: Footprint
    thread_id: int
    checks_data: bool
    first_wait: int

    def depends_on_data(self, pending: Footprint, sequence: int) -> bool:
        if not self.checks_data:
            return False
        if sequence < self.first_wait:
            return self.footprint.shares_data_with(pending)
        # This put may be what ends the wait, so only its source is compared.
        return self.footprint.reads_output_of(pending)


class TaskSource(Protocol):
    """A task queue. A task's sequence is `Job.background_task_count` at its submission."""

    def find_first_wait(self) -> int:
        """Return the sequence of the first task that may wait for a signal, or `sys.maxsize`."""

    def find_dependencies(self, query: DependencyQuery) -> Iterator[Dependency]: ...


class PendingWork:
    """A job's task sources, and its count of pending tasks."""

    is_busy = False

    def __init__(self, job: Job) -> None:
        self.sources: set[TaskSource] = set()
        self._job = job
        self._is_closed = False
        self._close_lock = threading.RLock()  # a signal handler may reenter `shut_down`
        job.background.add(self)

    def add_task(self) -> None:
        if not self._is_closed:
            self._job.add_fast_path_blockers(PENDING_TASK)

    def remove_task(self) -> None:
        with self._close_lock:
            if not self._is_closed:
                self._job.add_fast_path_blockers(-PENDING_TASK)

    def quiesce(self, allocation: Allocation) -> None:
        """Do nothing: the sources hold the arrays."""

    def shut_down(self) -> None:
        """Discount the tasks that a failed job leaves, so they do not slow the next job down."""
        with self._close_lock:
            self._is_closed = True
            _clear_task_count()


pending_work = JobLocal(PendingWork)


def _clear_task_count() -> None:
    process.fast_path_blockers %= PENDING_TASK


on_fork.append(_clear_task_count)


def has_pending_work() -> bool:
    return bool(process.fast_path_blockers >= PENDING_TASK)


def find_dependencies(
    job: Job, footprint: Footprint, stream_queue: TaskSource | None = None
) -> list[Dependency]:
    """Return what a call must wait for. A call on `stream_queue` keeps only the message order."""
    checks_data = stream_queue is None
    if not has_pending_work() or not (checks_data or footprint.channels):
        return []
    sources = pending_work.get(job).sources - {stream_queue}
    first_wait = sys.maxsize
    if checks_data and footprint.is_put:
        first_wait = min((source.find_first_wait() for source in sources), default=first_wait)
    query = DependencyQuery(footprint, threading.get_ident(), checks_data, first_wait)
    return [dependency for source in sources for dependency in source.find_dependencies(query)]


def wait_for_dependencies(job: Job, footprint: Footprint) -> None:
    for wait in find_dependencies(job, footprint):
        wait()
