"""Torch's reduction operators, and the reductions that shmem's own calls lack."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

import shmem
from shmem.jit.reductions import combine_sources as reduce_with_numpy
from shmem.job.lifecycle import get_current_job
from shmem.torch.tensors import view_as_array

SUM = ReduceOp.SUM
_OPERATORS = {
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}

type Reduction = Callable[..., None]  # takes the target and the source first


def parse_reduce_op(function: Reduction, op: ReduceOp, input: Tensor) -> tuple[Reduction, str]:
    """Return the function that computes `op`, and the shmem operator to pass to it."""
    if op == SUM:  # faster than reading `op.op`
        return function, "sum"
    kind = op.op
    if kind in _OPERATORS:
        return function, _OPERATORS[kind]
    if kind != ReduceOp.PREMUL_SUM:
        raise ValueError(f"the shmem backend does not support ReduceOp.{kind.name}")
    if not input.is_floating_point():
        raise TypeError(f"ReduceOp.PREMUL_SUM takes floating-point tensors, got {input.dtype}")
    return partial(_reduce_scaled, function, float(op.factor)), "sum"


def _reduce_scaled(
    function: Reduction, factor: float, target: np.ndarray, source: Any, *arguments: object
) -> None:
    def scale(array: np.ndarray) -> np.ndarray:
        # As in torch's own product with a number, half types are multiplied in float32.
        product_dtype = np.float64 if array.itemsize == 8 else np.float32
        with np.errstate(all="ignore"):
            return np.multiply(array, factor, out=np.empty_like(array), dtype=product_dtype)

    scaled = list(map(scale, source)) if isinstance(source, list) else scale(source)
    function(target, scaled, *arguments)


def allreduce_list(
    targets: Sequence[np.ndarray], sources: Sequence[np.ndarray], op: str, team: shmem.Team
) -> None:
    """Reduce all `sources` of all ranks into each of `targets`."""
    partial_results = np.stack([source.reshape(-1) for source in sources])
    shmem.allreduce(partial_results, partial_results, op, team)
    result = reduce_with_numpy(list(partial_results), op)
    for target in targets:
        np.copyto(target, result.reshape(target.shape), casting="unsafe")


def allreduce_sparse(tensors: Sequence[Tensor], team: shmem.Team) -> None:
    """Replace each of `tensors` by the coalesced sum of all of them on all ranks."""
    with torch.inference_mode(tensors[0].is_inference()), torch.no_grad():
        local = sum(tensors[1:], tensors[0]).coalesce()
        indices, values = local.indices().contiguous(), local.values().contiguous()
        layout = f"shape={tuple(local.shape)}, sparse_dim={local.sparse_dim()}, dtype={local.dtype}"
        data = layout, indices.numpy(), view_as_array(values).view(np.uint8)
        layouts, all_indices, all_values = zip(*shmem.allgather_object(data, team), strict=True)
        for rank, other in enumerate(layouts):
            if other != layouts[0]:
                get_current_job().fail(
                    shmem.MismatchError(
                        f"sparse all_reduce: rank 0 of the group has {layouts[0]}, but rank {rank} "
                        f"has {other}"
                    )
                )
        indices = torch.from_numpy(np.concatenate(all_indices, axis=1))
        values = values.new_empty((indices.shape[1], *values.shape[1:]))
        np.concatenate(all_values, out=view_as_array(values).view(np.uint8))
        total = torch.sparse_coo_tensor(indices, values, local.shape, check_invariants=False)
        total = total.coalesce()
        for tensor in tensors:
            tensor.copy_(total)
