"""The code that reads run-time scalars: see `compute.runtime_scalars`.

A kernel's entry stores the address of their buffer in thread-local storage, so helpers at any depth
can read them with unchanged signatures.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, untyped_passes
from numba.core import ir as numba_ir
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.consts import ConstantInference
from numba.core.errors import ConstantInferenceError
from numba.core.ir_utils import build_definitions
from numba.extending import intrinsic

from shmem.compute.compiler.loop_versioning import KernelCompiler
from shmem.compute.compiler.numba_runtime import SCALARS_KEY
from shmem.compute.runtime_scalars import SLOT_BYTES, RuntimeScalar
from shmem.native.ir_helpers import WORD_TYPE

_INT = ir.IntType(32)
# LLVM needs the last two to hoist a conditional call. llvmlite's own `add` rejects them.
_READER_ATTRIBUTES = ("noinline", "nounwind", "readnone", "speculatable", "willreturn")


def _call_pthread(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    key = builder.module.globals.get(SCALARS_KEY)
    key = key or ir.GlobalVariable(builder.module, _INT, SCALARS_KEY)
    function_type = ir.FunctionType(result, [_INT, *(each.type for each in arguments)])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, [builder.load(key), *arguments])


def call_with_scalars(builder: Any, body: Any, argument: Any, buffer_address: Any) -> Any:
    """Emit `body(argument)`. Calls nest, since a signal handler may run a kernel during a wait."""
    body.attributes.add("noinline")  # keeps the reads between the two stores
    previous = _call_pthread(builder, "pthread_getspecific", WORD_TYPE)
    _call_pthread(builder, "pthread_setspecific", _INT, buffer_address)
    result = builder.call(body, [argument])
    _call_pthread(builder, "pthread_setspecific", _INT, previous)
    return result


def _define_reader(module: Any, data_type: Any, offset: int) -> Any:
    """Define a pure function that loads a scalar, so that LLVM hoists its calls out of loops."""
    name = module.get_unique_name("read_scalar")
    reader = ir.Function(module, ir.FunctionType(data_type, []), name)
    reader.linkage = "internal"
    set.update(reader.attributes, _READER_ATTRIBUTES)
    builder = ir.IRBuilder(reader.append_basic_block())
    buffer_address = _call_pthread(builder, "pthread_getspecific", WORD_TYPE)
    address = builder.add(buffer_address, WORD_TYPE(offset))
    builder.ret(builder.load(builder.inttoptr(address, data_type.as_pointer()), align=1))
    return reader


def _emit_read(context: Any, builder: Any, value_type: Any, offsets: Iterator[int]) -> Any:
    if isinstance(value_type, types.BaseTuple):
        items = [_emit_read(context, builder, item, offsets) for item in value_type]
        return context.make_tuple(builder, value_type, items)
    model = context.data_model_manager[value_type]
    reader = _define_reader(builder.module, model.get_data_type(), next(offsets))
    return model.from_data(builder, builder.call(reader, []))


def _make_intrinsic(scalar: RuntimeScalar) -> Any:
    value_type = numba.typeof(scalar.value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_read(context, builder, value_type, itertools.count(scalar.offset, SLOT_BYTES))

    return intrinsic(lambda context: (value_type(), generate))


def _find_scalar(func_ir: Any, value: Any) -> RuntimeScalar | None:
    constant = value.value if isinstance(value, numba_ir.Global | numba_ir.FreeVar) else None
    if isinstance(value, numba_ir.Expr) and value.op == "getattr":
        try:
            owner = ConstantInference(func_ir).infer_constant(value.value.name)
        except ConstantInferenceError:
            return None
        constant = getattr(owner, "__dict__", {}).get(value.attr)
    return constant if isinstance(constant, RuntimeScalar) else None


@register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceScalars(FunctionPass):
    """Replace each load of a `RuntimeScalar` with a call that reads the buffer."""

    _name = "shmem_replace_scalars"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        func_ir = state.func_ir
        func_ir._definitions = build_definitions(func_ir.blocks)
        for block in func_ir.blocks.values():
            for statement in list(block.find_insts(numba_ir.Assign)):
                if (scalar := _find_scalar(func_ir, statement.value)) is not None:
                    location = statement.loc
                    callee = block.scope.redefine("$read_scalar", location)
                    function = numba_ir.Global("read_scalar", _make_intrinsic(scalar), location)
                    index = [each is statement for each in block.body].index(True)
                    block.body.insert(index, numba_ir.Assign(function, callee, location))
                    statement.value = numba_ir.Expr.call(callee, [], (), location)
        func_ir._definitions = build_definitions(func_ir.blocks)
        state.typingctx.refresh()  # loads the new intrinsics
        return True


class ScalarCompiler(KernelCompiler):
    def define_pipelines(self) -> list[Any]:
        (passes,) = super().define_pipelines()
        for inliner in (untyped_passes.InlineClosureLikes, untyped_passes.InlineInlinables):
            passes.add_pass_after(_ReplaceScalars, inliner)
        passes.finalize()
        return [passes]
