"""The loop around an element-wise function: `compute.code_cache` defines its arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.numpy_support import as_dtype

from shmem.abi.dtypes import get_number_kind
from shmem.abi.layout import CACHE_LINE
from shmem.compute.argument_types import LoopTypes
from shmem.compute.compiler.conversions import (
    emit_convert,
    emit_load,
    emit_store,
    get_register_type,
)
from shmem.compute.compiler.wrapper import KernelWrapper
from shmem.compute.dependencies import KernelDependencies
from shmem.native.ir_helpers import WORD_TYPE

_POINTER = cgutils.voidptr_t
_KIND_RANKS = {"b": 0, "i": 0, "u": 0, "f": 1, "c": 2}
_MIN_ALIGNED_COUNT = 1024  # elements


def _compile_kernel(kernel: KernelDependencies, converted: Sequence[np.dtype]) -> KernelWrapper:
    arguments = [get_register_type(dtype) for dtype in converted]
    wrapper = KernelWrapper(kernel, arguments, forceinline=True, boundscheck=True)
    if not isinstance(wrapper.return_type, types.Number | types.Boolean):
        raise TypeError(
            f"element-wise kernel {kernel.name} must return one number, not {wrapper.return_type}"
        )
    return wrapper


def infer_return_dtype(kernel: KernelDependencies, converted: Sequence[np.dtype]) -> np.dtype:
    return np.dtype(as_dtype(_compile_kernel(kernel, converted).return_type))


def build_row_loop(
    kernel: KernelDependencies, loop_types: LoopTypes, uniform: Sequence[bool]
) -> KernelWrapper:
    wrapper = _compile_kernel(kernel, loop_types.converted)
    return_type = as_dtype(wrapper.return_type)
    if _KIND_RANKS[return_type.kind] > _KIND_RANKS[get_number_kind(loop_types.result)]:
        raise TypeError(
            f"kernel {kernel.name} returns {return_type}, which its inputs' common type "
            f"{loop_types.result} cannot hold. Define it without promote=True."
        )
    builder, n_operands = wrapper.builder, 1 + len(uniform)
    n_addresses = n_operands + (kernel.scalars is not None)
    word_count = 1 + n_addresses + n_operands
    count, *words = (wrapper.load_word(wrapper.arguments, index) for index in range(word_count))
    pointers = [builder.inttoptr(address, _POINTER) for address in words[:n_operands]]
    strides = words[n_addresses:]

    itemsizes = [WORD_TYPE(dtype.itemsize) for dtype in (loop_types.out, *loop_types.stored)]
    is_dense = cgutils.true_bit
    for stride, itemsize, is_uniform in zip(strides, itemsizes, [False, *uniform], strict=True):
        if not is_uniform:
            is_dense = builder.and_(is_dense, builder.icmp_signed("==", stride, itemsize))
    with builder.if_then(builder.icmp_signed("<=", count, WORD_TYPE(0))):
        builder.ret(WORD_TYPE(0))
    # The loop is inlined twice. LLVM vectorizes the copy with constant strides. The other handles
    # strided rows, and the head of a long dense row so that no vector store spans two cache lines.
    loop = _define_loop(wrapper, loop_types, uniform)
    head_bytes = builder.and_(builder.neg(words[0]), WORD_TYPE(CACHE_LINE - 1))
    is_long = builder.icmp_signed(">=", count, WORD_TYPE(_MIN_ALIGNED_COUNT))
    head = builder.select(is_long, builder.udiv(head_bytes, itemsizes[0]), WORD_TYPE(0))
    head = builder.select(is_dense, head, count)
    error = builder.call(loop, [head, *pointers, *strides])
    with builder.if_then(builder.icmp_signed("!=", error, WORD_TYPE(0))):
        builder.ret(error)
    tail = [builder.gep(p, [builder.mul(head, s)]) for p, s in zip(pointers, strides, strict=True)]
    builder.ret(builder.call(loop, [builder.sub(count, head), *tail, *itemsizes]))
    wrapper.finish(lambda arguments: wrapper.load_word(arguments, n_addresses))
    if wrapper.communicates:
        raise TypeError(
            f"element-wise kernel {kernel.name} calls shmem. Its elements may be computed "
            "in any order: pass it values, or write a general kernel."
        )
    return wrapper


def _define_loop(wrapper: KernelWrapper, dtypes: LoopTypes, uniform: Sequence[bool]) -> Any:
    context, n_operands = wrapper.context, 1 + len(uniform)
    parameters = [WORD_TYPE, *[_POINTER] * n_operands, *[WORD_TYPE] * n_operands]
    function = ir.Function(wrapper.module, ir.FunctionType(WORD_TYPE, parameters), "loop")
    function.linkage = "internal"
    function.attributes.add("alwaysinline")
    builder = ir.IRBuilder(function.append_basic_block("entry"))
    count, out, *inputs = function.args[: 1 + n_operands]
    out_stride, *strides = function.args[1 + n_operands :]
    # Otherwise LLVM falls back to the scalar loop when the output is an input. That case is safe:
    # each element's only store depends on its loads, and so follows them.
    out.add_attribute("noalias")

    def load_input(operand: int, index: Any) -> Any:
        stored, converted = dtypes.stored[operand], dtypes.converted[operand]
        pointer = builder.gep(inputs[operand], [builder.mul(index, strides[operand])])
        value = emit_load(context, builder, pointer, stored)
        if stored == converted:
            return value
        return emit_convert(context, builder, value, get_register_type(stored), converted)

    hoisted = {i: load_input(i, WORD_TYPE(0)) for i, is_uniform in enumerate(uniform) if is_uniform}
    with cgutils.for_range(builder, count) as loop:
        values = [hoisted.get(i) or load_input(i, loop.index) for i in range(len(inputs))]
        value, value_type = wrapper.call(builder, values), wrapper.return_type
        if dtypes.result != dtypes.out:
            value = emit_convert(context, builder, value, value_type, dtypes.result)
            value_type = get_register_type(dtypes.result)
        pointer = builder.gep(out, [builder.mul(loop.index, out_stride)])
        emit_store(context, builder, value, value_type, pointer, dtypes.out)
    builder.ret(WORD_TYPE(0))
    return function
