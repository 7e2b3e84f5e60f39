"""The lock that excludes a CPU's atomics on a PE's memory from those of other hosts.

MPI's atomics are not atomic against a CPU's, so the two sides exclude each other as in Dekker's
algorithm, with words that only one side writes. Any number of local PEs increment
`atomic_user_count`, and back off if `atomic_claim` is set. A remote PE sets that through the
window, and then waits until the count is 0: see `internode.window`. Reads and single-host jobs
need no lock.
"""

from shmem.abi.layout import PE_STATE_BYTES, PeState
from shmem.native.intrinsics import atomic_add, full_fence, get_runtime, load_acquire
from shmem.native.toolchain import export, native

_DOORBELL = PeState.doorbell.offset
_USERS, _CLAIM = PeState.atomic_user_count.offset, PeState.atomic_claim.offset


@export
def get_pe_state(pe: int) -> int:
    """Return the address of `pe`'s PeState."""
    runtime = get_runtime()
    return runtime.doorbell - _DOORBELL + (pe - runtime.my_pe) * PE_STATE_BYTES


@export
def try_lock_domain(state: int) -> int:
    if load_acquire(state + _CLAIM):  # so that retries do not keep the count from 0
        return 0
    atomic_add(state + _USERS, 1)
    full_fence()
    if load_acquire(state + _CLAIM):
        atomic_add(state + _USERS, -1)
        return 0
    return 1


@native
def enter_domain(pe: int) -> int:
    """Return 0 if a remote PE holds the lock. It rings the local doorbells when it is done."""
    needs_lock = get_runtime().spans_hosts
    return try_lock_domain(get_pe_state(pe)) if needs_lock else 1


@native
def leave_domain(pe: int) -> None:
    if get_runtime().spans_hosts:
        atomic_add(get_pe_state(pe) + _USERS, -1)
