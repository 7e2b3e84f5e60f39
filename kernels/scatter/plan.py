"""Validation of scatter_reduce's arguments, and the plan that their shapes and dtypes select."""

from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from shmem.kernels.operands import as_integer, is_half
from shmem.kernels.scatter.loops import KernelVariant, make_scatter_kernel
from shmem.kernels.scatter.rows import make_gather_kernel

CALL = "scatter_reduce"
MODES = ("none", "add", "mul", "max", "min", "mean")  # in the order of their codes
_MODE_ERROR = f"{CALL}: reduce must be one of {', '.join(MODES)}, or a code from 0 to 5"
_TORCH_NAMES = {"sum": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}
_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}
_SPARSE_RATIO = 4  # output elements per index entry, above which passes skip unindexed ones
_STRIP_BYTES = 256 << 10  # of `out`, so that the elements that entries may select stay in the cache
_MIN_STRIP_COLUMNS = 64
_MIN_PARALLEL_ENTRIES = 1 << 15
# Rows this long are read at full speed in any order, and this much of `out` leaves the cache.
_LONG_ROW_BYTES, _CACHE_BYTES = 1 << 10, 256 << 10

Shape = tuple[int, ...]
Slices = tuple[slice, ...] | None


@dataclass(frozen=True, slots=True)
class ScatterPlan:
    dim: int
    rows: int  # the extent of `input` along dim
    # Takes flat arrays and the sizes. None if the index is empty.
    kernel: Any
    allows_in_place: bool  # the kernel's `input` may be its `out`
    # Slabs, rows, rows of `src`, columns, columns of the index, its step per slab, and the strip.
    sizes: np.ndarray
    blocks: int | None
    # The part of each array that is used, or None for the whole array.
    out_slices: Slices
    index_slices: Slices
    src_slices: Slices
    is_compiled: bool


def _parse_mode(reduce: Any) -> str:
    if isinstance(reduce, str):
        name = _TORCH_NAMES.get(reduce.lower(), reduce.lower())
        if name in MODES:
            return name
    elif isinstance(reduce, bool) or not isinstance(reduce, int | np.integer):
        raise TypeError(f"{_MODE_ERROR}, not {type(reduce).__name__}")
    elif 0 <= reduce < len(MODES):
        return MODES[reduce]
    raise ValueError(f"{_MODE_ERROR}, not {reduce!r}")


def _check_dtypes(mode: str, dtype: np.dtype, index_dtype: np.dtype, src_dtype: np.dtype) -> None:
    if index_dtype not in (np.int32, np.int64):
        raise TypeError(f"{CALL}: index must be int32 or int64, not {index_dtype}")
    if src_dtype != dtype:
        raise TypeError(f"{CALL}: input is {dtype}, but src is {src_dtype}")
    if not (is_half(dtype) or dtype.char in "?fdgFDG" + np.typecodes["AllInteger"]):
        raise TypeError(f"{CALL}: input must hold numbers, not {dtype}")
    if not dtype.isnative:
        raise TypeError(f"{CALL}: input must be in native byte order, not {dtype}")
    if (dtype.kind, mode) in (("c", "max"), ("c", "min"), ("b", "mean")):
        raise TypeError(f"{CALL}: {dtype} has no {mode}")


def _check_shapes(dim: int, shape: Shape, index: Shape, src: Shape) -> None:
    if not len(shape) == len(index) == len(src):
        raise ValueError(f"{CALL}: input {shape}, index {index} and src {src} must have equal ndim")
    if any(used > extent for used, extent in zip(index, src, strict=True)):
        raise ValueError(f"{CALL}: index {index} must be no larger than src {src}")
    if any(index[axis] > shape[axis] for axis in range(len(shape)) if axis != dim):
        raise ValueError(
            f"{CALL}: index {index} must be no larger than input {shape}, except in dimension {dim}"
        )


def _get_slices(used: Shape, shape: Shape) -> Slices:
    return None if used == shape else tuple(map(slice, used))


def _get_distinct_shape(dim: int, shape: Shape, strides: Shape) -> Shape:
    """Return the index's shape without a broadcast over all slabs or over all columns."""

    def collapse_axes(axes: slice) -> Shape:
        pairs = zip(shape[axes], strides[axes], strict=True)
        is_broadcast = all(extent == 1 or stride == 0 for extent, stride in pairs)
        return (1,) * len(shape[axes]) if is_broadcast else shape[axes]

    if not strides:
        return shape
    return *collapse_axes(slice(dim)), shape[dim], *collapse_axes(slice(dim + 1, None))


def get_scatter_plan(
    input: Any, dim: Any, index: Any, src: Any, reduce: Any, include_self: Any
) -> ScatterPlan:
    """Validate the arguments and return their plan. The arrays may be temporaries."""
    if not isinstance(include_self, (int, np.bool_, np.integer)):
        raise TypeError(f"{CALL}: include_self must be a bool, not {type(include_self).__name__}")
    return _build_plan(
        _parse_mode(reduce), as_integer(CALL, "dim", dim), bool(include_self),
        input.shape, input.dtype, src.shape, src.dtype,
        index.shape, index.dtype, getattr(index, "strides", ()),
    )  # fmt: skip


@lru_cache(1024)
def _build_plan(
    mode: str,
    dim: int,
    include_self: bool,
    shape: Shape,
    dtype: np.dtype,
    src: Shape,
    src_dtype: np.dtype,
    index: Shape,
    index_dtype: np.dtype,
    index_strides: Shape,  # empty for any
) -> ScatterPlan:
    _check_dtypes(mode, dtype, index_dtype, src_dtype)
    shape, index, src = shape or (1,), index or (1,), src or (1,)
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{CALL}: dim must be from {-len(shape)} to {len(shape) - 1}, not {dim}")
    dim %= len(shape)
    if 0 in index:
        return ScatterPlan(dim, shape[dim], None, False, np.empty(0), 1, None, None, None, False)
    _check_shapes(dim, shape, index, src)

    rows, distinct = shape[dim], _get_distinct_shape(dim, index, index_strides)
    index_step = prod(distinct[dim:]) if prod(distinct[:dim]) > 1 else 0
    slabs, columns = prod(index[:dim]), prod(index[dim + 1 :])
    index_columns = prod(distinct[dim + 1 :])
    strip = columns
    if index_columns > 1:
        strip = min(columns, max(_STRIP_BYTES // dtype.itemsize // (rows or 1), _MIN_STRIP_COLUMNS))
    sizes = np.array([slabs, rows, index[dim], columns, index_columns, index_step, strip])
    variant = _select_variant(mode, dtype, include_self, rows, index[dim])
    is_compiled = dtype.char not in "gG"
    row_bytes = columns * dtype.itemsize
    has_long_rows = index_columns == 1 and row_bytes >= _LONG_ROW_BYTES
    revisits_rows = 2 * rows <= index[dim] or variant.writes_all
    if not is_compiled:
        kernel, allows_in_place = partial(_scatter_with_numpy, variant), True
    elif has_long_rows and rows * row_bytes >= _CACHE_BYTES and revisits_rows:
        kernel, allows_in_place = make_gather_kernel(mode, dtype, variant.include_self), True
    else:
        kernel, allows_in_place = make_scatter_kernel(variant), not variant.writes_all
    used = (*index[:dim], rows, *index[dim + 1 :])
    blocks = None if prod(index) >= _MIN_PARALLEL_ENTRIES and slabs * columns > 1 else 1
    slices = _get_slices(used, shape), _get_slices(distinct, index), _get_slices(index, src)
    return ScatterPlan(dim, rows, kernel, allows_in_place, sizes, blocks, *slices, is_compiled)


def _select_variant(
    mode: str, dtype: np.dtype, include_self: bool, rows: int, src_rows: int
) -> KernelVariant:
    """Return the variant with irrelevant fields normalized, so that no code is compiled twice."""
    count_type: type = np.int8  # without a mean, a count is only a flag
    if mode == "mean":
        count_type = np.int32 if src_rows < np.iinfo(np.int32).max else np.int64
    dense = KernelVariant(mode, dtype, include_self or mode == "none", False, count_type)
    return dense._replace(is_sparse=dense.is_counted and rows > _SPARSE_RATIO * src_rows)


def _scatter_with_numpy(
    variant: KernelVariant,
    out: np.ndarray,
    input: np.ndarray,
    index: np.ndarray,
    src: np.ndarray,
    sizes: np.ndarray,
    blocks: int | None,
) -> None:
    """Scatter long doubles, which Numba does not support."""
    mode, include_self = variant.mode, variant.include_self
    slabs, rows, src_rows, columns, index_columns, *_ = sizes.tolist()
    if index.min() < 0 or index.max() >= rows:
        raise IndexError
    out[...] = input
    slab, _, column = np.indices((slabs, 1, columns), sparse=True)
    target_rows = slab * rows + index.reshape(-1, src_rows, index_columns)
    elements = (target_rows * columns + column).ravel()
    indexed, from_end, counts = np.unique(elements[::-1], return_index=True, return_counts=True)
    if mode == "none":
        out[indexed] = src[::-1][from_end]
        return
    if not include_self:
        out[indexed] = {"mul": 1, "max": -np.inf, "min": np.inf}.get(mode, 0)
    with np.errstate(all="ignore"):
        _UFUNCS[mode].at(out, elements, src)
        if mode == "mean":
            out[indexed] /= counts + include_self
