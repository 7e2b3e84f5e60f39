"""The slow path of puts, gets and atomics: from arguments to operations."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shmem.abi.rma import Atomic
from shmem.collectives.validation import check_memory_order, is_fortran
from shmem.job.job import Job
from shmem.job.lifecycle import get_current_job
from shmem.rma.operations import AtomicOperation, FenceOperation, RmaOperation
from shmem.rma.validation import (
    check_atomic_array,
    check_single_element,
    get_remote_operand,
    parse_scalar,
)
from shmem.scheduling.arguments import parse_count
from shmem.scheduling.operands import (
    check_capacity,
    check_same_dtype,
    get_flat_view,
    parse_operand,
    parse_pe,
)
from shmem.scheduling.operation import Operation
from shmem.scheduling.stream import Stream, submit_operations


def _select_blocks(
    role: str, array: np.ndarray, count: int, stride: int, length: int
) -> np.ndarray:
    """Return `count` blocks of `length` elements, `stride` elements apart, as rows of a view."""
    flat = get_flat_view(role, array)
    return sliding_window_view(flat, length, writeable=flat.flags.writeable)[::stride][:count]


def make_rma_operations(
    job: Job,
    call: str,
    target: Any,
    source: Any,
    pe: int,
    size: int | None = None,
    strides: tuple[int, int] | None = None,
    block_size: int | None = None,
    *,
    is_put: bool,
) -> list[Operation]:
    """Return the operations of a valid put or get. With `block_size`, `size` counts blocks."""
    pe = parse_pe(f"{call}: pe", pe, job.n_pes)
    if is_put:
        target = get_remote_operand(job, target, f"{call}: target", pe, written=True)
        source = parse_operand(job, source, f"{call}: source")
    else:
        target = parse_operand(job, target, f"{call}: target", written=True)
        source = get_remote_operand(job, source, f"{call}: source", pe)
    check_same_dtype(call, target, source)
    tst = sst = bsize = 1
    if block_size is not None:
        bsize = parse_count(f"{call}: bsize", block_size)
    if strides:
        tst = parse_count(f"{call}: tst", strides[0], minimum=max(bsize, 1))
        sst = parse_count(f"{call}: sst", strides[1], minimum=max(bsize, 1))
    if size is not None:
        count = parse_count(f"{call}: {'size' if block_size is None else 'nblocks'}", size)
    elif strides:
        count = min((target.size - bsize) // tst, (source.size - bsize) // sst) + 1
    else:
        count = source.size
    if bsize == 0:
        count = 0
    check_capacity(call, "target", target, (count - 1) * tst + bsize)
    check_capacity(call, "source", source, (count - 1) * sst + bsize)
    check_memory_order(call, target, source, count * bsize)
    if is_fortran(target) and is_fortran(source):
        target, source = target.T, source.T
    if bsize > 1 and count:
        target = _select_blocks(f"{call}: target", target, count, tst, bsize)
        source = _select_blocks(f"{call}: source", source, count, sst, bsize)
        count, tst, sst = count * bsize, 1, 1
    transfer_class = job.transport.select_rma_class(RmaOperation, pe)
    transfer = transfer_class(call, pe, target, source, count, (tst, sst))
    needs_fence = is_put and job.transport.can_address(pe)
    return [transfer, FenceOperation(pe)] if needs_fence else [transfer]


def issue_transfer(call: str, stream: Stream | None, *arguments: Any, is_put: bool) -> None:
    """Run the slow path of a put or a get. `arguments` are those of `make_rma_operations`."""
    job = get_current_job()
    submit_operations(job, make_rma_operations(job, call, *arguments, is_put=is_put), stream)


def make_atomic(
    job: Job,
    call: str,
    role: str,
    operation: Atomic,
    array: object,
    pe: int,
    value: object = None,
    cond: object = None,
    allows_floats: bool = False,
    is_fetching: bool = False,
) -> AtomicOperation:
    """Validate the arguments of an atomic operation on `array`, the parameter named `role`."""
    pe = parse_pe(f"{call}: pe", pe, job.n_pes)
    element = get_remote_operand(job, array, f"{call}: {role}", pe, operation is not Atomic.FETCH)
    check_single_element(call, role, element)
    check_atomic_array(call, role, element, allows_floats)
    atomic_class = job.transport.select_rma_class(AtomicOperation, pe)
    update = atomic_class(call, pe, operation, element, is_fetching)
    if operation is not Atomic.FETCH:
        update.value = parse_scalar(call, "value", value, element.dtype)
    if operation is Atomic.COMPARE_SWAP:
        update.cond = parse_scalar(call, "cond", cond, element.dtype)
    return update
