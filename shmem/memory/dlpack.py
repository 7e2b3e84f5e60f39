"""Views of DLPack tensors. Unlike `numpy.from_dlpack`, these may have any element type."""

import ctypes
import math
from typing import Any

import numpy as np
lazy import ml_dtypes  # slow to load

from shmem.abi.foreign import DLPACK_BFLOAT, DLPACK_KINDS, DLTensor

_FLOAT8_FORMATS = "e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"
# The types that NumPy lacks, by code, under the names that both ml_dtypes and torch use.
EXTENDED_TYPES = {DLPACK_BFLOAT: "bfloat16"} | {
    code: f"float8_{name}" for code, name in enumerate(_FLOAT8_FORMATS, start=7)
}
_READ_ONLY = 1
_FLOAT, _COMPLEX = 2, 5  # type codes

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


class _ArrayInterface:
    def __init__(self, owner: object, **fields: Any) -> None:
        self.owner, self.__array_interface__ = owner, fields

    def __del__(self) -> None:
        del self.owner  # a finalizer hides any pending exception from the capsule's destructor


def get_capsule_address(capsule: object) -> int:
    return _get_capsule_pointer(capsule, _get_capsule_name(capsule))


def view_address(
    owner: object, data: tuple[int, bool], shape: Any, strides: Any, typestr: str
) -> np.ndarray:
    """Return a view that keeps `owner` alive. `data` is the address and a read-only flag."""
    if min(shape, default=0) < 0:
        raise BufferError(f"the buffer has the negative shape {shape}")
    if not math.prod(shape):
        return np.empty(shape, typestr)
    fields = {"data": data, "shape": tuple(shape), "strides": strides, "typestr": typestr}
    return np.asarray(_ArrayInterface(owner, **fields))


def _read_dimensions(address: int, ndim: int) -> list[int]:
    if ndim < 0 or (ndim and not address):
        raise BufferError(f"the DLPack tensor has {ndim} dimensions, but no shape")
    return list((ctypes.c_int64 * ndim).from_address(address))


def view_dlpack(exporter: Any, is_legacy_writeable: bool = False, **options: int) -> np.ndarray:
    """Return a view of a tensor on any device. The protocol before 1.0 has no read-only flag."""
    try:
        capsule = exporter.__dlpack__(max_version=(1, 0), copy=False, **options)
    except TypeError:  # the protocol before 1.0 has neither option
        capsule = exporter.__dlpack__(**options)
    name = type(capsule).__name__ == "PyCapsule" and _get_capsule_name(capsule)
    if name == b"dltensor":
        tensor = DLTensor.from_address(get_capsule_address(capsule))
        is_read_only = not is_legacy_writeable
    elif name == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(get_capsule_address(capsule))
        if managed.version[0] != 1:
            raise BufferError(f"the DLPack tensor has the unknown version {managed.version[0]}")
        tensor, is_read_only = managed.tensor, bool(managed.flags & _READ_ONLY)
    else:
        raise BufferError(f"__dlpack__ of a {type(exporter).__name__} returned no unused capsule")
    itemsize, code = tensor.bits * tensor.lanes // 8, tensor.code if tensor.lanes == 1 else -1
    if (tensor.code, tensor.lanes) == (_FLOAT, 2):
        code = _COMPLEX
    shape, strides = _read_dimensions(tensor.shape, tensor.ndim), None
    if tensor.strides:
        strides = tuple(each * itemsize for each in _read_dimensions(tensor.strides, tensor.ndim))
    data, typestr = (
        (tensor.data + tensor.byte_offset, is_read_only),
        f"={DLPACK_KINDS.get(code, 'V')}{itemsize}",
    )
    # The capsule stays unused, so its destructor releases the tensor.
    array = view_address((exporter, capsule), data, shape, strides, typestr)
    return array.view(getattr(ml_dtypes, EXTENDED_TYPES[code])) if code in EXTENDED_TYPES else array
