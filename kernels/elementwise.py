"""Element-wise kernels, with NumPy's results.

The functions use no global variable, so their cached code loads without Numba.
"""

from typing import Any

import numpy as np

import shmem
from shmem import Stream
from shmem.kernels.operands import as_array

_ufunc = shmem.kernel(elementwise=True, promote=True)
_NUMBER_TYPES = int, float, complex


@_ufunc
def add(x: Any, y: Any) -> Any:
    """Return `x + y`."""
    return x + y


@_ufunc
def subtract(x: Any, y: Any) -> Any:
    """Return `x - y`."""
    return x - y


@_ufunc
def multiply(x: Any, y: Any) -> Any:
    """Return `x * y`."""
    return x * y


@_ufunc
def scale(x: Any, factor: Any) -> Any:
    """Return `x * factor`."""
    return x * factor


@_ufunc
def maximum(x: Any, y: Any) -> Any:
    """Return the larger of `x` and `y`, or NaN if either is."""
    return x if (x > y) | (x != x) else y


@_ufunc
def minimum(x: Any, y: Any) -> Any:
    """Return the smaller of `x` and `y`, or NaN if either is."""
    return x if (x < y) | (x != x) else y


def _make_identity_kernel(name: str) -> Any:
    def identity(x: Any) -> Any:
        return x

    identity.__name__ = name
    return _ufunc(identity)


_cast, _fill = _make_identity_kernel("cast"), _make_identity_kernel("fill")


@shmem.wraps_kernel(_cast, "unsafe")
def cast(
    x: Any,
    dtype: Any = None,
    out: Any = None,
    blocks: int | None = None,
    stream: Stream | None = None,
) -> Any:
    """Return `x.astype(dtype)`. `dtype` is optional if `out` is passed."""
    if dtype is None and out is None:
        raise TypeError("cast: dtype or out is required")
    if dtype is not None:
        if isinstance(dtype, str) and dtype == "bfloat16":
            import ml_dtypes  # noqa: F401 (slow to load; registers the name with NumPy)
        dtype = np.dtype(dtype)
        if out is None and type(x) is np.ndarray:
            out = np.empty_like(x, dtype)
        elif out is None:
            out = np.empty(
                () if isinstance(x, _NUMBER_TYPES) else as_array("cast", "x", x).shape, dtype
            )
        elif (
            out_dtype := (out if type(out) is np.ndarray else as_array("cast", "out", out)).dtype
        ) != dtype:
            raise TypeError(f"cast: dtype is {dtype}, but out is {out_dtype}")
    return _cast(x, out, blocks, stream, "unsafe")


@shmem.wraps_kernel(_fill, "unsafe")
def fill(out: Any, value: Any, blocks: int | None = None, stream: Stream | None = None) -> Any:
    """Set `out[...] = value`, and return `out`."""
    dtype = (out if type(out) is np.ndarray else as_array("fill", "out", out)).dtype
    if isinstance(value, _NUMBER_TYPES) and not (type(value) is float and dtype.kind == "f"):
        try:
            converted = np.array(value, dtype)[()]
        except OverflowError, ValueError:
            raise ValueError(f"fill: value {value} does not fit {dtype}") from None
        # The kernel converts an int in the same way, so that later calls can skip this function.
        is_exact_int = type(value) is int and dtype.kind in "iuf" and abs(value) < 1 << 53
        value = value if is_exact_int else converted
    return _fill(value, out, blocks, stream, "unsafe")
