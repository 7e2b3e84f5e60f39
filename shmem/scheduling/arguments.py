"""Parsing of the shapes, dtypes and integers that users pass."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import ml_dtypes  # slow to load


def parse_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None


def parse_count(name: str, value: Any, minimum: int = 0) -> int:
    count = parse_integer(name, value)
    if not minimum <= count < 1 << 63:
        raise ValueError(f"{name} must be from {minimum} to 2**63 - 1, not {count}")
    return count


def parse_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    if type(shape) is int and 0 <= shape < 1 << 63:
        return (shape,)
    extents: Any = shape if np.iterable(shape) else (shape,)
    return tuple(parse_count("an extent of the shape", extent) for extent in extents)


def parse_dtype(dtype: Any) -> np.dtype:
    if isinstance(dtype, str) and dtype == "bfloat16":
        dtype = ml_dtypes.bfloat16
    parsed: np.dtype = np.dtype(dtype)
    if parsed.hasobject:
        raise TypeError(f"dtype {parsed} holds Python objects, which other PEs cannot read")
    return parsed
