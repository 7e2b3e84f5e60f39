"""Element-wise kernels: NumPy's rules for operands, around a compiled function of scalars."""

import inspect
from collections.abc import Callable, Sequence
from functools import Placeholder, cache, partial, update_wrapper
from types import FunctionType
from typing import Any, Literal

import numpy as np
from numpy import empty

from shmem import dispatch
from shmem.abi.dtypes import get_number_kind, is_half
from shmem.abi.kernels import MAX_OPERANDS
from shmem.compute import call_cache
from shmem.compute.argument_types import LoopTypes
from shmem.compute.code_cache import LoopCache, infer_result_dtype
from shmem.compute.dependencies import KernelDependencies
from shmem.compute.operations import Elementwise, Input, Scalar, has_partial_overlap
from shmem.compute.vectorcall import skip_elementwise
from shmem.job.job import Job
from shmem.job.lifecycle import get_current_job
from shmem.memory.foreign import is_foreign, view_kernel_arguments
from shmem.scheduling.arguments import parse_integer
from shmem.scheduling.operands import Buffer, ContiguousBuffers, parse_operand
from shmem.scheduling.stream import Stream, submit_operations

_empty_like = inspect.unwrap(np.empty_like)  # without its dispatcher
MAX_BLOCKS = 1 << 20
_PYTHON_NUMBERS = {bool: False, int: 0, float: 0.0, complex: 0j}
Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]
_RESERVED_PARAMETERS = {"out", "blocks", "stream", "casting"}
# Python calls a function with named parameters in a third of the time of one with `*args`.
_WRAPPER_TEMPLATE = """
def kernel({inputs}, out=None, blocks=None, stream=None, casting="same_kind"):
    __key = None
    if stream is None:
        __key = __dispatch.apply_cached(__slow_path.owner_cell[0], blocks, casting, out, {inputs})
        if __type(__key) is __ndarray:
            return __key
    return __slow_path.call(__key, ({inputs},), out, blocks, stream, casting)
"""


def parse_blocks(blocks: object) -> int | None:
    count = None if blocks is None else parse_integer("blocks", blocks)
    if count is not None and not 1 <= count <= MAX_BLOCKS:
        raise ValueError(f"blocks must be from 1 to {MAX_BLOCKS}, not {count}")
    return count


def check_number_dtype(role: str, dtype: np.dtype) -> None:
    kind = get_number_kind(dtype)
    if kind not in "biufc" or dtype.char in "gG" or (kind == "f" and dtype.itemsize == 1):
        raise TypeError(
            f"{role} has dtype {dtype}, but kernels compute with bool, integers, floats of 16 to "
            "64 bits, complex64 and complex128"
        )
    if not dtype.isnative:
        raise TypeError(f"{role} has the foreign byte order {dtype.str}: convert it with astype")


def _get_common_dtype(kinds: tuple[np.dtype | type, ...]) -> np.dtype:
    """Promote `kinds` as NumPy does, where a Python number takes the precision of the arrays."""
    dtypes = [kind for kind in kinds if isinstance(kind, np.dtype)]
    numbers = [_PYTHON_NUMBERS[kind] for kind in kinds if not isinstance(kind, np.dtype)]
    if any(dtype.kind == "V" for dtype in dtypes):  # bfloat16 has rules in its ufuncs only
        common = dtypes[0]
        values: list[Any] = [*(np.zeros(0, dtype) for dtype in dtypes), *numbers]
        for value in values:
            common = np.add(np.zeros(0, common), value).dtype
        return common
    return np.result_type(*dtypes, *numbers)


def _can_store(result: np.dtype, out: np.dtype, casting: Casting) -> bool:
    if result.kind == "c" and out.kind not in "cb":
        return False
    if casting == "same_kind":  # NumPy does not count bfloat16 among the floats
        result, out = (np.dtype("f2") if is_half(dtype) else dtype for dtype in (result, out))
    return bool(np.can_cast(result, out, casting))


def _get_memory_order(array: np.ndarray) -> tuple[int, ...]:
    """Return the axes of `array`, outermost first. Axes of extent 1 keep their indices."""
    if array.flags.c_contiguous:
        return tuple(range(array.ndim))
    shape, strides = array.shape, array.strides
    long_axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    by_stride = iter(sorted(long_axes, key=lambda axis: -abs(strides[axis])))
    return tuple(axis if extent == 1 else next(by_stride) for axis, extent in enumerate(shape))


def _allocate_result(
    shape: tuple[int, ...], dtype: np.dtype, inputs: Sequence[np.ndarray]
) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Return a result in the inputs' memory order, and a fast-path allocator for later ones."""
    full_inputs = [array for array in inputs if array.shape == shape]
    orders = {_get_memory_order(array) for array in full_inputs if all(array.strides)}
    order = orders.pop() if len(orders) == 1 else ()
    if list(order) == sorted(order):
        if len(full_inputs) == len(inputs):
            return empty(shape, dtype), partial(_empty_like, Placeholder, dtype, "C")
        return empty(shape, dtype), lambda template: empty((len(template), *shape[1:]), dtype)
    if len(shape) == 2:  # the first extent is part of the cache key, so `shape` is constant
        return empty(shape, dtype, "F"), lambda template: empty(shape, dtype, "F")

    inverse_permutation = tuple(map(order.index, range(len(shape))))

    def allocate(template: np.ndarray) -> np.ndarray:
        extents = len(template), *shape[1:]
        return empty([extents[axis] for axis in order], dtype).transpose(inverse_permutation)

    return allocate(full_inputs[0]), allocate


class _Specializations:
    """The inferred dtypes and row loops for one snapshot of the function's variables."""

    def __init__(self, function: FunctionType, promote: bool) -> None:
        self.source = KernelDependencies(function)
        self._promote = promote
        self.infer = cache(self._infer_dtypes)
        self.loops = cache(partial(LoopCache, self.source))

    def _infer_dtypes(self, *kinds: np.dtype | type) -> tuple[tuple[np.dtype, ...], np.dtype]:
        """Return the converted dtypes of inputs of these `kinds`, and the result dtype."""
        for index, kind in enumerate(kinds):
            if isinstance(kind, np.dtype):
                check_number_dtype(f"{self.source.name}: input {index + 1}", kind)
        common = _get_common_dtype(kinds)
        if self._promote:
            return (common,) * len(kinds), common

        def adopt_dtype(dtype: np.dtype) -> np.dtype:
            """Numba and Python hold numbers in 64 bits, where NumPy keeps to the arrays' type."""
            same_kind = get_number_kind(common) in ("iu" if dtype.kind in "iu" else dtype.kind)
            return common if same_kind else dtype

        converted = tuple(k if isinstance(k, np.dtype) else adopt_dtype(np.dtype(k)) for k in kinds)
        return converted, adopt_dtype(infer_result_dtype(self.source, converted))


def make_elementwise_kernel(function: FunctionType, promote: bool) -> Callable[..., Any]:
    slow_path = _ElementwiseKernel(function, promote)
    scope: dict[str, Any] = {"__dispatch": dispatch, "__slow_path": slow_path}
    scope |= {"__type": type, "__ndarray": np.ndarray}
    exec(_WRAPPER_TEMPLATE.format(inputs=", ".join(slow_path.inputs)), scope)
    kernel = update_wrapper(skip_elementwise(scope["kernel"], slow_path, "same_kind"), function)
    vars(kernel).update(py_func=function, __wrapped__=scope["kernel"], _slow_path=slow_path)
    return kernel


def wraps_kernel(kernel: Any, casting: Casting = "same_kind") -> Callable[[Any], Any]:
    """Decorate a function that checks its arguments and passes them to an element-wise `kernel`.

    The function is skipped for arguments like those that `kernel` has accepted with `casting`, so
    nothing else may call `kernel`. Its parameters without a default are the inputs, in order.
    """
    if not isinstance(getattr(kernel, "_slow_path", None), _ElementwiseKernel):
        raise TypeError(f"wraps_kernel: kernel must be an element-wise kernel, not {kernel!r}")
    return partial(skip_elementwise, kernel=kernel._slow_path, casting=casting)


class _ElementwiseKernel:
    def __init__(self, function: FunctionType, promote: bool) -> None:
        self._function, self._promote, self._name = function, promote, function.__name__
        parameters = inspect.signature(function).parameters.values()
        if not 0 < len(parameters) < MAX_OPERANDS or any(
            each.kind > each.POSITIONAL_OR_KEYWORD or each.default is not each.empty
            for each in parameters
        ):
            raise TypeError(
                f"element-wise kernel {self._name} must have 1 to {MAX_OPERANDS - 1} plain "
                "parameters, without defaults"
            )
        self.inputs = [parameter.name for parameter in parameters]
        if reserved := _RESERVED_PARAMETERS.intersection(self.inputs):
            raise TypeError(f"kernel {self._name} cannot have a parameter named {min(reserved)!r}")
        self._compiled: _Specializations | None = None
        self.owner_cell = [call_cache.create_owner()]  # compiled code reads it

    def __reduce__(self) -> tuple[Any, ...]:
        return _ElementwiseKernel, (self._function, self._promote)

    def call(
        self,
        key: bytes | None,
        arguments: tuple[Any, ...],
        out: Buffer | None,
        blocks: int | None,
        stream: Stream | None,
        casting: Casting,
    ) -> Buffer:
        operands = (out, *arguments)
        if (views := view_kernel_arguments(operands)) is not operands:
            output: Any = None
            if stream is None:
                output = dispatch.apply_cached(self.owner_cell[0], blocks, casting, *views)
            if type(output) is not np.ndarray:
                output = self.call(output, views[1:], views[0], blocks, stream, casting)
            return output if out is None else out
        compiled = self._compiled
        if compiled is None or compiled.source.is_stale():
            compiled = self._compiled = _Specializations(self._function, self._promote)
            key, self.owner_cell[0] = None, call_cache.create_owner(compiled.source)
        job, name = get_current_job(), self._name
        named_inputs = zip(self.inputs, arguments, strict=True)
        values = [self._parse_input(job, *pair) for pair in named_inputs]
        kinds: list[Any] = [getattr(value, "dtype", type(value)) for value in values]
        converted_dtypes, result = compiled.infer(*kinds)
        arrays = [value for value in values if isinstance(value, np.ndarray)]
        shapes, allocate = [array.shape for array in arrays], None
        if out is None:
            target, allocate = _allocate_result(self._broadcast_shapes(shapes), result, arrays)
        else:
            target = parse_operand(job, out, f"{name}: out", written=True)
            if self._broadcast_shapes([*shapes, target.shape]) != target.shape:
                raise ValueError(
                    f"{name}: out has shape {target.shape}, but the inputs broadcast to "
                    f"{self._broadcast_shapes(shapes)}"
                )
        if not _can_store(result, target.dtype, casting):
            raise TypeError(
                f"{name}: its {result} result cannot be stored in an out of {target.dtype} without "
                f"loss (casting={casting!r})"
            )

        packing = ContiguousBuffers()
        inputs: list[Input] = []
        for value, dtype in zip(values, converted_dtypes, strict=True):
            if not isinstance(value, np.ndarray):
                inputs.append(self._freeze_scalar(value, dtype))
            else:
                overlaps_output = has_partial_overlap(target, value)
                inputs.append(packing.make_private_copy(value) if overlaps_output else value)
        stored = tuple((x.value if isinstance(x, Scalar) else x).dtype for x in inputs)
        types = LoopTypes(stored, converted_dtypes, result, target.dtype)
        check_number_dtype(f"{name}: out", target.dtype)
        loops = compiled.loops(types)
        if compiled.source.scalars is not None:
            inputs.append(Scalar(compiled.source.scalars))
        operation = Elementwise(job, name, loops, target, inputs, parse_blocks(blocks))
        steps = packing.wrap_operations(operation)
        submit_operations(job, steps, stream)
        if key and len(steps) == 1:
            operands, references = (out, *arguments), (compiled, casting)
            call_cache.cache_elementwise_call(key, references, operands, types, operation, allocate)
        return target if out is None else out

    def _parse_input(self, job: Job, name: str, value: Any) -> Any:
        if type(value) in _PYTHON_NUMBERS or isinstance(value, np.generic):
            return value
        if isinstance(value, Buffer) or is_foreign(value):
            return parse_operand(job, value, f"{self._name}: {name}")
        raise TypeError(
            f"{self._name}: {name} must be a NumPy array or a number, not {type(value).__name__}"
        )

    def _broadcast_shapes(self, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
        if len(set(shapes)) == 1:
            return shapes[0]
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            listed = " and ".join(map(str, shapes))
            raise ValueError(f"{self._name}: the shapes {listed} do not broadcast") from None

    def _freeze_scalar(self, value: Any, dtype: np.dtype) -> Scalar:
        """Store a Python number as the fast path passes it, so that both use one row loop."""
        if type(value) is not int:
            return Scalar(np.array(value))
        try:
            with np.errstate(over="ignore"):
                converted = np.array(value if dtype.kind in "iu" else float(value), dtype)
        except OverflowError:
            raise ValueError(f"{self._name}: the number {value} does not fit {dtype}") from None
        return Scalar(np.array(value, np.int64) if value in call_cache.EXACT_INTS else converted)
