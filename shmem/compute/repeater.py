"""Calls that are recognized by the layout of their arguments, and skip their Python."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import MethodType
from typing import Any

import numpy as np
from numpy import ndarray

from shmem import dispatch
from shmem.abi.kernels import MAX_OPERANDS, FlatArray
from shmem.compute import call_cache
from shmem.compute.argument_types import ArrayType
from shmem.compute.code_cache import get_block_function
from shmem.compute.dependencies import KernelDependencies
from shmem.compute.thread_pool import get_pool_address
from shmem.job.lifecycle import get_current_job
from shmem.memory.addresses import get_address

_CACHEABLE_TYPES = (ndarray, int, bool, str, type(None))


def _is_cacheable(args: tuple[Any, ...]) -> bool:
    return all(type(each) in _CACHEABLE_TYPES for each in args)


def _list_identities(args: tuple[Any, ...]) -> list[object]:
    """Return the objects whose addresses a key of `args` may hold."""
    return [each.dtype if type(each) is ndarray else each for each in args]


def cache_value(
    key: bytes | None, args: tuple[Any, ...], value: object, binder: bytes = b""
) -> None:
    """Make `dispatch.find_call` return a tuple that starts with `value`, in place of `key`."""
    if key and _is_cacheable(args):
        dispatch.insert_entry(key, binder, value, _list_identities(args))


def layout_cache[Value](function: Callable[..., Value]) -> Callable[..., Value]:
    """As `functools.cache`, for a function that checks arrays and plans work but reads no element.

    Calls are alike if their arrays have the same dtypes, shapes, strides and flags, overlap in the
    same way, and their other arguments are equal. A call is remembered only if
    `can_run_now` holds for its arrays, and the rest are of type int, bool, str or None.
    """
    owner = call_cache.create_owner()

    @wraps(function)
    def cached(*args: Any) -> Any:
        entry = dispatch.find_call(owner, args)
        if type(entry) is tuple:
            return entry[0]
        value = function(*args)
        cache_value(entry, args, value)
        return value

    return cached


class Repeater:
    """Remembers eager calls that made a new array and ran one kernel on flat views.

    A call that is like one of those, as for `layout_cache`, is allocated and run by compiled code.
    """

    RESULT = -1

    def __init__(self) -> None:
        self._owner = call_cache.create_owner()
        self._sources: dict[object, KernelDependencies] = {}  # by kernel
        # The result, or None if the call is like none remembered or cannot run now.
        self.repeat: Callable[..., ndarray | None] = lambda *args: None

    def remember(
        self,
        args: tuple[Any, ...],
        result: ndarray,
        kernel: Any,
        operands: Sequence[tuple[int | None, ndarray]],
        blocks: int | None = None,
    ) -> None:
        """Note a call whose kernel, with no bounds checks, filled its first operand and no other.

        Each operand comes with what it is a view of: an index into `args`, `RESULT`, or None for a
        constant. The call is not remembered if one is a copy, or starts elsewhere than its array.
        """
        if not (result.flags.c_contiguous and operands[0][0] == self.RESULT):
            raise ValueError("a repeated kernel's first operand must be its C-contiguous result")
        job, arrays = get_current_job(), (*args, result)
        if len(operands) > MAX_OPERANDS or not _is_cacheable(args):
            return
        flat_arrays = []
        for position, view in operands:
            if view.ndim != 1 or not view.flags.c_contiguous:
                raise ValueError("a repeated kernel takes flat, contiguous arrays")
            if position is None:
                flat_arrays.append(FlatArray(id(view), get_address(view), view.size, view.itemsize))
            elif get_address(view) == get_address(arrays[position]):
                flat_arrays.append(FlatArray(position, 0, view.size, view.itemsize))
            else:
                return
        source = self._get_source(kernel)
        names = source.root.code.co_varnames[2 : source.root.code.co_argcount]
        argument_types = {
            name: ArrayType(view.dtype, 1, "C", name == names[0], view.flags.aligned)
            for name, (_, view) in zip(names, operands, strict=True)
        }
        code = get_block_function(source, argument_types, boundscheck=False)
        key = dispatch.find_call(self._owner, args)
        if type(key) is bytes and not code.communicates:
            allocate = partial(np.empty, result.shape, result.dtype)
            n_blocks, packed = blocks or job.own_cores, b"".join(map(bytes, flat_arrays))
            pool = get_pool_address(job) if n_blocks > 1 else 0
            launch = call_cache.make_launch(source, code, n_blocks, pool)
            launch.packed_bytes, launch.allocate = len(packed), id(allocate)
            constants = [view for position, view in operands if position is None]
            references = constants, source, _list_identities(args), allocate
            dispatch.insert_entry(key, bytes(launch) + packed, None, references)
            self.repeat = MethodType(dispatch.get_kernel_library().repeat_cached, self._owner)

    def _get_source(self, kernel: Any) -> KernelDependencies:
        """Make the variables of a user's `kernel` part of the key of each remembered call."""
        source = self._sources.get(kernel)
        if source is None or source.is_stale():
            source = self._sources[kernel] = KernelDependencies(kernel.py_func)
            watched = [each for each in self._sources.values() if not each.is_builtin]
            if source in watched:
                self._owner = call_cache.create_owner(*watched)
        return source
