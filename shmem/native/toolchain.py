"""Compiles Numba functions into one LLVM module that does not need Numba at run time."""

import inspect
from collections.abc import Callable, Container, Iterable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shmem.native.ir_helpers import WORD_TYPE
from shmem.native.lowering import enter_pipeline, lower_function
from shmem.system.interrupts import defer_signals

_SYMBOL_PREFIX = "shmem_"
_exported: dict[str, Callable[..., Any]] = {}


def native(function: Callable[..., Any]) -> Any:
    """Compile `function` into its callers. It must not raise, allocate or define a function."""
    signature = inspect.signature(function)

    def type_call(context: Any, *args: Any, **keywords: Any) -> Any:
        given = signature.bind(*args, **keywords).arguments
        argument_types = tuple(
            types.unliteral(given.get(name) or context.resolve_value_type(parameter.default))
            for name, parameter in signature.parameters.items()
        )
        lowered = lower_function(function, argument_types, None)

        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            context.add_linking_libs([lowered])
            return lowered.emit_call(builder, arguments)

        return lowered.signature, generate

    context = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [context, *signature.parameters.values()]
    vars(type_call)["__signature__"] = signature.replace(parameters=parameters)
    type_call.__name__ = function.__name__
    return intrinsic(type_call)


def external(name: str, n_arguments: int, result: Any = types.int64) -> Any:
    """Declare a C function whose arguments are all words or pointers."""
    return types.ExternalFunction(name, result(*[types.int64] * n_arguments))


def export(function: Callable[..., Any]) -> Any:
    """Make `function` a C function from words to a word, which compiled callers link to."""
    symbol = _SYMBOL_PREFIX + function.__name__
    assert _exported.get(symbol, function).__module__ == function.__module__, (
        f"{symbol} is exported twice"
    )
    _exported[symbol] = function
    return external(symbol, function.__code__.co_argcount)


def _define_export(module: ir.Module, symbol: str) -> Any:
    """Add the C function `symbol` to `module`, and return the lowered function that it calls."""
    function = _exported[symbol]
    arity = function.__code__.co_argcount
    lowered = lower_function(function, (types.int64,) * arity, types.int64)
    entry = ir.Function(module, ir.FunctionType(WORD_TYPE, [WORD_TYPE] * arity), symbol)
    entry.attributes.add("noinline")  # so that LLVM optimizes it only once
    builder = ir.IRBuilder(entry.append_basic_block())
    builder.ret(lowered.emit_call(builder, entry.args))
    return lowered


def build_module(symbols: Iterable[str], imported: Container[str]) -> llvm.ModuleRef:
    """Compile and link these exports, and the functions that they call, except `imported`."""
    entries, linked = ir.Module(), llvm.parse_assembly("")
    items: list[Any] = list(symbols)  # exports and libraries
    for item in items:  # which grows
        if isinstance(item, str):
            with enter_pipeline():  # for each export, so that Ctrl-C takes effect between them
                callees = [_define_export(entries, item)]
        else:
            with defer_signals():
                module = item._get_module_for_linking()
                names = [each.name for each in module.functions]
                linked.link_in(module, preserve=True)
            callees = [name for name in names if name in _exported and name not in imported]
            callees += getattr(item, "callees", ())
        items += [callee for callee in dict.fromkeys(callees) if callee not in items]
    with defer_signals():
        for function in linked.functions:
            if not function.is_declaration:
                function.add_function_attribute("alwaysinline")
        linked.link_in(llvm.parse_assembly(str(entries)))
    return linked
