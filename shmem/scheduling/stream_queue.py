"""The task queue of a stream. Compiled code may start a task; only the thread resumes one."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import addressof, c_int64
from functools import partial
from typing import NamedTuple

import numpy as np

from shmem import dispatch
from shmem.abi.executor import STARTED
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.memory.addresses import get_address_or_zero
from shmem.memory.heap import Allocation
from shmem.program.executable import Executable
from shmem.scheduling.backpressure import SOFT_LIMIT, Backpressure
from shmem.scheduling.footprint import Footprint, MemoryAccess
from shmem.scheduling.ordering import OrderTicket, issue_call, thread_state
from shmem.scheduling.parking import increment_counter, park_until
from shmem.scheduling.pending import Dependency, DependencyQuery, find_dependencies, pending_work
from shmem.scheduling.recording import find_allocations
from shmem.scheduling.task_queue import TaskQueue
from shmem.scheduling.wait import wait_for_count
from shmem.system.error_scope import call_on_error
from shmem.system.errors import ShmemError

_NO_FOOTPRINT = Footprint()


class _Task(NamedTuple):
    work: Callable[[], None]
    tickets: list[OrderTicket]
    allocations: Sequence[Allocation]
    has_started: bool  # inline, so that only `work` can tell the peers of a failure
    footprint: Footprint
    dependencies: Sequence[Dependency]
    thread_id: int  # of the submitter
    sequence: int  # among the tasks of all queues


class StreamQueue(TaskQueue[tuple[_Task, int]]):
    """Each task is paired with its number, from 1. A signal handler may reenter `submit`."""

    allows_collectives = False
    shuts_down_first = True

    def __init__(self, job: Job) -> None:
        super().__init__(job, "stream")
        self._finished = c_int64()
        self._posted = c_int64()  # tasks whose messages can no longer be overtaken
        self._numbers = itertools.count(1)
        self._backpressure = Backpressure(job, self.tasks, self._finished)
        self._pending_work = pending_work.get(job)
        self.start()
        self._pending_work.sources.add(self)

    @property
    def finished_count(self) -> int:
        return self._finished.value

    @property
    def submitted_count(self) -> int:
        try:
            return self.tasks[-1][1]
        except IndexError:
            return self._finished.value

    @property
    def is_busy(self) -> bool:
        return self.finished_count < self.submitted_count

    def submit(
        self,
        work: Callable[[], None],
        comms: Sequence[Communicator] = (),
        allocations: Sequence[Allocation] = (),
        footprint: Footprint = _NO_FOOTPRINT,
    ) -> None:
        """Queue `work` in the issue order of `comms`. Freeing one of `allocations` waits for it."""
        self.check_failure()
        if self._is_stopped:
            raise ShmemError("the stream takes no more work: finalize is in progress")
        if len(self.tasks) >= SOFT_LIMIT and threading.current_thread() is not self._thread:
            self._backpressure.wait_for_capacity(self.check_failure)
        dependencies = find_dependencies(self.job, footprint, self)
        enqueue = partial(self._enqueue, work, allocations, False, footprint, dependencies)
        issue_call(self.job, comms, enqueue)

    def start_cached(
        self, key: dispatch.Key, size: object = None, offload: Callable[..., None] | None = None
    ) -> bool | None:
        """Start the cached program of `key`. Return None to fall back to the slow path."""
        count = len(self.tasks)
        if self._is_stopped or self.job.has_ended or thread_state.is_worker or count >= SOFT_LIMIT:
            return None
        return dispatch.start_cached(*key, self, size, not count, offload or StreamQueue._offload)

    def _offload(
        self, program: Executable, target: np.ndarray | None, source: np.ndarray | None, nbytes: int
    ) -> None:
        inputs = get_address_or_zero(target), get_address_or_zero(source), nbytes
        work = program.resume if nbytes == STARTED else partial(program.run, *inputs)
        reads, writes = [] if source is None else [source], [] if target is None else [target]
        allocations = find_allocations(self.job, reads + writes)
        footprint = Footprint([MemoryAccess(reads, writes)])
        self.enqueue_program(program, work, allocations, nbytes == STARTED, footprint)

    def enqueue_program(
        self,
        program: Executable,
        work: Callable[[], None],
        allocations: Sequence[Allocation],
        has_started: bool,
        footprint: Footprint,
    ) -> None:
        """Queue `work` from an `offload` callback, which holds the issue lock of `program`."""
        tickets = [OrderTicket.get_next(program.comms[0])]
        self._enqueue(work, allocations, has_started, footprint, (), tickets)

    def _enqueue(
        self,
        work: Callable[[], None],
        allocations: Sequence[Allocation],
        has_started: bool,
        footprint: Footprint,
        dependencies: Sequence[Dependency],
        tickets: list[OrderTicket],
    ) -> None:
        job = self.job
        with call_on_error(job.abort):  # the task may be counted, and never run
            for ticket in tickets:
                ticket.comm.state.issued += 1
            job.background_task_count += 1
            origin = threading.get_ident(), job.background_task_count
            task = _Task(work, tickets, allocations, has_started, footprint, dependencies, *origin)
            self._pending_work.add_task()
            # Numbers and appends in one C call, which no thread or signal handler can interrupt.
            self.tasks.extend(zip((task,), self._numbers, strict=False))
            self.wake(is_urgent=True)

    def _serve(self) -> None:
        super()._serve()
        self._pending_work.sources.discard(self)

    def _run_pending(self) -> None:
        while self.tasks:
            self._run_task(*self.tasks[0])
            self.tasks.popleft()
            self._clear_wakeups()
        self._backpressure.limit = SOFT_LIMIT

    def _run_task(self, task: _Task, number: int) -> None:
        job, start_time = self.job, time.monotonic()
        try:
            if not task.has_started:
                job.check()
            for wait in task.dependencies:
                wait()
            for ticket in task.tickets:
                ticket.wait(job)
            task.work()
        except BaseException as error:
            self._record_error(error)
        self._backpressure.last_task_seconds = time.monotonic() - start_time
        self._pending_work.remove_task()
        for ticket in task.tickets:
            ticket.complete(job)
        self.mark_posted()
        increment_counter(job, addressof(self._finished), number)

    def mark_posted(self) -> None:
        """Record that later messages can no longer overtake those of the running task."""
        if self._posted.value == self._finished.value:
            increment_counter(self.job, addressof(self._posted), self._finished.value + 1)

    def _get_unfinished_tasks(self) -> list[tuple[_Task, int]]:
        return [entry for entry in self.tasks.copy() if entry[1] > self._finished.value]

    def find_first_wait(self) -> int:
        tasks = self._get_unfinished_tasks()
        return next((task.sequence for task, _ in tasks if task.footprint.may_wait), sys.maxsize)

    def find_dependencies(self, query: DependencyQuery) -> Iterator[Dependency]:
        needs_order, wait = bool(query.footprint.channels), self._wait_for_dependency
        for task, number in reversed(self._get_unfinished_tasks()):
            if task.thread_id != query.thread_id:
                continue
            if query.depends_on_data(task.footprint, task.sequence):
                yield partial(wait, "call on the same array", self._finished, number)
                return
            if needs_order and query.footprint.shares_channel_with(task.footprint):
                needs_order = False
                if self._posted.value < number:
                    yield partial(wait, "earlier message", self._posted, number)

    def _wait_for_dependency(self, subject: str, counter: c_int64, number: int) -> None:
        if counter.value < number:  # never true on this queue's thread, for an earlier task
            self._wait_for_counter(f"a wait for a stream's {subject}", counter, number)
        self.check_failure()

    def _wait_for_counter(self, call: str, counter: c_int64, value: int) -> None:
        if threading.current_thread() is self._thread:
            raise ShmemError(f"{call} was called by a step of the work that it would wait for")
        self.wake(is_urgent=True)  # the caller may be a signal handler that interrupted `_enqueue`
        try:
            if thread_state.is_worker:
                park_until(self.job, addressof(counter), value)
            wait_for_count(self.job, call, [], addressof(counter), value)
        finally:
            self.check_failure()

    def wait_for_tasks(self, call: str, count: int | None = None) -> None:
        """Wait until the first `count` tasks have finished; by default all."""
        if not self.tasks:
            return self.check_failure()
        count = self.submitted_count if count is None else count
        self._wait_for_counter(call, self._finished, count)

    def quiesce(self, allocation: Allocation) -> None:
        for task, number in reversed(self._get_unfinished_tasks()):
            if any(used is allocation for used in task.allocations):
                return self.wait_for_tasks("free", number)
