"""Fixes for accesses that Numba compiles to touch memory outside the addressed elements."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.cpython import listobj, slicing
from numba.extending import lower_builtin
from numba.np import arrayobj
from numba.np.arrayobj import _take_along_axis_impl

_pack_value = BaseContext.pack_value


def _lower_checked(
    lower: Callable[..., Any], context: Any, builder: Any, signature: Any, arguments: Any
) -> Any:
    """Call Numba's `lower` with a wrapped negative index, checked if `boundscheck` is set."""
    sequence, index, *value = arguments
    size = context.get_function(len, types.intp(signature.args[0]))(builder, [sequence])
    if signature.args[1].signed:
        index = slicing.fix_index(builder, index, size)
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, index, size)
    return lower(context, builder, signature, [sequence, index, *value])


def _register_checks(sequence_type: Any, get_item: Any, set_item: Any) -> None:
    """Exact index types are more specific than Numba's `Integer`, so these take precedence."""
    for index_type in (types.intp, types.uintp):
        for function, lower, *rest in (
            (operator.getitem, get_item),
            (operator.setitem, set_item, types.Any),
        ):
            checked = partial(_lower_checked, lower)
            lower_builtin(function, sequence_type, index_type, *rest)(
                lambda *arguments, checked=checked: checked(*arguments)
            )


_register_checks(
    types.NumpyFlatType, arrayobj.iternext_numpy_getitem, arrayobj.iternext_numpy_getitem_any
)
_register_checks(types.List, listobj.getitem_list, listobj.setitem_list)
# Numba compiles its library without checks, and this part indexes with the caller's values.
cpu_target.typing_context.refresh()
for _template in cpu_target.typing_context.resolve_value_type(_take_along_axis_impl).templates:
    _template._jit_options["boundscheck"] = True


def _iterate_fields(context: Any, value_type: Any, offset: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and size of each field that is not itself made of records."""
    if isinstance(value_type, types.Record):
        for field in value_type.fields.values():
            yield from _iterate_fields(context, field.type, offset + field.offset)
    elif not isinstance(value_type, types.NestedArray):
        yield offset, context.get_abi_sizeof(context.get_data_type(value_type))
    elif isinstance(item := value_type.dtype, types.Record):
        for index in range(value_type.nitems):
            yield from _iterate_fields(context, item, offset + index * item.size)
    else:
        yield offset, value_type.nitems * context.get_abi_sizeof(context.get_data_type(item))


def pack_value_by_field(
    context: Any, builder: Any, value_type: Any, value: Any, pointer: Any, align: int | None = None
) -> None:
    """Replace `BaseContext.pack_value`: a record's gaps may be another view's fields."""
    if not isinstance(value_type, types.Record):
        _pack_value(context, builder, value_type, value, pointer, align)
        return
    for offset, size in _iterate_fields(context, value_type, 0):
        target = cgutils.pointer_add(builder, pointer, offset, cgutils.voidptr_t)
        source = cgutils.pointer_add(builder, value, offset, cgutils.voidptr_t)
        cgutils.raw_memmove(builder, target, source, cgutils.intp_t(size), 1)
