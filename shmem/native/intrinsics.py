"""Pointers, atomics and system calls for compiled code. An address is a plain integer."""

import platform
import time
from collections.abc import Callable
from ctypes import Structure, sizeof
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shmem.abi.layout import CACHE_LINE, LINE_PAIR, WORD, RuntimeState
from shmem.abi.state import STATE_SYMBOL
from shmem.native import ir_helpers
from shmem.native.ir_helpers import WORD_TYPE
from shmem.native.toolchain import external, native

_CLOCK_MONOTONIC = time.CLOCK_MONOTONIC

memmove = external("memmove", 3)
sched_yield = external("sched_yield", 0, types.int32)
syscall = external("syscall", 5)
process_vm_readv = external("process_vm_readv", 6)
_clock_gettime = external("clock_gettime", 2, types.int32)


def _make_intrinsic(n_arguments: int, result: Any, emit: Callable[..., Any]) -> Any:
    """An intrinsic on words, from `emit(builder, *arguments)`."""
    signature = result(*[types.int64] * n_arguments)

    def codegen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        value = emit(builder, *arguments)
        if result is types.none:
            return context.get_dummy_value()
        result_type = context.get_value_type(result)
        return value if value.type == result_type else builder.inttoptr(value, result_type)

    # Numba reads an intrinsic's arity from its parameter list.
    typers = (
        lambda context: (signature, codegen),
        lambda context, a: (signature, codegen),
        lambda context, a, b: (signature, codegen),
        lambda context, a, b, c: (signature, codegen),
    )
    return intrinsic(typers[n_arguments])


def _as_word_pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, WORD_TYPE.as_pointer())


def make_accessor(layout: type[Structure]) -> Any:
    """An intrinsic that views an address as this record, with its fields as attributes."""
    return _make_intrinsic(1, numba.from_dtype(np.dtype(layout)), lambda builder, address: address)


def make_stack_allocator(n_words: int, is_zeroed: bool = False) -> Any:
    """Return an intrinsic for the address of `n_words` words on the calling function's stack."""

    def emit(builder: Any) -> Any:
        # Numba zeroes only the first element.
        element, size = (ir.ArrayType(WORD_TYPE, n_words), 1) if is_zeroed else (WORD_TYPE, n_words)
        buffer = cgutils.alloca_once(builder, element, size, zfill=is_zeroed)
        return builder.ptrtoint(buffer, WORD_TYPE)

    return _make_intrinsic(0, types.int64, emit)


def _emit_state_address(builder: Any) -> Any:
    state = builder.module.globals.get(STATE_SYMBOL)
    if state is None:
        layout = ir.ArrayType(WORD_TYPE, sizeof(RuntimeState) // WORD)
        state = ir.GlobalVariable(builder.module, layout, STATE_SYMBOL)
    return builder.ptrtoint(state, WORD_TYPE)


def _emit_relax(builder: Any) -> None:
    if platform.machine() == "x86_64":
        name, arguments = "llvm.x86.sse2.pause", []
    else:
        name, arguments = "llvm.aarch64.hint", [ir.IntType(32)(1)]  # YIELD
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _emit_call(builder: Any, function: Any, arguments: Any) -> Any:
    function_type = ir.FunctionType(WORD_TYPE, [WORD_TYPE])
    return builder.call(builder.inttoptr(function, function_type.as_pointer()), [arguments])


def _emit_compare_exchange(builder: Any, address: Any, expected: Any, value: Any) -> Any:
    pair = builder.cmpxchg(
        _as_word_pointer(builder, address), expected, value, "seq_cst", "seq_cst"
    )
    return builder.extract_value(pair, 0)


def _make_atomic_rmw(operation: str) -> Any:
    return _make_intrinsic(
        2,
        types.int64,
        lambda builder, address, value: builder.atomic_rmw(
            operation, _as_word_pointer(builder, address), value, "seq_cst"
        ),
    )


def _make_line_copier(bypass_cache: bool) -> Any:
    """An intrinsic that copies a pair of cache lines to an address that starts a line."""

    def emit(builder: Any, target: Any, source: Any) -> None:
        vector = ir.VectorType(WORD_TYPE, LINE_PAIR // WORD).as_pointer()
        lines = builder.load(builder.inttoptr(source, vector), align=1)
        store = builder.store(lines, builder.inttoptr(target, vector), align=CACHE_LINE)
        if bypass_cache:
            ir_helpers.mark_non_temporal(builder, store)

    return _make_intrinsic(2, types.none, emit)


move_lines = _make_line_copier(bypass_cache=False)
stream_lines = _make_line_copier(bypass_cache=True)
streaming_fence = _make_intrinsic(0, types.none, ir_helpers.emit_streaming_fence)
as_words = _make_intrinsic(1, types.CPointer(types.int64), lambda builder, address: address)
load_acquire = _make_intrinsic(
    1,
    types.int64,
    lambda builder, address: builder.load_atomic(
        _as_word_pointer(builder, address), "acquire", WORD
    ),
)
store_release = _make_intrinsic(
    2,
    types.none,
    lambda builder, address, value: builder.store_atomic(
        value, _as_word_pointer(builder, address), "release", WORD
    ),
)
atomic_add = _make_atomic_rmw("add")
atomic_or = _make_atomic_rmw("or")
atomic_exchange = _make_atomic_rmw("xchg")
atomic_compare_exchange = _make_intrinsic(3, types.int64, _emit_compare_exchange)
full_fence = _make_intrinsic(0, types.none, lambda builder: builder.fence("seq_cst"))
cpu_relax = _make_intrinsic(0, types.none, _emit_relax)
# Every function pointer has one ABI: the address of an array of words in, a word out.
call_pointer = _make_intrinsic(2, types.int64, _emit_call)
alloca_words = make_stack_allocator(8)
alloca_zeroed = make_stack_allocator(16, is_zeroed=True)
# The process's RuntimeState. Numba links a copy that never runs, and needs some address for that.
get_runtime = _make_intrinsic(0, numba.from_dtype(np.dtype(RuntimeState)), _emit_state_address)
llvm.add_symbol(STATE_SYMBOL, 1)


@native
def read_clock() -> int:
    """Monotonic nanoseconds."""
    timespec = alloca_words()
    _clock_gettime(_CLOCK_MONOTONIC, timespec)
    return int(as_words(timespec)[0] * 1_000_000_000 + as_words(timespec)[1])
