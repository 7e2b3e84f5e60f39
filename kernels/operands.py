"""Checks and dtype rules that the composite kernels share."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import shmem

type Array = np.ndarray | shmem.Temporary
type Function = Callable[..., Any]


def as_array(call: str, name: str, value: object) -> Any:
    """Return `value` as a base-class ndarray or a temporary."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{call}: {name} is a masked array, whose mask would be lost")
        return np.asarray(value)
    return value if isinstance(value, shmem.Temporary) else shmem.as_array(value, f"{call}: {name}")


def as_operands(call: str, **values: object) -> list[Any]:
    """Apply `as_array` to each of `values`, but keep an `out` that is None."""
    return [
        None if value is None and name == "out" else as_array(call, name, value)
        for name, value in values.items()
    ]


def as_matrix(call: str, name: str, value: object) -> Any:
    array = value if type(value) is np.ndarray else as_array(call, name, value)
    if array.ndim != 2:
        raise ValueError(f"{call}: {name} must have two dimensions, but has shape {array.shape}")
    return array


def as_out(call: str, value: object, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    out = value if type(value) is np.ndarray else as_array(call, "out", value)
    if out.dtype != dtype:
        raise TypeError(f"{call}: out is {out.dtype}, but the result is {dtype}")
    if out.shape != shape:
        raise ValueError(f"{call}: out has shape {out.shape}, but the result has shape {shape}")
    # A capture clears the flag of its arrays, so the call that writes `out` checks it.
    if type(out) is np.ndarray and not out.flags.writeable and not shmem.is_capturing():
        raise ValueError(f"{call}: out is read-only")
    return out


def as_integer(call: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{call}: {name} must be an integer, not {type(value).__name__}") from None


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and dtype.type.__name__ in ("float16", "bfloat16")


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or is_half(dtype)


def get_team_size(team: shmem.Team | None) -> int:
    if team is None:
        return shmem.n_pes()
    if not isinstance(team, shmem.Team):
        raise TypeError(f"team must be a shmem.Team, not {type(team).__name__}")
    return team.n_pes()


def make_allocator(
    shape: tuple[int, int], dtype: np.dtype, stream: Any, slot: str, min_scratch_bytes: int
) -> Callable[[], np.ndarray]:
    """Return an allocator of intermediate matrices: private below `min_scratch_bytes`."""
    if shape[0] * shape[1] * dtype.itemsize < min_scratch_bytes:
        return partial(np.empty, shape, dtype)
    return partial(shmem.scratch, shape, dtype, stream, slot)


def get_accumulator_spec(dtype: np.dtype) -> tuple[np.dtype, Function, Function]:
    """Return the accumulator dtype for `dtype`, and the conversions to it and from it."""
    if not is_half(dtype):
        return dtype, lambda value: value, lambda value: value
    if dtype == np.float16:
        return np.dtype(np.float32), shmem.float16_to_float32, shmem.float32_to_float16
    return np.dtype(np.float32), shmem.bfloat16_to_float32, shmem.float32_to_bfloat16
