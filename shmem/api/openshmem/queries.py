"""OpenSHMEM's queries, thread levels and raw memory."""

import ctypes
from typing import Any, NoReturn

import numpy as np

from shmem.api.lifecycle import init
from shmem.api.memory import Shape, empty, free, zeros
from shmem.api.openshmem import constants
from shmem.api.openshmem.constants import THREAD, THREAD_MULTIPLE
from shmem.collectives.allocation import Order, quiesce_allocation
from shmem.job.job import get_active_job
from shmem.job.lifecycle import get_current_job
from shmem.memory.addresses import get_address
from shmem.scheduling.arguments import parse_count, parse_dtype, parse_integer
from shmem.scheduling.call_scope import collective_call
from shmem.scheduling.operands import get_allocation, parse_operand
from shmem.scheduling.recording import forbid_capture
from shmem.system.errors import GlobalExit

__all__ = [
    "addr_accessible", "alloc", "del_array", "fromalloc", "global_exit", "info_get_name",
    "info_get_version", "init_thread", "new_array", "pcontrol", "pe_accessible",
    "query_initialized", "query_thread", "realloc",
]  # fmt: skip


def info_get_version() -> tuple[int, int]:
    """Return the version of the OpenSHMEM specification."""
    return constants.MAJOR_VERSION, constants.MINOR_VERSION


def info_get_name() -> str:
    """Return the name of this library."""
    return constants.VENDOR_STRING


def init_thread(requested: THREAD = THREAD_MULTIPLE) -> THREAD:
    """Call `init()`, and return THREAD_MULTIPLE regardless of `requested`."""
    THREAD(requested)
    init()
    return THREAD_MULTIPLE


def query_initialized() -> bool:
    """Return whether this process is in a job: after `init`, and before the matching `finalize`."""
    return get_active_job() is not None


def query_thread() -> THREAD:
    """Return the level of thread support, which is always THREAD_MULTIPLE."""
    return THREAD_MULTIPLE


def global_exit(status: int = 0) -> NoReturn:
    """End the job with `status`. This PE raises SystemExit now, the others at their next call."""
    error = GlobalExit(parse_integer("global_exit: status", status))
    (get_active_job() or get_current_job()).report(error)
    raise error


def pcontrol(level: int = 1) -> None:
    """Ignore `level`, as OpenSHMEM specifies: this is a hook for profiling libraries."""
    parse_integer("pcontrol: level", level)


def pe_accessible(pe: int) -> bool:
    """Return whether `pe` is a PE of the job."""
    return 0 <= parse_integer("pe_accessible: pe", pe) < get_current_job().n_pes


def addr_accessible(addr: np.ndarray, pe: int) -> bool:
    """Return whether `addr` is symmetric and not freed, and `pe` is a PE of the job."""
    job = get_current_job()
    try:
        get_allocation(job, parse_operand(job, addr, "addr"), "addr")
    except ValueError:
        return False
    return pe_accessible(pe)


@collective_call
def new_array(
    shape: Shape,
    dtype: Any = float,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
    clear: bool = True,
) -> np.ndarray:
    """Return a symmetric array as `zeros` does, or as `empty` does if `clear` is False."""
    return (zeros if clear else empty)(shape, dtype, order, align=align)


def del_array(a: np.ndarray) -> None:
    """Free the symmetric array `a`, as `free` does."""
    free(a)


@collective_call
def alloc(
    count: int,
    size: int = 1,
    align: int | None = None,
    hints: int | None = None,
    clear: bool = True,
) -> memoryview:
    """Allocate symmetric memory for `count` items of `size` bytes. Collective."""
    nbytes = parse_count("alloc: count", count) * parse_count("alloc: size", size)
    return new_array(nbytes, np.uint8, align=align, clear=clear).data


@collective_call
def realloc(mem: Any, size: Shape) -> Any:
    """Move a symmetric allocation to one of a new size, and free it. Collective.

    For an array, `size` is the new shape. For a memoryview from `alloc`, or for None, it counts
    bytes, and 0 gives None. The leading bytes are kept, and any others are uninitialized.
    """
    job, role = get_current_job(), "realloc: mem"
    forbid_capture("realloc")
    if mem is None or isinstance(mem, memoryview):
        nbytes = parse_count("realloc: size", size)
        if mem is None:
            return alloc(nbytes, clear=False) if nbytes else None
        return realloc(fromalloc(mem, dtype=np.uint8), nbytes).data if nbytes else free(mem)
    old = parse_operand(job, mem, role)
    allocation = get_allocation(job, old, role)
    if old.nbytes != allocation.length or not old.flags.forc:
        raise ValueError(
            f"{role} must be the whole contiguous allocation of {allocation.length} bytes, but is "
            f"a view of shape {old.shape} and strides {old.strides}"
        )
    quiesce_allocation(job, allocation)
    # Its synchronization completes the other PEs' puts to `old`, and that of `free` the copies.
    new = empty(size, old.dtype, "F" if np.isfortran(old) else "C")
    ctypes.memmove(get_address(new), get_address(old), min(new.nbytes, old.nbytes))
    free(old)
    return new


def fromalloc(
    mem: memoryview, shape: Shape | None = None, dtype: Any = None, order: Order = "C"
) -> np.ndarray:
    """Return an array over all of `mem`, which `alloc` returned. Not collective."""
    if not isinstance(mem, memoryview):
        raise TypeError(f"fromalloc: mem must be a memoryview from alloc, not {type(mem).__name__}")
    job, role = get_current_job(), "fromalloc: mem"
    allocation = get_allocation(job, parse_operand(job, mem.obj, role), role)
    view = np.frombuffer(mem, parse_dtype(dtype))
    if shape is not None:
        view = view.reshape(shape, order=order)
    # The base `allocation` distinguishes this array from a later one at the same address.
    offset = get_address(view) - get_address(allocation)
    return np.ndarray(view.shape, view.dtype, allocation, offset, view.strides)
