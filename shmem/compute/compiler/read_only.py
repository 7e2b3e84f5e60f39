"""Detection of the writes to read-only arrays that Numba's typing accepts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numba import types
from numba.core import ir

# Each function maps to the index of the argument that it writes, or returns a view of.
_WRITERS = {np.fill_diagonal: 0, np.put: 0, np.putmask: 0, np.dot: 2}
_VIEW_FUNCTIONS = {np.ascontiguousarray: 0, np.asfortranarray: 0, np.nan_to_num: 0, np.nditer: 0}


def _iterate_calls(compiled: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    calls = compiled.type_annotation.calltypes
    return ((node, signature.args) for node, signature in calls.items() if signature is not None)


def _is_read_only(numba_type: Any) -> bool:
    return isinstance(numba_type, types.Array) and not numba_type.mutable


def _has_read_only_argument(compiled: Any, functions: Mapping[Any, int]) -> bool:
    for node, arguments in _iterate_calls(compiled):
        if isinstance(node, ir.Expr) and node.op == "call":
            function = getattr(compiled.type_annotation.typemap[node.func.name], "typing_key", None)
            index = functions.get(function, len(arguments))
            if index < len(arguments) and _is_read_only(arguments[index]):
                return True
    return False


def has_read_only_write(compiled: Any) -> bool:
    """Return whether `compiled`, a Numba `CompileResult`, writes to a read-only array."""
    for node, arguments in _iterate_calls(compiled):
        if isinstance(node, ir.SetItem | ir.StaticSetItem):
            if _is_read_only(getattr(arguments[0], "array_type", None)):  # of `array.flat`
                return True
        elif getattr(node, "op", None) == "inplace_binop" and _is_read_only(arguments[0]):
            return True
    return _has_read_only_argument(compiled, _WRITERS)


def can_get_writable_view(compiled: Any) -> bool:
    """Return whether `compiled` may obtain a writable view of a read-only array."""
    return _has_read_only_argument(compiled, _VIEW_FUNCTIONS)
