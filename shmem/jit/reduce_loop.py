"""The LLVM IR of a reducer: see `reductions` for its contract.

It is vectorized explicitly, not by the auto-vectorizer, so that one pass serves any number of
sources with the accumulator in registers, and so that it compiles in milliseconds.
"""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from shmem.abi.layout import CACHE_LINE
from shmem.jit.reduce_arithmetic import create_arithmetic
from shmem.native.ir_helpers import (
    WORD_TYPE,
    allocate_variable,
    emit_loop,
    emit_streaming_fence,
    mark_non_temporal,
)

STREAMING_BYTES = "shmem_streaming_bytes"  # the symbol of that setting


def build_reducer(name: str, kind: str, dtype: np.dtype, operator: str) -> llvm.ModuleRef:
    module = ir.Module(name)
    function = ir.Function(module, ir.FunctionType(WORD_TYPE, [WORD_TYPE.as_pointer()]), name)
    builder = ir.IRBuilder(function.append_basic_block("entry"))
    arithmetic = create_arithmetic(builder, kind, dtype, operator)

    def load_argument(index: Any) -> Any:
        return builder.load(builder.gep(function.args[0], [index]))

    def loop_over(start: Any, stop: Any) -> Any:
        return emit_loop(builder, allocate_variable(builder, start), stop)

    nbytes, footprint, n_sources, n_targets = map(load_argument, map(WORD_TYPE, range(4)))
    first_source = WORD_TYPE(4)
    first_target = builder.add(first_source, n_sources)
    end = builder.add(first_target, n_targets)
    cursor = allocate_variable(builder, WORD_TYPE(0))

    def reduce_in_steps(step: int, stop: Any, store: Callable[[Any, Any], None]) -> None:
        with emit_loop(builder, cursor, stop, step) as offset:
            first = arithmetic.load(builder.add(load_argument(first_source), offset), step)
            accumulator = allocate_variable(builder, first)
            with loop_over(WORD_TYPE(5), first_target) as index:
                value = arithmetic.load(builder.add(load_argument(index), offset), step)
                builder.store(arithmetic.combine(builder.load(accumulator), value), accumulator)
            result = arithmetic.finish(builder.load(accumulator), n_sources)
            with loop_over(first_target, end) as index:
                store(result, builder.add(load_argument(index), offset))

    def can_bypass_cache(head: Any) -> Any:
        """Require all targets to be aligned at `head`, and not in place: loads fill the cache."""
        limit = builder.load(ir.GlobalVariable(module, WORD_TYPE, STREAMING_BYTES))
        is_eligible = allocate_variable(builder, builder.icmp_signed(">=", footprint, limit))

        def require(comparison: str, left: Any, right: Any) -> None:
            condition = builder.icmp_signed(comparison, left, right)
            builder.store(builder.and_(builder.load(is_eligible), condition), is_eligible)

        with builder.if_then(builder.load(is_eligible)):
            require("<=", head, nbytes)
            require("==", builder.urem(head, WORD_TYPE(dtype.itemsize)), WORD_TYPE(0))
            with loop_over(first_source, first_target) as index:
                require("!=", load_argument(index), load_argument(first_target))
            with loop_over(first_target, end) as index:
                require("==", get_head_bytes(load_argument(index)), head)
        return builder.load(is_eligible)

    def get_head_bytes(address: Any) -> Any:
        return builder.and_(builder.neg(address), WORD_TYPE(CACHE_LINE - 1))

    def store_non_temporal(value: Any, address: Any) -> None:
        pointer = builder.inttoptr(address, value.type.as_pointer())
        mark_non_temporal(builder, builder.store(value, pointer, align=CACHE_LINE))

    steps = arithmetic.get_step_sizes()
    if steps[0] >= CACHE_LINE:
        head = get_head_bytes(load_argument(first_target))
        with builder.if_then(can_bypass_cache(head)):
            reduce_in_steps(steps[-1], head, arithmetic.store)
            reduce_in_steps(CACHE_LINE, nbytes, store_non_temporal)  # wider steps are slower
            emit_streaming_fence(builder)
    for step in steps:
        reduce_in_steps(step, nbytes, arithmetic.store)
    builder.ret(WORD_TYPE(0))
    return llvm.parse_assembly(str(module))
