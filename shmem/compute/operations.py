"""The operations that represent kernel calls."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from shmem.abi.tuning import MIN_PARALLEL_BYTES
from shmem.compute.code_cache import CompiledKernel, LoopCache
from shmem.compute.thread_pool import call_native, get_block_library, get_pool_address
from shmem.job.job import Job
from shmem.memory.addresses import get_address
from shmem.memory.aliasing import may_alias
from shmem.program.builder import NON_TEMPORAL_FOOTPRINT, ProgramBuilder, Value
from shmem.scheduling.footprint import MemoryAccess
from shmem.scheduling.operation import LoweringContext, Operation

_NON_TEMPORAL_TILE_BYTES = 64 << 10


@dataclass(frozen=True, eq=False)
class Scalar:
    """A frozen input of an element-wise kernel."""

    value: np.ndarray  # zero-dimensional, and never written


type Input = np.ndarray | Scalar


def _get_array(value: Input) -> np.ndarray:
    return value.value if isinstance(value, Scalar) else value


def has_partial_overlap(out: np.ndarray, source: np.ndarray) -> bool:
    """Return whether a store to `out` may change the `source` value of another element."""
    if not may_alias(out, source):
        return False
    if get_address(out) != get_address(source) or out.itemsize != source.itemsize:
        return True
    if out.flags.c_contiguous and source.flags.c_contiguous:
        return out.size != source.size
    return out.shape != source.shape or out.strides != source.strides


class BlockOperation(Operation):
    """Compiled code that runs once for each of `n_blocks` blocks."""

    n_blocks: int  # these fields are those of `abi.kernels.LaunchDescriptor`
    words: array
    pool: int
    history = 0
    is_profiled = False  # the blocks are profiled individually

    @property
    def function(self) -> int:
        raise NotImplementedError

    def _make_descriptor(self, job: Job, get_name: Callable[[], str]) -> tuple[list[int], object]:
        """Return the block runner's arguments, and the objects that they point into."""
        words = self.words.buffer_info()[0]
        descriptor = [self.function, self.n_blocks, words, self.pool, self.history]
        if (profiler := job.profiler) is None:
            return [*descriptor, 0], self
        spans = [profiler.span(get_name(), block) for block in range(self.n_blocks)]
        arguments = [array("q", span.arguments) for span in spans]
        table = array("q", (spans[0].enter_function, spans[0].exit_function))
        table.extend(each.buffer_info()[0] for each in arguments)
        return [*descriptor, table.buffer_info()[0]], (self, spans, arguments, table)

    def emit(self, lowering: LoweringContext) -> None:
        descriptor, referents = self._make_descriptor(
            lowering.job, lambda: f"{self.describe()}, step {lowering.steps}"
        )
        lowering.builder.keep_alive(referents)
        lowering.builder.call(get_block_library().run_blocks, *descriptor)

    def run(self, job: Job) -> None:
        descriptor, _referents = self._make_descriptor(job, self.describe)
        call_native(get_block_library().run_blocks, descriptor)


@dataclass(eq=False)
class Elementwise(BlockOperation):
    """`out[i] = function(*inputs[i])`. The inputs broadcast, and overlap `out` exactly or not."""

    job: Job
    name: str
    loops: LoopCache
    out: np.ndarray
    inputs: Sequence[Input]
    blocks: int | None = None

    def __post_init__(self) -> None:
        arrays = self.reads
        self.is_flat = all(
            array.flags.c_contiguous
            and array.size == self.out.size
            and not has_partial_overlap(self.out, array)
            for array in (self.out, *arrays)
        )
        is_large = sum(array.nbytes for array in (self.out, *arrays)) >= MIN_PARALLEL_BYTES
        self.n_blocks = self.blocks or (self.job.own_cores if is_large else 1)
        self.pool = get_pool_address(self.job) if is_large and self.n_blocks > 1 else 0
        self._axes = self._get_flat_axis() if self.is_flat else self._merge_axes()
        self._row_strides = self._axes[-1][1]
        self._row_loop = self.loops.address(tuple(stride == 0 for stride in self._row_strides[1:]))
        self.words = array("q", (self._row_loop, 1 + len(self.inputs), len(self._axes)))
        self.words.append(self.out.size)
        self.words.extend(get_address(_get_array(value)) for value in (self.out, *self.inputs))
        for extent, strides in reversed(self._axes):
            self.words.extend((extent, *strides))

    @property
    def function(self) -> int:
        return get_block_library().run_loop_nest

    def _get_flat_axis(self) -> list[tuple[int, list[int]]]:
        operands = (self.out, *self.inputs)
        return [(self.out.size, [0 if isinstance(x, Scalar) else x.itemsize for x in operands])]

    def _merge_axes(self) -> list[tuple[int, list[int]]]:
        """Return the fewest (extent, operand strides) pairs, in the memory order of `out`."""
        shape = self.out.shape
        strides = [_broadcast_strides(_get_array(x), len(shape)) for x in (self.out, *self.inputs)]
        axes = [(extent, steps) for extent, *steps in zip(shape, *strides, strict=True)]
        merged: list[tuple[int, list[int]]] = []
        for extent, steps in sorted(axes, key=lambda axis: -abs(axis[1][0])):
            if merged and merged[-1][1] == [extent * step for step in steps]:
                merged[-1] = merged[-1][0] * extent, steps
            elif extent != 1:
                merged.append((extent, steps))
        return merged or self._get_flat_axis()

    @property
    def reads(self) -> Sequence[np.ndarray]:
        return [value for value in self.inputs if isinstance(value, np.ndarray)]

    @property
    def writes(self) -> Sequence[np.ndarray]:
        return (self.out,)

    def describe(self) -> str:
        return f"{self.name}(count={self.out.size}, dtype={self.out.dtype})"

    def with_arrays(self, out: np.ndarray, inputs: Sequence[Input]) -> Elementwise:
        """Return this kernel on other arrays of the same dtypes. `inputs` includes the scalars."""
        return replace(self, out=out, inputs=inputs)

    def emit_range(
        self, plan: ProgramBuilder, out: Value, arrays: Sequence[Value], count: Value
    ) -> None:
        """Emit a single-threaded flat kernel on `count` elements at `out` and `arrays`."""
        assert self.is_flat
        plan.keep_alive(self)
        remaining = iter(arrays)
        inputs = [
            get_address(value.value) if isinstance(value, Scalar) else next(remaining)
            for value in self.inputs
        ]
        plan.call(self._row_loop, count, out, *inputs, *self._row_strides)

    def emit(self, lowering: LoweringContext) -> None:
        if not self.is_flat or self.n_blocks > 1 or lowering.job.profiler:
            super().emit(lowering)
        elif id(self) in lowering.non_temporal and self.out.nbytes > _NON_TEMPORAL_TILE_BYTES:
            self._emit_non_temporal(lowering.builder)
        else:
            arrays = [get_address(array) for array in self.reads]
            self.emit_range(lowering.builder, get_address(self.out), arrays, self.out.size)

    def _emit_non_temporal(self, plan: ProgramBuilder) -> None:
        """Copy each tile out of a buffer, since the row loop has no non-temporal stores."""
        out = self.out
        tile = np.empty(_NON_TEMPORAL_TILE_BYTES // out.itemsize, out.dtype)
        plan.keep_alive(tile)
        with plan.tiles(out.size, tile.size) as (start, count):
            target, *arrays = (start * x.itemsize + get_address(x) for x in (out, *self.reads))
            self.emit_range(plan, get_address(tile), arrays, count)
            plan.copy(target, get_address(tile), count * out.itemsize, NON_TEMPORAL_FOOTPRINT)


def _broadcast_strides(array: np.ndarray, ndim: int) -> list[int]:
    axes = zip(array.shape, array.strides, strict=True)
    return [0] * (ndim - array.ndim) + [0 if extent == 1 else stride for extent, stride in axes]


@dataclass(eq=False)
class KernelLaunch(MemoryAccess, BlockOperation):
    """`function(block, n_blocks, *arguments)` for every block.

    `reads` has all arrays, since a written array may also be read or be only partly written.
    """

    _: KW_ONLY
    name: str
    job: Job
    code: CompiledKernel
    words: array
    handles: Sequence[object]  # the objects that `words` refers to
    blocks: int | None

    def __post_init__(self) -> None:
        self.communicates = self.may_wait = self.code.communicates
        # Waits must run on the calling thread for Ctrl-C and deadlock detection to work.
        cores = 1 if self.may_wait else self.job.own_cores
        self.n_blocks = self.blocks or cores
        self.pool = get_pool_address(self.job) if min(cores, self.n_blocks) > 1 else 0
        is_large = self.pool and sum(array.nbytes for array in self.reads) >= MIN_PARALLEL_BYTES
        self.history = 0 if is_large else self.code.history.buffer_info()[0]

    @property
    def function(self) -> int:
        return self.code.address

    def describe(self) -> str:
        return f"{self.name}(blocks={self.n_blocks})"


@dataclass(eq=False)
class HostKernel(MemoryAccess):
    """A step in Python that, unlike a `HostCall`, touches only the arrays that it declares."""

    _: KW_ONLY
    name: str
    call: Callable[[], object]

    def describe(self) -> str:
        return f"{self.name}(on the host)"

    def run(self, job: Job) -> None:
        self.call()
