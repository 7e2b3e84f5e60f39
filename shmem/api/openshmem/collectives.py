"""The collectives under OpenSHMEM's names. `size` counts the elements of one PE's block."""

from typing import Any, Protocol

import numpy as np

from shmem import dispatch
from shmem.api.collectives import alltoall, barrier
from shmem.api.openshmem.constants import OP_SUM
from shmem.api.teams import Team
from shmem.collectives.algorithms.registry import (
    ALLGATHER,
    ALLREDUCE,
    EXCLUSIVE_SCAN,
    SCAN,
    Collective,
)
from shmem.collectives.slow_path import issue_collective
from shmem.collectives.team_handle import get_comm
from shmem.collectives.validation import check_memory_order, is_fortran
from shmem.job.lifecycle import get_current_job
from shmem.memory.foreign import try_view_foreign
from shmem.scheduling.arguments import parse_count
from shmem.scheduling.call_scope import collective_call
from shmem.scheduling.operands import Operand, check_capacity, get_flat_view, parse_operand
from shmem.scheduling.stream import Stream

__all__ = [
    "alltoalls", "and_reduce", "fcollect", "max_reduce", "min_reduce", "or_reduce", "prod_reduce",
    "reduce", "sum_exscan", "sum_inscan", "sum_reduce", "sync", "sync_all", "xor_reduce",
]  # fmt: skip


@collective_call
def sync_all(stream: Stream | None = None) -> None:
    """Wait for all PEs, as `barrier_all` does."""
    barrier(None, stream)


@collective_call
def sync(team: Team | None = None, stream: Stream | None = None) -> None:
    """Wait for the members of `team`, as `barrier` does."""
    barrier(team, stream)


def _check_and_issue(
    call: str,
    collective: Collective,
    target: Any,
    source: Any,
    op: str | None,
    size: int | None,
    team: Team | None,
    stream: Stream | None,
) -> None:
    is_flat = getattr(target, "ndim", 1) == getattr(source, "ndim", 1) == 1
    operands = () if is_flat else (try_view_foreign(target), try_view_foreign(source))
    if operands and any(map(is_fortran, operands)):
        comm = get_comm(get_current_job(), team)
        count = None if size is None else parse_count(f"{call}: size", size)
        check_memory_order(call, *operands, count, comm.size if collective is ALLGATHER else 1)
    if not dispatch.run_cached(collective, target, source, op, None, team, stream, size):
        issue_collective(collective, target, source, op, None, team, stream, size)


@collective_call
def fcollect(
    target: Operand,
    source: Operand,
    size: int | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Run `allgather` on the first `size` elements of `source`; by default, on all."""
    _check_and_issue("fcollect", ALLGATHER, target, source, None, size, team, stream)


@collective_call
def alltoalls(
    target: Operand,
    source: Operand,
    tst: int = 1,
    sst: int = 1,
    size: int | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Run `alltoall` from `source[::sst]` to `target[::tst]`; by default, on all that both hold."""
    is_flat = type(target) is type(source) is np.ndarray and target.ndim == source.ndim == 1
    if is_flat and size is None and type(tst) is type(sst) is int and min(tst, sst) > 0:
        target, source = target[::tst], source[::sst]  # type: ignore[index,call-overload]
        count = min(len(target), len(source))
        return alltoall(target[:count], source[:count], None, team, stream)

    job = get_current_job()
    comm = get_comm(job, team)
    target = parse_operand(job, target, "alltoalls: target", written=True)
    source = parse_operand(job, source, "alltoalls: source")
    tst, sst = parse_count("alltoalls: tst", tst, 1), parse_count("alltoalls: sst", sst, 1)
    operands = {"target": (target, tst), "source": (source, sst)}
    if size is None:
        count = min(-(-array.size // stride) for array, stride in operands.values())
    else:
        count = parse_count("alltoalls: size", size) * comm.size
    views = []
    for role, (array, stride) in operands.items():
        check_capacity("alltoalls", role, array, (count - 1) * stride + 1)
        views.append(get_flat_view(f"alltoalls: {role}", array)[: count * stride : stride])
    alltoall(views[0], views[1], None, team, stream)


@collective_call
def reduce(
    target: Operand,
    source: Operand,
    op: str = OP_SUM,
    size: int | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Run `allreduce` on the first `size` elements of `source`; by default, on all."""
    _check_and_issue("reduce", ALLREDUCE, target, source, op, size, team, stream)


class _Reduction(Protocol):
    def __call__(
        self,
        target: Operand,
        source: Operand,
        size: int | None = None,
        team: Team | None = None,
        stream: Stream | None = None,
    ) -> None: ...


_REDUCTIONS = {
    "reduce": (ALLREDUCE, "`allreduce`"),
    "inscan": (SCAN, "`scan`"),
    "exscan": (EXCLUSIVE_SCAN, "an exclusive `scan`"),
}


def _make_reduction(op: str, suffix: str = "reduce") -> _Reduction:
    name, (collective, description) = f"{op}_{suffix}", _REDUCTIONS[suffix]

    def call(
        target: Operand,
        source: Operand,
        size: int | None = None,
        team: Team | None = None,
        stream: Stream | None = None,
    ) -> None:
        _check_and_issue(name, collective, target, source, op, size, team, stream)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f'Run {description} with `op="{op}"`, on the first `size` elements.'
    return collective_call(call)


and_reduce = _make_reduction("and")
or_reduce = _make_reduction("or")
xor_reduce = _make_reduction("xor")
max_reduce = _make_reduction("max")
min_reduce = _make_reduction("min")
sum_reduce = _make_reduction("sum")
prod_reduce = _make_reduction("prod")
sum_inscan = _make_reduction("sum", "inscan")
sum_exscan = _make_reduction("sum", "exscan")
