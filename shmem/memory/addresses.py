"""Conversions between arrays and raw addresses."""

import ctypes

import numpy as np

from shmem.abi.executor import OBJECT_HEADER

_read_word = ctypes.c_int64.from_address


def get_address(array: np.ndarray) -> int:
    """Return `array.ctypes.data`, about ten times faster."""
    return _read_word(id(array) + OBJECT_HEADER).value


def get_address_or_zero(array: np.ndarray | None) -> int:
    return 0 if array is None else get_address(array)


def view_bytes(address: int, nbytes: int) -> np.ndarray:
    """Return a view of `nbytes` bytes at `address`, which the caller must keep alive."""
    return np.frombuffer(ctypes.memoryview_at(address, nbytes), np.uint8)
