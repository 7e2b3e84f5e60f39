"""Extends the fast paths to foreign operands, once a call has passed one.

Each entry point of `dispatch` is then replaced by an adapter, which views the foreign operands as
NumPy arrays and calls it. A program that passes only NumPy arrays never loads or runs the adapter.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from types import BuiltinFunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from shmem import dispatch
from shmem.abi.foreign import (
    DLPACK_BFLOAT,
    DLPACK_KINDS,
    DTYPE_SLOTS,
    ForeignTypes,
    OperandAdapter,
    get_dlpack_index,
)
from shmem.abi.layout import WORD
from shmem.abi.object_layouts import read_words
from shmem.jit.library import Library
from shmem.job.job import Job
from shmem.job.lifecycle import on_finalize, on_fork
from shmem.memory.dlpack import get_capsule_address
from shmem.memory.foreign import try_view_foreign


class _Operands(NamedTuple):
    """The positions of an entry point's operands. A NumPy scalar is valid for the first."""

    positions: tuple[int, ...]
    is_blocking: bool = True


_ENTRY_POINTS = frozendict(
    run_cached=_Operands((2, 1)),
    start_cached=_Operands((2, 1), is_blocking=False),
    run_alltoallv=_Operands((2, 1)),
    run_rma=_Operands((2, 1, 5, 6)),
    transfer_blocking=_Operands((4, 7)),
    transfer_nonblocking=_Operands((4,), is_blocking=False),
)
# Indices in NumPy's table of C functions, and in the DLPackExchangeAPI of major version 1.
_NEW_FROM_DESCR, _FROM_SCALAR, _EXPORT_TENSOR = 94, 61, 5
_DLPACK_CODES = {kind: code for code, kind in DLPACK_KINDS.items()}

_types = ForeignTypes()
_dtypes: Any = (ctypes.py_object * DTYPE_SLOTS)()
_attribute_names = [sys.intern(name) for name in ("__dlpack__", "is_neg", "requires_grad")]
_heap_tables: list[object] = []  # the references that `_types` borrows
_adapters: list[tuple[OperandAdapter, object]] = []  # a running call may use a replaced one


class _ForeignLibrary(Library):
    call_with_arrays: Callable[..., Any]


def _get_function(capsule: object, index: int) -> int:
    return read_words(get_capsule_address(capsule) + WORD * index)[0]


@cache
def _initialize_types() -> None:
    numpy_api = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
    _types.new_array = _get_function(numpy_api, _NEW_FROM_DESCR)
    _types.scalar_to_array = _get_function(numpy_api, _FROM_SCALAR)
    _types.generic = id(np.generic)
    _types.dtypes, _types.convert = ctypes.addressof(_dtypes), id(try_view_foreign)
    _types.dlpack_name, _types.is_neg_name, _types.requires_grad_name = map(id, _attribute_names)
    for character in "?bBhHiIlLqQefd":
        dtype = np.dtype(np.dtype(character).name)
        index = get_dlpack_index(_DLPACK_CODES[dtype.kind], 8 * dtype.itemsize)
        _dtypes[ord(character)] = _dtypes[index] = dtype


@cache
def _load_adapter() -> Callable[..., Any]:
    return _ForeignLibrary("foreign", ["dispatch.foreign"]).call_with_arrays


def _register_loaded_types() -> None:
    if ml_dtypes := sys.modules.get("ml_dtypes"):
        _dtypes[get_dlpack_index(DLPACK_BFLOAT, 16)] = np.dtype(ml_dtypes.bfloat16)
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    if not _types.tensor and (api := getattr(tensor_type, "__dlpack_c_exchange_api__", None)):
        major_version = ctypes.c_uint32.from_address(get_capsule_address(api)).value
        if major_version == 1 and (export_tensor := _get_function(api, _EXPORT_TENSOR)):
            _types.export_tensor, _types.tensor = export_tensor, id(tensor_type)


def load_foreign_types(job: Job) -> int:
    """Return the address of the ForeignTypes, updated for `job` and the imported libraries."""
    _initialize_types()
    _register_loaded_types()
    _heap_tables[:] = job.heap.offsets, job.heap.allocations
    _types.heap_allocations, _types.heap_offsets = id(job.heap.allocations), id(job.heap.offsets)
    return ctypes.addressof(_types)


def enable_foreign_operands(job: Job) -> None:
    """Adapt the entry points that are loaded by now. A slow path calls this for each operand."""
    types_address, call_with_arrays = load_foreign_types(job), _load_adapter()
    for name, (positions, is_blocking) in _ENTRY_POINTS.items():
        if isinstance(entry_point := getattr(dispatch, name), BuiltinFunctionType):
            mask = sum(1 << position for position in positions)
            adapter = OperandAdapter(
                types_address, id(entry_point), mask, 1 << positions[0], is_blocking
            )
            _adapters.append((adapter, entry_point))
            dispatch.set_global(name, MethodType(call_with_arrays, ctypes.addressof(adapter)))


def _forget_heap() -> None:
    _types.heap_offsets = 0
    _heap_tables.clear()


on_finalize.append(_forget_heap)
on_fork.append(_forget_heap)
