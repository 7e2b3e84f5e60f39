"""The arrays of prepared collectives, which are read and written one round at a time."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from shmem.abi.layout import WORD
from shmem.jit.library import get_core
from shmem.job.job import Job
from shmem.memory.addresses import get_address
from shmem.memory.aliasing import may_alias, may_overlap_in_file
from shmem.memory.dtype_gaps import has_gaps, split_at_gaps
from shmem.persistent.rounds import PersistentSpec, RoundContext
from shmem.rma.operations import RmaOperation
from shmem.scheduling.footprint import MemoryAccess
from shmem.scheduling.operands import (
    check_capacity,
    get_allocation,
    get_remote_view,
    make_copy_operations,
)
from shmem.scheduling.operation import Operation


class Tiling:
    """Round k uses the elements [start + k * count, ...) of each (start, count) block."""

    def __init__(self, written: Sequence[tuple[int, int]], read: Sequence[tuple[int, int]]) -> None:
        self.written, self.read = written, read
        self.element_count = sum(count for _, count in (*written, *read))

    def get_operations(
        self, dtype: np.dtype, arrays: Sequence[np.ndarray], rounds: range
    ) -> list[Operation]:
        """`dtype` is that of `arrays` when they were prepared: the user may assign another."""
        target, source = (array.view(dtype) for array in arrays)
        reads = _select_tiles(source, self.read, rounds)
        return [MemoryAccess(reads, _select_tiles(target, self.written, rounds))]


def _select_tiles(
    array: np.ndarray, blocks: Sequence[tuple[int, int]], rounds: range
) -> list[np.ndarray]:
    """Return views of the elements that `rounds` use, or `array` if it has no flat view."""
    if array.ndim > 1 and not array.flags.c_contiguous:
        return [array] if rounds else []
    flat = array.reshape(-1)
    return [flat[start + rounds.start * n : start + rounds.stop * n] for start, n in blocks]


def make_tiled_spec(
    base_spec: PersistentSpec, tiling: Tiling, target: np.ndarray, source: np.ndarray
) -> PersistentSpec:
    """Return `base_spec` with the addresses of `target` and `source` before its own inputs."""
    emit, key, nbytes = base_spec.emit, base_spec.key, tiling.element_count * source.itemsize
    # `_copy_tiles` packs or unpacks an array that is not flat in each round.
    is_target_flat = target.flags.c_contiguous and not has_gaps(target.dtype)
    flat_target = target if is_target_flat else np.empty(target.size, target.dtype)
    flat_source = source if source.flags.c_contiguous else np.empty(source.size, source.dtype)
    is_packed = flat_target is not target or flat_source is not source
    if is_packed:
        key = None

        def emit(round: RoundContext) -> None:
            builder = round.lowering.builder
            if flat_source is not source:
                builder.call(partial(_copy_tiles, flat_source, source, tiling.read), round.index)
            base_spec.emit(round)
            if flat_target is not target:
                builder.call(partial(_copy_tiles, target, flat_target, tiling.written), round.index)

    return base_spec._replace(
        emit=emit,
        key=key,
        inputs=(get_address(flat_target), get_address(flat_source), *base_spec.inputs),
        owners=(flat_target, flat_source, base_spec.owners) if is_packed else base_spec.owners,
        binds_arrays=not is_packed,
        nbytes=None if is_packed else nbytes,
        get_operations=partial(tiling.get_operations, source.dtype),
    )


def _copy_tiles(
    target: np.ndarray, source: np.ndarray, blocks: Sequence[tuple[int, int]], index: int
) -> None:
    for views in zip(split_at_gaps(target), split_at_gaps(source), strict=True):
        # Slices of `flat` go element by element, so only arrays of several axes use it.
        target_view, source_view = (view if view.ndim == 1 else view.flat for view in views)
        for start, count in blocks:
            part = slice(start + index * count, start + (index + 1) * count)
            target_view[part] = source_view[part]


def make_batch_spec(job: Job, writes: list[tuple[np.ndarray, np.ndarray, int]]) -> PersistentSpec:
    """Return the spec of one round of (target, source, PE) `writes`."""
    operations: list[Operation] = []
    transfers: Sequence[Operation]
    targets = []
    for target, source, pe in writes:
        check_capacity("batch_write", "target", target, source.size)
        allocation = get_allocation(job, target, "batch_write: target")
        job.heap.expose(allocation, pe)
        view = get_remote_view(job, target, allocation, pe)
        # One word may be a flag, which must be stored exactly once, as by `put`.
        if not job.transport.can_address(pe) or source.nbytes <= WORD:
            put_class = job.transport.select_rma_class(RmaOperation, pe)
            transfers = [put_class("batch_write", pe, view, source, source.size)]
        else:
            transfers = make_copy_operations(view, source)
        operations += transfers
        targets += split_at_gaps(transfers[-1].writes[0])
    _check_disjoint(targets)
    dummy_counter = np.zeros(1, np.int64)

    def emit(round: RoundContext) -> None:
        builder = round.lowering.builder
        for operation in operations:
            operation.emit(round.lowering)
        for pe in {pe for _, _, pe in writes}:
            builder.call(get_core().add_and_ring, get_address(dummy_counter), 0, job.doorbell(pe))

    return PersistentSpec(
        emit,
        owners=(operations, dummy_counter),
        get_operations=lambda arrays, rounds: operations if rounds else (),
    )


def check_aliasing(
    name: str, target: np.ndarray, source: np.ndarray, own_offset: int | None
) -> None:
    """Reject an overlap: `source` cannot be copied, since its later rounds are not ready."""
    if not may_alias(target, source):
        return
    contiguous = target.flags.c_contiguous and source.flags.c_contiguous
    same_view = own_offset == 0 and (target.shape, target.strides) == (source.shape, source.strides)
    in_place = (contiguous or same_view) and get_address(source) - get_address(target) == own_offset
    if may_overlap_in_file(target, source) or (not in_place and np.shares_memory(target, source)):
        raise ValueError(f"{name}: the target overlaps the source, and not exactly in place")


def _check_disjoint(targets: list[np.ndarray]) -> None:
    bounds = np.lib.array_utils.byte_bounds
    active: list[np.ndarray] = []
    for target in sorted(targets, key=bounds):
        active = [earlier for earlier in active if bounds(earlier)[1] > bounds(target)[0]]
        if any(np.shares_memory(earlier, target) for earlier in active):
            raise ValueError("batch_write: two writes overlap")
        active.append(target)
