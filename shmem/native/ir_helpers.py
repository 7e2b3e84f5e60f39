"""LLVM IR emitters for loops over vectors, and for the half types that Numba lacks."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

WORD_TYPE = ir.IntType(64)


@cache
def has_float16_conversion() -> bool:
    """Return whether this CPU converts float16 in hardware."""
    features = llvm.get_host_cpu_features()
    return bool(features.get("f16c") or features.get("neon") or features.get("fp-armv8"))


def get_shaped_type(value: Any, element: ir.Type) -> ir.Type:
    """Return `element`, or a vector of it if `value` is a vector."""
    if isinstance(value.type, ir.VectorType):
        return ir.VectorType(element, value.type.count)
    return element


def widen_half(builder: Any, bits: Any, dtype_name: str) -> Any:
    """Convert the 16 `bits` of a float16 or bfloat16 to float32."""
    single = get_shaped_type(bits, ir.FloatType())
    if dtype_name == "float16":
        return builder.fpext(builder.bitcast(bits, get_shaped_type(bits, ir.HalfType())), single)
    wide = builder.zext(bits, get_shaped_type(bits, ir.IntType(32)))
    return builder.bitcast(builder.shl(wide, wide.type(16)), single)


def narrow_half(builder: Any, value: Any, dtype_name: str) -> Any:
    """Convert a float32 `value` to float16 or bfloat16 bits, rounding to nearest even."""
    narrow = get_shaped_type(value, ir.IntType(16))
    if dtype_name == "float16":
        half = builder.fptrunc(value, get_shaped_type(value, ir.HalfType()))
        return builder.bitcast(half, narrow)
    wide = get_shaped_type(value, ir.IntType(32))
    bits = builder.bitcast(value, wide)
    odd = builder.and_(builder.lshr(bits, wide(16)), wide(1))
    rounded = builder.add(bits, builder.add(odd, wide(0x7FFF)))
    # Rounding could carry a NaN into infinity.
    is_nan = builder.fcmp_unordered("uno", value, value)
    result = builder.select(is_nan, builder.or_(bits, wide(0x400000)), rounded)
    return builder.trunc(builder.lshr(result, wide(16)), narrow)


def mark_non_temporal(builder: Any, store: Any) -> None:
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


def emit_streaming_fence(builder: Any) -> None:
    """Order earlier non-temporal stores before all later stores."""
    if platform.machine() == "x86_64":  # LLVM's ordinary fence there need not cover them
        sfence = ir.FunctionType(ir.VoidType(), [])
        builder.call(builder.module.declare_intrinsic("llvm.x86.sse.sfence", fnty=sfence), [])
    else:
        builder.fence("release")


def allocate_variable(builder: Any, initial: Any) -> Any:
    with builder.goto_entry_block():
        slot = builder.alloca(initial.type)
    builder.store(initial, slot)
    return slot


@contextmanager
def emit_loop(builder: Any, counter: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    """Advance `counter`, from `allocate_variable`, while a whole `step` fits before `stop`."""
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    value = builder.load(counter)
    next_position = builder.add(value, WORD_TYPE(step))
    builder.cbranch(builder.icmp_signed("<=", next_position, stop), body, done)
    builder.position_at_end(body)
    yield value
    builder.store(next_position, counter)
    builder.branch(test)
    builder.position_at_end(done)
