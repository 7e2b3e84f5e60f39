"""The memory of the objects that programs pass as buffers, and `MPI.buffer`."""

import mmap
import operator
from typing import Any, Self

import numpy as np

from shmem.memory.addresses import get_address, view_bytes
from shmem.mpi4py.constants import BOTTOM
from shmem.mpi4py.exporters import RAW_DTYPE, view_cuda_array, view_dlpack

__all__ = ["Aint_add", "Aint_diff", "Get_address", "buffer", "memory"]

BYTE_DTYPE = np.dtype(np.uint8)
# What absolute addresses refer to. NumPy takes no null pointer, so it starts at the second page.
ADDRESS_SPACE = view_bytes(mmap.PAGESIZE, 1 << 62)


def export_array(obj: Any, writable: bool) -> np.ndarray:
    """Return the elements of `obj` in memory order, as a flat view."""
    array = obj if type(obj) is np.ndarray else _view_as_array(obj)
    flags = array.flags
    if not flags.forc:
        raise BufferError(f"the buffer is not contiguous: it has strides {array.strides}")
    if writable and not flags.writeable:
        raise BufferError(f"the buffer, a {type(obj).__name__}, is not writable")
    if array.dtype.hasobject:
        raise BufferError("the buffer holds Python objects: use the lower-case method")
    return array if array.ndim == 1 else array.ravel("K")


def export_bytes(obj: Any, writable: bool) -> np.ndarray:
    """Return the bytes of `obj` in memory order, as a flat view."""
    array = export_array(obj, writable)
    return array if array.dtype is BYTE_DTYPE else array.view(BYTE_DTYPE)


def _view_as_array(obj: Any) -> np.ndarray:
    if isinstance(obj, np.ndarray):
        return np.ndarray.view(obj, np.ndarray)
    if isinstance(obj, buffer):
        return obj._bytes
    try:
        view = memoryview(obj)
    except TypeError, BufferError:
        if hasattr(obj, "__dlpack__"):
            return view_dlpack(obj)
        if hasattr(obj, "__cuda_array_interface__"):
            return view_cuda_array(obj)
        raise
    if view.format == "B" and view.c_contiguous:
        return np.frombuffer(view, BYTE_DTYPE)
    try:
        return np.asarray(view)
    except ValueError, RuntimeError:  # NumPy does not know the format
        return np.frombuffer(view, RAW_DTYPE)


def find_enclosing_memory(view: np.ndarray) -> np.ndarray:
    """Return the bytes of the object that `view` is part of: MPI uses a buffer as a pointer."""
    owner: Any = view
    while True:
        if isinstance(owner, memoryview):
            if owner.obj is None:  # made from an address
                return ADDRESS_SPACE
            owner = owner.obj
        elif isinstance(owner, buffer):
            owner = owner._bytes
        elif isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        else:
            break
    try:
        return export_bytes(owner, writable=False)
    except TypeError, BufferError:  # such as a DLPack capsule, which does not tell its allocation
        return view


class buffer:
    """A contiguous range of bytes, with a subset of the interface of `memoryview`."""

    obj: Any
    _bytes: np.ndarray

    def __init__(self, obj: Any = ..., /) -> None:
        if obj is ...:
            self.release()
        else:
            self.obj, self._bytes = obj, export_bytes(obj, writable=False)

    @classmethod
    def _wrap(cls, data: np.ndarray, obj: object, readonly: bool) -> Self:
        result = cls.__new__(cls)
        result.obj, result._bytes = obj, data.view()
        if readonly:
            result._bytes.flags.writeable = False
        return result

    @staticmethod
    def allocate(nbytes: int, clear: bool = False) -> buffer:
        return buffer((np.zeros if clear else np.empty)(nbytes, BYTE_DTYPE))

    @staticmethod
    def frombuffer(obj: Any, readonly: bool = False) -> buffer:
        return buffer._wrap(export_bytes(obj, not readonly), obj, readonly)

    @staticmethod
    def fromaddress(address: int, nbytes: int, readonly: bool = False) -> buffer:
        if nbytes < 0 or (nbytes and not address):
            raise ValueError(f"fromaddress: there are no {nbytes} bytes at address {address}")
        return buffer._wrap(view_bytes(operator.index(address), nbytes), None, readonly)

    format = property(lambda self: "B")
    itemsize = property(lambda self: 1)

    @property
    def address(self) -> int:
        return get_address(self._bytes) if len(self) or self.obj is not None else 0

    @property
    def nbytes(self) -> int:
        return len(self._bytes)

    @property
    def readonly(self) -> bool:
        return not self._bytes.flags.writeable

    def cast(self, format: Any, *shape: Any, **keywords: Any) -> memoryview:
        return memoryview(self).cast(format, *shape, **keywords)

    def tobytes(self, order: str | None = None) -> bytes:
        return self._bytes.tobytes()

    def toreadonly(self) -> buffer:
        return self._wrap(self._bytes, self if self.obj is None else self.obj, True)

    def release(self) -> None:
        self.obj, self._bytes = None, view_bytes(0, 0)

    def __buffer__(self, flags: int) -> memoryview:
        return self._bytes.data

    def __len__(self) -> int:
        return len(self._bytes)

    def _parse_index(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return operator.index(index)
        if index.indices(len(self))[2] != 1:
            raise IndexError("a slice of an MPI.buffer cannot have a step")
        return index

    def __getitem__(self, index: Any) -> Any:
        part = self._bytes[self._parse_index(index)]
        return self._wrap(part, self, self.readonly) if isinstance(index, slice) else int(part)

    def __delitem__(self, index: Any) -> None:
        raise NotImplementedError("an MPI.buffer has a fixed size")

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.readonly:
            raise TypeError("the buffer is read-only")
        index = self._parse_index(index)
        if isinstance(index, slice) and not isinstance(value, int | np.integer):
            self._bytes.data[index] = export_bytes(value, writable=False).data
        else:
            self._bytes[index] = operator.index(value)


memory = buffer


def wrap_bytes(data: np.ndarray) -> buffer:
    """Return `buffer(data)` for a flat array of bytes, in a third of the time."""
    result = object.__new__(buffer)
    result.obj = result._bytes = data
    return result


def Get_address(location: Any) -> int:
    if location is None or location is BOTTOM:
        return 0
    return get_address(export_array(location, writable=False))


def Aint_add(base: int, disp: int) -> int:
    return operator.index(base) + operator.index(disp)


def Aint_diff(addr1: int, addr2: int) -> int:
    return operator.index(addr1) - operator.index(addr2)
