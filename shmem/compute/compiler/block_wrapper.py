"""The block function that wraps a general kernel and unpacks its arguments from words.

An array is its `id`, address, shape and strides. A scalar is its bytes, padded to whole words.
The address of the run-time scalars follows the arguments.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.cgutils import voidptr_t
from numba.core.errors import NumbaError

from shmem.abi.dtypes import is_half
from shmem.abi.kernels import BlockCall
from shmem.abi.layout import WORD
from shmem.compute.argument_types import ArgumentType, ArrayType, HandleType
from shmem.compute.compiler.conversions import emit_load, get_register_type
from shmem.compute.compiler.wrapper import KernelWrapper
from shmem.compute.dependencies import KernelDependencies
from shmem.native.ir_helpers import WORD_TYPE


def _get_numba_type(spec: ArgumentType, all_written: bool = False) -> Any:
    if spec is None:
        return types.none
    if isinstance(spec, np.dtype):
        return get_register_type(spec)
    if isinstance(spec, HandleType):
        return spec.numba_type
    if not isinstance(spec, ArrayType):
        return types.Tuple([_get_numba_type(item, all_written) for item in spec])
    element = types.uint16 if is_half(spec.dtype) else numba.from_dtype(spec.dtype)
    readonly = not (spec.is_written or all_written)
    return types.Array(element, spec.ndim, spec.layout, readonly, aligned=spec.is_aligned)


def _unpack_argument(
    wrapper: KernelWrapper, words: Any, indices: Iterator[int], spec: ArgumentType
) -> Any:
    context, builder = wrapper.context, wrapper.builder
    if spec is None:
        return context.get_dummy_value()
    if isinstance(spec, np.dtype):
        first, *_ = itertools.islice(indices, -(-spec.itemsize // WORD))
        address = builder.add(words, WORD_TYPE(WORD * first))
        return emit_load(context, builder, builder.inttoptr(address, voidptr_t), spec)
    if isinstance(spec, HandleType):
        word = wrapper.load_word(words, next(indices))
        value_type = context.get_value_type(spec.numba_type)
        return word if value_type == WORD_TYPE else builder.inttoptr(word, value_type)
    if not isinstance(spec, ArrayType):
        items = [_unpack_argument(wrapper, words, indices, item) for item in spec]
        return context.make_tuple(builder, _get_numba_type(spec), items)
    word_count = 2 + 2 * spec.ndim
    parent, data, *axes = (wrapper.load_word(words, next(indices)) for _ in range(word_count))
    array = context.make_array(_get_numba_type(spec))(context, builder)
    context.populate_array(
        array,
        data=builder.inttoptr(data, array.data.type),
        shape=axes[: spec.ndim],
        strides=axes[spec.ndim :],
        itemsize=WORD_TYPE(spec.dtype.itemsize),
        meminfo=None,
        parent=builder.inttoptr(parent, array.parent.type),
    )
    return array._getvalue()


def _compile_kernel(
    kernel: KernelDependencies, specs: Mapping[str, ArgumentType], boundscheck: bool
) -> KernelWrapper:
    def compile_writing(*writable: str) -> KernelWrapper:
        arguments = [_get_numba_type(spec, name in writable) for name, spec in specs.items()]
        signature = [types.int64, types.int64, *arguments]
        return KernelWrapper(kernel, signature, boundscheck=boundscheck)

    def can_compile(*writable: str) -> bool:
        try:
            compile_writing(*writable)
        except TypeError:
            return False
        return True

    try:
        read_only = {
            n for n, spec in specs.items() if _get_numba_type(spec) != _get_numba_type(spec, True)
        }
    except NumbaError as error:
        raise TypeError(f"kernel {kernel.name} has an unsupported dtype: {error}") from None
    try:
        return compile_writing()
    except TypeError:
        if not read_only or not can_compile(*read_only):
            raise
    written = [name for name in specs if name in read_only and not can_compile(*read_only - {name})]
    raise TypeError(
        f"kernel {kernel.name} needs to write to {', '.join(map(repr, written))}, which its "
        "`writes` does not name"
    )


def build_block_function(
    kernel: KernelDependencies, specs: Mapping[str, ArgumentType], boundscheck: bool
) -> KernelWrapper:
    wrapper = _compile_kernel(kernel, specs, boundscheck)
    if wrapper.return_type != types.none:
        raise TypeError(
            f"kernel {kernel.name} returns {wrapper.return_type}, which would be "
            "lost. Store results in an array, or define it with elementwise=True."
        )
    load_word, indices = wrapper.load_word, itertools.count()
    field_count = len(BlockCall._fields_)
    block, n_blocks, words = (load_word(wrapper.arguments, index) for index in range(field_count))
    arguments = [_unpack_argument(wrapper, words, indices, spec) for spec in specs.values()]
    wrapper.call(wrapper.builder, [block, n_blocks, *arguments])
    wrapper.builder.ret(WORD_TYPE(0))
    words_index = BlockCall.arguments.offset // WORD
    wrapper.finish(lambda call: load_word(load_word(call, words_index), next(indices)))
    return wrapper
