"""Buffer specifications: `data`, or a list of it and a count, a displacement and a datatype."""

import operator
from itertools import accumulate
from typing import Any

import numpy as np
from numpy import ndarray

from shmem.mpi4py.constants import BOTTOM
from shmem.mpi4py.datatype import Datatype, datatypes_by_code, get_datatype, parse_datatypes
from shmem.mpi4py.errors import ERR_BUFFER, ERR_COUNT, MPIException
from shmem.mpi4py.exporters import RAW_DTYPE
from shmem.mpi4py.handles import parse_integers
from shmem.mpi4py.memory import (
    BYTE_DTYPE,
    buffer,
    export_array,
    export_bytes,
)
from shmem.mpi4py.packing import NO_MEMORY, Buffer, locate_items
from shmem.mpi4py.predefined import BYTE

_SEQUENCES = (list, tuple)


def get_array(spec: Any) -> np.ndarray | None:
    """Return an array whose elements are the message, if `spec` has a common form; else None.

    The array may be strided or read-only, so this serves only the fast paths, which check that.
    """
    spec_type = type(spec)
    if spec_type is ndarray:
        return spec
    if spec_type is not list and spec_type is not tuple:
        return None
    try:
        array, datatype = spec[0], spec[-1]
        if type(array) is not ndarray:
            return None
        if type(datatype) is Datatype:
            dtype, count_index = datatype._state.dense_dtype, len(spec) - 2
        elif type(datatype) is str:
            dtype, count_index = datatypes_by_code[datatype]._state.dense_dtype, len(spec) - 2
        else:
            dtype, count_index = array.dtype, 1 if len(spec) == 2 else -1
        if array.dtype is not dtype:
            if dtype is None or not array.flags.c_contiguous:
                return None
            array = array.view(dtype)
        if count_index == 0:
            return array
        if count_index == 1 and type(count := spec[1]) is int:
            if count == array.size:
                return array
            if 0 <= count < array.size and array.flags.c_contiguous:
                return (array if array.ndim == 1 else array.ravel())[:count]
    except AttributeError, LookupError, TypeError, ValueError:
        pass
    return None


def _split_spec(spec: Any, pair_types: Any) -> tuple[Any, Any, Any, Any]:
    """Return the data, count, displacement and datatype. `pair_types` hold the middle two."""
    if not isinstance(spec, _SEQUENCES):
        if spec is None:
            raise TypeError("message: expecting buffer or list/tuple, got None")
        return spec, None, None, None
    match spec:
        case [data, Datatype() | str() as datatype]:
            return data, None, None, datatype
        case [data, count]:
            datatype = None
        case [data, count, datatype]:
            pass
        case [data, count, displacement, datatype]:
            return data, count, displacement, datatype
        case _:
            raise ValueError(f"message: expecting 2 to 4 items, got {len(spec)}")
    count, displacement = count if isinstance(count, pair_types) else (count, None)
    return data, count, displacement, datatype


def _export_memory(data: Any, datatype: Any, writable: bool) -> tuple[np.ndarray, Datatype]:
    """Return the bytes of `data`, and `datatype` or else the one that its elements have."""
    if data is None or data is BOTTOM:
        return NO_MEMORY, get_datatype(datatype)
    if datatype is not None:
        return export_bytes(data, writable), get_datatype(datatype)
    array = export_array(data, writable)
    dtype = array.dtype
    if not dtype.isnative:
        raise BufferError(f"the buffer's dtype {dtype.str!r} has a non-native byte order")
    is_raw = type(data) is buffer or dtype is RAW_DTYPE
    datatype = BYTE if is_raw else datatypes_by_code.get(dtype.char)
    if datatype is None or datatype.extent != dtype.itemsize:
        datatype = get_datatype(array.data.format if dtype.isbuiltin < 2 else str(dtype))
    return array.view(BYTE_DTYPE), datatype


def _count_items(nbytes: int, datatype: Datatype) -> int:
    if not nbytes:
        return 0
    if not datatype or (extent := datatype.extent) <= 0 or nbytes % extent:
        reason = f"has extent {datatype.extent}" if datatype else "is null"
        raise ValueError(
            f"message: cannot infer count: the buffer has {nbytes} bytes, and the datatype {reason}"
        )
    return int(nbytes // extent)


def parse_buffer(spec: Any, writable: bool, blocks: int = 1) -> Buffer:
    """Return the items of all `blocks` that `spec` describes. Its count is per block."""
    data, count, displacement, datatype = _split_spec(spec, _SEQUENCES)
    memory, datatype = _export_memory(data, datatype, writable)
    offset = 0
    if displacement is not None and (displacement := operator.index(displacement)):
        offset = displacement * datatype.extent if datatype else 0
        if displacement < 0 or not 0 < offset <= len(memory):
            raise ValueError(
                f"message: displacement {displacement} is outside the buffer of {len(memory)} bytes"
            )
    if count is None:
        count = _count_items(len(memory) - offset, datatype)
        if count % blocks:
            raise ValueError(
                f"message: cannot infer count: {count} items do not divide into {blocks} blocks"
            )
        return locate_items(memory, offset, count, datatype)
    if (count := operator.index(count)) < 0:
        raise ValueError(f"message: negative count {count}")
    if count and data is None:
        raise ValueError(f"message: buffer is None but count is {count}")
    return locate_items(memory, offset, count * blocks, datatype)


class VectorBuffer:
    """Blocks of `counts` items at the displacements `displs`, which are in items too."""

    __slots__ = ("counts", "datatype", "displs", "memory")

    def __init__(
        self, memory: np.ndarray, counts: list[int], displs: list[int], datatype: Datatype
    ) -> None:
        self.memory, self.counts, self.displs, self.datatype = memory, counts, displs, datatype

    @property
    def array(self) -> np.ndarray | None:
        """The whole buffer as elements of a predefined datatype, if it contains all blocks."""
        dtype = self.datatype._get_state().dense_dtype
        if dtype is None or min(self.displs, default=0) < 0:
            return None
        size = len(self.memory) // dtype.itemsize
        if max(map(operator.add, self.counts, self.displs, strict=True), default=0) > size:
            return None
        return np.ndarray(size, dtype, self.memory)

    def split(self) -> list[Buffer]:
        extent = self.datatype.extent
        return [
            locate_items(self.memory, displacement * extent, count, self.datatype)
            for count, displacement in zip(self.counts, self.displs, strict=True)
        ]


def _parse_counts(values: Any, blocks: int) -> list[int]:
    counts = parse_integers(values, blocks)
    if min(counts, default=0) < 0:
        raise MPIException(ERR_COUNT, f"counts must not be negative, but are {counts}")
    return counts


def _is_scalar(value: Any) -> bool:
    return not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def parse_vector(spec: Any, writable: bool, blocks: int) -> VectorBuffer:
    data, counts, displs, datatype = _split_spec(spec, tuple)
    memory, datatype = _export_memory(data, datatype, writable)
    if counts is None:
        total = _count_items(len(memory), datatype)
        counts = [total // blocks + (block < total % blocks) for block in range(blocks)]
    counts = _parse_counts([counts] * blocks if _is_scalar(counts) else counts, blocks)
    if displs is None:
        displs = list(accumulate(counts, initial=0))[:-1]
    elif _is_scalar(displs):
        displs = [operator.index(displs) * block for block in range(blocks)]
    else:
        displs = parse_integers(displs, blocks)
    if data is None and any(counts):
        raise MPIException(ERR_BUFFER, f"the buffer is None, but the counts are {counts}")
    return VectorBuffer(memory, counts, displs, datatype)


def parse_vector_w(spec: Any, writable: bool, blocks: int) -> list[Buffer]:
    """Return the blocks of a specification with a datatype each, and displacements in bytes."""
    counts: Any
    displs: Any
    if len(spec) == 2:
        data, counts, displs, datatypes = spec[0], None, None, spec[1]
    else:
        data, counts, displs, datatypes = _split_spec(tuple(spec), _SEQUENCES)
    memory, _ = _export_memory(data, BYTE, writable)
    if memory is NO_MEMORY and (counts is None or displs is None):
        raise ValueError("message: BOTTOM requires counts and displs")
    if counts is None and displs is None:
        counts, displs = [1] * blocks, [0] * blocks
    counts, displs = _parse_counts(counts, blocks), parse_integers(displs, blocks)
    arguments = zip(displs, counts, parse_datatypes(datatypes, blocks), strict=True)
    return [locate_items(memory, offset, n, each if n else BYTE) for offset, n, each in arguments]
