"""Ticket locks: PEs acquire a lock in the order in which they requested it.

A lock is PE 0's copy of a symmetric word: | next ticket | ticket being served | 1 + holder |.
Taking a ticket adds to the top field, which wraps. Only the holder changes the other two.
"""

from shmem.abi.layout import PeState
from shmem.abi.rma import LockOperation, LockStatus
from shmem.native.atomic_domain_lock import enter_domain, get_pe_state, leave_domain
from shmem.native.intrinsics import (
    as_words,
    atomic_add,
    atomic_compare_exchange,
    get_runtime,
    load_acquire,
)
from shmem.native.rma import wake_pe
from shmem.native.toolchain import export

_SERVING_SHIFT, _NEXT_SHIFT = 16, 40
_HOLDER_MASK, _TICKET_MASK = (1 << 16) - 1, (1 << 24) - 1
_FINALIZED = PeState.finalized.offset


@export
def _get_busy_status(lock: int) -> int:
    holder = load_acquire(lock) & _HOLDER_MASK
    # The holder may have released the lock before it finalized.
    has_finalized = holder and load_acquire(get_pe_state(holder - 1) + _FINALIZED)
    if has_finalized and load_acquire(lock) & _HOLDER_MASK == holder:
        return LockStatus.ABANDONED.value + holder - 1
    return LockStatus.BUSY.value


@export
def apply_lock_operation(operation: int, lock: int) -> int:
    """Return a LockStatus, or for ENQUEUE the ticket. The caller holds PE 0's domain lock."""
    runtime = get_runtime()
    holder_id = 1 + runtime.my_pe
    if operation == LockOperation.ENQUEUE.value:
        return atomic_add(lock, 1 << _NEXT_SHIFT) >> _NEXT_SHIFT & _TICKET_MASK
    word = load_acquire(lock)
    serving = word >> _SERVING_SHIFT & _TICKET_MASK
    if operation == LockOperation.TRY.value:
        is_free = word >> _NEXT_SHIFT & _TICKET_MASK == serving
        acquired = word + (1 << _NEXT_SHIFT) + holder_id
        if is_free and atomic_compare_exchange(lock, word, acquired) == word:
            return LockStatus.DONE.value
        return _get_busy_status(lock)
    if word & _HOLDER_MASK != holder_id:
        return LockStatus.BUSY.value
    next_ticket = (serving + 1) & _TICKET_MASK
    word = atomic_add(lock, ((next_ticket - serving) << _SERVING_SHIFT) - holder_id)
    if word >> _NEXT_SHIFT & _TICKET_MASK != next_ticket:
        for pe in range(runtime.n_pes):
            wake_pe(pe)
    return LockStatus.DONE.value


@export
def try_lock_operation(arguments: int) -> int:
    """For WAIT: (lock, LockOperation, address for the result)."""
    values = as_words(arguments)
    if not enter_domain(0):
        return 0
    as_words(values[2])[0] = apply_lock_operation(values[1], values[0])
    leave_domain(0)
    return 1


@export
def poll_lock_ticket(arguments: int) -> int:
    """For WAIT: (lock, ticket, address for the LockStatus). Acquire the lock once it is served."""
    values = as_words(arguments)
    lock, ticket, status_address = values[0], values[1], values[2]
    if load_acquire(lock) >> _SERVING_SHIFT & _TICKET_MASK != ticket:
        as_words(status_address)[0] = _get_busy_status(lock)
    elif enter_domain(0):
        atomic_add(lock, 1 + get_runtime().my_pe)
        leave_domain(0)
        as_words(status_address)[0] = LockStatus.DONE.value
    return as_words(status_address)[0]
