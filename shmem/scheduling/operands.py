"""Validation of the arrays that users pass, and their packing into contiguous buffers."""

import collections.abc
from typing import Any, Protocol

import numpy as np

from shmem.job.job import Job
from shmem.memory.addresses import get_address
from shmem.memory.dtype_gaps import has_gaps, view_without_gaps
from shmem.memory.foreign import is_tensor, view_foreign
from shmem.memory.heap import Allocation
from shmem.scheduling import recording
from shmem.scheduling.arguments import parse_dtype, parse_integer
from shmem.scheduling.foreign_operands import enable_foreign_operands
from shmem.scheduling.operation import Copy, Operation
from shmem.scheduling.recording import Temporary
from shmem.scheduling.write_protection import is_write_protected, make_writeable

Buffer = np.ndarray | Temporary  # a plain union, which `isinstance` accepts


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> object: ...


# What a public call accepts in place of an array.
type Operand = Buffer | np.generic | collections.abc.Buffer | SupportsDLPack


def reject_scalar(value: object, role: str) -> None:
    """Raise for an element such as `a[i]`, where a call needs the memory of `a` itself."""
    if isinstance(value, np.generic):
        raise TypeError(
            f"{role} must be a NumPy array, not a scalar {type(value).__name__}, which is a "
            "read-only copy: pass a view such as a[i:i+1]"
        )


def parse_operand(job: Job, value: Any, role: str, written: bool = False) -> np.ndarray:
    """Validate `value`, which messages call `role`, and return a base-class view of it.

    The view is new, so a later assignment to `value.dtype` or `value.shape` affects no operation.
    """
    if isinstance(value, Temporary):
        value = value.get_recorded_array()
    if not isinstance(value, np.ndarray):
        if written:
            reject_scalar(value, role)
        if written and is_tensor(value) and value.requires_grad:
            raise ValueError(f"{role} requires grad, so it is read-only: pass its .detach()")
        value = view_foreign(value, role)
        enable_foreign_operands(job)
    # Only a subclass pays for importing numpy.ma.
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{role} is a masked array, whose mask would be lost: pass its .filled(value) or .data"
        )
    view = np.ndarray.view(value, np.ndarray)
    if not view.flags.writeable and is_write_protected(value):
        make_writeable(view)
    if written and not view.flags.writeable:
        raise ValueError(f"{role} is read-only")
    parse_dtype(value.dtype)
    job.heap.get_allocation(value, get_address(value), role)
    if (capture := recording.state.recording) and capture.protection:
        capture.protection.track(value)
    return view


def get_allocation(job: Job, array: np.ndarray, role: str) -> Allocation:
    """Return the allocation that holds `array`, which must be this PE's copy."""
    address = get_address(array)
    allocation = job.heap.get_allocation(array, address, role)
    location = job.heap.locate(address)
    if allocation is None or location is None:
        raise ValueError(
            f"{role} is not in the symmetric heap: allocate it with, e.g., shmem.empty"
        )
    if location[0] != job.pe:
        raise ValueError(f"{role} is a view of PE {location[0]}'s copy: pass this PE's own")
    return allocation


def get_remote_view(job: Job, array: np.ndarray, allocation: Allocation, pe: int) -> np.ndarray:
    """Return the copy on `pe` of the symmetric `array`."""
    offset = get_address(array) - get_address(allocation) + (pe - job.pe) * job.layout.stride
    return np.ndarray(array.shape, array.dtype, allocation, offset, array.strides)


def parse_pe(name: str, value: Any, n_pes: int) -> int:
    pe = parse_integer(name, value)
    if not 0 <= pe < n_pes:
        raise ValueError(f"{name} must be from 0 to {n_pes - 1}, not {pe}")
    return pe


def check_same_dtype(call: str, target: np.ndarray, source: np.ndarray) -> None:
    if target.dtype != source.dtype:
        raise TypeError(f"{call}: the target is {target.dtype} but the source is {source.dtype}")


def check_capacity(call: str, role: str, array: np.ndarray, count: int) -> None:
    if array.size < count:
        raise ValueError(f"{call}: {role} has {array.size} elements but needs {count}")


def get_flat_view(role: str, array: np.ndarray) -> np.ndarray:
    """Return a one-dimensional view of `array` in logical order."""
    try:
        return array.reshape(-1, copy=False)
    except ValueError:
        raise ValueError(
            f"{role} must be evenly spaced in logical order, but has shape {array.shape} and "
            f"strides {array.strides}. For Fortran order, pass array.T."
        ) from None


def _get_prefix(array: np.ndarray, count: int) -> np.ndarray:
    """Return a view of the first `count` elements, or all of `array` if there is no such view."""
    if count < array.size and (array.ndim < 2 or array.flags.c_contiguous):
        return array.reshape(-1)[:count]
    return array


class ContiguousBuffers:
    """The copies that give one operation contiguous arrays without gaps in their dtype."""

    def __init__(self) -> None:
        self._before: list[Operation] = []
        self._after: list[Operation] = []

    def make_private_copy(self, array: np.ndarray) -> np.ndarray:
        scratch = np.empty(array.shape, array.dtype)
        self._before.append(Copy(scratch, array, is_staging=True))
        return scratch

    def source(self, array: np.ndarray, count: int) -> np.ndarray:
        """Return the first `count` elements of `array`, flat and contiguous."""
        array = _get_prefix(array, count)
        if not array.flags.c_contiguous:
            array = self.make_private_copy(array)
        return view_without_gaps(array.reshape(-1)[:count])

    def target(self, array: np.ndarray, count: int, writes_all: bool = True) -> np.ndarray:
        """Return a flat, contiguous buffer that unpacks into the first `count` elements."""
        array = _get_prefix(array, count)
        if not array.flags.c_contiguous or has_gaps(array.dtype):
            is_replaced = writes_all and count == array.size
            scratch = (
                np.empty(array.shape, array.dtype) if is_replaced else self.make_private_copy(array)
            )
            self._after.append(Copy(array, scratch, is_staging=True))
            array = scratch
        return view_without_gaps(array.reshape(-1)[:count])

    def wrap_operations(self, *operations: Operation) -> list[Operation]:
        return [*self._before, *operations, *self._after]


def make_copy_operations(target: np.ndarray, source: np.ndarray) -> list[Operation]:
    """Return operations that copy `source` to the start of `target`, in logical order."""
    target = _get_prefix(target, source.size)
    if target.size == source.size:
        if source.flags.c_contiguous or source.shape == target.shape:
            return [Copy(target, source.reshape(target.shape))]
        if target.flags.c_contiguous:
            return [Copy(target.reshape(source.shape), source)]
    buffers = ContiguousBuffers()
    packed = buffers.target(target, source.size).view(source.dtype)
    return buffers.wrap_operations(Copy(packed.reshape(source.shape), source))
