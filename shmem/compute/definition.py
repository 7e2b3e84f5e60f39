"""Block and host kernels: the callables that `@shmem.kernel` returns, and their slow path."""

import inspect
from array import array
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.kernels import CachedLaunch
from shmem.abi.layout import WORD
from shmem.compute import call_cache
from shmem.compute.argument_types import ArgumentType, ArrayType
from shmem.compute.code_cache import CompiledKernel, get_block_function, get_handle_type
from shmem.compute.collective_kernel import CollectiveKernel
from shmem.compute.dependencies import KernelDependencies
from shmem.compute.elementwise import check_number_dtype, parse_blocks
from shmem.compute.operations import HostKernel, KernelLaunch
from shmem.compute.vectorcall import skip_when_cached
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.job.lifecycle import get_current_job
from shmem.memory.addresses import get_address, get_address_or_zero
from shmem.memory.foreign import is_foreign, try_view_foreign, view_kernel_arguments
from shmem.scheduling.call_scope import count_argument_errors
from shmem.scheduling.operands import Buffer, parse_operand
from shmem.scheduling.recording import Temporary
from shmem.scheduling.stream import Stream, submit_operations

type _Writes = tuple[str, ...] | None  # the names of the written parameters, if declared


def make_block_kernel(
    function: FunctionType, writes: _Writes, boundscheck: bool
) -> Callable[..., None]:
    slow_path = _BlockKernel(function, writes, boundscheck)

    @wraps(function)
    def launch(
        *args: Any, blocks: int | None = None, stream: Stream | None = None, **kwargs: Any
    ) -> None:
        key = None
        if stream is None and not kwargs:
            key = dispatch.launch_cached(slow_path.owner_cell[0], args, blocks)
        if key is not True:
            with count_argument_errors(*slow_path.get_comms()):
                slow_path.call(key, args, kwargs, blocks, stream)

    return skip_when_cached(
        launch, "call_launch", lambda: (slow_path.owner_cell, "blocks", "stream")
    )


def make_host_kernel(function: FunctionType, writes: _Writes) -> Callable[..., None]:
    slow_path = _HostKernel(function, writes)

    @wraps(function)
    def launch(*args: Any, stream: Stream | None = None, **kwargs: Any) -> None:
        key = None
        if stream is None and not kwargs:
            key = dispatch.launch_cached(slow_path.owner_cell[0], args, None)
        if key is True:
            function(*args)
        else:
            slow_path.call(key, args, kwargs, stream)

    return launch


class _Operands:
    """The arrays among the arguments of one call."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.arrays: list[np.ndarray] = []
        self.written: list[np.ndarray] = []
        self.handles: list[object] = []  # other objects that the argument words point to

    def add_operand(
        self, value: Buffer, role: str, written: bool | None
    ) -> tuple[np.ndarray, bool]:
        """Return the array and whether it is written. `written=None` means: if writable."""
        array = parse_operand(self._job, value, role, written=bool(written))
        written = array.flags.writeable if written is None else written
        self.arrays.append(array)
        # Numba does not write-protect the fields of records.
        if written or (array.dtype.names and array.flags.writeable):
            self.written.append(array)
        return array, written


class _Kernel:
    def __init__(self, function: FunctionType, writes: _Writes, implicit_count: int = 0) -> None:
        self.owner_cell = [call_cache.create_owner()]  # compiled code reads it
        self._function, self._writes, self._name = function, writes, function.__name__
        parameters = list(inspect.signature(function).parameters.values())
        if len(parameters) < implicit_count:
            raise TypeError(f"kernel {self._name} must take (block, n_blocks) first")
        if any(each.kind > each.POSITIONAL_OR_KEYWORD for each in parameters):
            raise TypeError(
                f"kernel {self._name} cannot have *args, **kwargs or keyword-only parameters: "
                "pass a tuple for a varying number of values"
            )
        self._signature = inspect.Signature(parameters[implicit_count:])
        self._parameters = list(self._signature.parameters)
        if reserved := {"stream", "blocks"}.intersection(self._parameters):
            raise TypeError(f"kernel {self._name} cannot have a parameter named {min(reserved)!r}")
        if unknown := [name for name in writes or () if name not in self._parameters]:
            raise ValueError(
                f"writes names {unknown[0]!r}, but the parameters of kernel {self._name} are "
                f"{', '.join(self._parameters)}"
            )
        self._roles = [
            (f"{self._name}: {name}", None if writes is None else name in writes)
            for name in self._parameters
        ]

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if not kwargs and len(args) == len(self._parameters):
            return args
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        return bound.args


class _BlockKernel(_Kernel):
    def __init__(self, function: FunctionType, writes: _Writes, boundscheck: bool) -> None:
        super().__init__(function, writes, implicit_count=2)
        self._boundscheck = boundscheck
        self._dependencies: KernelDependencies | None = None
        self._compiled: dict[tuple[ArgumentType, ...], CompiledKernel] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _BlockKernel, (self._function, self._writes, self._boundscheck)

    def get_comms(self) -> list[Communicator]:
        """Return the communicators on which the kernel is known to call collectives."""
        is_collective = any(code.is_collective for code in self._compiled.values())
        return [get_current_job().world] if is_collective else []

    def call(
        self,
        key: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        blocks: int | None,
        stream: Stream | None,
    ) -> None:
        if key and (views := view_kernel_arguments(args)) is not args:
            args, key = views, dispatch.launch_cached(self.owner_cell[0], views, blocks)
            if key is True:
                return
        job, blocks = get_current_job(), parse_blocks(blocks)
        if self._dependencies is None or self._dependencies.is_stale():
            self._dependencies, self._compiled = KernelDependencies(self._function), {}
            key, self.owner_cell[0] = None, call_cache.create_owner(self._dependencies)
        dependencies, compiled = self._dependencies, self._compiled
        operands, words = _Operands(job), array("q")
        argument_types = tuple(
            _pack_argument(value, role, written, operands, words)
            for value, (role, written) in zip(self._bind(args, kwargs), self._roles, strict=True)
        )
        if (code := compiled.get(argument_types)) is None:
            types_by_name = dict(zip(self._parameters, argument_types, strict=True))
            code = compiled[argument_types] = get_block_function(
                dependencies, types_by_name, self._boundscheck
            )
        words.append(get_address_or_zero(dependencies.scalars))
        operands.handles.append(dependencies.scalars)
        arrays = operands.arrays, operands.arrays if code.may_write_all else operands.written
        launch = KernelLaunch(
            *arrays,
            name=self._name,
            job=job,
            code=code,
            words=words,
            handles=operands.handles,
            blocks=blocks,
        )
        submit_operations(
            job, [CollectiveKernel(job, launch) if code.is_collective else launch], stream
        )
        if key and len(args) == len(self._parameters) and not code.is_collective:
            cached = call_cache.make_launch(dependencies, code, launch.n_blocks, launch.pool)
            call_cache.cache_launch(key, args, cached, dependencies)


def _pack_argument(
    value: Any, role: str, written: bool | None, operands: _Operands, words: array
) -> ArgumentType:
    """Append `value` to `words` in the format that `compute.compiler.block_wrapper` reads."""
    if isinstance(value, np.ndarray | Temporary) or is_foreign(value):
        view, written = operands.add_operand(value, role, written)
        if not view.dtype.isnative or view.dtype.char in "gG":
            check_number_dtype(role, view.dtype)
        words.extend((id(view), get_address(view), *view.shape, *view.strides))
        flags = view.flags
        layout = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"
        return ArrayType(view.dtype, view.ndim, layout, written, flags.aligned)
    if isinstance(value, tuple):
        return tuple(_pack_argument(item, role, written, operands, words) for item in value)
    if value is None:
        return None
    if isinstance(value, int) and not isinstance(value, bool):
        if not -(1 << 63) <= value < 1 << 63:
            raise ValueError(f"{role} is {value}, which does not fit int64")
        words.append(value)
        return np.dtype(np.int64)
    if handle := get_handle_type(value):
        operands.handles.append(value)
        words.append(id(value))
        return handle
    if not isinstance(value, bool | float | complex | np.generic):
        raise TypeError(
            f"{role} must be a NumPy array, a number, None or a tuple of those, not "
            f"{type(value).__name__}"
        )
    scalar = np.array(value)
    check_number_dtype(role, scalar.dtype)
    words.frombytes(scalar.tobytes().ljust(WORD, b"\0"))
    return scalar.dtype


class _HostKernel(_Kernel):
    def __reduce__(self) -> tuple[Any, ...]:
        return _HostKernel, (self._function, self._writes)

    def call(
        self,
        key: bytes | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        stream: Stream | None,
    ) -> None:
        job = get_current_job()
        operands = _Operands(job)

        def add_operand(value: Any, role: str, written: bool | None) -> Any:
            if type(value) in (tuple, list):
                return type(value)(add_operand(item, role, written) for item in value)
            if not isinstance(value, np.ndarray | Temporary):
                if is_foreign(value) and try_view_foreign(value) is not value:
                    operands.add_operand(value, role, written)  # the function gets it unchanged
                return value
            array, written = operands.add_operand(value, role, written)
            view = array.view()
            if not written:
                view.flags.writeable = False
            return view

        values = zip(self._bind(args, kwargs), self._roles, strict=True)
        arguments = [add_operand(value, role, written) for value, (role, written) in values]
        call = partial(self._function, *arguments)
        operation = HostKernel(operands.arrays, operands.written, name=self._name, call=call)
        submit_operations(job, [operation], stream)
        if key and len(args) == len(self._parameters):  # `launch_cached` only validates `args`
            call_cache.cache_launch(key, args, CachedLaunch(), None)
