"""The pass that fuses adjacent element-wise operations into one loop over tiles.

Each step then reads its inputs from the cache, and a temporary that only the loop reads shrinks to
one tile of scratch memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from shmem.abi.kernels import LaunchDescriptor
from shmem.abi.layout import CACHE_LINE, round_up
from shmem.abi.tuning import MIN_PARALLEL_BYTES
from shmem.compute.operations import Elementwise
from shmem.compute.thread_pool import get_block_library, get_pool_address
from shmem.graph.passes.analysis import AliasAnalysis, Node, NodeKind, get_inputs
from shmem.jit.library import Library
from shmem.memory.addresses import get_address
from shmem.memory.intervals import AddressRange
from shmem.program.builder import ProgramBuilder, Value
from shmem.program.encoding import encode_program
from shmem.program.executable import Executable
from shmem.scheduling.operation import LoweringContext, Operation

TILE_BYTES = 4 << 10  # so that a few operands fit the first-level cache together
_MAX_FUSED_STEPS = 16


class RemoteSource(NamedTuple):
    """An elided temporary, whose blocks are read from the senders' sources."""

    span: AddressRange
    block_bytes: int
    blocks: Sequence[int]  # their addresses
    rank: int  # of this PE, which starts with its own block

    def locate(self, address: int) -> int:
        block, offset = divmod(address - self.span.start, self.block_bytes)
        return self.blocks[block] + offset


class FusedStep(NamedTuple):
    """A flat operation. An operand is an array or the index of a scratch tile."""

    operation: Operation
    out: np.ndarray | int
    inputs: Sequence[np.ndarray | int]

    @classmethod
    def of(cls, operation: Operation) -> FusedStep:
        arrays = [value for value in get_inputs(operation) if isinstance(value, np.ndarray)]
        return cls(operation, operation.writes[0], arrays)


@dataclass(eq=False)
class FusedLoop(Operation):
    """Flat operations of equal length. No output partly overlaps another operand."""

    fused_steps: Sequence[FusedStep]
    scratch: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    remote_sources: Mapping[AddressRange, RemoteSource] = field(default_factory=dict)  # by input

    @property
    def reads(self) -> Sequence[np.ndarray]:
        """The arrays whose previous content the loop reads."""
        arrays, known = [], set(self.remote_sources)
        for step in self.fused_steps:
            inputs = _filter_arrays(step.inputs)
            arrays += [array for array in inputs if AddressRange.of(array) not in known]
            known.update(map(AddressRange.of, _filter_arrays([step.out, *inputs])))
        return arrays

    @property
    def writes(self) -> Sequence[np.ndarray]:
        return _filter_arrays([step.out for step in self.fused_steps])

    def describe(self) -> str:
        text = ", ".join(step.operation.describe() for step in self.fused_steps)
        if len(self.fused_steps) > 1:
            text = f"tile by tile: {text}"
        return f"{text}, reading peers' data" if self.remote_sources else text

    def emit(self, lowering: LoweringContext) -> None:
        operations = [step.operation for step in self.fused_steps]
        block_counts = [each.n_blocks for each in operations if isinstance(each, Elementwise)]
        nbytes = sum(array.nbytes for each in operations for array in (*each.reads, *each.writes))
        n_blocks = min(max(block_counts, default=1), lowering.job.own_cores)
        if n_blocks == 1 or nbytes < MIN_PARALLEL_BYTES:
            self._emit_block(lowering.builder, self.scratch, 0, 1)
            return
        plans = [ProgramBuilder() for _ in range(n_blocks)]
        for block, plan in enumerate(plans):
            self._emit_block(plan, _allocate_scratch(), block, n_blocks)
        _emit_on_threads(lowering, plans)

    def _emit_block(
        self, plan: ProgramBuilder, scratch: np.ndarray, block: int, n_blocks: int
    ) -> None:
        plan.keep_alive(scratch)
        operands = [(*step.operation.reads, *step.operation.writes) for step in self.fused_steps]
        tile = TILE_BYTES // max(array.itemsize for arrays in operands for array in arrays)
        for first, stop in self._get_partitions():
            block_length = round_up(-(-(stop - first) // n_blocks), CACHE_LINE)
            first += block * block_length
            if (size := min(block_length, stop - first)) > 0:
                tile_length = tile if len(self.fused_steps) > 1 else size
                with plan.tiles(size, tile_length) as (start, length):
                    self._emit_tile(plan, get_address(scratch), first, start, length)

    def _get_partitions(self) -> list[tuple[int, int]]:
        """Return the ranges of elements within which every operand is contiguous."""
        size = self.fused_steps[0].operation.writes[0].size
        boundaries, rank = {0, size}, 0
        for span, source in self.remote_sources.items():
            itemsize, rank = (span.stop - span.start) // size, source.rank
            block_starts = range(source.span.start, span.stop, source.block_bytes)
            boundaries.update(
                (start - span.start) // itemsize for start in block_starts if start > span.start
            )
        parts = list(pairwise(sorted(boundaries)))
        return parts[rank:] + parts[:rank]

    def _emit_tile(
        self, plan: ProgramBuilder, scratch: int, first: int, start: Value, length: Value
    ) -> None:
        def locate(operand: np.ndarray | int) -> Value:
            if isinstance(operand, int):
                return scratch + operand * TILE_BYTES
            base = get_address(operand) + first * operand.itemsize
            if source := self.remote_sources.get(AddressRange.of(operand)):
                base = source.locate(base)
            return plan.multiply_add(start, operand.itemsize, base)

        for operation, out, inputs in self.fused_steps:
            target, sources = locate(out), [locate(operand) for operand in inputs]
            if isinstance(operation, Elementwise):
                operation.emit_range(plan, target, sources, length)
            else:
                plan.copy(target, sources[0], length * operation.writes[0].itemsize)


@cache
def _get_block_function() -> int:
    library = Library("parallel_programs", ["parallel_programs"], ["run_subprogram"])
    return library.address("run_subprogram")


def _emit_on_threads(lowering: LoweringContext, plans: Sequence[ProgramBuilder]) -> None:
    """Emit a parallel run of `plans`, which may only compute, copy and call compiled code."""
    programs = [Executable(lowering.job, encode_program(plan)) for plan in plans]
    words = np.array([program.context_address for program in programs], np.int64)
    descriptor = LaunchDescriptor(
        function=_get_block_function(),
        n_blocks=len(plans),
        arguments=get_address(words),
        pool=get_pool_address(lowering.job),
    )
    lowering.builder.keep_alive((programs, words))
    lowering.builder.call(get_block_library().run_blocks, *memoryview(bytes(descriptor)).cast("q"))


def _filter_arrays(operands: Sequence[np.ndarray | int]) -> list[np.ndarray]:
    return [operand for operand in operands if isinstance(operand, np.ndarray)]


def _allocate_scratch() -> np.ndarray:
    buffer = np.empty(_MAX_FUSED_STEPS * TILE_BYTES + CACHE_LINE, np.uint8)
    return buffer[-get_address(buffer) % CACHE_LINE :]


def fuse_elementwise(nodes: Sequence[Node], aliases: AliasAnalysis) -> list[Node]:
    last_uses = aliases.find_last_uses(nodes)
    scratch = _allocate_scratch()
    result = []
    for run in _find_fusable_runs(nodes):
        if len(run) == 1:
            result.append(nodes[run.start])
            continue
        loop = FusedLoop(_make_fused_steps(nodes, run, last_uses), scratch)
        reads, writes = map(AddressRange.of, loop.reads), map(AddressRange.of, loop.writes)
        result.append(Node(loop, NodeKind.FLAT, tuple(reads), tuple(writes)))
    return result


def _find_fusable_runs(nodes: Sequence[Node]) -> Iterator[range]:
    start = 0
    for index, node in enumerate(nodes[1:], 1):
        is_full = index - start == _MAX_FUSED_STEPS
        if is_full or not all(_can_interleave(other, node) for other in nodes[start:index]):
            yield range(start, index)
            start = index
    if nodes:
        yield range(start, len(nodes))


def _can_interleave(first: Node, second: Node) -> bool:
    if first.kind is not NodeKind.FLAT or second.kind is not NodeKind.FLAT:
        return False
    outs = first.operation.writes[0], second.operation.writes[0]
    return (
        outs[0].size == outs[1].size
        and max(outs[0].itemsize, outs[1].itemsize) <= TILE_BYTES
        and not any(map(first.writes[0].overlaps_partly, second.accesses))
        and not any(map(second.writes[0].overlaps_partly, first.reads))
    )


def _make_fused_steps(
    nodes: Sequence[Node], run: range, last_uses: Sequence[int]
) -> list[FusedStep]:
    fused_steps = []
    tiles: dict[AddressRange, int] = {}
    needed_until: dict[int, int] = {}  # by tile
    for index in run:
        operation, out, inputs = FusedStep.of(nodes[index].operation)
        inputs = [tiles.get(AddressRange.of(array), array) for array in _filter_arrays(inputs)]
        (span,) = nodes[index].writes
        tiles.pop(span, None)
        if last_uses[index] in run:
            out = tiles[span] = next(t for t in count() if needed_until.get(t, -1) < index)
            needed_until[out] = last_uses[index]
        fused_steps.append(FusedStep(operation, out, inputs))
    return fused_steps
