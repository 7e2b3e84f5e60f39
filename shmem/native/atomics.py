"""Intrinsics for the RMA primitives: atomics of every width, and bit casts."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shmem.abi.rma import Atomic
from shmem.native.ir_helpers import WORD_TYPE


def _emit_switch(builder: Any, key: Any, cases: Any, emit: Callable[[Any], Any]) -> Any:
    """Return the word that `emit` gives for the one of `cases` that equals `key`."""
    blocks = [builder.append_basic_block() for _ in cases]
    end = builder.append_basic_block()
    switch = builder.switch(key, blocks[-1])
    builder.position_at_end(end)
    result = builder.phi(WORD_TYPE)
    for case, block in zip(cases, blocks, strict=True):
        switch.add_case(int(case), block)
        builder.position_at_end(block)
        result.add_incoming(emit(case), builder.block)
        builder.branch(end)
    builder.position_at_end(end)
    return result


@intrinsic
def atomic_access(
    typing: Any, operation: Any, address: Any, width: Any, value: Any, cond: Any
) -> Any:
    """Apply an Atomic to the element at the address, and return its old bits."""

    def codegen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        operation, address, width, value, cond = arguments

        def emit(operation: Atomic, width: int) -> Any:
            element = ir.IntType(8 * width)
            pointer = builder.inttoptr(address, element.as_pointer())
            new = builder.trunc(value, element)
            if operation is Atomic.FETCH:
                old = builder.load_atomic(pointer, "seq_cst", width)
            elif operation is Atomic.COMPARE_SWAP:
                pair = builder.cmpxchg(pointer, builder.trunc(cond, element), new, "seq_cst")
                old = builder.extract_value(pair, 0)
            else:
                name = "xchg" if operation is Atomic.SET else operation.name.lower()
                old = builder.atomic_rmw(name, pointer, new, "seq_cst")
            return builder.zext(old, WORD_TYPE)

        return _emit_switch(
            builder,
            operation,
            Atomic,
            lambda chosen: _emit_switch(builder, width, (1, 2, 4, 8), lambda w: emit(chosen, w)),
        )

    return types.int64(*[types.int64] * 5), codegen


def _make_bitcast(source: Any, result: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return intrinsic(lambda typing, value: (result(source), codegen))


as_double = _make_bitcast(types.int64, types.float64)
double_to_bits = _make_bitcast(types.float64, types.int64)
as_single = _make_bitcast(types.uint32, types.float32)
single_to_bits = _make_bitcast(types.float32, types.uint32)
