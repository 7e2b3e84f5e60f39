"""scatter_reduce, with the rules of `torch.scatter_reduce`."""

from typing import Any

import numpy as np
from numpy import ndarray

import shmem
from shmem.kernels.operands import Array, as_array, as_out
from shmem.kernels.scatter.plan import CALL, ScatterPlan, get_scatter_plan

# Up to this size, working on a copy of `out` costs less than checking the index and overlaps first.
_MAX_COPY_BYTES = 256 << 10
_INPUT, _INDEX, _SRC = 0, 2, 3  # their positions in a call
_repeater = shmem.Repeater()


def scatter_reduce(
    input: Array,
    dim: int,
    index: Array,
    src: Array,
    reduce: str | int,
    include_self: bool = True,
    out: Array | None = None,
    stream: shmem.Stream | None = None,
) -> Any:
    """Return a copy of `input` with each element of `src` reduced into the one `index` selects.

    In two dimensions with `dim=0`, `src[i, j]` goes to `[index[i, j], j]`. `reduce` is none, add,
    mul, max, min or mean. Without `include_self`, a selected element's own value is excluded.
    An index out of range raises `IndexError` and leaves `out` unchanged.
    """
    if stream is None and (
        out is None or (shmem.can_run_now(out) and out.nbytes <= _MAX_COPY_BYTES)
    ):
        try:
            result = _repeater.repeat(input, dim, index, src, reduce, include_self)
        except IndexError:  # the slow path reports the entry
            result = None
        if result is None and shmem.can_run_now(input, index, src):
            call: Any = input, dim, index, src, reduce, include_self
            result = _run_scatter(
                get_scatter_plan(*call), call[_INPUT], call[_INDEX], call[_SRC], None, call
            )
        if result is not None:
            if out is None:
                return result
            as_out(CALL, out, result.shape, result.dtype)[...] = result
            return out

    input, index = as_array(CALL, "input", input), as_array(CALL, "index", index)
    src = as_array(CALL, "src", src)
    plan = get_scatter_plan(input, dim, index, src, reduce, include_self)
    out = np.empty(input.shape, input.dtype) if out is None else out
    target = as_out(CALL, out, input.shape, input.dtype)
    if stream is None and shmem.can_run_now(input, index, src, target):
        _scatter_into(plan, input, index, src, target)
    else:
        _scatter_host_kernel(plan, input, index, src, target, stream=stream)
    return out


def _run_scatter(
    plan: ScatterPlan,
    input: ndarray,
    index: ndarray,
    src: ndarray,
    out: Any = None,
    call: Any = None,
) -> ndarray:
    """Fill a new array, or a contiguous one that is `input` or overlaps no argument.

    `call` holds the user's arguments, under which the launch is cached.
    """
    out = np.empty(input.shape, input.dtype) if out is None else out
    if plan.out_slices or not index.size:
        out[...] = input
        input = out
    if not index.size:
        return out

    elements = originals = (out[plan.out_slices] if plan.out_slices else out).ravel()
    if input is not out:
        originals = input.ravel()
    elif not plan.allows_in_place:
        originals = elements.copy()
    entries = (index[plan.index_slices] if plan.index_slices else index).ravel()
    values = (src[plan.src_slices] if plan.src_slices else src).ravel()
    operands = elements, originals, entries, values, plan.sizes
    try:
        plan.kernel(*operands, blocks=plan.blocks)
    except IndexError:
        _check_index(plan, index)
        raise
    if plan.out_slices and elements.base is None:  # the slice is strided, so `ravel` copied it
        out[plan.out_slices] = elements.reshape(out[plan.out_slices].shape)
    elif call and plan.is_compiled and not plan.out_slices:
        sources = _repeater.RESULT, _INPUT, _INDEX, _SRC, None
        views = list(zip(sources, operands, strict=True))
        _repeater.remember(call, out, plan.kernel, views, plan.blocks)
    return out


def _scatter_into(
    plan: ScatterPlan, input: ndarray, index: ndarray, src: ndarray, out: ndarray
) -> None:
    if out.nbytes > _MAX_COPY_BYTES and out.flags.c_contiguous:
        is_input = out.strides == input.strides and out.ctypes.data == input.ctypes.data
        others = (index, src) if is_input else (index, src, input)
        if not any(shmem.may_overlap(out, other) for other in others):
            _check_index(plan, index)
            _run_scatter(plan, out if is_input else input, index, src, out)
            return
    out[...] = _run_scatter(plan, input, index, src)


_scatter_host_kernel = shmem.kernel(_scatter_into, host=True, writes="out")


def _check_index(plan: ScatterPlan, index: ndarray) -> None:
    index = index[plan.index_slices] if plan.index_slices else index
    # Read as unsigned, a negative entry is too large, so one pass finds both errors.
    limit = min(plan.rows, 1 << 8 * index.itemsize - 1)
    if index.size and int(index.view(f"u{index.itemsize}").max()) >= limit:
        coordinates = tuple(np.argwhere((index < 0) | (index >= plan.rows))[0].tolist())
        raise IndexError(
            f"{CALL}: index {index[coordinates]} at {list(coordinates)} is out of range: "
            f"dimension {plan.dim} of input has size {plan.rows}"
        ) from None
