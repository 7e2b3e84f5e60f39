"""The fast path of an eager element-wise call. See `kernel_table`.

Sizes often change from call to call, so a key omits what it can.

flat      all arrays are contiguous and of one shape: the key has no shapes.
dynamic   the first axis is the outermost in memory: the key has all but its extent.
template  the array that supplies what the key omits. It has the result's first axis.
"""

from typing import Any

from shmem.abi.executor import C_CONTIGUOUS, OBJECT_HEADER
from shmem.abi.kernels import APPLY_ARGUMENTS, ARRAY, INTEGER, MUST_BE_NONE, ElementwiseSite
from shmem.abi.layout import WORD
from shmem.abi.tuning import KEEP_GIL_BYTES
from shmem.native.cpython import (
    as_array,
    call_function,
    decref,
    fall_back,
    get_type,
    list_item,
    new_reference,
    tuple_item,
    tuple_size,
)
from shmem.native.dispatch.aliasing import may_map_one_file
from shmem.native.dispatch.arguments import get_size, read_integer
from shmem.native.dispatch.call_scope import ARGUMENT_COUNT_MASK, get_free_variable
from shmem.native.dispatch.kernel_table import (
    LAUNCH_BYTES,
    SPEC_BYTES,
    WRAPPER_FUNCTION,
    WRAPPER_SITE,
    alloca_operands,
    alloca_packed,
    alloca_record,
    as_cached_launch,
    as_lookup,
    begin_lookup,
    get_bounds,
    get_spec,
    look_up_launch,
    run_launch,
)
from shmem.native.dispatch.table import get_bytes_data
from shmem.native.intrinsics import as_words, get_runtime, make_accessor, memmove
from shmem.native.nd_loop import LOOP_NEST_BYTES, as_loop_nest
from shmem.native.toolchain import export, native

_OWNER, _BLOCKS, _CASTING, _OUT = range(len(APPLY_ARGUMENTS))
_SMALL_SIZE = 1024  # elements: all smaller calls share an entry
_SITE_BYTES = WORD * len(ElementwiseSite._fields_)
_as_site = make_accessor(ElementwiseSite)


@native
def _is_contiguous_like(array: Any, template: Any) -> bool:
    is_same_shape = array.ndim == template.ndim and array.flags & C_CONTIGUOUS != 0
    for axis in range(array.ndim if is_same_shape else 0):
        is_same_shape &= as_words(array.shape)[axis] == as_words(template.shape)[axis]
    return bool(is_same_shape)


@native
def _is_better_template(array: Any, template: Any) -> bool:
    if array.ndim != template.ndim or array.ndim == 0:
        return bool(array.ndim > template.ndim)
    return bool(as_words(template.shape)[0] == 1 != as_words(array.shape)[0])


@native
def _find_dynamic_axes(lookup: Any, template: Any) -> int:
    """Return a bit for each operand that has the template's first axis, if that is dynamic."""
    if template.ndim == 0 or as_words(template.shape)[0] < 2:
        return 0
    bits = 0
    for index in range(lookup.n_operands):
        value = as_words(lookup.operands)[index]
        if get_type(value) == get_runtime().ndarray and as_array(value).ndim == template.ndim:
            shape, strides = as_words(as_array(value).shape), as_words(as_array(value).strides)
            if shape[0] != as_words(template.shape)[0]:
                continue
            for axis in range(1, template.ndim):
                if shape[axis] != 1 and abs(strides[axis]) >= abs(strides[0]):
                    return 0
            bits |= 1 << index
    return bits


@native
def _get_bit_length(size: int) -> int:
    length = 0
    while size >> length:
        length += 1
    return length


@export
def _run_elementwise(lookup_address: int, template: int) -> int:
    runtime, lookup = get_runtime(), as_lookup(lookup_address)
    operands, launch = as_words(lookup.operands), lookup.binder
    packed, integers, out = alloca_packed(), alloca_operands(), operands[0]
    cached_loop_nest = launch + LAUNCH_BYTES + lookup.n_operands * SPEC_BYTES
    memmove(packed, cached_loop_nest, as_cached_launch(launch).packed_bytes)
    loop_nest, bases = as_loop_nest(packed), as_words(packed + LOOP_NEST_BYTES)
    if not lookup.has_shapes:  # one axis, whose extent follows the addresses
        loop_nest.size = bases[loop_nest.n_operands] = get_size(as_array(template))
    elif lookup.dynamic_axes:  # the first axis is, or is merged into, the outermost
        outermost = loop_nest.n_operands + (loop_nest.n_axes - 1) * (1 + loop_nest.n_operands)
        rows, old_rows = as_words(as_array(template).shape)[0], as_cached_launch(launch).rows
        loop_nest.size = loop_nest.size // old_rows * rows
        bases[outermost] = bases[outermost] // old_rows * rows

    out_spec = get_spec(launch, 0)
    low, high = (0, 0) if out == runtime.none else get_bounds(as_array(out), out_spec.nbytes)
    is_eligible, nbytes = True, loop_nest.size * out_spec.nbytes
    for index in range(1, lookup.n_operands):
        spec = get_spec(launch, index)
        if spec.kind == ARRAY:
            array = as_array(operands[index])
            bases[index] = array.data
            nbytes += get_size(array) * spec.nbytes
            start, stop = get_bounds(array, spec.nbytes)
            if out != runtime.none:
                is_eligible &= not may_map_one_file(out, operands[index])
            if start < high and low < stop:
                is_eligible &= spec.may_be_output != 0 and array.data == as_array(out).data
        elif spec.kind == INTEGER:
            bases[index] = integers + WORD * index
            is_eligible &= read_integer(operands[index], spec.lowest, spec.highest, bases[index])
        else:
            bases[index] = operands[index] + OBJECT_HEADER
    if not is_eligible:
        return fall_back()

    runtime.elementwise_hits += 1
    as_words(integers)[0] = template
    allocate = as_cached_launch(launch).allocate
    out = call_function(allocate, integers, 1, 0) if out == runtime.none else new_reference(out)
    if out:
        bases[0] = as_array(out).data
        if run_launch(launch, packed, nbytes, nbytes <= KEEP_GIL_BYTES):
            return int(out)
        decref(out)
    return 0


@export
def apply_cached(self: int, arguments: int, n_arguments: int) -> int:
    """apply_cached(owner, blocks, casting, out, *inputs) -> the output"""
    runtime, values, lookup_address = get_runtime(), as_words(arguments), alloca_record()
    lookup = begin_lookup(lookup_address, arguments + WORD * _OUT, n_arguments - _OUT)
    lookup.option, lookup.details = values[_CASTING], alloca_operands()
    details, template, is_flat = as_words(lookup.details), 0, True
    for index in range(lookup.n_operands):
        value = as_words(lookup.operands)[index]
        details[index] = 0
        if get_type(value) == runtime.ndarray:
            array = as_array(value)
            is_flat &= _is_contiguous_like(array, as_array(template if template else value))
            if template == 0 or _is_better_template(array, as_array(template)):
                template = value
    if template == 0:
        return fall_back()
    # An entry's block count suits only sizes of the same magnitude.
    details[0] = _get_bit_length(get_size(as_array(template)) // _SMALL_SIZE)
    if not is_flat:
        lookup.has_shapes, lookup.dynamic_axes = 1, _find_dynamic_axes(lookup, as_array(template))
    result = look_up_launch(values[_OWNER], values[_BLOCKS], lookup_address)
    if lookup.entry:
        result = _run_elementwise(lookup_address, template)
        decref(lookup.entry)
    return int(result)


@native
def _bind_arguments(site_address: int, arguments: Any, count: int, names: int, bound: Any) -> bool:
    """Fill `bound` with the arguments of `apply_cached`. Return False if the call has others."""
    runtime, site = get_runtime(), _as_site(site_address)
    parameters = as_words(site_address + _SITE_BYTES)
    bound[_OWNER], bound[_CASTING] = list_item(site.owner_cell, 0), site.casting
    bound[_BLOCKS] = bound[_OUT] = runtime.none
    input_count = 0
    for index in range(count + (tuple_size(names) if names else 0)):
        position = min(index, count)
        while index >= count and position < site.n_parameters:
            if parameters[2 * position] == tuple_item(names, index - count):
                break
            position += 1
        if position >= site.n_parameters:
            return False
        bound_index = parameters[2 * position + 1]
        if bound_index != MUST_BE_NONE:
            bound[bound_index] = arguments[index]
            input_count += bound_index > _OUT
        elif arguments[index] != runtime.none:
            return False
    return bool(_OUT + 1 + input_count == site.n_arguments)


@export
def call_elementwise(wrapper: int, arguments: int, flagged_count: int, keyword_names: int) -> int:
    """The `vectorcallfunc` of `compute.vectorcall.skip_elementwise`."""
    site, bound = get_bytes_data(get_free_variable(wrapper, WRAPPER_SITE)), alloca_operands()
    count = flagged_count & ARGUMENT_COUNT_MASK
    if _bind_arguments(site, as_words(arguments), count, keyword_names, as_words(bound)):
        result = apply_cached(0, bound, _as_site(site).n_arguments)
        if result == 0 or get_type(result) == get_runtime().ndarray:
            return int(result)
        decref(result)
    function = get_free_variable(wrapper, WRAPPER_FUNCTION)
    return int(call_function(function, arguments, flagged_count, keyword_names))
