"""The argument types on which a kernel's machine code is specialized."""

from typing import Any, NamedTuple

import numpy as np


class LoopTypes(NamedTuple):
    stored: tuple[np.dtype, ...]  # the inputs in memory
    converted: tuple[np.dtype, ...]  # the inputs as the function receives them
    result: np.dtype  # the return value is converted to this dtype, then to `out`
    out: np.dtype


class ArrayType(NamedTuple):
    dtype: np.dtype
    ndim: int
    layout: str  # Numba's C, F or A
    is_written: bool
    is_aligned: bool


class HandleType(NamedTuple):
    """The type of a shmem object, such as a team, that compiled code holds by its `id`."""

    numba_type: Any


# A dtype denotes a scalar.
type ArgumentType = ArrayType | HandleType | np.dtype | tuple[ArgumentType, ...] | None
