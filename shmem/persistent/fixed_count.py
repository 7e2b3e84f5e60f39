"""Prepared fixed-count collectives. The part that is independent of the arrays is cached."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from shmem.abi.signature import Signature
from shmem.collectives.algorithms.registry import Collective
from shmem.collectives.operations import make_arguments
from shmem.collectives.validation import parse_operator
from shmem.persistent.operands import Tiling, check_aliasing, make_tiled_spec
from shmem.persistent.rounds import PersistentSpec, RoundContext
from shmem.scheduling.operands import check_capacity


@lru_cache(256)
def get_fixed_count_binder(
    collective: Collective,
    dtype: np.dtype,
    op: str | None,
    count: int,
    stride: int,
    repeat: int,
    skip_own: bool,
    rank: int,
    size: int,
) -> Callable[[np.ndarray, np.ndarray], PersistentSpec]:
    """Return a function that validates a target and a source, and returns their spec."""
    name, total_count = collective.name, count * repeat
    stride = stride or total_count
    n_targets, n_sources = collective.get_block_counts(size, is_root=False)
    if n_targets > 1 and stride < total_count:
        raise ValueError(
            f"{name}: {repeat} rounds of {count} elements overlap at a stride of {stride}"
        )
    operator = parse_operator(op, dtype) if collective.is_reduction else None
    signature = Signature(name, dtype, operator)
    nbytes, stride_bytes = count * dtype.itemsize, stride * dtype.itemsize
    allows_in_place = collective.allows_in_place and stride >= total_count
    own_offset = collective.get_in_place_offset(rank) * stride_bytes if allows_in_place else None
    tiling = Tiling(
        [(pe * stride, count) for pe in range(n_targets) if not (skip_own and pe == rank)],
        [(pe * stride, count) for pe in range(n_sources)],
    )

    def emit(round: RoundContext) -> None:
        target, source, nbytes, stride = round.inputs
        builder, offset = round.lowering.builder, round.index * nbytes
        target, source = target + offset, source + offset
        arguments = make_arguments(builder, collective, signature, target, source, nbytes)
        arguments = replace(arguments, stride=stride, skip_own=skip_own)
        collective.algorithm(round.create_context(signature, nbytes), arguments)

    base_spec = PersistentSpec(emit, (signature, skip_own), (nbytes, stride_bytes), stride=stride)

    def bind_arrays(target: np.ndarray, source: np.ndarray) -> PersistentSpec:
        check_capacity(name, "target", target, (n_targets - 1) * stride + total_count)
        check_capacity(name, "source", source, (n_sources - 1) * stride + total_count)
        check_aliasing(name, target, source, own_offset)
        return make_tiled_spec(base_spec, tiling, target, source)

    return bind_arrays
