"""Numba's implementations of `compute.device_functions`."""

from typing import Any

from numba import types
from numba.extending import intrinsic, overload, register_jitable

from shmem.compute import device_functions as functions
from shmem.compute.compiler.conversions import emit_narrow, emit_widen

register_jitable(functions.block_range)


def _register_conversions(name: str, to_float: Any, to_bits: Any) -> None:
    @intrinsic
    def widen_bits(context: Any, bits: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit_widen(builder, arguments[0], name)

        return (types.float32(types.uint16), codegen) if isinstance(bits, types.Integer) else None

    @intrinsic
    def narrow_value(context: Any, value: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit_narrow(builder, arguments[0], name)

        return types.uint16(types.float32), codegen

    overload(to_float, strict=False)(lambda bits: lambda bits: widen_bits(bits))
    overload(to_bits, strict=False)(lambda value: lambda value: narrow_value(value))


_register_conversions("float16", functions.float16_to_float32, functions.float32_to_float16)
_register_conversions("bfloat16", functions.bfloat16_to_float32, functions.float32_to_bfloat16)
