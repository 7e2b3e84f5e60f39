"""The call table entries through which eager kernel calls skip their checks.

`native.dispatch.kernel_table` builds a key of all that the checks depend on. On a miss it returns
the key, which is inserted here once Python has accepted the call.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.kernels import ARRAY, BYTES, INTEGER, ArgumentSpec, CachedLaunch
from shmem.compute.argument_types import LoopTypes
from shmem.compute.code_cache import CompiledKernel
from shmem.compute.dependencies import KernelDependencies
from shmem.compute.operations import Elementwise
from shmem.compute.thread_pool import get_block_library
from shmem.memory.addresses import get_address_or_zero

# Larger ints do not pass through a float64 unchanged, as NumPy passes them.
EXACT_INTS = range(-(1 << 53), (1 << 53) + 1)
_ALL_INTS = range(-(1 << 63), 1 << 63)

_owner_numbers = itertools.count(1)


def create_owner(*sources: KernelDependencies) -> tuple[Any, ...]:
    """Return what distinguishes one kernel's keys: a number, and the variables of `sources`."""
    return next(_owner_numbers), sum((source.watched for source in sources), ())


def _make_spec(value: object, ints: range = _ALL_INTS) -> ArgumentSpec | None:
    """Return the spec of `value`; None for a subclass, whose fields compiled code cannot trust."""
    if type(value) is np.ndarray:
        return ArgumentSpec(ARRAY, value.itemsize)
    if type(value) in (int, bool):
        return ArgumentSpec(INTEGER, 0, ints[0], ints[-1])
    if value is None or type(value) is tuple:
        return ArgumentSpec(BYTES, 0)
    if type(value) in (float, complex) or (
        isinstance(value, np.generic) and type(value) is value.dtype.type
    ):
        return ArgumentSpec(BYTES, np.array(value).itemsize)
    return None


def _insert_launch(
    key: bytes, parts: Sequence[Any], values: Sequence[Any], references: object
) -> None:
    if not any(part is None for part in parts):
        dtypes = [getattr(each, "dtype", None) for each in values]
        dispatch.insert_entry(key, b"".join(map(bytes, parts)), None, (dtypes, references))


def make_launch(
    source: KernelDependencies, code: CompiledKernel, n_blocks: int, pool: int
) -> CachedLaunch:
    history, scalars = code.history.buffer_info()[0], get_address_or_zero(source.scalars)
    run_blocks = get_block_library().run_blocks
    return CachedLaunch(run_blocks, code.address, n_blocks, pool, history, scalars=scalars)


def cache_launch(key: bytes, args: Sequence[Any], launch: CachedLaunch, references: object) -> None:
    values = [each for arg in args for each in ((arg, *arg) if type(arg) is tuple else (arg,))]
    _insert_launch(key, [launch, *map(_make_spec, values)], values, references)


def cache_elementwise_call(
    key: bytes,
    references: object,
    operands: Sequence[Any],
    types: LoopTypes,
    operation: Elementwise,
    allocate: Callable[[np.ndarray], np.ndarray] | None,
) -> None:
    """Insert an element-wise call. `operands[0]` is the output, or None if it is allocated."""
    out, *inputs = operands
    specs = [ArgumentSpec(ARRAY, types.out.itemsize) if out is None else _make_spec(out)]
    for value, converted_dtype in zip(inputs, types.converted, strict=True):
        if type(value) is int and value not in EXACT_INTS:
            return
        ints = EXACT_INTS
        # Without input arrays, a function under `wraps_kernel` may check a value against `out`.
        for dtype in (converted_dtype,) if operation.reads else (converted_dtype, types.out):
            if dtype.kind not in "iu":
                continue
            limits = np.iinfo(dtype)
            ints = range(max(ints.start, limits.min), min(ints.stop, limits.max + 1))
        specs.append(spec := _make_spec(value, ints))
        if spec and spec.kind == ARRAY and out is not None and value.itemsize == out.itemsize:
            spec.may_be_output = value.strides == out.strides and value.shape == out.shape
    loop_nest, row_count = operation.words, len(operation.out) if operation.out.ndim else 1
    descriptor = operation.function, operation.n_blocks, operation.pool, 0
    run_blocks = get_block_library().run_blocks
    launch = CachedLaunch(run_blocks, *descriptor, len(bytes(loop_nest)), id(allocate), row_count)
    _insert_launch(key, [launch, *specs, loop_nest], operands, (references, allocate))
