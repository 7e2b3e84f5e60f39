"""Record dtypes with gaps: bytes of an element that belong to no field.

The gaps of `records[["x", "y"]]` hold the other fields, so no call may write them. NumPy's own
assignment is not enough, since it copies the padding of an `align=True` dtype.
"""

from functools import lru_cache

import numpy as np

from shmem.memory.intervals import merge_ranges


@lru_cache(256)
def _get_data_ranges(dtype: np.dtype) -> list[tuple[int, int]]:
    """Return the sorted (start, stop) offsets of the maximal byte ranges that fields cover."""
    if not dtype.itemsize:
        return []
    if dtype.subdtype and has_gaps(base := dtype.base):
        parts = [(base, offset) for offset in range(0, dtype.itemsize, base.itemsize)]
    elif dtype.fields is not None:
        parts = [field[:2] for field in dtype.fields.values()]
    else:
        return [(0, dtype.itemsize)]
    return merge_ranges(
        (offset + start, offset + stop)
        for part, offset in parts
        for start, stop in _get_data_ranges(part)
    )


def has_gaps(dtype: np.dtype) -> bool:
    """Return whether some byte of an element belongs to no field, at any depth of nesting."""
    if dtype.base.names is None or not dtype.itemsize:
        return False
    return _get_data_ranges(dtype) != [(0, dtype.itemsize)]


def split_at_gaps(array: np.ndarray) -> list[np.ndarray]:
    """Return views of the shape of `array` that have no gaps, and together cover its fields."""
    if not has_gaps(array.dtype):
        return [array]
    ranges = _get_data_ranges(array.dtype)
    return [array.getfield(np.dtype((np.void, stop - start)), start) for start, stop in ranges]


def _describe_layout(dtype: np.dtype) -> object:
    """Return a value that, unlike `str(dtype)`, is equal for equal dtypes."""
    if dtype.subdtype:
        return _describe_layout(dtype.base), dtype.shape
    if dtype.names is None:
        return dtype.str
    fields = [(name, dtype.fields[name][1], _describe_layout(dtype[name])) for name in dtype.names]  # type: ignore[index]
    return fields, dtype.itemsize


@lru_cache(256)
def _get_opaque_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype([(repr(_describe_layout(dtype)), np.void, dtype.itemsize)])


def view_without_gaps(array: np.ndarray) -> np.ndarray:
    """Return `array` with each element as one opaque field, if its dtype has gaps.

    Only such views reach code that moves whole elements, so no fast path caches a dtype with gaps.
    The field is named after the layout, so PEs still detect that their dtypes differ.
    """
    return array.view(_get_opaque_dtype(array.dtype)) if has_gaps(array.dtype) else array
