"""Views of DLPack tensors and of arrays with the CUDA interface.

MPI needs only an address, so it accepts what NumPy's import does not: any element type, and writes
through the DLPack protocol before 1.0.
"""

import ctypes
import errno
import operator
from typing import Any

import numpy as np

from shmem.abi.foreign import DLPACK_CPU
from shmem.memory import dlpack
from shmem.memory.addresses import get_address

RAW_DTYPE = np.dtype("V1")  # stands for the bytes of elements that have no MPI datatype

_access = ctypes.CDLL(None, use_errno=True).access


def _check_readable(array: np.ndarray) -> np.ndarray:
    """Pinned and managed memory work. A system call detects the rest, where a load would crash."""
    if _access(ctypes.c_void_p(get_address(array)), 0) and ctypes.get_errno() == errno.EFAULT:
        raise BufferError("the buffer is in a device's memory: copy it to the host")
    return array


def view_dlpack(obj: Any) -> np.ndarray:
    device_type, _ = map(operator.index, obj.__dlpack_device__())
    if device_type == DLPACK_CPU:
        array = dlpack.view_dlpack(obj, is_legacy_writeable=True)
    else:  # as in mpi4py, the program synchronizes with the device itself
        array = _check_readable(dlpack.view_dlpack(obj, is_legacy_writeable=True, stream=-1))
    is_raw = array.dtype.kind == "V" and array.flags.forc
    return array.ravel("K").view(RAW_DTYPE) if is_raw else array


def view_cuda_array(obj: Any) -> np.ndarray:
    interface = obj.__cuda_array_interface__
    (address, is_read_only), typestr = interface["data"], interface["typestr"]
    if interface.get("mask") is not None:
        raise BufferError("the buffer has a mask in its __cuda_array_interface__")
    data = address, is_read_only
    shape, strides = interface["shape"], interface.get("strides")
    return _check_readable(dlpack.view_address(obj, data, shape, strides, typestr))
