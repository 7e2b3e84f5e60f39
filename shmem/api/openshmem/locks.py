"""Fair locks over all PEs, granted in request order.

A lock is a symmetric array of one int64 that starts as 0 and that only these calls access.
"""

import numpy as np

from shmem import dispatch
from shmem.abi.rma import LockOperation, LockStatus, RmaOpcode
from shmem.api.memory import free, zeros
from shmem.job.lifecycle import get_current_job
from shmem.rma.operations import LockWord
from shmem.rma.validation import check_atomic_array, check_single_element, get_remote_operand
from shmem.scheduling.call_scope import collective_call
from shmem.scheduling.recording import forbid_capture
from shmem.system.error_scope import call_on_error
from shmem.system.errors import PeerError

__all__ = ["Lock", "clear_lock", "del_lock", "new_lock", "set_lock", "test_lock"]

_SET_LOCK, _TEST_LOCK, _CLEAR_LOCK = RmaOpcode.SET_LOCK, RmaOpcode.TEST_LOCK, RmaOpcode.CLEAR_LOCK


@collective_call
def new_lock() -> np.ndarray:
    """Return a new, unlocked lock. Collective."""
    return zeros(1, np.int64)


@collective_call
def del_lock(lock: np.ndarray) -> None:
    """Free `lock`. Collective."""
    free(lock)


def _locate_lock(call: str, lock: np.ndarray) -> LockWord:
    job = get_current_job()
    forbid_capture(call)
    word = get_remote_operand(job, lock, f"{call}: lock", 0, written=True)
    check_single_element(call, "lock", word)
    if word.dtype != np.int64:
        raise TypeError(f"{call}: lock must be int64, not {word.dtype}: use shmem.new_lock")
    check_atomic_array(call, "lock", word)
    return job.transport.select_rma_class(LockWord, 0)(job, call, word)


def _check_holder(word: LockWord, status: int) -> None:
    """Fail the job if `status` says that the lock's holder is gone."""
    if status >= LockStatus.ABANDONED:
        holder = status - LockStatus.ABANDONED
        word.job.fail(
            PeerError(
                f"{word.call} on PE {word.job.pe}: PE {holder} finalized or exited while holding "
                "the lock. Clear every lock before finalize."
            )
        )


def set_lock(lock: np.ndarray) -> None:
    """Acquire `lock`, after all earlier requests. Locks are not reentrant."""
    if dispatch.run_rma(_SET_LOCK, lock) is not None:
        return
    word = _locate_lock("set_lock", lock)
    with call_on_error(word.job.abort):  # all later tickets wait for this one
        status = word.wait_for_ticket(word.apply(LockOperation.ENQUEUE))
    _check_holder(word, status)


def test_lock(lock: np.ndarray) -> bool:
    """Acquire `lock` if it is free. As in OpenSHMEM, return True if it was *not* acquired."""
    is_busy: bool | None = dispatch.run_rma(_TEST_LOCK, lock)
    if is_busy is not None:
        return is_busy
    word = _locate_lock("test_lock", lock)
    status = word.apply(LockOperation.TRY)
    _check_holder(word, status)
    return status == LockStatus.BUSY


def clear_lock(lock: np.ndarray) -> None:
    """Release `lock`. Its next holder observes all of this PE's earlier writes."""
    if dispatch.run_rma(_CLEAR_LOCK, lock) is None:
        word = _locate_lock("clear_lock", lock)
        if word.apply(LockOperation.RELEASE) != LockStatus.DONE:
            raise ValueError(f"clear_lock: PE {word.job.pe} does not hold the lock")


class Lock:
    """A lock that is a context manager. Creating and destroying it are collective."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._destroyed = False

    def destroy(self) -> None:
        if not self._destroyed:
            del_lock(self._lock)
            self._destroyed = True

    def acquire(self, blocking: bool = True) -> bool:
        """Acquire the lock, and return whether that succeeded."""
        if blocking:
            set_lock(self._lock)
        return blocking or not test_lock(self._lock)

    def release(self) -> None:
        clear_lock(self._lock)

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self.release()
