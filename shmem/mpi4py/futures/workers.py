"""The workers of a communicator, and the root's dispatcher of tasks to them.

A worker runs one task at a time, so the root can always send to an idle one without delay. No
thread polls: `submit` sends to an idle worker, and a collector thread waits for the results.
"""

import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from shmem.mpi4py import MPI
from shmem.system.errors import ShmemError

type Task = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

_worker = threading.local()


class RemoteTraceback(Exception):
    """The `__cause__` of a task's exception, with the traceback on the worker."""


def set_comm_workers(comm: MPI.Intracomm | None) -> None:
    _worker.comm = comm


def get_comm_workers() -> MPI.Intracomm:
    """Return the communicator of all workers. Only tasks and initializers can call this."""
    comm: MPI.Intracomm | None = getattr(_worker, "comm", None)
    if comm is None:
        raise RuntimeError("get_comm_workers was called outside a worker")
    return comm


def _run_task(request: bytes) -> bytes:
    """Return the pickle of the result, the exception and its traceback."""
    try:
        function, args, kwargs = MPI.pickle.loads(request)
        return MPI.pickle.dumps((function(*args, **kwargs), None, None))
    except BaseException as error:
        text = "".join(traceback.format_exception(error))
        try:
            return MPI.pickle.dumps((None, error, text))
        except Exception as pickling_error:
            return MPI.pickle.dumps((None, pickling_error, text))


def start_workers(comm: MPI.Intracomm, root: int) -> Dispatcher | None:
    """Return a dispatcher on `root`. The other ranks run its tasks, and return when it closes."""
    task_comm = comm.Dup()
    worker_comm = comm.Split(MPI.UNDEFINED if comm.rank == root else 0)
    if comm.rank == root:
        return Dispatcher(task_comm)
    set_comm_workers(worker_comm)
    while request := task_comm.recv(source=root):
        task_comm.send(_run_task(request), root)
    set_comm_workers(None)
    worker_comm.free()
    task_comm.Free()
    return None


class Dispatcher:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self.workers = [rank for rank in range(comm.size) if rank != comm.rank]
        self._idle = deque(self.workers)
        self._running: dict[int, Future[Any]] = {}
        # The tasks for one worker, by its rank, and those for any worker, under None.
        self._queues: dict[int | None, deque[tuple[Future[Any], Task]]] = {
            key: deque() for key in (None, *self.workers)
        }
        self._failure: BaseException | None = None
        self._is_closed = False
        self._condition = threading.Condition()
        self._collector = threading.Thread(target=self._collect, name="mpi4py-futures", daemon=True)
        self._collector.start()

    def submit_task(self, task: Task, worker: int | None = None) -> Future[Any]:
        future: Future[Any] = Future()
        with self._condition:
            if self._failure:
                raise BrokenExecutor(f"the job has failed: {self._failure}") from self._failure
            self._queues[worker].append((future, task))
            if worker is None and self._idle:
                worker = self._idle[0]
            if worker is None or worker not in self._idle:
                return future
            self._idle.remove(worker)
        self._send_next_task(worker)
        return future

    def _send_next_task(self, worker: int) -> None:
        """Give a task to `worker`, which the caller has reserved, or else mark it as idle."""
        while True:
            with self._condition:
                if not (queue := self._queues[worker] or self._queues[None]):
                    self._idle.append(worker)
                    self._condition.notify_all()
                    return
                future, task = queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    request = MPI.pickle.dumps(task)
                    break
                except Exception as error:
                    future.set_exception(error)
        with self._condition:
            self._running[worker] = future
            self._condition.notify_all()
        self._comm.send(request, worker)

    def _collect(self) -> None:
        status = MPI.Status()
        try:
            while self._wait_for_running_task():
                reply = self._comm.recv(status=status)
                with self._condition:
                    future = self._running.pop(status.source)
                try:
                    self._send_next_task(status.source)
                finally:
                    _resolve_future(future, reply)
        except ShmemError as error:
            self._fail_tasks(error)

    def _wait_for_running_task(self) -> bool:
        """Return False once the dispatcher is closed and all workers are idle."""
        with self._condition:
            while not self._running:
                if self._is_closed and len(self._idle) == len(self.workers):
                    return False
                self._condition.wait()
            return True

    def _fail_tasks(self, error: BaseException) -> None:
        with self._condition:
            self._failure = error
            futures, self._running = [*self._running.values()], {}
            queued = [queue.pop()[0] for queue in self._queues.values() for _ in range(len(queue))]
        for future in futures + [each for each in queued if each.set_running_or_notify_cancel()]:
            future.set_exception(BrokenExecutor(f"the job has failed: {error}"))

    def close(self) -> None:
        """Wait for all tasks, and let the workers return."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        self._collector.join()
        for worker in self.workers:
            self._comm.send(b"", worker)
        self._comm.Free()


def _resolve_future(future: Future[Any], reply: bytes) -> None:
    try:
        result, error, text = MPI.pickle.loads(reply)
    except Exception as unpickling_error:
        result, error, text = None, unpickling_error, None
    if text:
        error.__cause__ = RemoteTraceback(f"\n{text}")
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
