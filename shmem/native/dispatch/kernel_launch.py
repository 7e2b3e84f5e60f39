"""The fast path of an eager call of a general or host kernel. See `kernel_table`."""

from shmem.abi.executor import OBJECT_HEADER
from shmem.abi.kernels import ARRAY, INTEGER
from shmem.abi.layout import WORD
from shmem.native.cpython import (
    TUPLE_ITEMS,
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
from shmem.native.dispatch.arguments import get_size, read_integer
from shmem.native.dispatch.call_scope import ARGUMENT_COUNT_MASK, get_free_variable
from shmem.native.dispatch.kernel_table import (
    MAX_FLAT_ARGUMENTS,
    WRAPPER_FUNCTION,
    WRAPPER_SITE,
    alloca_operands,
    alloca_packed,
    alloca_record,
    append_axes,
    as_cached_launch,
    begin_lookup,
    get_spec,
    look_up_launch,
    run_launch,
)
from shmem.native.intrinsics import as_words, get_runtime, memmove
from shmem.native.toolchain import export

_OWNER_CELL, _BLOCKS_NAME, _STREAM_NAME = range(3)  # the items of a wrapper's site


@export
def _launch_kernel(owner: int, args: int, count: int, blocks: int) -> int:
    runtime = get_runtime()
    lookup_address = alloca_record()
    lookup = begin_lookup(lookup_address, alloca_operands(), 0)
    lookup.details = alloca_operands()
    operands, lengths, n_operands = as_words(lookup.operands), as_words(lookup.details), 0
    for position in range(count):
        value = as_words(args)[position]
        n_items = tuple_size(value) if get_type(value) == runtime.tuple else 0
        if n_operands + 1 + n_items > MAX_FLAT_ARGUMENTS:
            return fall_back()
        operands[n_operands], lengths[n_operands] = value, n_items
        for index in range(n_items):
            item = tuple_item(value, index)
            operands[n_operands + 1 + index], lengths[n_operands + 1 + index] = item, 0
            if get_type(item) == runtime.tuple:
                return fall_back()
        n_operands += 1 + n_items
    lookup.n_operands = n_operands
    miss_result = look_up_launch(owner, blocks, lookup_address)
    if lookup.entry == 0:
        return int(miss_result)

    launch = lookup.binder
    packed = end = alloca_packed()
    is_eligible, nbytes = True, 0
    for index in range(n_operands):
        spec = get_spec(launch, index)
        if spec.kind == ARRAY:
            array = as_array(operands[index])
            as_words(end)[0], as_words(end)[1] = operands[index], array.data
            end += WORD * (2 + append_axes(array, end + 2 * WORD))
            nbytes += get_size(array) * spec.nbytes
        elif spec.kind == INTEGER:
            is_eligible &= read_integer(operands[index], spec.lowest, spec.highest, end)
            end += WORD
        else:
            memmove(end, operands[index] + OBJECT_HEADER, spec.nbytes)
            end += -(-spec.nbytes // WORD) * WORD
    as_words(end)[0] = as_cached_launch(launch).scalars
    runtime.launch_hits += is_eligible
    if not is_eligible:
        result = fall_back()
    elif as_cached_launch(launch).run_blocks == 0 or run_launch(launch, packed, nbytes, 0):
        result = new_reference(runtime.true)
    else:
        result = 0
    decref(lookup.entry)
    return result


@export
def launch_cached(self: int, arguments: int, n_arguments: int) -> int:
    """launch_cached(owner, args, blocks) -> True once it has run"""
    values = as_words(arguments)
    return int(_launch_kernel(values[0], values[1] + TUPLE_ITEMS, tuple_size(values[1]), values[2]))


@export
def call_launch(wrapper: int, arguments: int, flagged_count: int, keyword_names: int) -> int:
    """The `vectorcallfunc` of a general kernel: see `compute.vectorcall`."""
    runtime, site = get_runtime(), get_free_variable(wrapper, WRAPPER_SITE)
    count, blocks, is_eligible = flagged_count & ARGUMENT_COUNT_MASK, runtime.none, True
    for index in range(tuple_size(keyword_names) if keyword_names else 0):
        name, value = tuple_item(keyword_names, index), as_words(arguments)[count + index]
        if name == tuple_item(site, _BLOCKS_NAME):
            blocks = value
        else:
            is_eligible &= name == tuple_item(site, _STREAM_NAME) and value == runtime.none
    if is_eligible:
        owner = list_item(tuple_item(site, _OWNER_CELL), 0)
        result = _launch_kernel(owner, arguments, count, blocks)
        if result == 0 or result == runtime.true:  # True and None are immortal
            return runtime.none if result else 0
        decref(result)
    function = get_free_variable(wrapper, WRAPPER_FUNCTION)
    return int(call_function(function, arguments, flagged_count, keyword_names))
