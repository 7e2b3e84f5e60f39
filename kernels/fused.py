"""Matrix products fused with the collective that precedes or follows them in tensor parallelism.

Each is one BLAS call, since splitting a product makes BLAS pack its operands again. The
intermediate buffer between the two steps holds this member's product, or all members' `a`.
"""

from collections.abc import Callable
from typing import Any

from numpy import empty, ndarray

import shmem
from shmem import Stream, Team
from shmem.kernels.matmul import MatmulFunction, select_matmul
from shmem.kernels.operands import (
    Array,
    as_operands,
    as_out,
    get_team_size,
    is_half,
    make_allocator,
)

_ALLREDUCE, _REDUCE_SCATTER = "matmul_allreduce", "matmul_reduce_scatter"
_ALLGATHER = "allgather_matmul"
# A smaller buffer is private: BLAS is slow to write lines that a peer's cache still holds.
_SCRATCH_BYTES = 2 << 20


@shmem.layout_cache
def _plan_fused_call(
    call: str, a: Any, b: Any, out: Any, n_pes: int | None, stream: Any
) -> tuple[MatmulFunction, tuple[int, int], Callable[[], ndarray] | None]:
    """Return the matmul function, the shape of `out`, and any other buffer's allocator."""
    n_pes = n_pes or shmem.n_pes()
    a_shape, b_shape = a.shape, b.shape
    if len(a_shape) != 2 or len(b_shape) != 2 or a_shape[1] != b_shape[0]:
        raise ValueError(
            f"{call}: a and b must have shapes (m, k) and (k, n), not {a_shape} and {b_shape}"
        )
    (rows, inner), columns, dtype = a_shape, b_shape[1], a.dtype
    if call == _REDUCE_SCATTER and rows % n_pes:
        raise ValueError(f"{call}: the {rows} rows of a do not divide among {n_pes} PEs")
    if dtype != b.dtype:
        raise TypeError(f"{call}: a is {dtype}, but b is {b.dtype}")
    if not ((dtype.kind in "iufc" or is_half(dtype)) and dtype.isnative):
        raise TypeError(f"{call}: a and b must hold numbers in native byte order, not {dtype}")

    rows *= n_pes if call == _ALLGATHER else 1
    shape = rows // n_pes if call == _REDUCE_SCATTER else rows, columns
    if out is not None:
        as_out(call, out, shape, dtype)
    product = None if call == _REDUCE_SCATTER else out
    multiply = select_matmul(a, b, product, rows * columns, dtype, stream)
    if call == _ALLREDUCE:
        return multiply, shape, None
    buffer_shape = rows, inner if call == _ALLGATHER else columns
    return multiply, shape, make_allocator(buffer_shape, dtype, stream, "matmul", _SCRATCH_BYTES)


def _begin_fused_call(
    call: str, a: Any, b: Any, out: Any, team: Team | None, stream: Stream | None
) -> tuple[MatmulFunction, Any, Any, Any]:
    """Run the steps before the collective. Return the matmul function, `out`, a buffer and `b`."""
    if not (type(a) is type(b) is ndarray and (out is None or type(out) is ndarray)):
        a, b, out = as_operands(call, a=a, b=b, out=out)
    n_pes = None if team is None else get_team_size(team)
    multiply, shape, make_buffer = _plan_fused_call(call, a, b, out, n_pes, stream)
    if out is None:
        out = empty(shape, a.dtype)
    buffer = make_buffer() if make_buffer else out
    if call is not _ALLGATHER:
        multiply(a, b, buffer)
    return multiply, out, buffer, b


@shmem.collective_call
def matmul_allreduce(
    a: Any, b: Any, out: Array | None = None, team: Team | None = None, stream: Stream | None = None
) -> Any:
    """Return the sum of all members' `a @ b`, with equal bits on each. A heap `out` is fastest."""
    result = _begin_fused_call(_ALLREDUCE, a, b, out, team, stream)[1]
    shmem.allreduce(result, result, "sum", team, stream)
    return result if out is None else out


@shmem.collective_call
def matmul_reduce_scatter(
    a: Any, b: Any, out: Array | None = None, team: Team | None = None, stream: Stream | None = None
) -> Any:
    """Return, on member j, row block j of the sum of all members' `a @ b`."""
    _, result, product, _ = _begin_fused_call(_REDUCE_SCATTER, a, b, out, team, stream)
    shmem.reduce_scatter(result, product, "sum", team, stream)
    return result if out is None else out


@shmem.collective_call
def allgather_matmul(
    a: Any, b: Any, out: Array | None = None, team: Team | None = None, stream: Stream | None = None
) -> Any:
    """Return all members' `a`, stacked in team order, times this member's `b`."""
    multiply, result, stacked, b = _begin_fused_call(_ALLGATHER, a, b, out, team, stream)
    shmem.allgather(stacked, a, team, stream)
    multiply(stacked, b, result)
    return result if out is None else out
