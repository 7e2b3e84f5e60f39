"""Classification of numeric dtypes."""

import numpy as np


def get_number_kind(dtype: np.dtype) -> str:
    """Return `dtype.kind`, but "f" for bfloat16."""
    return "f" if dtype.kind == "V" and dtype.name == "bfloat16" else dtype.kind


def is_half(dtype: np.dtype) -> bool:
    """Return whether `dtype` is float16 or bfloat16."""
    return dtype.itemsize == 2 and get_number_kind(dtype) == "f"
