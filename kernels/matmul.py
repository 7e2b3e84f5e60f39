"""Matrix products, on NumPy's BLAS."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy import empty, ndarray

import shmem
from shmem.kernels.operands import as_operands, as_out, is_half, is_numeric

MatmulFunction = Callable[[Any, Any, Any], object]  # (a, b, out)
# Up to this result size, the call overhead exceeds the cost of one more pass over the result.
_SMALL_BYTES = 16 << 10


def _multiply_in_float32(a: ndarray, b: ndarray, out: ndarray) -> None:
    """Accumulate in float32 and round once, since BLAS has no half types."""
    np.copyto(out, np.matmul(a.astype(np.float32), b.astype(np.float32)), casting="unsafe")


def _multiply_with_dot(a: ndarray, b: ndarray, out: ndarray) -> None:
    out[...] = a.dot(b)


@shmem.kernel(host=True, writes="out")
def matrix_product(multiply: MatmulFunction, a: ndarray, b: ndarray, out: ndarray) -> None:
    multiply(a, b, out)


def select_matmul(
    a: Any, b: Any, out: Any, size: int, dtype: np.dtype, stream: Any
) -> MatmulFunction:
    """Return the function for `a @ b` with `size` result elements. None as `out` is a new array."""
    is_eager = stream is None and shmem.can_run_now(a, b, a if out is None else out)
    multiply: MatmulFunction = _multiply_in_float32 if is_half(dtype) else np.matmul
    # `dot` has a third of the overhead. It would scale by a 1 x 1 matrix, and lose 0 * NaN.
    can_use_dot = a.ndim == b.ndim == 2 and len(b) > 1 and a.dtype == b.dtype and dtype.char in "fd"
    if can_use_dot and size * dtype.itemsize <= _SMALL_BYTES:
        is_direct = is_eager and (out is None or (out.flags.carray and out.dtype == dtype))
        multiply = ndarray.dot if is_direct else _multiply_with_dot
    return multiply if is_eager else partial(matrix_product, multiply, stream=stream)


def _get_product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if a and b and a[-1] == b[-min(2, len(b))]:
        with suppress(ValueError):
            batch = np.broadcast_shapes(a[:-2], b[:-2]) if a[2:] or b[2:] else ()
            return (*batch, *a[-2:-1], *b[1:][-1:])
    raise ValueError(f"matmul: the shapes {a} and {b} cannot be multiplied")


@shmem.layout_cache
def _plan_matmul(
    a: Any, b: Any, out: Any, stream: Any
) -> tuple[MatmulFunction, tuple[int, ...], np.dtype]:
    """Validate all arguments at the call, since a deferred step that fails aborts the job."""
    if not (is_numeric(a.dtype) and is_numeric(b.dtype)):
        raise TypeError(f"matmul: a and b must hold numbers, not {a.dtype} and {b.dtype}")
    dtype = np.add(empty(0, a.dtype), empty(0, b.dtype)).dtype
    shape = _get_product_shape(a.shape, b.shape)
    if out is not None:
        out_dtype = out.dtype
        sum_dtype = "f4" if is_half(dtype) else dtype
        if not (is_numeric(out_dtype) and np.can_cast(sum_dtype, out_dtype, "same_kind")):
            raise TypeError(f"matmul: its {dtype} result cannot be stored in an out of {out_dtype}")
        as_out("matmul", out, shape, out_dtype)
    return select_matmul(a, b, out, prod(shape), dtype, stream), shape, dtype


def matmul(a: Any, b: Any, out: Any = None, stream: shmem.Stream | None = None) -> Any:
    """Return `a @ b`, with the rules of `numpy.matmul`."""
    target = out
    if not (type(a) is type(b) is ndarray and (out is None or type(out) is ndarray)):
        a, b, target = as_operands("matmul", a=a, b=b, out=out)
    multiply, shape, dtype = _plan_matmul(a, b, target, stream)
    if out is None:
        out = target = empty(shape, dtype)
    multiply(a, b, target)
    return out
