"""The LLVM IR of each operator on vectors of each dtype."""

from typing import Any

import numpy as np
from llvmlite import ir

from shmem.abi.dtypes import is_half
from shmem.native.ir_helpers import WORD_TYPE, get_shaped_type, narrow_half, widen_half

# Bytes of accumulator per step, widest first: eight AVX2 registers, then one.
_STEP_BYTES = (256, 32)
_BOOL_OPERATORS = {"sum": "or", "max": "or", "prod": "and", "min": "and"}


class Arithmetic:
    """One operator on vectors of one dtype. A complex number is two lanes."""

    def __init__(self, builder: Any, kind: str, dtype: np.dtype, operator: str) -> None:
        self.builder = builder
        self.kind = kind
        self.dtype = dtype
        self.operator = _BOOL_OPERATORS.get(operator, operator) if kind == "b" else operator
        self.is_half = is_half(dtype)
        self.lane_bytes = dtype.itemsize // 2 if kind == "c" else dtype.itemsize

    def get_step_sizes(self) -> list[int]:
        """Return the bytes of each source per step, widest first."""
        return [*(width // (1 + self.is_half) for width in _STEP_BYTES), self.dtype.itemsize]

    def load(self, address: Any, nbytes: int) -> Any:
        lane: ir.Type = ir.IntType(8 * self.lane_bytes)
        if self.kind in "fc" and not self.is_half:
            lane = ir.FloatType() if self.lane_bytes == 4 else ir.DoubleType()
        vector = ir.VectorType(lane, nbytes // self.lane_bytes)
        pointer = self.builder.inttoptr(address, vector.as_pointer())
        return self.widen(self.builder.load(pointer, align=1))

    def store(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def widen(self, stored: Any) -> Any:
        if self.kind == "b":
            return self._normalize(stored)
        return widen_half(self.builder, stored, self.dtype.name) if self.is_half else stored

    def finish(self, value: Any, n_sources: Any) -> Any:
        builder = self.builder
        if self.operator == "avg":
            value = self._divide(value, n_sources)
        return narrow_half(builder, value, self.dtype.name) if self.is_half else value

    def combine(self, a: Any, b: Any) -> Any:
        builder, operator = self.builder, self.operator
        is_float = self.kind in "fc"
        if operator in ("sum", "avg"):
            return builder.fadd(a, b) if is_float else builder.add(a, b)
        if operator == "prod":
            if self.kind == "c":
                return self._multiply_complex(a, b)
            return builder.fmul(a, b) if is_float else builder.mul(a, b)
        if operator in ("max", "min"):
            order = ">" if operator == "max" else "<"
            if is_float:  # a NaN in b fails the comparison, and so is chosen too
                is_nan = builder.fcmp_unordered("uno", a, a)
                keeps_a = builder.or_(builder.fcmp_ordered(order, a, b), is_nan)
            else:
                compare = builder.icmp_signed if self.kind == "i" else builder.icmp_unsigned
                keeps_a = compare(order, a, b)
            return builder.select(keeps_a, a, b)
        if operator in ("land", "lor", "lxor"):
            a, b, operator = self._normalize(a), self._normalize(b), operator.removeprefix("l")
        return {"and": builder.and_, "or": builder.or_, "xor": builder.xor}[operator](a, b)

    def _normalize(self, value: Any) -> Any:
        """Return 1 in each lane of `value` that is not 0."""
        return self.builder.zext(self.builder.icmp_unsigned("!=", value, value.type(0)), value.type)

    def _splat(self, number: Any, template: Any) -> Any:
        """Return the integer `number` as a float in every lane of a vector typed as `template`."""
        value = self.builder.sitofp(number, template.type.element)
        first = self.builder.insert_element(template.type(ir.Undefined), value, WORD_TYPE(0))
        return self._shuffle(first, first, [0] * template.type.count)

    def _divide(self, value: Any, number: Any) -> Any:
        return self.builder.fdiv(value, self._splat(number, value))

    def _shuffle(self, a: Any, b: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(lanes))(lanes))

    def _multiply_complex(self, a: Any, b: Any) -> Any:
        builder, lanes = self.builder, range(a.type.count)
        a_real = self._shuffle(a, a, [lane & ~1 for lane in lanes])
        a_imaginary = self._shuffle(a, a, [lane | 1 for lane in lanes])
        straight = builder.fmul(a_real, b)
        crossed = builder.fmul(a_imaginary, self._shuffle(b, b, [lane ^ 1 for lane in lanes]))
        real, imaginary = builder.fsub(straight, crossed), builder.fadd(straight, crossed)
        return self._shuffle(real, imaginary, [lane + lane % 2 * len(lanes) for lane in lanes])


class IntegerMean(Arithmetic):
    """The floored mean, exact though the sum may not fit the type.

    Doubles hold the sum of 2**21 values of 32 bits exactly. So a wider value is two lanes: all the
    high halves, then all the low ones.
    """

    def get_step_sizes(self) -> list[int]:
        return [lanes * self.dtype.itemsize for lanes in (16, 1)]

    def widen(self, stored: Any) -> Any:
        builder, count = self.builder, stored.type.count
        doubles = ir.VectorType(ir.DoubleType(), count)
        convert = builder.sitofp if self.kind == "i" else builder.uitofp
        if self.lane_bytes < 8:
            return convert(stored, doubles)
        halves = ir.VectorType(ir.IntType(32), count)
        high = convert(builder.trunc(builder.lshr(stored, stored.type(32)), halves), doubles)
        low = builder.uitofp(builder.trunc(stored, halves), doubles)
        return self._shuffle(high, low, list(range(2 * count)))

    def combine(self, a: Any, b: Any) -> Any:
        return self.builder.fadd(a, b)

    def finish(self, value: Any, n_sources: Any) -> Any:
        builder, lanes = self.builder, list(range(value.type.count))
        if self.lane_bytes < 8:
            mean = self._floor(self._divide(value, n_sources))
            # Through a signed type that holds every value, since those have vector instructions.
            bits = 64 if self.dtype == np.uint32 else 32
            integer = builder.fptosi(mean, get_shaped_type(mean, ir.IntType(bits)))
            return builder.trunc(integer, get_shaped_type(mean, ir.IntType(8 * self.lane_bytes)))
        half = len(lanes) // 2
        high, low = (self._shuffle(value, value, part) for part in (lanes[:half], lanes[half:]))
        upper = self._floor(self._divide(high, n_sources))
        remainder = builder.fsub(high, builder.fmul(upper, self._splat(n_sources, high)))
        low = builder.fadd(low, builder.fmul(remainder, remainder.type(2.0**32)))
        lower = self._floor(self._divide(low, n_sources))
        upper, lower = (builder.fptosi(x, get_shaped_type(x, WORD_TYPE)) for x in (upper, lower))
        return builder.add(builder.shl(upper, upper.type(32)), lower)

    def _floor(self, value: Any) -> Any:
        name, kind = f"llvm.floor.v{value.type.count}f64", ir.FunctionType(value.type, [value.type])
        return self.builder.call(self.builder.module.declare_intrinsic(name, fnty=kind), [value])


class _X87Float(ir.Type):
    def _to_string(self) -> str:
        return "x86_fp80"


_X87 = _X87Float()  # llvmlite compares such types by identity


class LongDouble(Arithmetic):
    """x86's 80-bit floats, which occupy 16 bytes each. A step is one element."""

    def get_step_sizes(self) -> list[int]:
        return [self.dtype.itemsize]

    def load(self, address: Any, nbytes: int) -> Any:
        value = ir.VectorType(_X87, nbytes // self.lane_bytes)(ir.Undefined)
        for lane in range(value.type.count):
            start = self.builder.add(address, WORD_TYPE(lane * self.lane_bytes))
            part = self.builder.load(self.builder.inttoptr(start, _X87.as_pointer()), align=1)
            value = self.builder.insert_element(value, part, WORD_TYPE(lane))
        return value

    def store(self, value: Any, address: Any) -> None:
        """Also zero the padding, so that all PEs get equal bytes."""
        builder = self.builder
        for lane in range(value.type.count):
            start = builder.add(address, WORD_TYPE(lane * self.lane_bytes))
            super().store(ir.IntType(48)(0), builder.add(start, WORD_TYPE(10)))
            part = builder.extract_element(value, WORD_TYPE(lane))
            builder.store(part, builder.inttoptr(start, _X87.as_pointer()), align=1)


class PairSelection(Arithmetic):
    """MAXLOC or MINLOC on records of a value and a 32-bit index. A step is one record."""

    def get_step_sizes(self) -> list[int]:
        return [self.dtype.itemsize]

    def load(self, address: Any, nbytes: int) -> Any:
        dtype = self.dtype["value"]
        floats = {"f": ir.FloatType(), "d": ir.DoubleType()}
        record = ir.LiteralStructType(
            [floats.get(dtype.char, ir.IntType(8 * dtype.itemsize)), ir.IntType(32)]
        )
        return self.builder.load(self.builder.inttoptr(address, record.as_pointer()), align=1)

    def combine(self, a: Any, b: Any) -> Any:
        builder = self.builder
        a_value, a_index, b_value, b_index = (
            builder.extract_value(x, i) for x in (a, b) for i in (0, 1)
        )
        compare = builder.fcmp_ordered if self.dtype["value"].kind == "f" else builder.icmp_signed
        wins_tie = builder.and_(
            compare("==", b_value, a_value), builder.icmp_signed("<", b_index, a_index)
        )
        is_better = compare(">" if self.operator == "maxloc" else "<", b_value, a_value)
        return builder.select(builder.or_(is_better, wins_tie), b, a)


def create_arithmetic(builder: Any, kind: str, dtype: np.dtype, operator: str) -> Arithmetic:
    if dtype.names:
        return PairSelection(builder, kind, dtype, operator)
    if operator == "avg" and kind in "iu":
        return IntegerMean(builder, kind, dtype, operator)
    return (LongDouble if dtype.char in "gG" else Arithmetic)(builder, kind, dtype, operator)
