"""Waits of worker threads for counters that other worker threads advance.

The PE's doorbell wakes every sleeping thread, which is quadratic in the number of
streams. A parked thread has a lock of its own, and wakes only at the value that it needs.
"""

import threading
from ctypes import c_int64

from shmem.job.job import Job
from shmem.job.lifecycle import on_fork
from shmem.scheduling.wait import advance_counter

_FAILURE_POLL_SECONDS = 0.25

_wakeups: dict[tuple[int, int], list[threading.Lock]] = {}  # by (address, value)
_conditions: dict[int | None, tuple[c_int64, int]] = {}  # by thread id
on_fork.append(_conditions.clear)  # the child reuses thread ids


def park_until(job: Job, address: int, value: int) -> None:
    """Sleep until the counter at `address` is at least `value`. Raise if the job fails."""
    counter = c_int64.from_address(address)
    if counter.value >= value:
        return
    thread_id, wakeup = threading.get_ident(), threading.Lock()
    wakeup.acquire()
    _wakeups.setdefault((address, value), []).append(wakeup)
    _conditions[thread_id] = counter, value
    try:
        while counter.value < value:
            job.check()
            wakeup.acquire(timeout=_FAILURE_POLL_SECONDS)
    finally:
        del _conditions[thread_id]
        _unpark_threads(address, value)


def is_parked(thread_id: int | None) -> bool:
    """Return whether the thread is blocked until another thread advances a counter."""
    condition = _conditions.get(thread_id)
    return condition is not None and condition[0].value < condition[1]


def increment_counter(job: Job, address: int, new_value: int) -> None:
    """Add 1 to the counter at `address`, and wake the threads that wait for `new_value`."""
    advance_counter(job, address)
    _unpark_threads(address, new_value)


def _unpark_threads(address: int, value: int) -> None:
    for wakeup in _wakeups.pop((address, value), ()):
        wakeup.release()
