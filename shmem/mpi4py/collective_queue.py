"""Non-blocking and persistent collectives.

A small call runs inline until a peer is late. What remains is a task, which the next `Wait` runs,
or else the queue's thread after a millisecond. Each communicator has its own queue, so calls on
different ones make progress in any order. MPI forbids access to a pending call's buffers, so the
tasks, unlike those of a stream, hold up no other call.
"""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shmem import dispatch
from shmem.abi.layout import CommState
from shmem.abi.signature import Signature
from shmem.abi.tuning import MAX_INLINE_BYTES
from shmem.collectives.algorithms.counts import CountTable
from shmem.collectives.program_cache import INPUT_COUNT
from shmem.collectives.team_handle import get_comm
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.job.lifecycle import get_current_job, on_finalize, on_fork
from shmem.memory.heap import Allocation
from shmem.mpi4py.collective_plan import Plan
from shmem.mpi4py.comm_base import CommBase
from shmem.mpi4py.request import Operation, Request, make_request
from shmem.program.executable import Executable
from shmem.scheduling.footprint import Footprint
from shmem.scheduling.operation import LoweringContext
from shmem.scheduling.ordering import OrderTicket, issue_call, run_in_order, ticket_runners
from shmem.scheduling.pending import has_pending_work, wait_for_dependencies
from shmem.scheduling.recording import find_allocations, forbid_capture
from shmem.scheduling.task_queue import TaskQueue
from shmem.scheduling.wait import wait_for_count
from shmem.teams.communicators import close_comm, split_comm


class _Task(Operation):
    __slots__ = ("is_done", "owners", "queue", "started_program", "ticket", "work")

    def __init__(
        self,
        queue: CollectiveQueue,
        work: Callable[[], object],
        started_program: Executable | None,
        owners: Sequence[object],
    ) -> None:
        self.queue, self.work, self.started_program, self.owners = (
            queue,
            work,
            started_program,
            owners,
        )
        self.ticket = OrderTicket.get_next(queue.comm)
        self.is_done = False

    def wait(self) -> None:
        if not self.is_done:
            self.queue.wait_for_task(self)

    def test(self) -> bool:
        if not self.is_done:
            self.queue.poll()
        return self.is_done


class CollectiveQueue(TaskQueue[_Task]):
    """The pending calls of one communicator. The thread starts with the first task."""

    allows_collectives = False

    def __init__(self, job: Job, comm: Communicator) -> None:
        super().__init__(job, "collectives")
        self.comm = comm
        self._run_lock = threading.Lock()  # held while tasks run; only ever tried

    def enqueue(
        self,
        work: Callable[[], object],
        started_program: Executable | None = None,
        owners: Sequence[object] = (),
    ) -> Operation:
        """Queue `work`. The caller holds the communicator's issue lock, or is its only user."""
        try:
            if self._thread.ident is None:
                self.start()
            task = _Task(self, work, started_program, owners)
            self.comm.state.issued += 1
            self.job.background_task_count += 1
            self.tasks.append(task)
            ticket_runners[self.comm] = self._run_before
            self.wake(is_urgent=False)
        except BaseException as error:  # the task may be counted, and never run
            self.job.abort(error)
            raise
        return task

    def submit(self, work: Callable[[], object], owners: Sequence[object] = ()) -> Operation:
        return issue_call(self.job, [self.comm], lambda tickets: self.enqueue(work, None, owners))

    def offload(
        self, program: Executable, target: object, source: object, inputs: bytes | None
    ) -> Operation:
        """Queue what the fast path has not finished: see `native.dispatch.mpi_collectives`."""
        if inputs is None:
            return self.enqueue(program.resume, program, (target, source))
        return self.enqueue(partial(_run_with_inputs, program, inputs), None, (target, source))

    def _run_before(self, stop: int, may_block: bool = True) -> bool:
        """Run the tasks with ticket numbers below `stop`. Return False if another thread is."""
        if not self._run_lock.acquire(blocking=False):
            return False
        job, tasks = self.job, self.tasks
        try:
            while tasks and (task := tasks[0]).ticket.number < stop:
                if may_block:
                    task.ticket.wait(job)
                    task.work()
                elif not (
                    task.started_program
                    and dispatch.advance_program(task.started_program.context_address)
                ):
                    break
                tasks.popleft()
                task.is_done, task.owners = True, ()
                task.ticket.complete(job)
        except BaseException as error:  # later tasks, and peers, depend on this one
            job.abort(error)
            raise
        finally:
            self._run_lock.release()
        if tasks:  # the thread may have found the lock taken
            self.wake(is_urgent=False)
        return True

    def _run_pending(self) -> None:
        self.job.check()
        self._run_before(self.comm.state.issued)

    def wait_for_task(self, task: _Task) -> None:
        stop = task.ticket.number + 1
        try:
            self.job.check()
            if not self._run_before(stop):
                self.wake(is_urgent=True)
                completed = self.comm.address + CommState.completed.offset
                wait_for_count(self.job, "Request.Wait", [], completed, stop)
        finally:
            if self._pending_error:  # the cause of the failure that ended the wait
                self.check_failure()

    def poll(self) -> None:
        """Make what progress is possible without blocking."""
        self.check_failure()
        is_polled = self._run_before(self.comm.state.issued, may_block=False)
        try:
            first = self.tasks[0]
        except IndexError:
            return
        if not (is_polled and first.started_program):
            self.wake(is_urgent=True)
        os.sched_yield()  # the thread and the peers may need this core, and the GIL

    def quiesce(self, allocation: Allocation) -> None:
        for task in reversed(self.tasks.copy()):
            arrays = [owner for owner in task.owners if isinstance(owner, np.ndarray)]
            if any(used is allocation for used in find_allocations(self.job, arrays)):
                return task.wait()

    def close(self) -> None:
        if not (self.job.has_ended or self.job.has_failed):
            self._run_before(self.comm.state.issued)
        self.shut_down()

    def shut_down(self) -> None:
        try:
            super().shut_down()
        finally:
            ticket_runners.pop(self.comm, None)


def _run_with_inputs(program: Executable, inputs: bytes) -> None:
    words = np.frombuffer(inputs, np.int64)
    if len(words) > INPUT_COUNT:
        table = next(each for each in program.code.objects if isinstance(each, CountTable))
        table.values.flat = words[INPUT_COUNT:]
    program.run(*words[:INPUT_COUNT].tolist())


def get_queue(comm: CommBase) -> CollectiveQueue:
    team, extensions = comm.team, comm._state.extensions
    if CollectiveQueue not in extensions:
        job = get_current_job()
        extensions.setdefault(CollectiveQueue, CollectiveQueue(job, get_comm(job, team)))
    queue: CollectiveQueue = extensions[CollectiveQueue]
    return queue


def submit(comm: CommBase, work: Callable[[], object]) -> Request:
    """Return a request that runs `work` in the order of the communicator's collectives."""
    return make_request(get_queue(comm).submit(work))


# The queues of persistent requests that were dropped without `Free`. Closing one takes locks,
# which the garbage collector must not.
_abandoned_queues: list[CollectiveQueue] = []
on_finalize.append(_abandoned_queues.clear)
on_fork.append(_abandoned_queues.clear)


def _close_private_queue(queue: CollectiveQueue) -> None:
    queue.close()
    close_comm(queue.job, queue.comm)


class PersistentCollective:
    """One program on a private communicator, since ranks may start such requests in any order."""

    _queue: CollectiveQueue | None = None

    def __init__(self, plan: Plan) -> None:
        job, parent, name, steps = plan.job, plan.comm, plan.call.name, plan.operations
        while _abandoned_queues:
            _close_private_queue(_abandoned_queues.pop())
        split = partial(split_comm, job, parent, range(parent.size), Signature(name))
        comm = run_in_order(job, [parent], split)
        assert comm
        comm.timeout = parent.timeout
        self._queue, self._name, self._steps = CollectiveQueue(job, comm), name, steps
        lowering = LoweringContext(job)
        for step in steps:
            if step.comm:
                step.target_comm = comm  # type: ignore[attr-defined]
            step.emit(lowering)
        self._program = program = lowering.finish()
        self._arrays = plan.arrays
        sizes = (array.nbytes for step in steps for array in (*step.reads, *step.writes))
        self.fast_start = None
        if max(sizes, default=0) <= MAX_INLINE_BYTES:
            offload = partial(self._queue.enqueue, program.resume, program, self._arrays)
            start_program = dispatch.get_mpi_library().start_program
            arguments = program.context_address, job.addresses.start, offload
            self.fast_start = partial(start_program, *arguments)

    def start(self) -> Operation:
        queue, program = self._queue, self._program
        assert queue
        queue.check_failure()
        forbid_capture(self._name)
        if has_pending_work():
            wait_for_dependencies(queue.job, Footprint(self._steps))
        return queue.enqueue(program.run, None, self._arrays)

    def free(self) -> None:
        queue, self._queue = self._queue, None
        if queue:
            _close_private_queue(queue)

    def __del__(self) -> None:
        if self._queue and not self._queue.job.has_ended:
            _abandoned_queues.append(self._queue)
