"""LLVM IR that converts a scalar between dtypes as NumPy does. Half types are held as float32."""

from functools import reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from shmem.abi.dtypes import is_half
from shmem.native.ir_helpers import has_float16_conversion, narrow_half, widen_half

_SINGLE, _BITS = ir.FloatType(), ir.IntType(32)
_EXTRA_BITS = 13  # mantissa bits that float32 has and float16 lacks
_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL = 2.0**-14


def get_register_type(dtype: np.dtype) -> Any:
    return types.float32 if is_half(dtype) else numba.from_dtype(dtype)


def emit_widen(builder: Any, half: Any, name: str) -> Any:
    if name != "float16" or has_float16_conversion():
        return widen_half(builder, half, name)
    bits = builder.zext(half, _BITS)
    magnitude = builder.and_(bits, _BITS(0x7FFF))
    shifted = builder.shl(magnitude, _BITS(_EXTRA_BITS))
    scaled = builder.fmul(builder.sitofp(magnitude, _SINGLE), _SINGLE(2**-24))
    subnormal = builder.bitcast(scaled, _BITS)
    result = builder.add(shifted, _BITS(_REBIAS))
    result = builder.select(builder.icmp_signed("<", magnitude, _BITS(0x400)), subnormal, result)
    is_finite = builder.icmp_signed("<", magnitude, _BITS(0x7C00))
    result = builder.select(is_finite, result, builder.or_(shifted, _BITS(0x7F800000)))
    sign = builder.shl(builder.xor(bits, magnitude), _BITS(16))
    return builder.bitcast(builder.or_(result, sign), _SINGLE)


def emit_narrow(builder: Any, value: Any, name: str) -> Any:
    if name != "float16" or has_float16_conversion():
        return narrow_half(builder, value, name)
    bits = builder.bitcast(value, _BITS)
    magnitude = builder.and_(bits, _BITS(0x7FFFFFFF))
    absolute = builder.bitcast(magnitude, _SINGLE)
    odd = builder.and_(builder.lshr(magnitude, _BITS(_EXTRA_BITS)), _BITS(1))
    rounded = builder.add(builder.add(magnitude, _BITS(0xFFF - _REBIAS)), odd)
    result = builder.lshr(rounded, _BITS(_EXTRA_BITS))
    # At 0.5, float32's spacing equals float16's smallest subnormal, so the addition rounds.
    biased = builder.bitcast(builder.fadd(absolute, _SINGLE(0.5)), _BITS)
    subnormal = builder.and_(biased, _BITS(0x7FF))
    for condition, case_result in (
        (builder.fcmp_ordered("<", absolute, _SINGLE(_SMALLEST_NORMAL)), subnormal),
        (builder.fcmp_ordered(">=", absolute, _SINGLE(65520)), _BITS(0x7C00)),
        (builder.fcmp_unordered("uno", value, value), _BITS(0x7E00)),
    ):
        result = builder.select(condition, case_result, result)
    sign = builder.lshr(builder.xor(bits, magnitude), _BITS(16))
    return builder.trunc(builder.or_(result, sign), ir.IntType(16))


def _round_to_odd(builder: Any, double: Any) -> Any:
    """Return a float32 that rounds to the same float16 as `double` would."""
    word = ir.IntType(64)
    bits, dropped = builder.bitcast(double, word), word((1 << 29) - 1)
    sticky = builder.add(builder.and_(bits, dropped), dropped)
    kept = builder.and_(builder.or_(bits, sticky), builder.not_(dropped))
    return builder.fptrunc(builder.bitcast(kept, double.type), _SINGLE)


def _emit_cast(context: Any, builder: Any, value: Any, source_type: Any, dtype: np.dtype) -> Any:
    """Cast `value` to the register type of `dtype`, without rounding to half precision."""
    target_type = get_register_type(dtype)
    if dtype.kind == "b" and source_type != target_type:
        if isinstance(source_type, types.Integer):
            return builder.icmp_unsigned("!=", value, value.type(0))
        is_complex = isinstance(source_type, types.Complex)
        parts = [builder.extract_value(value, index) for index in (0, 1)] if is_complex else [value]
        return reduce(builder.or_, (builder.fcmp_unordered("!=", x, x.type(0)) for x in parts))
    if source_type == types.float64 and dtype == np.float16:
        return _round_to_odd(builder, value)
    if isinstance(source_type, types.Float) and dtype.kind in "iu" and dtype.itemsize < 8:
        # Convert through a wider integer, so that a value slightly out of range wraps.
        wide = types.int64 if dtype == np.uint32 else types.int32
        value, source_type = context.cast(builder, value, source_type, wide), wide
    return context.cast(builder, value, source_type, target_type)


def emit_convert(context: Any, builder: Any, value: Any, source_type: Any, dtype: np.dtype) -> Any:
    value = _emit_cast(context, builder, value, source_type, dtype)
    if is_half(dtype):
        return emit_widen(builder, emit_narrow(builder, value, dtype.name), dtype.name)
    return value


def emit_load(context: Any, builder: Any, pointer: Any, dtype: np.dtype) -> Any:
    register_type = get_register_type(dtype)
    stored = context.get_data_type(types.uint16 if is_half(dtype) else register_type)
    value = builder.load(builder.bitcast(pointer, stored.as_pointer()), align=1)
    if is_half(dtype):
        return emit_widen(builder, value, dtype.name)
    return context.data_model_manager[register_type].from_data(builder, value)


def emit_store(
    context: Any, builder: Any, value: Any, source_type: Any, pointer: Any, dtype: Any
) -> None:
    value = _emit_cast(context, builder, value, source_type, dtype)
    if is_half(dtype):
        value = emit_narrow(builder, value, dtype.name)
    else:
        value = context.data_model_manager[get_register_type(dtype)].as_data(builder, value)
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)
