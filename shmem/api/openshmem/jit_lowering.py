"""The LLVM IR of a call in users' compiled code: its argument descriptors and its call site."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.numpy_support import as_dtype

from shmem.abi.executor import C_CONTIGUOUS, OBJECT_HEADER, WRITEABLE, ArrayObject
from shmem.abi.layout import WORD
from shmem.abi.rma import DESCRIPTOR_WORDS, RESULT_WORDS, DispatchKind
from shmem.api.openshmem.jit_calls import CALLS, ResultKind
from shmem.api.openshmem.jit_sites import ArgumentKinds, Raised, bind
from shmem.compute.compiler.call_flags import CallSiteVariable

_WORD = ir.IntType(64)
_ENTRY_TYPE = ir.FunctionType(_WORD, [_WORD] * 3)


class ObjectType(types.Opaque):
    """A Python object that compiled code only passes through. The caller keeps it alive."""


def _get_widened_type(numba_type: Any) -> Any:
    """Return the type in which a number is passed, or None if `numba_type` is not a number."""
    if isinstance(numba_type, types.IntEnumMember | types.Boolean):
        return types.int64
    if isinstance(numba_type, types.Integer):
        return types.uint64 if numba_type == types.uint64 else types.int64
    if isinstance(numba_type, types.Float):
        return types.float64
    return types.complex128 if isinstance(numba_type, types.Complex) else None


def get_argument_kind(numba_type: Any) -> tuple[str, Any] | None:
    """Return the `jit_sites` kind of `numba_type`, or None if no call accepts that type."""
    if numba_type == types.none:
        return "constant", None
    if isinstance(numba_type, types.Omitted):
        return "constant", numba_type.value
    if isinstance(numba_type, types.StringLiteral | types.IntegerLiteral):
        return "constant", numba_type.literal_value
    if isinstance(numba_type, types.Array):
        dtype = as_dtype(numba_type.dtype)
        return "array", dtype if dtype.names else dtype.str
    if (widened_type := _get_widened_type(numba_type)) is not None:
        return "number", widened_type.name
    if isinstance(numba_type, ObjectType):
        return "object", None
    return ("string", None) if numba_type == types.unicode_type else None


def _emit_array_words(context: Any, builder: Any, numba_type: Any, value: Any) -> dict[int, Any]:
    array = context.make_array(numba_type)(context, builder, value)
    is_contiguous, dense_stride = cgutils.true_bit, array.itemsize
    if numba_type.layout != "C":
        shape, strides = (cgutils.unpack_tuple(builder, x) for x in (array.shape, array.strides))
        for extent, stride in reversed(list(zip(shape, strides, strict=True))):
            is_unit_extent = builder.icmp_signed("==", extent, _WORD(1))
            is_dense = builder.or_(is_unit_extent, builder.icmp_signed("==", stride, dense_stride))
            is_contiguous = builder.and_(is_contiguous, is_dense)
            dense_stride = builder.mul(dense_stride, extent)
    flags = WRITEABLE if numba_type.mutable else 0
    fields = {
        "data": array.data,
        "ndim": _WORD(numba_type.ndim),
        "shape": array._get_ptr_by_name("shape"),
        "strides": array._get_ptr_by_name("strides"),
        "base": array.parent,
        "flags": builder.select(is_contiguous, _WORD(flags | C_CONTIGUOUS), _WORD(flags)),
    }
    return {getattr(ArrayObject, name).offset // WORD: word for name, word in fields.items()}


def _emit_descriptor(context: Any, builder: Any, numba_type: Any, value: Any) -> Mapping[int, Any]:
    """Return the words that follow the header of an argument's descriptor, by index."""
    match get_argument_kind(numba_type):
        case "array", _:
            return _emit_array_words(context, builder, numba_type, value)
        case "number", _:
            is_enum = isinstance(numba_type, types.IntEnumMember)
            number_type = numba_type.dtype if is_enum else numba_type
            return {0: context.cast(builder, value, number_type, _get_widened_type(numba_type))}
        case "string", _:
            text = cgutils.create_struct_proxy(numba_type)(context, builder, value)
            return {0: text.data, 1: text.length, 2: builder.zext(text.kind, _WORD)}
        case "object", _:
            return {0: value}
    return {}


def _emit_raise_if_null(context: Any, builder: Any, word: Any) -> None:
    with builder.if_then(cgutils.is_null(builder, word), likely=False):
        context.call_conv.return_user_exc(builder, Raised, ())


def _emit_call_site(context: Any, builder: Any, name: str, kinds: ArgumentKinds) -> Any:
    """Emit a load of the site's address, which the first execution gets from `bind`."""
    is_collective = CALLS[name].dispatch_kind is DispatchKind.CACHED_COLLECTIVE
    symbol = f"shmem_call_{name}_{hashlib.sha256(repr(kinds).encode()).hexdigest()[:16]}"
    variable = builder.module.globals.get(symbol)
    if variable is None:
        variable = CallSiteVariable(builder.module, symbol, is_collective)
    is_unbound = cgutils.is_null(builder, builder.load_atomic(variable, "acquire", WORD))
    with builder.if_then(is_unbound, likely=False):
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        binder = python.unserialize(python.serialize_object(partial(bind, name, kinds)))
        address = python.call_function_objargs(binder, ())
        with builder.if_then(cgutils.is_null(builder, address)):  # shmem cannot be imported
            python.gil_release(gil)
            context.call_conv.return_exc(builder)
        word = python.long_as_longlong(address)
        python.decref(address)
        python.decref(binder)
        python.gil_release(gil)
        _emit_raise_if_null(context, builder, word)
        builder.store_atomic(word, variable, "release", WORD)
    return builder.load_atomic(variable, "acquire", WORD)


def lower_call(
    name: str, parameters: Sequence[str], context: Any, builder: Any, signature: Any, values: Any
) -> Any:
    arguments = [
        (parameter, numba_type, value)
        for parameter, numba_type, value in zip(parameters, signature.args, values, strict=True)
        if not isinstance(numba_type, types.Omitted)  # defaults are resolved at run time
    ]
    buffer = cgutils.alloca_once(builder, _WORD, RESULT_WORDS + DESCRIPTOR_WORDS * len(arguments))
    descriptors = builder.gep(buffer, [_WORD(RESULT_WORDS)])
    for position, (_, numba_type, value) in enumerate(arguments):
        body = position * DESCRIPTOR_WORDS + OBJECT_HEADER // WORD
        for index, word in _emit_descriptor(context, builder, numba_type, value).items():
            pointer = builder.gep(descriptors, [_WORD(body + index)])
            builder.store(word, builder.bitcast(pointer, word.type.as_pointer()))

    kinds: Any = tuple((key, *(get_argument_kind(type_) or ())) for key, type_, _ in arguments)
    site = _emit_call_site(context, builder, name, kinds)
    entry = builder.load(builder.inttoptr(site, _ENTRY_TYPE.as_pointer().as_pointer()))
    addresses = [builder.ptrtoint(pointer, _WORD) for pointer in (descriptors, buffer)]
    _emit_raise_if_null(context, builder, builder.call(entry, [site, *addresses]))
    return _emit_result(context, builder, CALLS[name].result, signature.return_type, buffer, values)


def _emit_result(
    context: Any, builder: Any, result: ResultKind, numba_type: Any, buffer: Any, values: Any
) -> Any:
    if result is ResultKind.NONE:
        return context.get_dummy_value()
    if result is ResultKind.INDEX:
        index = builder.load(buffer)
        return builder.select(
            builder.icmp_signed("<", index, _WORD(0)),
            context.make_optional_none(builder, types.int64),
            context.make_optional_value(builder, types.int64, index),
        )
    if result is ResultKind.VIEW:
        view = context.make_array(numba_type)(context, builder, values[0])
        view.data = builder.inttoptr(builder.load(buffer), view.data.type)
        context.nrt.incref(builder, numba_type, view._getvalue())
        return view._getvalue()
    pointer = builder.bitcast(buffer, context.get_data_type(numba_type).as_pointer())
    return context.unpack_value(builder, numba_type, pointer)
