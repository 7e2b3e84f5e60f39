"""Tensors as arrays over the same memory, and tensors in the symmetric heap."""

import math
import mmap
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
lazy from torch.distributed._functional_collectives import AsyncCollectiveTensor

import shmem
from shmem.memory.addresses import view_bytes
from shmem.scheduling.arguments import parse_dtype, parse_shape

# Arrays are views of the whole address space. `Tensor.numpy` is slower, lacks bfloat16, and
# forbids resizing the storage permanently, which FSDP does at every step.
_LOWEST_ADDRESS = mmap.PAGESIZE
_MEMORY = view_bytes(_LOWEST_ADDRESS, 1 << 62).base
_STRIDED = torch.strided
_FREED_ATTRIBUTE = "_shmem_is_freed"


@cache
def _convert_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    is_known = name in np.sctypeDict or name == "bfloat16"
    # The others can be moved but not reduced.
    return parse_dtype(name if is_known else [(name, f"V{dtype.itemsize}")])


class _TensorOwner(np.ndarray):
    """As the base of an array, keeps the array's tensor and that tensor's storage alive."""

    references: tuple[torch.Tensor, torch.UntypedStorage]


def view_as_array(tensor: torch.Tensor, memory: Any = _MEMORY) -> np.ndarray:
    """Return a view, flat if `tensor` is contiguous, that is valid as long as its storage."""
    if not tensor.is_cpu:
        raise ValueError(f"the shmem backend takes CPU tensors, but got one on {tensor.device}")
    if tensor.layout is not _STRIDED:
        raise TypeError(f"only all_reduce takes a tensor that is not dense, got {tensor.layout}")
    if tensor.is_neg() or tensor.is_conj():  # the dispatcher does not look into nested lists
        raise ValueError("the tensor is a lazy view: call resolve_conj() and resolve_neg() first")
    dtype, count = _convert_dtype(tensor.dtype), tensor.numel()
    offset = tensor.data_ptr() - _LOWEST_ADDRESS
    if count == 0:
        return np.empty(0, dtype)
    if offset < 0 and type(tensor) is not torch.Tensor:
        return view_as_array(_unwrap_subclass(tensor), memory)
    shape, strides, extent = count, None, count
    if not tensor.is_contiguous():
        shape, strides = tensor.shape, [stride * dtype.itemsize for stride in tensor.stride()]
        extent = 1 + sum((n - 1) * step for n, step in zip(shape, tensor.stride(), strict=True))
    required_bytes = (tensor.storage_offset() + extent) * dtype.itemsize
    storage = tensor.untyped_storage()
    if (storage_bytes := storage.nbytes()) < required_bytes or offset < 0:
        raise ValueError(
            f"the tensor's storage was released or resized: it has {storage_bytes} bytes, and the "
            f"tensor of shape {tuple(tensor.shape)} needs {required_bytes}"
        )
    _check_not_freed(storage)
    return np.ndarray(shape, dtype, memory, offset, strides)


def _check_not_freed(storage: torch.UntypedStorage) -> None:
    """A full heap reuses freed addresses, so the address alone does not show it."""
    if hasattr(storage, _FREED_ATTRIBUTE):
        raise ValueError("the tensor was freed by shmem.torch.free")


def _unwrap_subclass(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, AsyncCollectiveTensor):
        return tensor.wait()
    if isinstance(tensor, torch.nn.Parameter) and type(tensor.data) is torch.Tensor:
        return tensor.data
    raise ValueError(
        f"the {type(tensor).__name__} has no memory of its own: pass a plain tensor, such as a "
        "DTensor's to_local()"
    )


def view_as_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Return the bytes of `tensor` in logical order, as a view that keeps them alive."""
    owner = _TensorOwner(1 << 62, np.uint8, _MEMORY)
    array = view_as_array(tensor, owner)
    owner.references = tensor, tensor.untyped_storage()
    # NumPy changes the item size only along a contiguous last axis.
    return (array if array.flags.c_contiguous else array[..., None]).view(np.uint8)


class StorageGuard:
    """Keeps the memory of a pending call's tensors alive, and detects its release by `resize_`."""

    def __init__(self, arguments: object) -> None:
        self._storages: list[tuple[torch.UntypedStorage, int]] = []
        self._add(arguments)

    def _add(self, value: object) -> None:
        if isinstance(value, list | tuple):
            for item in value:
                self._add(item)
        elif isinstance(value, torch.Tensor) and value.layout is _STRIDED and value.data_ptr():
            storage = value.untyped_storage()
            self._storages.append((storage, storage.data_ptr()))

    def check(self) -> None:
        for storage, address in self._storages:
            if storage.data_ptr() != address:
                raise ValueError(
                    "a tensor's storage was released or resized while an asynchronous call used "
                    "it: wait for the call first"
                )


def _allocate_tensor(
    make: Callable[..., np.ndarray], shape: int | Sequence[int], dtype: torch.dtype | None
) -> torch.Tensor:
    shape, dtype = parse_shape(shape), dtype or torch.get_default_dtype()
    count = math.prod(shape)
    # Even an empty tensor gets an address, by which `free` finds it.
    memory = make((*shape, dtype.itemsize) if count else dtype.itemsize, np.uint8)
    return torch.from_numpy(memory.reshape(-1)).view(dtype)[:count].view(shape)


@shmem.collective_call
def empty(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """A tensor in the symmetric heap, which peers read in place. Collective over all ranks."""
    return _allocate_tensor(shmem.empty, shape, dtype)


@shmem.collective_call
def zeros(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """As `empty`, filled with zeros."""
    return _allocate_tensor(shmem.zeros, shape, dtype)


@shmem.collective_call
def free(tensor: torch.Tensor) -> None:
    """Release a tensor made by `empty` or `zeros`. Collective over all ranks."""
    storage = tensor.untyped_storage()
    _check_not_freed(storage)
    shmem.free(view_bytes(storage.data_ptr(), 1))
    setattr(storage, _FREED_ATTRIBUTE, True)
