"""Recipes, with which compiled code repeats a call that is more than one program.

A *recipe* is a plan without its addresses: strided copies that pack, the inputs of one cached
program, perhaps a user-defined operator's fold, and copies that unpack. Its key in the call table
holds the call's counts, displacements and datatypes, and the lengths of its buffers.

A *fused* recipe has no scratch memory. Its program's copies from and to the addresses that the
scratch memory would have pack and unpack the items, which saves two passes over the data.
"""

from array import array
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.layout import WORD
from shmem.abi.mpi_collectives import (
    FIXED_COUNT_CONTEXT,
    SCRATCH_BASE,
    SOURCE_BASE,
    TARGET_BASE,
    VARIABLE_COUNT_CONTEXT,
    VIRTUAL_SCRATCH,
    MpiBinder,
    Recipe,
    RecipeStep,
)
from shmem.abi.state import process
from shmem.collectives.algorithms.counts import CountField
from shmem.collectives.algorithms.registry import ALLTOALL, BROADCAST
from shmem.collectives.operations import AlltoallvOperation
from shmem.collectives.program_cache import INPUT_COUNT, get_or_build
from shmem.jit.library import Library
from shmem.memory.addresses import get_address
from shmem.mpi4py.collective_plan import Packing, Plan, is_in_place
from shmem.mpi4py.datatype import Datatype
from shmem.mpi4py.op import USER_OPERATOR, Op
from shmem.mpi4py.packing import Buffer
from shmem.mpi4py.predefined import BYTE
from shmem.mpi4py.request_operations import Operation
from shmem.mpi4py.user_operators import Fold
from shmem.program.builder import ProgramBuilder, Value
from shmem.program.executable import Executable
from shmem.scheduling.operation import LoweringContext

# Above this size, a plan's scratch memory, which is reused and which peers can read, is faster.
_MAX_SCRATCH_BYTES = 8 << 20
_MIN_FUSED_BYTES = 4 << 10  # below, the passes take less time than building another program
process.datatype_type = id(Datatype)


class _RecipeLibrary(Library):
    copy_virtual: int
    run_recipe: Callable[..., Any]
    get_recipe_key: Callable[..., bytes | None]
    unpack_recipe: Callable[[bytes, bytes], None]


def _fall_back(*arguments: object) -> None:
    return None


run_recipe: Callable[..., Any] = _fall_back


@cache
def _load_library() -> _RecipeLibrary:
    global run_recipe
    library = _RecipeLibrary("mpi_recipes", ["dispatch.mpi_recipes"])
    run_recipe = library.run_recipe
    return library


class DeferredUnpacking(Operation):
    """A pending recipe, whose last steps run when a `Wait` or `Test` finds it complete."""

    def __init__(
        self, task: Operation, entry: tuple[Any, ...], bases: bytes, *owners: object
    ) -> None:
        self._task, self._bases, self._owners = task, bases, owners
        self._entry: tuple[Any, ...] = entry

    def wait(self) -> None:
        self._task.wait()
        entry, self._entry = self._entry, ()
        if entry:
            _load_library().unpack_recipe(entry[2], self._bases)

    def test(self) -> bool:
        if is_done := self._task.test():
            self.wait()
        return is_done


def get_program(plan: Plan, operation: Any) -> tuple[Executable, int]:
    """Return the cached program of `operation`, and the address of its count table or 0."""
    if not isinstance(operation, AlltoallvOperation):
        return operation.get_eager_program(plan.job), 0
    program, table = operation.get_eager_program(plan.job)
    return program, table.get_address(CountField.SEND_COUNTS)


class _FusedBuilder(ProgramBuilder):
    """The input `context_index`, which the collective does not need, is for `copy_virtual`."""

    has_virtual_addresses = True

    def __init__(self, context_index: int) -> None:
        super().__init__(INPUT_COUNT)
        self._context = self.inputs[context_index]

    def copy(self, target: Value, source: Value, nbytes: Value, footprint: Value = 0) -> None:
        arguments = target, source, nbytes, footprint
        self.branch(
            [(VIRTUAL_SCRATCH - 1, target), (VIRTUAL_SCRATCH - 1, source)],
            partial(super().copy, *arguments),
            partial(self.call, _load_library().copy_virtual, self._context, *arguments),
        )


def _get_fused_program(plan: Plan, operation: Any) -> tuple[Executable, int]:
    """As `get_program`."""

    def build() -> tuple[Executable, int]:
        is_variable = isinstance(operation, AlltoallvOperation)
        builder = _FusedBuilder(VARIABLE_COUNT_CONTEXT if is_variable else FIXED_COUNT_CONTEXT)
        lowering = LoweringContext(plan.job, builder)
        if not is_variable:
            operation._emit(lowering, builder.inputs)
            return lowering.finish(), 0
        table, (target, source, _, *row_counts) = operation.make_table(), builder.inputs
        operation._emit(lowering, table, (target, source, 1, *row_counts))
        return lowering.finish(), table.get_address(CountField.SEND_COUNTS)

    return get_or_build(plan.comm, (_FusedBuilder, operation.signature), build)


def _needs_snapshot(plan: Plan, sendbuf: Any, bounds: array[int]) -> bool:
    """Return whether a fused call could overwrite items that it has yet to send."""
    target, target_bytes, source, source_bytes = bounds
    overlaps = (
        min(target_bytes, source_bytes) > 0 and -source_bytes < source - target < target_bytes
    )
    if plan.call.pattern is BROADCAST:
        return False
    return overlaps or (plan.call.pattern is ALLTOALL and is_in_place(sendbuf))


def _has_canonical_operator(op: Any) -> bool:
    return type(op) is Op and getattr(op, "_canonical", None) is USER_OPERATOR


def _list_key_objects(value: object) -> Iterator[object]:
    if isinstance(value, Datatype | str):
        yield getattr(value, "_canonical", value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _list_key_objects(item)


class _Memory:
    """The buffers of a call, and the scratch arrays of its plan as if they were consecutive."""

    def __init__(self, bounds: array[int], scratch: list[np.ndarray]) -> None:
        # Each is a base, an offset from it, an address and a length.
        self._regions = [(TARGET_BASE, 0, *bounds[:2]), (SOURCE_BASE, 0, *bounds[2:])]
        for offset, each in zip(accumulate(map(len, scratch), initial=0), scratch, strict=False):
            self._regions.append((SCRATCH_BASE, offset, get_address(each), len(each)))

    def locate(self, data: np.ndarray | None) -> tuple[int, int]:
        """Return the base of `data` and its offset. Raise LookupError if it has none."""
        if data is None or not data.nbytes:
            return SCRATCH_BASE, 0
        for base, offset, start, length in self._regions:
            if start <= get_address(data) <= start + length - data.nbytes:
                return base, offset + get_address(data) - start
        raise LookupError

    def make_step(self, packing: Packing, layout: bytes) -> RecipeStep:
        buffer, (_, scratch_offset) = packing.buffer, self.locate(packing.packed)
        # Not `buffer.array`, which an absolute address may place inside the other buffer.
        base, offset = self.locate(buffer.memory)
        start, count = buffer.offset, buffer.count
        if buffer.array is not None:
            start, count = get_address(buffer.array) - get_address(buffer.memory), 1
        return RecipeStep(base, offset + start, id(layout), count, scratch_offset, buffer.nbytes)


def _get_layout(buffer: Buffer) -> Any:
    """Return the StridedLayout of an item of `buffer`, or of all if they are contiguous."""
    if buffer.array is None:
        return buffer.datatype._state.strided_layout
    return BYTE._state.layout.repeat(buffer.nbytes).strided_layout


def cache_recipe(plan: Plan, key: dispatch.Key, is_blocking: bool) -> None:
    """Add `plan` to the call table, if compiled code can do all its operations."""
    packings = [each for each in plan.operations if isinstance(each, Packing)]
    operation: Any = next(each for each in plan.operations if each.comm)
    may_fuse = is_blocking and bool(packings) and not plan.call.pattern.is_reduction
    scratch_bytes = sum(map(len, plan.scratch))
    is_too_large = scratch_bytes > _MAX_SCRATCH_BYTES
    folds = [each for each in plan.operations if isinstance(each, Fold)][:is_blocking]
    if len(plan.operations) > len(packings) + len(folds) + 1 or (is_too_large and not may_fuse):
        return
    if not (plan.op is None or plan.op.is_predefined or _has_canonical_operator(plan.op)):
        return
    layouts = [_get_layout(each.buffer) for each in packings]
    if not all(layouts) or not (words := _load_library().get_recipe_key(*key)):
        return
    bounds, (call, recvbuf, sendbuf, *options) = array("q", words[: 4 * WORD]), key
    sides = (recvbuf, bounds[1], operation.target), (sendbuf, bounds[3], operation.source)
    for spec, length, data in sides:
        is_decoded = length >= 0 or (recvbuf is sendbuf and bounds[3] >= 0)  # as in a Bcast
        is_pointer = length == 0 and data is not None and data.nbytes > 0  # such as BOTTOM
        if is_pointer or not (is_decoded or is_in_place(spec)):
            return  # the key does not describe it
    is_fused = (
        may_fuse
        and scratch_bytes >= _MIN_FUSED_BYTES
        and not _needs_snapshot(plan, sendbuf, bounds)
    )
    if is_too_large and not is_fused:
        return
    memory = _Memory(bounds, plan.scratch)
    try:
        steps = list(map(memory.make_step, packings, layouts, strict=True))
        target_base, target = memory.locate(operation.target)
        source_base, source = memory.locate(operation.source)
    except LookupError:  # an absolute address, or one beyond the buffer in its allocation
        return

    inputs = array("q", (target, source, *operation._get_inputs()[2:], 0, 0)[:INPUT_COUNT])
    if isinstance(operation, AlltoallvOperation):
        inputs.frombytes(b"".join(map(bytes, operation.counts.values())))
    program, table = (_get_fused_program if is_fused else get_program)(plan, operation)
    nbytes = max((data.nbytes for data in (*operation.reads, *operation.writes)), default=0)
    n_packs = sum(not each.unpacks for each in packings)
    binder = MpiBinder(program.context_address, plan.comm.address, table=table)
    scratch_bytes = 0 if is_fused else scratch_bytes
    recipe = Recipe(target_base, source_base, scratch_bytes, nbytes, n_packs, len(steps), is_fused)
    if _has_canonical_operator(plan.op):  # the entry must not keep the user's function alive
        options[0] = folds and folds[0].make_recipe_step(plan.job, memory.locate(folds[0].rows)[1])
        recipe.fold = id(options[0]) if folds else 0
    spec_keys = map(dispatch.get_mpi_library().get_spec_key, (recvbuf, sendbuf))
    references = call, options, layouts, *spec_keys, *_list_key_objects((recvbuf, sendbuf))
    records = b"".join([binder, recipe, *steps, inputs])
    dispatch.insert_entry(words[4 * WORD :], records, program, references)
