"""Cross memory attach: the kernel copies private memory once, where staging copies it twice."""

from shmem.abi.layout import WORD, PeState
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    atomic_add,
    full_fence,
    get_runtime,
    load_acquire,
)
from shmem.native.toolchain import export, external, native

_process_vm_readv = external("process_vm_readv", 6)
_process_vm_writev = external("process_vm_writev", 6)
_WRITE_COUNT = PeState.cma_write_count.offset - PeState.doorbell.offset


@native
def _copy_with_kernel(pid: int, local: int, remote: int, nbytes: int, is_write: bool) -> bool:
    """Return False if the system call fails. The kernel may log that, so it is not retried."""
    runtime = get_runtime()
    if not runtime.is_cma_denied:
        ranges = alloca_words()
        as_words(ranges)[0], as_words(ranges)[2] = local, remote
        as_words(ranges)[1] = as_words(ranges)[3] = nbytes = max(nbytes, 0)
        if is_write:
            copied = _process_vm_writev(pid, ranges, 1, ranges + 2 * WORD, 1, 0)
        else:
            copied = _process_vm_readv(pid, ranges, 1, ranges + 2 * WORD, 1, 0)
        if copied == nbytes:
            return True
        runtime.is_cma_denied = 1
    return False


@native
def read_cma(pid: int, target: int, source: int, nbytes: int) -> bool:
    return bool(_copy_with_kernel(pid, target, source, nbytes, False))


@native
def write_cma(pid: int, target: int, source: int, nbytes: int) -> bool:
    """Write nothing in a failed job, whose PEs may free `target`. See `wait_for_cma_writes`."""
    runtime = get_runtime()
    atomic_add(runtime.doorbell + _WRITE_COUNT, 1)
    full_fence()
    is_written = load_acquire(runtime.failure_reporter) == 0 and _copy_with_kernel(
        pid, source, target, nbytes, True
    )
    atomic_add(runtime.doorbell + _WRITE_COUNT, -1)
    return bool(is_written)


@export
def copy_cma(arguments: int) -> int:
    """For CALL: (pid, target, source, nbytes, is_write, address of a flag to clear on failure)."""
    values = as_words(arguments)
    if values[4]:
        is_copied = write_cma(values[0], values[1], values[2], values[3])
    else:
        is_copied = read_cma(values[0], values[1], values[2], values[3])
    as_words(values[5])[0] &= is_copied
    return 0
