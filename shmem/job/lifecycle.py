"""The start and end of this process's job: on request, at first use, at exit and after a fork."""

import contextlib
import gc
import multiprocessing
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache

from shmem.abi.layout import WORD, PeState, SegmentLayout
from shmem.bootstrap import session
from shmem.bootstrap.address import Address
from shmem.bootstrap.environment import RankInfo, resolve_rank_info
from shmem.bootstrap.parent_pe import (
    export_rank,
    get_inherited_rank,
    is_child_of_job,
    is_importing_main,
    reject_module_level_call,
)
from shmem.bootstrap.session import BootstrapRequest
from shmem.jit.library import load_core
from shmem.job.job import Job, get_active_job
from shmem.job.transport import SharedMemoryTransport, Transport
from shmem.memory.segment import Segment
from shmem.system import exit_hooks, linux
from shmem.system.error_scope import call_on_error
from shmem.system.errors import BootstrapError, GlobalExit, ShmemError
from shmem.system.failure_report import clear_failure_report, print_failure, report_failure
from shmem.system.interrupts import defer_signals
from shmem.system.settings import MAX_SEGMENT_SIZE, Settings, load_settings, parse_heap_size
from shmem.system.thread_states import ignore_new_native_threads, is_runtime_thread

# A job has reference cycles, and the garbage collector cannot see how much memory it maps. So a
# collection is forced after a job that used this many bytes, or for this many uncollected jobs.
_COLLECT_BYTES = 32 << 20
_COLLECT_JOBS = 16

# Higher layers drop their state in these callbacks: after each job, and in a forked child.
# An `on_fork` callback must take no lock, since the lock's holder may not exist in the child.
on_finalize: list[Callable[[], None]] = []
on_fork: list[Callable[[], None]] = [session.exit_callbacks.clear]
# The API layer replaces this with a function that can also choose MPI.
create_transport: Callable[[BootstrapRequest], Transport[Job]] = SharedMemoryTransport

_lock = threading.RLock()
_uncollected_jobs: weakref.WeakSet[Job] = weakref.WeakSet()
_finalized_as: tuple[int, int] | None = None
_is_forked_child = False
_parent_rank: tuple[int, int] | None = None
_joining_rank: tuple[int, int] | None = None  # for signal handlers that run during `start_job`


def start_job(
    pe: int | None = None,
    n_pes: int | None = None,
    address: Address | str | None = None,
    heap_size: int | str | None = None,
    timeout: float | None = None,
    adds_reference: bool = False,
) -> Job:
    """Return the running job or start one. With `adds_reference`, `release_job` must follow."""
    global _joining_rank
    if _is_forked_child and n_pes is None:
        raise ShmemError(
            "this process is a forked child of a PE, and is not a PE itself. Make shmem calls in "
            "the parent only."
        )
    if not sys._is_gil_enabled():
        raise ShmemError("shmem needs the GIL. On a free-threaded Python, set PYTHON_GIL=1.")
    settings = load_settings()
    heap_bytes = settings.symmetric_size if heap_size is None else parse_heap_size(heap_size)
    # A stream's task must not wait for the lock: `finalize` holds it and waits for the task.
    with contextlib.nullcontext() if is_runtime_thread() else _lock:
        if not get_active_job():
            if _joining_rank:
                raise ShmemError("a signal handler called shmem before init had returned")
            if n_pes is None and is_importing_main() and is_child_of_job():
                reject_module_level_call()
            rank_info = resolve_rank_info(pe, n_pes, address)
            if n_pes is None and rank_info.n_pes == 1 and is_child_of_job():
                raise BootstrapError(
                    "this process is a multiprocessing child of a PE, and is not a PE itself. For "
                    "a job of its own, pass my_pe, n_pes and address to init."
                )
            try:
                _joining_rank = rank_info.pe, rank_info.n_pes
                if not get_active_job():  # a signal handler may have started the job meanwhile
                    return _join_job(rank_info, settings, heap_bytes, timeout)
            finally:
                _joining_rank = None
        job = get_current_job()
        requested_bytes = None if heap_size is None else heap_bytes
        _check_same_job(job, my_pe=pe, n_pes=n_pes, heap_size=requested_bytes)
        job.reference_count += adds_reference
        return job


def _join_job(
    rank_info: RankInfo, settings: Settings, heap_bytes: int, timeout: float | None
) -> Job:
    global _is_forked_child
    layout = SegmentLayout(rank_info.n_pes, heap_bytes)
    if timeout is None:
        timeout = settings.bootstrap_timeout
    if not timeout > 0:
        raise ValueError(f"the bootstrap timeout must be a positive number of seconds: {timeout}")
    if layout.segment_size > MAX_SEGMENT_SIZE:
        raise ValueError(
            f"{rank_info.n_pes} heaps of {heap_bytes} bytes need {layout.segment_size} bytes of "
            f"address space; the limit is {MAX_SEGMENT_SIZE >> 40} TiB"
        )
    with defer_signals():
        _install_hooks()
        _install_exit_handlers(os.getpid())
    # Compiling takes seconds, so do it before any peer waits for this PE.
    atomics = load_core(rank_info.pe, rank_info.n_pes)
    segments: list[Segment] = []  # those that the bootstrap has mapped
    request = BootstrapRequest(rank_info, heap_bytes, layout.segment_size, timeout, segments.append)
    try:
        with ignore_new_native_threads():
            transport = create_transport(request)
        with defer_signals():
            job = Job(rank_info.pe, layout, transport, settings, atomics)
            job.activate()
            _is_forked_child = False
            export_rank(job.pe, job.n_pes)
    except BaseException:
        if segments and not get_active_job():  # the peers may already wait for this PE
            offset = layout.get_pe_state_offset(rank_info.pe) + PeState.finalized.offset
            with contextlib.suppress(OSError):
                segments[-1].write(offset, (1).to_bytes(WORD, sys.byteorder))
        raise
    job_pids = transport.session.pids.values()
    if any(child.pid in job_pids for child in multiprocessing.active_children()):
        # Child processes that are PEs may wait for this PE, and exit only after it has finalized.
        exit_hooks.call_before_joining_children(_stop_at_exit)
    if _finalized_as:
        clear_failure_report()
    if settings.trace_buffer:
        job.set_profiling(on=True)
    return job


def _check_same_job(job: Job, **requested: int | None) -> None:
    current = {"my_pe": job.pe, "n_pes": job.n_pes, "heap_size": job.layout.heap_size}
    for name, value in requested.items():
        if value not in (None, current[name]):
            raise ValueError(
                f"init({name}={value}), but the job already runs with {name}={current[name]}. "
                "Call init before any other shmem call, or finalize first."
            )


def get_current_job() -> Job:
    """Return this process's job, or raise if it has failed. The first call starts the job."""
    if job := get_active_job():
        job.check()
        return job
    if _finalized_as and not _is_forked_child:
        raise ShmemError("shmem was finalized. Call shmem.init() to start a new job.")
    return start_job()


def get_rank_and_size() -> tuple[int, int]:
    """Return the PE number and count, even after the job has ended, for use in error handlers."""
    if job := get_active_job():
        return job.pe, job.n_pes
    ended_rank = _parent_rank if _is_forked_child else _finalized_as
    if rank := _joining_rank or ended_rank or get_inherited_rank():
        return rank
    job = start_job()
    return job.pe, job.n_pes


def release_job() -> None:
    """Undo one `init`. The last call ends the job, as does any call after a failure."""
    _forbid_runtime_thread()
    if (job := get_active_job()) and job.reference_count > 1:
        job.monitor.drain_background_work("finalize")
    with _lock:
        if (job := get_active_job()) and job.reference_count > 1 and not job.has_failed:
            job.reference_count -= 1
            return
        del job  # `stop_job` collects it
        stop_job()


def _forbid_runtime_thread() -> None:
    if is_runtime_thread():
        raise ShmemError("finalize was called by a step of the work that it would wait for")


def stop_job() -> None:
    """End the job, whatever its reference count."""
    _forbid_runtime_thread()
    if _finalize_job() >= _COLLECT_BYTES or len(_uncollected_jobs) >= _COLLECT_JOBS:
        gc.collect()


def _finalize_job() -> int:
    """Finalize the job, and return the bytes of memory that it used."""
    global _finalized_as
    with _lock:
        if (job := get_active_job()) is None:
            return 0
        _finalized_as = job.pe, job.n_pes
        _uncollected_jobs.add(job)
        used_bytes = job.segment.get_used_bytes()
        try:
            job.finalize_locally()
        finally:
            with defer_signals():
                for callback in on_finalize:
                    callback()
                job.set_profiling(on=False)
        return used_bytes


def has_finalized() -> bool:
    return bool(_finalized_as)


def can_start_implicitly() -> bool:
    """Return whether `get_rank_and_size` would start a job."""
    has_rank = get_active_job() or _joining_rank or _finalized_as or _is_forked_child
    return not (has_rank or get_inherited_rank())


def allow_implicit_start() -> None:
    """Let the next call start a job, as in a new process, although an earlier job was finalized."""
    global _finalized_as
    _finalized_as = None


@cache
def _install_hooks() -> None:
    exit_hooks.install_excepthook(_fail_job)
    os.register_at_fork(after_in_child=_reset_after_fork)


@cache
def _install_exit_handlers(pid: int) -> None:
    exit_hooks.register_exit_handler(_fail_job, lambda: _run_exit_step(_drain_job), _stop_at_exit)


def _fail_job(error: BaseException) -> None:
    if not _is_forked_child:
        if job := get_active_job():
            job.abort(error)
        report_failure(error)


def _drain_job() -> None:
    """Complete background work, whose results earlier-registered exit handlers may read."""
    if job := get_active_job():
        with call_on_error(job.abort):
            job.monitor.drain_background_work("exit")


def _stop_at_exit() -> int | None:
    try:
        if _joining_rank and not get_active_job():  # a daemon thread holds `_lock` in `init`
            return None
        return _run_exit_step(_finalize_job)
    finally:
        while session.exit_callbacks:
            session.exit_callbacks.pop()()


def _run_exit_step(step: Callable[[], object]) -> int | None:
    """Run `step`. If it raises, report the error, and set and return the exit status."""
    try:
        step()
    except GlobalExit as global_exit:
        linux.override_exit_status(global_exit.status)
        return global_exit.status
    except BaseException as error:
        linux.override_exit_status(1)
        if isinstance(error, ShmemError) and not error.call_site:
            error.call_site = "the finalization at exit"
        report_failure(error)
        print_failure(error)
        return 1
    return None


def _reset_after_fork() -> None:
    global _is_forked_child, _parent_rank, _joining_rank, _lock
    _joining_rank = None
    _lock = threading.RLock()  # its holder may not exist here
    if job := get_active_job():
        _is_forked_child, _parent_rank = True, (job.pe, job.n_pes)
        job.detach_after_fork()
    for callback in on_fork:
        callback()
