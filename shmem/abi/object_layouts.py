"""Verifies the struct layouts of CPython and NumPy that compiled code reads directly."""

import ctypes
import sys
from types import CellType

import numpy as np

from shmem.abi.executor import (
    C_CONTIGUOUS,
    F_CONTIGUOUS,
    OBJECT_HEADER,
    ONE_DIGIT_LIMIT,
    SIGN_MASK,
    WRITEABLE,
    ArrayObject,
    IntObject,
)
from shmem.abi.layout import WORD
from shmem.abi.rma import DtypeObject
from shmem.system.errors import ShmemError


def read_words(address: int, count: int = 1) -> tuple[int, ...]:
    return tuple(ctypes.memoryview_at(address, count * WORD).cast("q"))


def _has_expected_array_layout() -> bool:
    array = np.empty((3, 5), np.int16).T
    fields = ArrayObject.from_address(id(array) + OBJECT_HEADER)
    flags = fields.flags & (C_CONTIGUOUS | F_CONTIGUOUS | WRITEABLE)
    return (
        (fields.data, fields.ndim) == (array.__array_interface__["data"][0], array.ndim)
        and (fields.base, fields.dtype) == (id(array.base), id(array.dtype))
        and flags == F_CONTIGUOUS | WRITEABLE
        # These pointers are followed last, when the fields around them are known to be right.
        and read_words(fields.shape, array.ndim) == array.shape
        and read_words(fields.strides, array.ndim) == array.strides
    )


def _has_expected_dtype_layout() -> bool:
    dtype = np.dtype(">i4")
    fields = DtypeObject.from_address(id(dtype) + OBJECT_HEADER)
    actual = fields.scalar_type, fields.kind, fields.byte_order, fields.number, fields.itemsize
    return actual == (id(dtype.type), ord("i"), ord(">"), dtype.num, dtype.itemsize)


def _has_expected_int_layout() -> bool:
    def decode(value: int) -> int | None:
        fields = IntObject.from_address(id(value) + OBJECT_HEADER)
        sign = 1 - (fields.tag & SIGN_MASK)
        return sign * fields.digit if fields.tag < ONE_DIGIT_LIMIT else None

    return list(map(decode, (0, 7, -7, 1 << 29, 1 << 40))) == [0, 7, -7, 1 << 29, None]


def _has_value_after_header(value: object) -> bool:
    expected = np.array(value).tobytes()
    return ctypes.string_at(id(value) + OBJECT_HEADER, len(expected)) == expected


def check_object_layouts() -> None:
    """Raise `ShmemError` if a layout differs from `abi.executor`."""
    cell = CellType(np)
    numbers = 1.5, 1.5 + 2.5j, np.int64(-7), np.float32(1.5), np.True_
    results = {
        "PyObject": read_words(id(cell) + OBJECT_HEADER - WORD) == (id(CellType),),
        "PyCellObject": read_words(id(cell) + OBJECT_HEADER) == (id(np),),
        "PyTupleObject": read_words(id(numbers) + OBJECT_HEADER) == (len(numbers),)
        and read_words(id(numbers) + tuple.__basicsize__) == (id(numbers[0]),),
        "PyLongObject": _has_expected_int_layout(),
        "scalars": all(map(_has_value_after_header, numbers)),
        "PyArrayObject": _has_expected_array_layout(),
        "PyArray_Descr": _has_expected_dtype_layout(),
    }
    if mismatches := [name for name, is_expected in results.items() if not is_expected]:
        raise ShmemError(
            f"shmem does not support Python {sys.version.split()[0]} with NumPy {np.__version__}: "
            f"unexpected memory layout of {', '.join(mismatches)}"
        )
