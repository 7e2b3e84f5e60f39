"""What the backend adds to torch: its name, `ProcessGroup.team`, and a check of lazy views."""

from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree

import shmem
from shmem.torch.backend import NAME, ProcessGroupShmem

_library = torch.library.Library("c10d", "IMPL")  # its kernels last as long as this object


@cache
def register_backend() -> None:
    """Register the backend. This is the target of the `torch.distributed.backends` entry point."""
    dist.Backend.register_backend(NAME, create_backend, extended_api=True, devices=["cpu"])
    dist.ProcessGroup.team = property(_get_team)  # instances take no attributes
    for name in torch._C._dispatch_get_all_op_names():
        # A trailing underscore marks the operators whose first argument is their output.
        if name.startswith("c10d::") and name.endswith("_"):
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            for dispatch_key in ("Conjugate", "Negative"):
                _library.impl(operator, partial(_resolve_lazy_views, operator), dispatch_key)


def create_backend(options: Any, backend_options: object) -> ProcessGroupShmem:
    ranks = options.global_ranks_in_group or list(range(options.group_size))
    return ProcessGroupShmem(options.store, ranks, options.group_rank, options.timeout)


def _get_team(group: dist.ProcessGroup) -> shmem.Team:
    """Return the `shmem.Team` of the group's ranks."""
    cpu = torch.device("cpu")
    backend = group._get_backend(cpu) if cpu in group._device_types else None
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    if not isinstance(backend, ProcessGroupShmem):
        raise AttributeError(f"the process group has no team: its CPU backend is not {NAME!r}")
    return backend.team


def _resolve_lazy_views(operator: Any, *arguments: Any) -> Any:
    """Call `operator` on resolved copies of lazily conjugated or negated tensors, as torch does.

    The result would be lost in the copy of an output, so a shmem group rejects such an output.
    """
    boxed_group = next(value for value in arguments if isinstance(value, torch.ScriptObject))
    team = getattr(dist.ProcessGroup.unbox(boxed_group), "team", None)
    outputs = pytree.tree_leaves(arguments[0])
    if team is not None and any(tensor.is_conj() or tensor.is_neg() for tensor in outputs):
        if not operator.name().startswith("c10d::recv"):
            shmem.count_rejection(team)
        raise ValueError(
            f"{operator.name()}: an output tensor is a lazy view; call resolve_conj() and "
            "resolve_neg() first"
        )
    resolved = pytree.tree_map_only(Tensor, lambda t: t.resolve_conj().resolve_neg(), arguments)
    return operator(*resolved)
