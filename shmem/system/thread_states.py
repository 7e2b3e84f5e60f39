"""The deadlock detector's scan for threads of this process that could still end a wait."""

import contextlib
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import NamedTuple

from shmem.system.interrupts import get_signal_handlers
from shmem.system.linux import FUTEX_SYSCALL, is_runnable
from shmem.system.processes import read_process_file
from shmem.system.user_frames import find_call_site, walk_stack

# The modules of threads that only draw progress bars.
_IGNORED_THREAD_MODULES = ("tqdm._monitor", "rich.live")
# An attribute of the thread: a table would keep the predicate alive, and through it the job.
_IS_IDLE = "_shmem_is_idle"
_TASKS = "/proc/self/task"
_FUTEX_PRIVATE_FLAG = 128
_IDLE_POOL_WORKER = object()

_transport_thread_ids: set[int] = set()


class BlockedThread(NamedTuple):
    """Two scans give equal values only if the thread has stayed in the same blocking call."""

    native_id: int
    call_id: object
    description: str = ""  # empty for a thread that error messages omit


def mark_idle_thread(thread: threading.Thread, is_idle: Callable[[], bool] = lambda: True) -> None:
    """Declare that a thread wakes no wait while `is_idle()`, so it does not hide a deadlock."""
    setattr(thread, _IS_IDLE, is_idle)


def start_idle_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    mark_idle_thread(thread)
    thread.start()
    return thread


def is_runtime_thread() -> bool:
    return hasattr(threading.current_thread(), _IS_IDLE)


def has_other_user_threads() -> bool:
    others = set(threading.enumerate()) - {threading.current_thread()}
    return not all(hasattr(thread, _IS_IDLE) for thread in others)


def get_busy_runtime_threads() -> list[threading.Thread]:
    threads = (thread for thread in threading.enumerate() if hasattr(thread, _IS_IDLE))
    return [thread for thread in threads if not getattr(thread, _IS_IDLE)()]


@contextlib.contextmanager
def ignore_new_native_threads() -> Iterator[None]:
    """Ignore the threads that ZeroMQ and MPI start, which poll sockets but never call Python."""
    existing_ids = _list_native_ids()
    try:
        yield
    finally:
        _transport_thread_ids.update(_list_native_ids() - existing_ids)


def find_blocked_threads(waiting_idents: Collection[int]) -> list[BlockedThread] | None:
    """Return the threads that only another thread of this process can wake; None if any can run.

    Omit idle runtime threads and those in `waiting_idents`, which wait in a shmem call.
    """
    threads = threading.enumerate()
    candidates = [
        thread
        for thread in threads
        if thread.ident not in waiting_idents
        and type(thread).__module__ not in _IGNORED_THREAD_MODULES
    ]
    if (python_calls := _inspect_frames(candidates, threads)) is None:
        return None
    blocked = []
    # Programs wait in Python for signals and native libraries, but not in a shmem call.
    checks_signals = checks_native_threads = not waiting_idents
    for thread, (call_id, description) in python_calls.items():
        assert thread.native_id
        if is_idle := getattr(thread, _IS_IDLE, None):
            if is_idle():
                continue
            checks_signals = True
        if call_id is _IDLE_POOL_WORKER:
            # A worker that has received a task keeps the same frame until it is scheduled.
            if is_runnable(thread.native_id):
                return None
        elif call_id is None:
            checks_signals = True
            call_id = _get_sleep_id(thread.native_id, needs_lock=not _is_pool_supervisor(thread))
            if call_id is None:
                return None
        elif thread is threading.main_thread() and isinstance(call_id, threading.Lock):
            checks_native_threads = True
        blocked.append(BlockedThread(thread.native_id, call_id, description))
    if checks_signals and any(
        handler is not signal.default_int_handler for handler in get_signal_handlers().values()
    ):
        return None
    if checks_signals or checks_native_threads:
        python_ids = {thread.native_id for thread in threads}
        try:
            native_ids = _list_native_ids()
        except OSError:  # the program has used up its file descriptors
            return None
        for native_id in sorted(native_ids - python_ids - _transport_thread_ids):
            if not os.path.exists(
                f"{_TASKS}/{native_id}/syscall"
            ):  # it has exited, or under gVisor
                continue
            if (call_id := _get_sleep_id(native_id)) is None:
                return None
            blocked.append(BlockedThread(native_id, call_id))
    return blocked


def _inspect_frames(
    candidates: list[threading.Thread], threads: list[threading.Thread]
) -> dict[threading.Thread, tuple[object, str]] | None:
    """Return each candidate's blocking call and description. Do no I/O while holding frames."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # it refers to `frames`, which would be a cycle
    if frames.keys() - {thread.ident for thread in threads}:
        return None
    calls: dict[threading.Thread, tuple[object, str]] = {}
    for thread in candidates:
        if thread is threading.current_thread():
            continue
        # A thread without ids is starting. One without a frame runs C code, as in an exit handler.
        if not (thread.ident and thread.native_id and (frame := frames.get(thread.ident))):
            return None
        if _is_idle_pool_worker(frame):
            calls[thread] = _IDLE_POOL_WORKER, ""
        else:
            call_site = find_call_site(walk_stack(frame))
            description = call_site.describe(f"Python code of thread {thread.name}")
            calls[thread] = _get_blocking_call(thread, frame, threads), description
    return calls


def _is_idle_pool_worker(frame: FrameType) -> bool:
    return (
        frame.f_globals.get("__name__") == "concurrent.futures.thread"
        and frame.f_code.co_name == "_worker"
        and "work_item" not in frame.f_locals
        and frame.f_locals["work_queue"].empty()
    )


def _is_pool_supervisor(thread: threading.Thread) -> bool:
    """Detect the `multiprocessing` thread that reads a pipe which only its own pool writes."""
    return getattr(getattr(thread, "_target", None), "__qualname__", "") == "Pool._handle_workers"


def _get_blocking_call(
    thread: threading.Thread, frame: FrameType, threads: list[threading.Thread]
) -> object:
    """Return what `thread` waits for, if it is in a `threading` call that has no timeout."""
    if frame.f_globals is not vars(threading):
        return None
    function, names = frame.f_code.co_qualname, frame.f_locals
    if names.get("timeout") is not None:
        return None
    if function == "Thread.join" and names.get("self") in threads:
        return names.get("self")
    if function == "Condition.wait":  # under Event, Queue, Future and the like
        waiter = names.get("waiter")
        return waiter if waiter in getattr(names.get("self"), "_waiters", ()) else None
    others = (other for other in threads if other is not thread)
    return function if function == "_shutdown" and not all(t.daemon for t in others) else None


def _get_sleep_id(native_id: int, needs_lock: bool = True) -> str | None:
    """Return a sleeping thread's context switch count, or None if it may wake by itself.

    With `needs_lock`, it must wait with no timeout on a futex that no other process can wake.
    """
    number, *arguments = read_process_file("self", f"task/{native_id}/syscall").split() or [
        "running"
    ]
    if number == str(FUTEX_SYSCALL):
        operation, timeout = int(arguments[1], 16), int(arguments[3], 16)
        if timeout or not operation & _FUTEX_PRIVATE_FLAG:
            return None
    elif needs_lock or number == "running":
        return None
    status = read_process_file("self", f"task/{native_id}/status")
    match = re.search(r"^voluntary_ctxt_switches:.*", status, re.MULTILINE)
    return match and match[0]


def _list_native_ids() -> set[int]:
    return set(map(int, os.listdir(_TASKS)))
