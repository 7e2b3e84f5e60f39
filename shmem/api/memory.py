"""Arrays in the symmetric heap. Allocating and freeing them is collective over all PEs."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from shmem.api.teams import Team
from shmem.collectives.allocation import Order, allocate_array, free_allocation
from shmem.collectives.team_handle import get_comm
from shmem.job.lifecycle import get_current_job
from shmem.memory.addresses import get_address
from shmem.memory.foreign import view_foreign
from shmem.scheduling.arguments import parse_dtype
from shmem.scheduling.call_scope import collective_call
from shmem.scheduling.operands import get_allocation, get_remote_view, parse_operand, parse_pe
from shmem.scheduling.recording import forbid_capture
from shmem.system.errors import format_pes

__all__ = [
    "array", "as_array", "empty", "free", "full", "ones", "peers", "ptr", "team_ptr", "zeros",
]  # fmt: skip

Shape = int | Sequence[int]


@collective_call
def empty(
    shape: Shape,
    dtype: Any = float,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> np.ndarray:
    """Return an uninitialized symmetric array. `hints` is accepted and has no effect."""
    return allocate_array(shape, dtype, order, None, align)


@collective_call
def zeros(
    shape: Shape,
    dtype: Any = float,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> np.ndarray:
    """Return a symmetric array of zeros."""
    return allocate_array(shape, dtype, order, np.zeros((), parse_dtype(dtype)), align)


@collective_call
def ones(
    shape: Shape,
    dtype: Any = float,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> np.ndarray:
    """Return a symmetric array of ones."""
    return allocate_array(shape, dtype, order, 1, align)


@collective_call
def full(
    shape: Shape,
    fill_value: Any,
    dtype: Any = None,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> np.ndarray:
    """Return a symmetric array filled with `fill_value`, which may differ between PEs."""
    requested = None if dtype is None else parse_dtype(dtype)
    is_negative = isinstance(fill_value, int) and fill_value < 0
    if is_negative and requested is not None and requested.kind == "u":
        fill_value = np.array(fill_value, f"i{requested.itemsize}")  # as in C, -1 sets every bit
    content = np.asarray(fill_value, requested)
    return allocate_array(shape, content.dtype, order, content, align)


@collective_call
def array(
    obj: Any,
    dtype: Any = None,
    *,
    order: Literal["K", "A", "C", "F"] = "K",
    align: int | None = None,
    hints: int | None = None,
) -> np.ndarray:
    """Return a symmetric copy of the array-like `obj`, whose values may differ between PEs."""
    content = np.asarray(obj, None if dtype is None else parse_dtype(dtype), order=order)
    layout: Order = "F" if np.isfortran(content) else "C"
    return allocate_array(content.shape, content.dtype, layout, content, align)


@collective_call
def free(mem: np.ndarray | memoryview) -> None:
    """Release the allocation that contains `mem`, once every PE is done with it."""
    job = get_current_job()
    forbid_capture("free")
    owner = mem.obj if isinstance(mem, memoryview) else mem
    array = owner if type(owner) is np.ndarray else parse_operand(job, owner, "free: mem")
    free_allocation(job, get_allocation(job, array, "free: mem"))


def as_array(operand: Any, name: str = "as_array: operand") -> np.ndarray:
    """Return a NumPy view of a buffer, a CPU tensor or a NumPy scalar. Errors call it `name`."""
    if isinstance(operand, np.ndarray):
        return operand
    return view_foreign(operand, name)


def ptr(target: np.ndarray, pe: int) -> np.ndarray | None:
    """Return a view of `pe`'s copy of the symmetric `target`; None if `pe` is on another host."""
    return _get_pointer("ptr", target, pe, None)


def team_ptr(target: np.ndarray, pe: int, team: Team | None = None) -> np.ndarray | None:
    """Run `ptr` with `pe` numbered within `team`. Return None if `team` is invalid."""
    is_invalid = isinstance(team, Team) and not team
    return None if is_invalid else _get_pointer("team_ptr", target, pe, team)


def _get_pointer(call: str, target: np.ndarray, pe: int, team: Team | None) -> np.ndarray | None:
    job = get_current_job()
    array = parse_operand(job, target, f"{call}: target")
    allocation = get_allocation(job, array, f"{call}: target")
    members = get_comm(job, team).members
    pe = members[parse_pe(f"{call}: pe", pe, len(members))]
    if not job.transport.can_address(pe):
        return None
    view = get_remote_view(job, array, allocation, pe)
    view.flags.writeable = array.flags.writeable
    if pe != job.pe:
        job.heap.expose(allocation, pe)
    return view


def peers(array: np.ndarray, team: Team | None = None) -> np.ndarray:
    """Return all members' copies as one read-only `(n, *shape)` view, without synchronizing."""
    job = get_current_job()
    array = parse_operand(job, array, "peers: array")
    allocation = get_allocation(job, array, "peers: array")
    members = get_comm(job, team).members
    if remote_pes := [pe for pe in members if not job.transport.can_address(pe)]:
        raise ValueError(
            f"peers: team has {format_pes(remote_pes)} on another host. "
            "Use TEAM_SHARED or allgather."
        )
    step = members[1] - members[0] if len(members) > 1 else 1
    if members != tuple(members[0] + step * index for index in range(len(members))):
        raise ValueError(
            f"peers: team must have evenly spaced PEs, not {list(members)}. Use ptr for each PE."
        )
    first_copy = get_remote_view(job, array, allocation, members[0])
    offset = get_address(first_copy) - get_address(allocation)
    strides = (step * job.layout.stride, *array.strides)
    view = np.ndarray((len(members), *array.shape), array.dtype, allocation, offset, strides)
    view.flags.writeable = False
    return view
