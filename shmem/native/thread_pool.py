"""The block runner and its pool of workers."""

from typing import Any

from shmem.abi.kernels import BlockCall, LaunchDescriptor, PoolState
from shmem.abi.tuning import MIN_PARALLEL_NS
from shmem.native.cpython import (
    acquire_gil,
    decref,
    ensure_gil,
    new_reference,
    read_argument,
    release_gil,
    restore_gil,
)
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    atomic_add,
    atomic_compare_exchange,
    call_pointer,
    cpu_relax,
    get_runtime,
    load_acquire,
    make_accessor,
    read_clock,
    store_release,
    syscall,
)
from shmem.native.toolchain import export, native
from shmem.system.linux import FUTEX_SYSCALL, FUTEX_WAIT, FUTEX_WAKE

as_launch = make_accessor(LaunchDescriptor)
as_block_call = make_accessor(BlockCall)
as_pool = make_accessor(PoolState)

_IN_USE, _EPOCH, _SLEEPERS, _STOPPING, _ACTIVE_WORKERS, _NEXT_BLOCK, _ERROR = (
    getattr(PoolState, name).offset
    for name in ("in_use", "epoch", "sleepers", "stopping", "active_workers", "next_block", "error")
)
_OPEN, _WORKER = 1, 2
_SPINS = 2000


@export
def call(self: int, arguments: int, n_arguments: int) -> int:
    """call(function, words) -> its exception, or None"""
    function, packed = read_argument(arguments, 0), read_argument(arguments, 1)
    thread = release_gil()
    error = call_pointer(function, packed)
    acquire_gil(thread)
    return int(error if error else new_reference(get_runtime().none))


@native
def _futex_wait(address: int, value: int) -> None:
    syscall(FUTEX_SYSCALL, address, FUTEX_WAIT, value & 0xFFFFFFFF, 0)


@native
def _futex_wake(address: int, sleepers: int) -> None:
    syscall(FUTEX_SYSCALL, address, FUTEX_WAKE, min(sleepers, 0x7FFFFFFF), 0)


@native
def _poll_for_change(address: int, value: int) -> bool:
    for _ in range(_SPINS):
        if load_acquire(address) != value:
            return True
        cpu_relax()
    return False


@native
def _run_block(launch: Any, block: int) -> int:
    address = alloca_words()
    call = as_block_call(address)
    call.block, call.n_blocks, call.arguments = block, launch.n_blocks, launch.arguments
    spans = as_words(launch.spans)
    if launch.spans:
        call_pointer(spans[0], spans[2 + block])
    error = call_pointer(launch.function, address)
    if launch.spans:
        call_pointer(spans[1], spans[2 + block])
    return int(error)


@export
def _claim_blocks(pool: int) -> int:
    """Run blocks until none is left or one has failed, and return how many ran."""
    launch = as_launch(as_pool(pool).launch)
    count = 0
    while not load_acquire(pool + _ERROR):
        block = atomic_add(pool + _NEXT_BLOCK, 1)
        if block >= launch.n_blocks:
            break
        count += 1
        error = _run_block(launch, block)
        if error and atomic_compare_exchange(pool + _ERROR, 0, error):
            gil = ensure_gil()
            decref(error)
            restore_gil(gil)
    return count


@native
def _run_on_pool(pool: int, launch_address: int) -> int:
    launch, state = as_launch(launch_address), as_pool(pool)
    state.launch, state.next_block, state.error = launch_address, 0, 0
    store_release(pool + _ACTIVE_WORKERS, _OPEN)
    atomic_add(pool + _EPOCH, 1)
    if atomic_add(pool + _SLEEPERS, 0):
        _futex_wake(pool + _EPOCH, launch.n_blocks - 1)
    started = read_clock()
    count = _claim_blocks(pool)
    if launch.history and count:
        store_release(launch.history, (read_clock() - started) * launch.n_blocks // count)

    worker_count = atomic_add(pool + _ACTIVE_WORKERS, -_OPEN) - _OPEN
    while worker_count:
        if not _poll_for_change(pool + _ACTIVE_WORKERS, worker_count):
            _futex_wait(pool + _ACTIVE_WORKERS, worker_count)
        worker_count = load_acquire(pool + _ACTIVE_WORKERS)
    error = state.error
    store_release(pool + _IN_USE, 0)
    return int(error)


@export
def run_blocks(arguments: int) -> int:
    """For CALL: a LaunchDescriptor. The caller must not hold the GIL: a failing worker needs it."""
    launch = as_launch(arguments)
    is_timed = launch.pool != 0 and launch.history != 0
    uses_pool = not is_timed or load_acquire(launch.history) >= MIN_PARALLEL_NS
    pool = launch.pool if uses_pool else 0
    if pool and atomic_compare_exchange(pool + _IN_USE, 0, 1) == 0:
        return int(_run_on_pool(pool, arguments))
    started = read_clock() if is_timed else 0
    for block in range(launch.n_blocks):
        error = _run_block(launch, block)
        if error:
            return int(error)
    if is_timed:
        store_release(launch.history, read_clock() - started)
    return 0


@export
def run_pool_worker(arguments: int) -> int:
    """(pool): serve launches until the pool stops."""
    pool = as_words(arguments)[0]
    while True:
        epoch = load_acquire(pool + _EPOCH)
        if load_acquire(pool + _STOPPING):
            return 0
        active = load_acquire(pool + _ACTIVE_WORKERS)
        if active & _OPEN:
            if atomic_compare_exchange(pool + _ACTIVE_WORKERS, active, active + _WORKER) != active:
                continue
            _claim_blocks(pool)
            if atomic_add(pool + _ACTIVE_WORKERS, -_WORKER) == _WORKER:
                _futex_wake(pool + _ACTIVE_WORKERS, 1)
        if not _poll_for_change(pool + _EPOCH, epoch):
            atomic_add(pool + _SLEEPERS, 1)
            _futex_wait(pool + _EPOCH, epoch)
            atomic_add(pool + _SLEEPERS, -1)


@export
def stop_pool(arguments: int) -> int:
    pool = as_words(arguments)[0]
    store_release(pool + _STOPPING, 1)
    atomic_add(pool + _EPOCH, 1)
    _futex_wake(pool + _EPOCH, 1 << 31)
    return 0
