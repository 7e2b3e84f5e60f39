"""Declares the aliases and side effects of shmem's calls to Numba's optimizer.

Numba takes the result of `ptr` for a new array, and removes stores to it as dead code. In a
`prange` loop it assumes that a call changes only its own arguments, so it moves loads above waits.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from numba.core import ir, ir_utils
from numba.core.consts import ConstantInference
from numba.core.errors import ConstantInferenceError
from numba.parfors import parfor_lowering

from shmem.api.memory import ptr, team_ptr
from shmem.api.openshmem.jit_calls import CALLS
from shmem.api.openshmem.jit_lowering import ObjectType

_SYNCHRONIZING = [call.function for call in CALLS.values() if not call.is_query]


def _may_call(callee: Any, targets: Sequence[object], visited: set[int]) -> bool:
    """Return whether `callee` is in `targets`, or is a user function that reaches one by name."""
    function = callee.py_func if type(callee).__name__ == "CPUDispatcher" else callee
    if not inspect.isfunction(function) or id(function) in visited:
        return False
    visited.add(id(function))
    if (function.__module__ or "").partition(".")[0] in ("numba", "numpy", "shmem"):
        return function in targets
    names = function.__code__.co_names
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            values.append(cell.cell_contents)
    modules = [vars(value) for value in values if isinstance(value, ModuleType)]
    values += [module.get(name) for module in modules for name in names]
    return any(_may_call(value, targets, visited) for value in values)


def _may_synchronize(callee_type: Any) -> bool:
    callee = getattr(callee_type, "dispatcher", getattr(callee_type, "typing_key", None))
    is_handle_method = isinstance(getattr(callee_type, "this", None), ObjectType)
    return is_handle_method or _may_call(callee, _SYNCHRONIZING, set())


def _add_aliases(
    statement: Any, arguments: Any, typemap: Any, func_ir: Any, aliases: Any, escaping: Any
) -> None:
    call, name = statement.value, statement.target.name
    if not isinstance(call, ir.Expr) or call.op != "call":
        return
    callee_type = (typemap or {}).get(call.func.name)
    try:
        callee = ConstantInference(func_ir).infer_constant(call.func.name)
    except ConstantInferenceError:  # the callee may be an argument
        callee = getattr(callee_type, "dispatcher", None)
    is_view = not ir_utils.is_immutable_type(name, typemap) and _may_call(
        callee, [ptr, team_ptr], set()
    )
    if is_view and isinstance(escaping, set):  # Numba passes a dict when it lowers a loop
        escaping.add(name)
    if is_view or _may_synchronize(callee_type):
        # With any entry here, Numba does not mark the arrays of a `prange` loop as `noalias`.
        aliases.setdefault(name, {name})


def _hoist_invariants(
    hoist: Callable[..., Any], parameters: Any, loop_body: Any, typemap: Any, blocks: Any
) -> Any:
    statements = (statement for block in loop_body.values() for statement in block.body)
    names = {variable.name for statement in statements for variable in statement.list_vars()}
    if any(_may_synchronize(typemap.get(name)) for name in names):
        return [], []
    return hoist(parameters, loop_body, typemap, blocks)


def register_effects() -> None:
    # Unlike `alias_func_extensions`, this hook does not depend on how the callee is spelled.
    ir_utils.alias_analysis_extensions[ir.Assign] = _add_aliases
    # Numba has no hook for loop-invariant hoisting.
    parfor_lowering.hoist = partial(_hoist_invariants, parfor_lowering.hoist)
