"""Numba typing for the calls in `jit_calls`. Numba runs `register` through an entry point."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import extending, types
from numba.core.base import BaseContext
from numba.core.errors import TypingError
from numba.core.typing import signature
from numba.core.typing.templates import AbstractTemplate, infer_global

from shmem.api.openshmem.constants import AMO, OP
from shmem.api.openshmem.jit_calls import CALLS, ResultKind
from shmem.api.openshmem.jit_effects import register_effects
from shmem.api.openshmem.jit_lowering import ObjectType, get_argument_kind, lower_call
from shmem.api.teams import Ctx, Team
from shmem.compute.frozen_arrays import record_copies
from shmem.persistent.queue import Handle

_FIXED_RESULTS = {
    ResultKind.NONE: types.none,
    ResultKind.BOOL: types.boolean,
    ResultKind.INT: types.int64,
    ResultKind.INDEX: types.Optional(types.int64),
    ResultKind.INDICES: types.int64,
}


def _infer_result_type(name: str, argument_types: dict[str, Any]) -> Any:
    result = CALLS[name].result
    for parameter, numba_type in argument_types.items():
        if get_argument_kind(numba_type) is None:
            raise TypingError(
                f"shmem.{name}: compiled code cannot pass {numba_type} as {parameter}"
            )
        is_signal_update = parameter == "signal" and "pe" in argument_types
        is_written = parameter in ("target", "fetch", "lock") or is_signal_update
        is_read_only = isinstance(numba_type, types.Array) and not numba_type.mutable
        if is_written and is_read_only and result is not ResultKind.VIEW:
            raise TypingError(
                f"shmem.{name}: {parameter} is read-only. Pass it as an argument: Numba "
                "freezes global arrays."
            )
    if result in _FIXED_RESULTS:
        return _FIXED_RESULTS[result]
    parameter, array = next(iter(argument_types.items()))
    if not isinstance(array, types.Array):
        raise TypingError(
            f"shmem.{name}: {parameter} must be an array, not {array}. For one element, pass "
            "a view such as a[i:i+1]."
        )
    if result is ResultKind.VIEW:
        return array
    if not isinstance(array.dtype, types.Number | types.Boolean):
        raise TypingError(f"shmem.{name}: compiled code cannot fetch a {array.dtype}")
    return array.dtype


def _register_call(name: str, function: Callable[..., Any]) -> None:
    """Register `function` with inline lowering, which compiles much faster than an overload."""
    parameters = inspect.signature(function)

    class Template(AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, args: Any, kws: Any) -> Any:
            try:
                passed = parameters.bind(*args, **kws).arguments
            except TypeError as error:
                raise TypingError(f"shmem.{name}: {error}") from None
            argument_types = {
                each.name: passed.get(each.name, types.Omitted(each.default))
                for each in parameters.parameters.values()
            }
            result_type = _infer_result_type(name, argument_types)
            return signature(result_type, *argument_types.values()).replace(pysig=parameters)

    infer_global(function, types.Function(Template))
    lower = partial(lower_call, name, list(parameters.parameters))
    extending.lower_builtin(function, types.VarArg(types.Any))(lambda *arguments: lower(*arguments))


def _register_list_call(name: str, function: Callable[..., Any]) -> None:
    """Register `function`, whose result list is built from an index array that the call fills."""

    def fill(ivars: Any, cmp: Any, value: Any, status: Any, indices: Any) -> Any: ...
    def fill_vector(ivars: Any, cmp: Any, values: Any, status: Any, indices: Any) -> Any: ...

    def make_list(ivars, cmp, value, status=None):  # type: ignore[no-untyped-def]
        indices = np.empty(ivars.size, np.int64)
        return list(indices[: fill(ivars, cmp, value, status, indices)])

    def make_vector_list(ivars, cmp, values, status=None):  # type: ignore[no-untyped-def]
        indices = np.empty(ivars.size, np.int64)
        return list(indices[: fill_vector(ivars, cmp, values, status, indices)])

    overload = extending.overload(function, prefer_literal=True)
    if CALLS[name].is_vector:
        _register_call(name, fill_vector)
        overload(lambda ivars, cmp, values, status=None: make_vector_list)
    else:
        _register_call(name, fill)
        overload(lambda ivars, cmp, value, status=None: make_list)


class HandleType(ObjectType):
    pass


def _register_method(method: Callable[..., Any]) -> None:
    overload = extending.overload_method(HandleType, method.__name__)
    if method is Handle.restart:
        overload(lambda self, commit=False: lambda self, commit=False: method(self, commit))
    else:
        overload(lambda self: lambda self: method(self))


def register() -> None:
    register_effects()
    record_copies(BaseContext)
    for type_class in (ObjectType, HandleType):
        extending.register_model(type_class)(extending.models.OpaqueModel)
    extending.unbox(ObjectType)(lambda numba_type, value, c: extending.NativeValue(value))
    register_typeof = extending.typeof_impl.register
    for cls, type_class in ((Handle, HandleType), (Team, ObjectType), (Ctx, ObjectType)):
        numba_type = type_class(f"shmem.{cls.__name__}")
        register_typeof(cls)(lambda value, c, numba_type=numba_type: numba_type)
    for enum in (AMO, OP):
        register_typeof(enum)(lambda member, c: types.literal(member.value))
    for name, call in CALLS.items():
        register_call = _register_list_call if call.result is ResultKind.INDICES else _register_call
        register_call(name, call.function)
        if call.is_method:
            _register_method(call.function)
