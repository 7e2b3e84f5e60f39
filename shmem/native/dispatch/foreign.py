"""The adapter that passes foreign operands to an entry point as NumPy arrays. It needs the GIL.

The common operands are viewed here, and the others by `memory.foreign`. A function that makes a
view returns a new reference, or 0 to leave the operand to that module.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shmem.abi.executor import WRITEABLE
from shmem.abi.foreign import (
    DLPACK_BOOL,
    DLPACK_CPU,
    BufferFormat,
    BufferRecord,
    DLTensor,
    ForeignTypes,
    OperandAdapter,
    get_dlpack_index,
)
from shmem.abi.layout import WORD
from shmem.native.cpython import (
    as_array,
    call_function,
    clear_error,
    decref,
    dict_item,
    get_attribute,
    get_buffer,
    get_type,
    has_buffer_protocol,
    is_subtype,
    list_item,
    list_size,
    new_memoryview,
    new_reference,
    release_buffer,
    to_word,
)
from shmem.native.intrinsics import (
    alloca_words,
    alloca_zeroed,
    as_words,
    get_runtime,
    make_accessor,
)
from shmem.native.ir_helpers import WORD_TYPE
from shmem.native.toolchain import export, external, native

_as_adapter, _as_types = make_accessor(OperandAdapter), make_accessor(ForeignTypes)
_as_buffer, _as_tensor = make_accessor(BufferRecord), make_accessor(DLTensor)
_as_format = make_accessor(BufferFormat)
_get_dlpack_index = native(get_dlpack_index)
_has_attribute = external("PyObject_HasAttrWithError", 2, types.int32)
_call_method = external("PyObject_VectorcallMethod", 4)

_RECORDS_READ_ONLY = 0x1C  # PyBUF_RECORDS_RO
_MAX_AXES = 8  # the words of `alloca_words`
_MAX_ARGUMENTS = 16  # the words of `alloca_zeroed`
_LOWEST_ADDRESS = 4096


@intrinsic
def _call_c_function(typing: Any, function: Any, arguments: Any) -> Any:
    """Call the function at an address with a tuple of words. A C `int` result has 32 valid bits."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        items = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        words = [context.cast(builder, item, item_type, types.int64) for item, item_type in items]
        function_type = ir.FunctionType(WORD_TYPE, [WORD_TYPE] * len(words))
        return builder.call(builder.inttoptr(values[0], function_type.as_pointer()), words)

    return types.int64(types.int64, arguments), codegen


@native
def _make_array(
    known: Any, dtype: int, record: Any, data: int, strides: int, is_writeable: bool, base: int
) -> int:
    """Return an array with the shape of `record`, a BufferRecord or a DLTensor."""
    if dtype == 0 or data < _LOWEST_ADDRESS:
        return 0
    array_type, flags = get_runtime().ndarray, WRITEABLE if is_writeable else 0
    arguments = array_type, new_reference(dtype), record.ndim, record.shape, strides, data, flags, 0
    array = _call_c_function(known.new_array, arguments)
    if array:
        as_array(array).base = new_reference(base)
    return int(array)


@native
def _view_buffer(known: Any, value: int) -> int:
    """View a buffer whose format is one character. The memoryview keeps it from being resized."""
    view, address, array = new_memoryview(value), alloca_zeroed(), 0
    if view and get_buffer(view, address, _RECORDS_READ_ONLY) == 0:
        buffer = _as_buffer(address)
        code = _as_format(buffer.format).code
        exporter = get_attribute(view, get_runtime().obj_name)
        if exporter and 0 < code < 128 and _as_format(buffer.format).terminator == 0:
            # An array as the base leads to its symmetric allocation.
            base = exporter if is_subtype(get_type(exporter), get_runtime().ndarray) else view
            dtype, is_writeable = as_words(known.dtypes)[code], buffer.is_read_only == 0
            array = _make_array(
                known, dtype, buffer, buffer.data, buffer.strides, is_writeable, base
            )
        decref(exporter)
        release_buffer(address)
    decref(view)
    return array


@native
def _find_allocation(known: Any, address: int) -> int:
    """Return the last live allocation that starts at or before `address` in its heap, or 0."""
    runtime = get_runtime()
    offset = address - runtime.heap_start - runtime.my_pe * runtime.stride
    if known.heap_offsets == 0 or not 0 <= offset < runtime.stride:
        return 0
    low, high = 0, list_size(known.heap_offsets)
    while low < high:
        middle = (low + high) // 2
        is_before = to_word(list_item(known.heap_offsets, middle)) <= offset
        low, high = (middle + 1, high) if is_before else (low, middle)
    allocation = (
        dict_item(known.heap_allocations, list_item(known.heap_offsets, low - 1)) if low else 0
    )
    if allocation == 0:
        return 0
    # An allocation spans all copies, and ends where that of the last PE does.
    last_copy = address + (runtime.n_pes - 1 - runtime.my_pe) * runtime.stride
    is_inside = last_copy < as_array(allocation).data + as_words(as_array(allocation).shape)[0]
    return int(allocation) if is_inside else 0


@native
def _is_false(result: int) -> bool:
    """Return whether the new reference `result` is False, and release it."""
    decref(result)
    return bool(result == get_runtime().false)


@native
def _borrow_tensor(known: Any, value: int) -> int:
    """View a torch tensor until the call returns: nothing keeps its storage from being resized."""
    strides, address = alloca_words(), alloca_zeroed()
    as_words(strides)[0] = value
    if not _is_false(_call_method(known.is_neg_name, strides, 1, 0)):
        return 0
    is_writeable = _is_false(get_attribute(value, known.requires_grad_name))
    if _call_c_function(known.export_tensor, (value, address)) & 0xFFFFFFFF:
        return 0
    tensor = _as_tensor(address)
    is_simple = (tensor.device_type == DLPACK_CPU) & (tensor.lanes == 1) & (tensor.bits <= 64)
    if not is_simple or tensor.code > DLPACK_BOOL or tensor.ndim > _MAX_AXES or tensor.data == 0:
        return 0
    for axis in range(tensor.ndim):
        as_words(strides)[axis] = as_words(tensor.strides)[axis] * (tensor.bits // 8)
    dtype = as_words(known.dtypes)[_get_dlpack_index(tensor.code, tensor.bits)]
    data = tensor.data + tensor.byte_offset
    base = _find_allocation(known, data) or value
    return int(_make_array(known, dtype, tensor, data, strides, is_writeable, base))


@export
def view_operand(types_address: int, value: int, allows_scalar: int, is_blocking: int) -> int:
    """Return a view of a foreign `value`, or else `value`, as a new reference; 0 on an error."""
    known, value_type, array = _as_types(types_address), get_type(value), 0
    if value_type == known.tensor:
        array = _borrow_tensor(known, value) if is_blocking else 0
    elif has_buffer_protocol(value) == 0:
        has_dlpack = _has_attribute(value, known.dlpack_name)
        if has_dlpack <= 0:
            return new_reference(value) if has_dlpack == 0 else 0
    elif is_subtype(value_type, known.generic):
        if not allows_scalar:
            return new_reference(value)
        array = _call_c_function(known.scalar_to_array, (value, 0))
        if array:
            as_array(array).flags &= ~WRITEABLE
    elif is_subtype(value_type, get_runtime().ndarray):
        return new_reference(value)
    else:
        array = _view_buffer(known, value)
    if array:
        return array
    clear_error()
    arguments = alloca_words()
    as_words(arguments)[0] = value
    return call_function(known.convert, arguments, 1, 0)


@export
def call_with_arrays(self: int, argument_address: int, n_arguments: int) -> int:
    """call_with_arrays(address of an OperandAdapter, *arguments) -> the entry point's result"""
    runtime, adapter = get_runtime(), _as_adapter(to_word(as_words(argument_address)[0]))
    originals, count, views = as_words(argument_address + WORD), n_arguments - 1, alloca_zeroed()
    if count > _MAX_ARGUMENTS:
        return call_function(adapter.entry_point, argument_address + WORD, count, 0)
    owned_mask, has_failed = 0, False
    for index in range(count):
        value = originals[index]
        is_plain = (get_type(value) == runtime.ndarray) | (value == runtime.none)
        if adapter.operand_mask >> index & 1 and not (is_plain or has_failed):
            allows_scalar = adapter.scalar_mask >> index & 1
            value = view_operand(adapter.types, value, allows_scalar, adapter.is_blocking)
            owned_mask |= 1 << index
            has_failed = value == 0
        as_words(views)[index] = value
    result = 0 if has_failed else call_function(adapter.entry_point, views, count, 0)
    for index in range(count if owned_mask else 0):
        if owned_mask >> index & 1:
            decref(as_words(views)[index])
    return result
