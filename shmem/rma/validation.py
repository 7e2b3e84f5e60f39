"""Validation of the operands of one-sided calls."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmem.job.job import Job
from shmem.memory.addresses import get_address
from shmem.scheduling.arguments import parse_integer
from shmem.scheduling.operands import get_allocation, get_remote_view, parse_operand, reject_scalar


def get_remote_operand(
    job: Job, value: object, role: str, pe: int, written: bool = False
) -> np.ndarray:
    """Return a view of `pe`'s copy of the symmetric array `value`."""
    reject_scalar(value, role)
    array = parse_operand(job, value, role, written)
    allocation = get_allocation(job, array, role)
    start = get_address(allocation) + job.pe * job.layout.stride
    low, high = np.lib.array_utils.byte_bounds(array)
    if array.size and not start <= low <= high <= start + allocation.length:
        raise ValueError(f"{role} reaches outside its symmetric allocation")
    if written:
        job.heap.expose(allocation, pe)
    return get_remote_view(job, array, allocation, pe)


def check_single_element(call: str, role: str, array: np.ndarray) -> None:
    if array.size != 1:
        raise ValueError(
            f"{call}: {role} must have one element, not {array.size}. Pass a view such as a[i:i+1]."
        )


def check_atomic_array(
    call: str, role: str, array: np.ndarray, allows_floats: bool = False
) -> None:
    """Raise unless the hardware can access each element of `array` atomically."""
    dtype = array.dtype
    if not (dtype.isnative and (dtype.kind in "iu" or (allows_floats and dtype.char in "fd"))):
        expected = "integers, float32 or float64" if allows_floats else "integers"
        raise TypeError(f"{call}: {role} must hold {expected}, not {dtype}")
    if not array.flags.aligned:
        raise ValueError(
            f"{call}: {role} is misaligned: {dtype} elements must start at multiples of "
            f"{array.itemsize} bytes, but the first is at {get_address(array):#x}"
        )


def parse_scalar(call: str, name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """Return `value` as a 0-d array of `dtype`, or raise if it does not fit."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.reshape(())[()]
    if dtype.kind in "iu":
        value = parse_integer(f"{call}: {name}", int(value) if type(value) is np.bool else value)
    elif dtype.kind in "fc":
        is_complex = isinstance(value, complex | np.complexfloating)
        if not isinstance(value, numbers.Number | np.bool) or (is_complex and dtype.kind == "f"):
            raise TypeError(f"{call}: {name} must be a {dtype}, not {type(value).__name__}")
    try:
        with np.errstate(over="raise"):
            result = np.array(value, dtype)
    except OverflowError, FloatingPointError:
        raise ValueError(f"{call}: {name} {value} does not fit {dtype}") from None
    if result.ndim:
        raise TypeError(f"{call}: {name} must be a scalar, but has shape {result.shape}")
    return result


def parse_choice[Choice](call: str, name: str, value: Any, choices: Mapping[Any, Choice]) -> Choice:
    """Look up `value`, a constant or its case-insensitive name, in `choices`."""
    if isinstance(value, str | int | np.integer):
        choice = choices.get(value.lower() if isinstance(value, str) else value)
        if choice is not None:
            return choice
    names = ", ".join(repr(key) for key in choices if isinstance(key, str))
    raise ValueError(f"{call}: {name} must be one of {names}, or its constant, not {value!r}")
