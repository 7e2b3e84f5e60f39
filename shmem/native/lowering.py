"""The part of Numba's pipeline that `shmem.native` needs: from a function to unoptimized LLVM IR.

`numba.njit` would also optimize, link and emit each small function, once for each combination of
literal arguments. This pipeline has no pass for closures, generators, `with` or reference counts.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core import (
    analysis,
    base,
    bytecode,
    cgutils,
    compiler,
    errors,
    funcdesc,
    interpreter,
    ir,
    ir_utils,
    lowering,
    typeinfer,
)
from numba.core.registry import cpu_target
from numba.core.rewrites.static_getitem import RewriteConstGetitems
from numba.core.runtime import rtsys
from numba.core.targetconfig import ConfigStack
from numba.core.transforms import canonicalize_cfg
from numba.core.typed_passes import type_inference_stage
from numba.core.types.functions import BaseFunction
from numba.extending import intrinsic

from shmem.native.numba_settings import isolate_compiler, override_attribute

_get_call_type = BaseFunction.get_call_type
_has_location_parameter = cache(base._has_loc)  # it inspects a signature for each operation
_NO_CONTEXT = contextlib.nullcontext()
_call_types: dict[tuple[Any, ...], Any] = {}


def _get_cached_call_type(function: Any, context: Any, args: Any, keywords: Any) -> Any:
    """Numba tries every template of an operator at each use, which is most of type inference."""
    key = function, tuple(args), tuple(dict(keywords).items())
    if key not in _call_types:
        _call_types[key] = _get_call_type(function, context, args, keywords)
    return _call_types[key]


def _skip_context(*arguments: object, **keywords: object) -> contextlib.nullcontext[None]:
    """Replace a context that type inference enters for each constraint, to annotate errors."""
    return _NO_CONTEXT


@cache
def _get_target() -> tuple[Any, Any]:
    """Return the compiler flags, and the target context that has them."""
    flags = compiler.Flags()
    flags.error_model, flags.nrt = "numpy", False
    cpu_target.target_context.refresh()
    context = compiler._make_subtarget(cpu_target.target_context, flags)
    context.get_abi_sizeof = cache(context.get_abi_sizeof)  # it parses a module for each variable
    return flags, context


@contextlib.contextmanager
def enter_pipeline() -> Iterator[None]:
    """Enclose each call of `lower_function`."""
    with (
        isolate_compiler(),
        ConfigStack().enter(_get_target()[0]),
        override_attribute(BaseFunction, "get_call_type", _get_cached_call_type),
        override_attribute(base, "_has_loc", _has_location_parameter),
        override_attribute(typeinfer, "new_error_context", _skip_context),
        override_attribute(errors.WarningsFixer, "catch_warnings", _skip_context),
    ):
        cpu_target.target_context.refresh()  # loads the intrinsics of modules imported since
        yield


class _Interpreter(interpreter.Interpreter):
    def post_process(self, peepholes: Any, function_ir: Any) -> Any:
        return interpreter.peep_hole_list_to_tuple(function_ir)  # the others serve `with` and `try`


def _remove_truth_test(block: Any) -> None:
    """Branch on a value itself, in place of the result of a call of `bool`."""
    match block.body[-3:]:
        case [ir.Assign(value=ir.Global(name="bool")), ir.Assign() as call, ir.Branch() as branch]:
            branch.cond = call.value.args[0]
            del block.body[-3:-1]


def _make_selector(predicate: str) -> Any:
    """Return `min` or `max` of two words."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.select(builder.icmp_signed(predicate, *arguments), *arguments)

    return intrinsic(lambda context, a, b: (types.int64(types.int64, types.int64), generate))


# Numba's own are overloads, each of which takes its whole pipeline.
_BUILTINS = frozendict(min=_make_selector("<"), max=_make_selector(">"), int=types.int64)


def _simplify_constant(statement: Any) -> None:
    """Type an integer as a word. With literal types, each value would miss Numba's caches."""
    match statement:
        case ir.Assign(value=ir.Global(name=name)) if name in _BUILTINS:
            statement.value = ir.Global(f"word_{name}", _BUILTINS[name], statement.loc)
        case ir.Assign(value=ir.Global(value=value) | ir.Const(value=value)) if isinstance(
            value, int
        ):
            statement.value = ir.Const(value, statement.loc, use_literal_type=False)


def _translate_bytecode(function: Callable[..., Any], argument_types: Sequence[Any]) -> Any:
    """Return Numba's IR of `function`. It is not in SSA form, so a variable has one type."""
    identity = bytecode.FunctionIdentity.from_function(function)
    function_ir = _Interpreter(identity).interpret(bytecode.ByteCode(identity))
    function_ir.blocks = canonicalize_cfg(function_ir.blocks)
    function_ir.generator_info = None
    analysis.dead_branch_prune(function_ir, argument_types)
    rewrite = RewriteConstGetitems()  # a mixed tuple takes only constant indices
    for label, block in function_ir.blocks.items():
        _remove_truth_test(block)
        if rewrite.match(function_ir, block, None, None):
            function_ir.blocks[label] = rewrite.apply()
        for statement in function_ir.blocks[label].body:
            _simplify_constant(statement)
    function_ir._definitions = ir_utils.build_definitions(function_ir.blocks)
    return function_ir


class _Lower(lowering.Lower):
    def lower_block(self, block: Any) -> None:
        """Omit the context that Numba prepares for each statement, in case it has an error."""
        self._cur_ir_block = block
        for statement in block.body:
            self.loc = statement.loc
            self.lower_inst(statement)


class LoweredFunction:
    """A function for one tuple of argument types. Numba's lowering uses it as a `CodeLibrary`."""

    def __init__(
        self, function: Callable[..., Any], argument_types: Sequence[Any], return_type: Any
    ) -> None:
        self._context = context = _get_target()[1]
        self.callees: list[Any] = []  # each a `LoweredFunction` or one of Numba's libraries
        function_ir = _translate_bytecode(function, argument_types)
        variable_types, return_type, call_types, _ = type_inference_stage(
            context.typing_context, context, function_ir, argument_types, return_type
        )
        self.signature = return_type(*argument_types)
        self._descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            function_ir, variable_types, return_type, call_types, context.mangler, False, False, ()
        )
        with context.push_code_library(self):
            _Lower(context, self, self._descriptor, function_ir).lower()
        # These hold all of the IR, which every later garbage collection would traverse.
        self._descriptor.typemap = self._descriptor.calltypes = None

    def create_ir_module(self, name: str) -> Any:
        return self._context.create_module(name)

    def add_ir_module(self, module: Any) -> None:
        self._module = llvm.parse_assembly(str(module))

    def add_linking_library(self, library: Any) -> None:
        if library is not rtsys.library:
            library._get_module_for_linking()  # Numba finalizes it, which needs the compiler lock
            self.callees.append(library)

    def _get_module_for_linking(self) -> llvm.ModuleRef:
        return self._module

    def emit_call(self, builder: Any, arguments: Sequence[Any]) -> Any:
        context, signature = self._context, self.signature
        callee = context.declare_function(builder.module, self._descriptor)
        # Not `call_conv.call_function`, whose code to decode the status would be dead.
        result, error = (
            cgutils.alloca_once(builder, each.type.pointee) for each in callee.args[:2]
        )
        packed = context.get_arg_packer(signature.args).as_arguments(builder, arguments)
        builder.call(callee, [result, error, *packed])
        return context.get_returned_value(builder, signature.return_type, builder.load(result))


lower_function = cache(LoweredFunction)
