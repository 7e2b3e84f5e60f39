"""`@shmem.kernel`: a Python function that runs eagerly, on a stream or in a graph."""

from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from shmem.compute.definition import make_block_kernel, make_host_kernel
from shmem.compute.device_functions import (
    bfloat16_to_float32,
    block_range,
    float16_to_float32,
    float32_to_bfloat16,
    float32_to_float16,
)
from shmem.compute.elementwise import make_elementwise_kernel, wraps_kernel

__all__ = [
    "bfloat16_to_float32",
    "block_range",
    "float16_to_float32",
    "float32_to_bfloat16",
    "float32_to_float16",
    "kernel",
    "wraps_kernel",
]


def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    writes: str | Iterable[str] | None = None,
    elementwise: bool = False,
    promote: bool = False,
    host: bool = False,
    boundscheck: bool = True,
) -> Any:
    """Define a kernel from `function`, as `@shmem.kernel` or `@shmem.kernel(...)`.

    By default `function(block, n_blocks, *args)` is compiled by Numba and runs once per block.
    `writes` names the parameters whose arrays it modifies; without it, all count as written.

    With `elementwise`, `function` takes scalars and is applied to arrays. With `promote` too, its
    inputs are first converted to their common type, as those of `numpy.add` are.

    With `host`, Python runs `function(*args)`, which may access no arrays but its arguments.
    """
    if elementwise and (host or writes is not None or not boundscheck):
        raise ValueError("kernel: elementwise=True excludes host, writes and boundscheck")
    if promote and not elementwise:
        raise ValueError("kernel: promote needs elementwise=True")
    writes = (writes,) if isinstance(writes, str) else writes
    written_names = None if writes is None else tuple(writes)

    def define(function: Any) -> Any:
        function = getattr(function, "py_func", function)  # unwrap @numba.njit
        if not isinstance(function, FunctionType):
            raise TypeError(f"kernel: expected a Python function, not {type(function).__name__}")
        if elementwise:
            return make_elementwise_kernel(function, promote)
        if host:
            launcher = make_host_kernel(function, written_names)
        else:
            launcher = make_block_kernel(function, written_names, boundscheck)
        vars(launcher)["py_func"] = function
        return launcher

    return define if function is None else define(function)
