"""The wrapper of `scheduling.frameless.fast_path`, which calls an entry point directly."""

from ctypes import sizeof
from typing import Any

from shmem.abi.executor import OBJECT_HEADER
from shmem.abi.frameless import MAX_OPERANDS, FramelessSite, Operand, OperandKind, Parameter
from shmem.native.cpython import (
    allocate_object,
    call_function,
    call_unary,
    decref,
    get_type,
    is_subtype,
    new_reference,
    tuple_item,
    tuple_size,
)
from shmem.native.dispatch.call_scope import ARGUMENT_COUNT_MASK, get_free_variable
from shmem.native.intrinsics import (
    as_words,
    call_builtin,
    get_runtime,
    make_accessor,
    make_stack_allocator,
)
from shmem.native.toolchain import export, native

_as_site, _as_parameter = make_accessor(FramelessSite), make_accessor(Parameter)
_as_operand = make_accessor(Operand)
_allocate_values = make_stack_allocator(MAX_OPERANDS)

_FUNCTION, _SITE = 1, 3  # among the wrapper's free variables, which CPython sorts by name
_SITE_BYTES, _PARAMETER_BYTES, _OPERAND_BYTES = map(sizeof, (FramelessSite, Parameter, Operand))
_PARAMETER, _CONSTANT, _GLOBAL, _SLOT, _OPTIONAL = map(int, OperandKind)


@native
def _bind_parameters(site_address: int, arguments: Any, count: int, names: int, bound: Any) -> bool:
    """Store each parameter's value in `bound`. Return False unless the call is eligible."""
    site, total = _as_site(site_address), count + (tuple_size(names) if names else 0)
    unbound_count = total
    for index in range(site.parameter_count):
        parameter = _as_parameter(site_address + _SITE_BYTES + index * _PARAMETER_BYTES)
        position = min(index, count)
        while count <= position < total and tuple_item(names, position - count) != parameter.name:
            position += 1
        bound[index] = value = arguments[position] if position < total else parameter.default
        unbound_count -= position < total
        if value == 0 or not (parameter.is_operand or value == parameter.default):
            return False
    if site.self_type and get_type(bound[0]) != site.checked_type:
        if not is_subtype(get_type(bound[0]), site.self_type):
            return False
        previous, site.checked_type = site.checked_type, new_reference(get_type(bound[0]))
        decref(previous)
    return bool(unbound_count == 0)


@native
def _call_entry_point(site_address: int, bound: Any) -> int:
    """Return the entry point's result, or None if an operand is an empty slot."""
    runtime, site, values = get_runtime(), _as_site(site_address), _allocate_values()
    address = site_address + _SITE_BYTES + site.parameter_count * _PARAMETER_BYTES
    references, count, reference_count, result = as_words(_allocate_values()), 0, 0, runtime.none
    while count < site.operand_count:
        operand = _as_operand(address)
        kind, value = operand.kind, operand.source
        address += _OPERAND_BYTES
        if kind == _PARAMETER or kind == _OPTIONAL:
            value = bound[value]
            if kind == _OPTIONAL:
                if value == runtime.none:
                    continue
                address += _OPERAND_BYTES
        if kind == _SLOT or kind == _GLOBAL or operand.convert:
            if operand.convert:
                value = call_unary(operand.convert, value)
            else:
                value = new_reference(as_words(value + bound[0] if kind == _SLOT else value)[0])
            if value == 0:
                result = 0 if operand.convert else result
                break
            references[reference_count] = value
            reference_count += 1
        as_words(values)[count] = value
        count += 1

    if count == site.operand_count:
        entry_point, function = as_words(site.entry_point)[0], as_words(site.entry_point)[1]
        runtime.run_in_frame = site.run_in_frame
        if function:
            result = call_builtin(function, values, count)
        else:  # it may replace itself
            result = call_function(new_reference(entry_point), values, count, 0)
            decref(entry_point)
        runtime.run_in_frame = 0
    while reference_count:
        reference_count -= 1
        decref(references[reference_count])
    return int(result)


@export
def call_frameless(wrapper: int, arguments: int, flagged_count: int, keyword_names: int) -> int:
    """A `vectorcallfunc`. None and True are immortal, so their references are not counted."""
    runtime = get_runtime()
    site_address = as_words(get_free_variable(wrapper, _SITE) + OBJECT_HEADER)[0]
    site, bound, result = _as_site(site_address), as_words(_allocate_values()), runtime.none
    count = flagged_count & ARGUMENT_COUNT_MASK
    if _bind_parameters(site_address, as_words(arguments), count, keyword_names, bound):
        result = _call_entry_point(site_address, bound)
    if result == runtime.none:
        function = get_free_variable(wrapper, _FUNCTION)
        return int(call_function(function, arguments, flagged_count, keyword_names))
    if result and site.returns_none:
        if result != runtime.true:
            decref(result)
        return int(runtime.none)
    if result and site.handle_type:
        handle = allocate_object(site.handle_type, 0)
        if handle:
            as_words(handle + OBJECT_HEADER)[0] = result
        return int(handle)  # without memory, `result` leaks: its transfer may be in progress
    return int(result)
