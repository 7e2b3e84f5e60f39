"""Conversion between NumPy's dtypes and MPI's datatypes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shmem.mpi4py.constants import ORDER_FORTRAN
from shmem.mpi4py.datatype import Datatype
from shmem.mpi4py.predefined import _typedict


def from_numpy_dtype(dtype: DTypeLike) -> Datatype:
    """Return a new datatype, which needs `Commit` unless `dtype` is a scalar type."""
    dtype = np.dtype(dtype)
    if dtype.hasobject or not dtype.isnative:
        raise ValueError(f"dtype {dtype} has Python objects or a non-native byte order")
    if dtype.names and dtype.fields:
        formats, offsets = zip(*(dtype.fields[name][:2] for name in dtype.names), strict=True)
        fields = [from_numpy_dtype(each) for each in formats]
        struct = Datatype.Create_struct([1] * len(fields), offsets, fields)
        return struct.Create_resized(0, dtype.itemsize)
    if dtype.subdtype:
        item, shape = from_numpy_dtype(dtype.base), dtype.shape
        if len(shape) == 1:
            return item.Create_contiguous(*shape)
        return item.Create_subarray(shape, shape, [0] * len(shape))
    if (element := _typedict.get(dtype.char)) is None:
        raise ValueError(f"dtype {dtype} has no MPI datatype")
    if dtype.itemsize > element.extent:  # a string
        return element.Create_contiguous(dtype.itemsize // element.extent)
    return element.Dup()


def _is_aligned(dtype: np.dtype) -> bool:
    return dtype.base.names is None or dtype.base.isalignedstruct


def _make_record(formats: list[Any], offsets: list[int], itemsize: int | None) -> np.dtype:
    """Return the record dtype, marked as aligned if a C compiler could have laid it out."""
    dtypes = [np.dtype(each) for each in formats]
    fields: Any = {"names": [f"f{i}" for i in range(len(dtypes))], "formats": dtypes}
    fields |= {"offsets": offsets} | ({} if itemsize is None else {"itemsize": itemsize})
    is_aligned = all(
        _is_aligned(dtype) and offset % dtype.alignment == (itemsize or 0) % dtype.alignment == 0
        for dtype, offset in zip(dtypes, offsets, strict=True)
    )
    return np.dtype(fields, align=is_aligned)


def to_numpy_dtype(datatype: Datatype) -> np.dtype:
    if not datatype:
        raise ValueError("the null datatype has no NumPy dtype")
    if (dtype := datatype.dtype) is not None:
        return (
            np.dtype([("", dtype[name]) for name in dtype.names], align=True)
            if dtype.names
            else dtype
        )
    parent, combiner, arguments = datatype.decode()
    if combiner == "RESIZED" and parent.decode()[1] == "STRUCT":
        _, combiner, arguments = parent.decode()
    if combiner == "STRUCT":
        fields = zip(
            map(to_numpy_dtype, arguments["datatypes"]), arguments["blocklengths"], strict=True
        )
        formats = [field if count == 1 else (field, count) for field, count in fields]
        return _make_record(formats, arguments["displacements"], datatype.extent)
    element = to_numpy_dtype(parent)
    unit = 1 if combiner.startswith("H") else parent.extent
    match arguments:
        case {"count": count, "blocklength": length, "stride": stride}:
            offsets = [index * stride * unit for index in range(count)]
            return _make_record([(element, (length,))] * count, offsets, datatype.extent)
        case {"count": count}:
            return np.dtype((element, (count,)))
        case {"displacements": displacements}:
            lengths = arguments.get(
                "blocklengths", [arguments.get("blocklength")] * len(displacements)
            )
            offsets = [each * unit for each in displacements]
            return _make_record([(element, (length,)) for length in lengths], offsets, None)
        case {"sizes": sizes, "subsizes": subsizes, "order": order} if sizes == subsizes:
            return np.dtype((element, tuple(sizes[:: -1 if order == ORDER_FORTRAN else 1])))
    if combiner == "DUP":
        return element
    raise ValueError(f"a datatype from Create_{combiner.lower()} has no NumPy dtype")
