"""Views of foreign operands: buffers, DLPack tensors and NumPy scalars as NumPy arrays.

A view shares its operand's memory, and keeps that memory alive and in place.
"""

import operator
import sys
from contextlib import suppress
from typing import Any

import numpy as np
lazy import ml_dtypes  # slow to load

from shmem.abi.foreign import DLPACK_CPU
from shmem.memory.dlpack import EXTENDED_TYPES, view_dlpack

_DLPACK_PINNED_CPU = 3


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_foreign(value: object) -> bool:
    """Return whether `value` exports memory, and is neither a NumPy array nor a NumPy scalar."""
    is_exporter = hasattr(type(value), "__buffer__") or hasattr(value, "__dlpack__")
    return is_exporter and not isinstance(value, np.ndarray | np.generic)


def _view_tensor(tensor: Any) -> np.ndarray:
    """Use `Tensor.numpy`, which forbids resizing the storage. DLPack would leave a stale view."""
    torch = sys.modules["torch"]
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError("the tensor's storage was released")
    data, name = tensor.detach(), str(tensor.dtype).removeprefix("torch.")
    if name in EXTENDED_TYPES.values():
        bits = data.view(torch.uint8 if data.itemsize == 1 else torch.int16)
        array = bits.numpy().view(getattr(ml_dtypes, name))
    else:
        array = data.numpy()
    if tensor.requires_grad:  # autograd would not notice a write
        array.flags.writeable = False
    return array


def _view_exporter(value: Any) -> np.ndarray:
    if is_tensor(value):
        return _view_tensor(value)
    try:
        buffer = memoryview(value)
    except TypeError, BufferError:  # a JAX array of bfloat16 has no buffer format
        if not hasattr(value, "__dlpack__"):
            raise
    else:
        return np.asarray(buffer)
    device_type, _ = value.__dlpack_device__()
    if device_type not in (DLPACK_CPU, _DLPACK_PINNED_CPU):
        raise ValueError(f"its DLPack device type is {device_type}, not the CPU's")
    return view_dlpack(value)


def view_foreign(value: object, role: str) -> np.ndarray:
    """Return `value`, which messages call `role`, as an array. A scalar's array is read-only."""
    if isinstance(value, np.generic):
        array = np.asarray(value)
        array.flags.writeable = False
        return array
    if not is_foreign(value):
        raise TypeError(
            f"{role} must be a NumPy array, a buffer or a DLPack tensor, not {type(value).__name__}"
        )
    try:
        array = _view_exporter(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise ValueError(
            f"{role} is a {type(value).__name__} that cannot be viewed as a CPU array: {error}"
        ) from error
    # Fast paths compare dtypes by identity, and the formats "q" and "<d" give dtypes of their own.
    is_number = array.dtype.isnative and array.dtype.kind in "biufc"
    return array.view(f"{array.dtype.kind}{array.itemsize}") if is_number else array


def try_view_foreign(value: Any) -> Any:
    """Return `view_foreign(value)` if `value` is a valid foreign operand, and otherwise `value`."""
    if isinstance(value, np.generic) or is_foreign(value):
        with suppress(ValueError):
            return view_foreign(value, "the operand")
    return value


def view_kernel_arguments(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `values` with their foreign arrays viewed, in tuples too; `values` if it has none."""
    views = tuple(
        view_kernel_arguments(value)
        if type(value) is tuple
        else value
        if isinstance(value, np.generic | np.ndarray)
        else try_view_foreign(value)
        for value in values
    )
    return values if all(map(operator.is_, views, values, strict=True)) else views
