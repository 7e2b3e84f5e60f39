"""Functions for use inside kernels. They work in Python too."""

import numpy as np


def block_range(size: int, block: int, n_blocks: int) -> tuple[int, int]:
    """Return the start and stop of `block`'s part of `size` items. Sizes differ by at most 1."""
    share, rest = divmod(size, n_blocks)
    return block * share + min(block, rest), (block + 1) * share + min(block + 1, rest)


def float16_to_float32(bits: int) -> np.float32:
    """Return the value of `bits`, which a kernel has read from a float16 array."""
    return np.float32(np.uint16(bits).view(np.float16))


def float32_to_float16(value: float) -> np.uint16:
    """Return the bits of `value` for a float16 array, rounded to nearest even."""
    with np.errstate(over="ignore"):
        return np.float16(np.float32(value)).view(np.uint16)


def bfloat16_to_float32(bits: int) -> np.float32:
    """Return the value of `bits`, which a kernel has read from a bfloat16 array."""
    return np.uint32(int(bits) << 16).view(np.float32)


def float32_to_bfloat16(value: float) -> np.uint16:
    """Return the bits of `value` for a bfloat16 array, rounded to nearest even."""
    import ml_dtypes  # slow to load, so imported on demand

    return np.uint16(np.array(value, np.float32).astype(ml_dtypes.bfloat16).view(np.uint16))
