"""Conversion between packed messages and MPI's portable representation, "external32"."""

from typing import Any

import numpy as np

from shmem.mpi4py.errors import ERR_CONVERSION, MPIException, unsupported
from shmem.mpi4py.memory import BYTE_DTYPE

# The datatypes whose portable form has another size than here.
_NARROWED = {"LONG": ">i4", "UNSIGNED_LONG": ">u4", "WCHAR": ">u2"}
_HAS_X87_FORMAT = np.finfo(np.longdouble).nmant == 63


def _get_narrowed_dtype(state: Any) -> np.dtype | None:
    if not state.element_names & _NARROWED.keys():
        return None
    if len(state.element_names) > 1:
        unsupported("Datatype.Pack_external", "it for a struct with LONG or WCHAR")()
    return np.dtype(_NARROWED[min(state.element_names)])


def compute_size(state: Any, count: int) -> int:
    """Return the bytes of `count` items of the datatype whose state is `state`."""
    narrowed = _get_narrowed_dtype(state)
    return int(count * state.layout.size // (1 if narrowed is None else 2))


def _convert_x87(values: np.ndarray, to_quadruple: bool) -> np.ndarray:
    """Convert from or to IEEE binary128, which has the same exponent but no explicit first bit."""
    low, high = values.view(np.uint64).reshape(-1, 2).T
    if to_quadruple:
        words = low << 49, high << 48 | low << 1 >> 16
    else:
        first_bit = np.minimum(high << 1 >> 49, 1) << 63
        words = first_bit | (high << 16 | low >> 48) >> 1, high >> 48
    return np.stack(words, axis=1).ravel().view(values.dtype).reshape(values.shape)


def _convert_elements(values: np.ndarray, is_export: bool) -> np.ndarray:
    if not (_HAS_X87_FORMAT and values.dtype.char in "gG"):
        return values.byteswap()
    if is_export:
        return _convert_x87(values.copy(), True).byteswap()
    return _convert_x87(values.copy().byteswap(), False)


def convert_message(state: Any, count: int, data: np.ndarray, is_export: bool) -> np.ndarray:
    """Return the bytes `data` of `count` items, converted to or from the portable form."""
    if (narrowed := _get_narrowed_dtype(state)) is not None:
        native = np.dtype(f"{narrowed.kind}{2 * narrowed.itemsize}")
        source = data.view(native if is_export else narrowed)
        result = source.astype(narrowed if is_export else native)
        if not np.array_equal(source, result):
            raise MPIException(ERR_CONVERSION, f"a value does not fit {narrowed.itemsize} bytes")
        return result.view(BYTE_DTYPE)
    result = np.empty_like(data)
    for _, selector in state.layout.repeat(count).selectors:
        values = selector.view(data)[selector.key]
        converted = _convert_elements(values.reshape(-1), is_export)
        selector.view(result)[selector.key] = converted.reshape(values.shape)
    return result
