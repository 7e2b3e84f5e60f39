"""The worker process: it runs each task that its pool sends as a PE of a new job."""

import contextlib
import gc
import importlib.util
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from shmem.bootstrap import mpi4py_alias
from shmem.launcher.pool import coverage_data, serialization
from shmem.system.errors import ShmemError
from shmem.system.failure_report import FailureReport
from shmem.system.user_frames import hide_internal_frames
lazy from shmem.job.job import Job, get_active_job
lazy from shmem.job.lifecycle import allow_implicit_start, stop_job

# True while a task's modules are imported: a call to run() then would recurse indefinitely.
is_loading_task = False


class Task(NamedTuple):
    call: bytes  # pickled (function, args, describe), loaded once the import path is set
    environment: dict[str, str]
    directory: str
    import_path: list[str]
    coverage_configuration: str | None


class Reply(NamedTuple):
    value: bytes  # the pickled result; after a failure, the exception, if it can be pickled
    report: FailureReport | None = None
    description: object = None  # the result of the task's `describe(error)`
    reusable: bool = True
    coverage: coverage_data.FileData | None = None


def _apply_task_environment(task: Task) -> None:
    for name in os.environ.keys() - task.environment.keys():
        del os.environ[name]
    os.environ.update(task.environment)
    os.chdir(task.directory)
    sys.path[:] = task.import_path
    if mpi4py_alias.read_setting(os.environ):
        mpi4py_alias.activate()
    # As in a new process, the task's first call starts a job, even after an earlier `finalize`.
    if _is_runtime_loaded():
        allow_implicit_start()


def _load_call(call: bytes) -> tuple[Callable[..., Any], tuple, Callable[..., Any] | None]:
    global is_loading_task
    is_loading_task = True
    try:
        return pickle.loads(call)
    finally:
        is_loading_task = False


def _is_runtime_loaded() -> bool:
    """Return whether a task has loaded the runtime. Other tasks must not pay for its import."""
    name = "shmem.job.lifecycle"
    if name not in sys.modules and importlib.util.find_spec(name) is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return name in sys.modules


def abort_active_job(error: BaseException) -> None:
    if _is_runtime_loaded() and (job := get_active_job()):
        job.abort(error)


def _stop_active_job() -> None:
    """Finalize the job regardless of how many times the task has called `init`."""
    if _is_runtime_loaded() and get_active_job():
        stop_job()


def _run_task(task: Task) -> Reply:
    pid, pe = os.getpid(), int(task.environment["RANK"])
    describe = None
    try:
        _apply_task_environment(task)
        function, args, describe = _load_call(task.call)
        # The result may be a heap array, so it is pickled before the job ends.
        reply = Reply(serialization.dumps(function(*args)))
        if os.getpid() != pid:  # a forked child must not send its parent's reply
            os._exit(0)
        # Finalize immediately, so that PEs that wait for this PE fail instead of hanging.
        _stop_active_job()
        return reply
    except BaseException as error:
        if os.getpid() != pid:
            raise
        hide_internal_frames(error.with_traceback(error.__traceback__.tb_next))  # type: ignore[union-attr]
        report = FailureReport.from_exception(pe, error)
        abort_active_job(error)
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = serialization.dumps(error)
        reply = Reply(pickled, report, describe and describe(error))
        with contextlib.suppress(ShmemError):  # a secondary failure of the abort above
            _stop_active_job()
        return reply


def _collect_finalized_jobs() -> bool:
    """Collect finalized jobs, whose cycles keep heaps in memory. Return whether none remains."""
    for _ in range(2):  # a stream's finalizer holds its job until a collection has run it
        gc.collect()
        if not (_is_runtime_loaded() and Job in map(type, gc.get_objects())):
            return True
    return False


def main() -> None:
    channel = socket.socket(fileno=os.dup(0))
    with open(os.devnull, "rb") as devnull:
        os.dup2(devnull.fileno(), 0)
    channel.setblocking(True)
    with channel, channel.makefile("rb") as tasks:
        may_freeze = has_frozen = False
        while tasks.peek(1):
            # Freezing limits the next collection to this task's objects. A job is never frozen,
            # since it could not be freed after the user's code drops its last reference.
            if may_freeze:
                gc.freeze()
                has_frozen = True
            task = pickle.load(tasks)
            with coverage_data.measure(task.coverage_configuration) as coverage:
                reply = _run_task(task)
            # A leftover thread would disable deadlock detection in the next task.
            is_reusable = threading.active_count() == 1
            # A library's global communicator or window would be invalid in the next job.
            if has_alias := mpi4py_alias.read_setting(task.environment):
                is_reusable &= _collect_finalized_jobs()
            reply = reply._replace(reusable=is_reusable, coverage=coverage)
            for stream in (sys.__stdout__, sys.__stderr__):
                if stream is not None and not stream.closed:
                    stream.flush()
            channel.sendall(pickle.dumps(reply))
            may_freeze = is_reusable if has_alias else _collect_finalized_jobs()
    if has_frozen:  # unfreezing includes the fork server's objects, which makes the exit slow
        gc.unfreeze()
