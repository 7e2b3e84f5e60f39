"""The machine code of kernels, compiled on the first use of each combination of argument types.

A row loop takes `(count, out, *inputs, out_stride, *input_strides)`: addresses, and strides in
bytes. The output may be an input, but may not overlap one otherwise. The buffer of run-time
scalars, if there is one, is the last input.
"""

import ctypes
import hashlib
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, cast

import numpy as np

from shmem.compute.argument_types import ArgumentType, HandleType, LoopTypes
from shmem.compute.dependencies import KernelDependencies
from shmem.native.numba_settings import isolate_compiler

# The compiler imports Numba, so these names are used only under `isolate_compiler`.
lazy from shmem.compute.compiler.block_wrapper import build_block_function
lazy from shmem.compute.compiler.numba_runtime import get_runtime_symbols
lazy from shmem.compute.compiler.row_loop import build_row_loop, infer_return_dtype
lazy from shmem.compute.compiler.wrapper import KernelWrapper
lazy from shmem.jit.loader import load_library


@dataclass
class CompiledKernel:
    """A row loop or a block function, which takes an `abi.kernels.BlockCall`."""

    address: int
    communicates: bool = False
    is_collective: bool = False
    may_write_all: bool = False  # whether it may write arrays that `writes` omits
    history: array = field(default_factory=lambda: array("q", [0]))


# By name, with the snapshot that keeps the objects in the digest alive. Programs hold raw
# addresses, so no entry is evicted.
_results: dict[str, tuple[Any, KernelDependencies]] = {}
# The names of variants that need the values of their run-time scalars at compile time.
_inlined_names: set[str] = set()


@cache
def _import_numba() -> Any:
    """Import Numba and load its extensions, which define the types of handles."""
    with isolate_compiler():
        import numba.core.entrypoints

        numba.core.entrypoints.init_all()
    return numba


def get_handle_type(value: object) -> HandleType | None:
    if not type(value).__module__.startswith("shmem."):
        return None
    numba = _import_numba()
    try:
        return HandleType(numba.typeof(value))
    except ValueError:
        return None


def _specialize_kernel[Result](
    kernel: KernelDependencies, variant: object, build: Callable[[KernelDependencies, str], Result]
) -> Result:
    """Return `build(kernel, name)`, which runs once for each digest and `variant`."""
    name = "kernel_" + hashlib.sha256(repr((kernel.digest, variant)).encode()).hexdigest()[:32]
    if name not in _results and name not in _inlined_names:
        try:
            _results.setdefault(name, (build(kernel, name), kernel))
        except TypeError:
            if kernel.scalars is None or kernel.inlines_scalars:
                raise
    if name in _results:
        return cast(Result, _results[name][0])
    _inlined_names.add(name)
    return _specialize_kernel(kernel.inline_scalars(), variant, build)


def _load_code(
    build: Callable[[KernelDependencies], KernelWrapper],
    needs_numba: bool,
    kernel: KernelDependencies,
    name: str,
) -> CompiledKernel:
    """Load the code from the disk cache, or compile it in memory if it cannot be stored there."""
    build_once = cache(isolate_compiler()(partial(build, kernel)))
    if kernel.is_portable:
        imports: Mapping[str, int] = {}
        if needs_numba:
            with isolate_compiler():
                imports = get_runtime_symbols()
        build_module = isolate_compiler()(lambda: build_once().build_cache_module(name, imports))
        exports = load_library(name, [name], build_module, imports)
        if address := ctypes.c_int64.from_address(exports[name]).value:
            return CompiledKernel(address)
    wrapper = build_once()
    return CompiledKernel(
        wrapper.address, wrapper.communicates, wrapper.is_collective, wrapper.may_write_all
    )


def infer_result_dtype(kernel: KernelDependencies, dtypes: tuple[np.dtype, ...]) -> np.dtype:
    infer = isolate_compiler()(lambda kernel, _: infer_return_dtype(kernel, dtypes))
    return _specialize_kernel(kernel, ("result", dtypes), infer)


class LoopCache:
    """The row loops of one function on one combination of dtypes."""

    def __init__(self, kernel: KernelDependencies, types: LoopTypes) -> None:
        self._kernel, self._types = kernel, types
        self.address = cache(self._compile_loop)
        # Equal on two PEs only if their loops give the same bits from the same inputs.
        self.identity = repr((kernel.digest, types)) if kernel.is_pure else None

    def _compile_loop(self, uniform: tuple[bool, ...]) -> int:
        """Return the loop's address. `uniform[i]` is whether input i is constant along a row."""
        kernel, types = self._kernel, self._types
        uniform = uniform[: len(types.stored)]  # without the run-time scalars
        needs_numba = not kernel.is_self_contained
        load = partial(_load_code, lambda each: build_row_loop(each, types, uniform), needs_numba)
        return _specialize_kernel(kernel, (types, uniform), load).address


def get_block_function(
    kernel: KernelDependencies, specs: Mapping[str, ArgumentType], boundscheck: bool
) -> CompiledKernel:
    load = partial(_load_code, lambda each: build_block_function(each, specs, boundscheck), True)
    return _specialize_kernel(kernel, (specs, boundscheck), load)
