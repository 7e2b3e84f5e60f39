"""Validation of reduction operators, memory order and per-PE counts."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from shmem.abi.call_names import OPERATORS
from shmem.collectives.algorithms.counts import CountField
from shmem.jit.reductions import check_reduction
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.memory.foreign import is_foreign
from shmem.scheduling.arguments import parse_count
from shmem.scheduling.operands import Buffer, check_same_dtype, parse_operand


def parse_operator(op: object, dtype: np.dtype) -> str:
    if not isinstance(op, str) or (name := op.lower()) not in OPERATORS:
        error_type = ValueError if isinstance(op, str) else TypeError
        raise error_type(f"op must be one of {', '.join(OPERATORS)}, not {op!r}")
    check_reduction(dtype, name)
    return name


def is_fortran(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.flags.fnc


def check_memory_order(
    call: str, target: object, source: object, count: int | None, block_count: int = 1
) -> None:
    """Raise if pairing in memory order (as shmem4py does) and in logical order would differ.

    With Fortran order, they agree only if both arrays have it, have one shape and are used whole.
    """
    if not (is_fortran(target) or is_fortran(source)):
        return
    if not isinstance(target, Buffer) or not isinstance(source, Buffer):
        return  # `parse_operand` raises the TypeError
    if count is not None and count * block_count <= 1:
        return
    if block_count == 1 and count in (None, source.size):
        extents = [[extent for extent in array.shape if extent != 1] for array in (target, source)]
        is_c_order = (isinstance(x, np.ndarray) and x.flags.c_contiguous for x in (target, source))
        if source.size <= 1 or (extents[0] == extents[1] and not any(is_c_order)):
            return
    raise ValueError(
        f"{call}: with a Fortran-order array, pairing target {target.shape} and source "
        f"{source.shape} in memory order and in logical order would differ. Pass array.T for "
        "memory order, or arrays in C order."
    )


Counts = Sequence[int] | Buffer


def parse_counts(
    job: Job, call: str, comm: Communicator, arguments: Sequence[Any]
) -> dict[CountField, np.ndarray]:
    """Return `arguments` by field. Arrays are read when the call runs; sequences are copied."""
    counts = {}
    for field, values in zip(CountField, arguments, strict=True):
        name = f"{call}: {field.name.lower()}"
        if call != "alltoallv":  # a rooted call has one pair, `counts` and `displs`
            name = name.replace("send_", "").replace("recv_", "")
        if values is None and field is not CountField.SEND_COUNTS:
            continue
        if isinstance(values, Buffer) or is_foreign(values):
            values = parse_operand(job, values, name)
            if values.dtype.kind not in "iu":
                raise TypeError(f"{name} must hold integers, not {values.dtype}")
        elif np.iterable(values) and not isinstance(values, Mapping | Set):
            values = np.array([parse_count(f"{name} entry", each) for each in values], np.int64)
        else:
            raise TypeError(f"{name} must be a sequence of integers, not {type(values).__name__}")
        if values.shape != (comm.size,):
            raise ValueError(
                f"{name} needs one entry for each of {comm.size} PEs, but has shape {values.shape}"
            )
        counts[field] = values
    return counts


def get_row_bytes(call: str, target: np.ndarray, source: np.ndarray) -> int:
    check_same_dtype(call, target, source)
    if not source.ndim or not target.ndim or target.shape[1:] != source.shape[1:]:
        raise ValueError(
            f"{call}: counts run along the first axis, so target {target.shape} and source "
            f"{source.shape} must have at least one axis, and equal extents in the other axes"
        )
    return math.prod(source.shape[1:]) * source.itemsize
