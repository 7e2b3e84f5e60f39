"""The collectives on arrays.

Every member of `team` makes the same call. `source` sets the count; a larger `target` keeps its
tail. Elements are paired in logical order, and `root` is numbered within `team`. With `stream`, a
call returns immediately and runs on that stream.

Each call tries the compiled fast path, and falls back for uncached or ineligible arguments.
"""

from typing import Any

import numpy as np

from shmem import dispatch
from shmem.api.teams import Team
from shmem.collectives.algorithms.registry import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    EXCLUSIVE_SCAN,
    GATHER,
    REDUCE_SCATTER,
    REDUCE_TO,
    SCAN,
    SCATTER,
)
from shmem.collectives.slow_path import issue_collective
from shmem.collectives.team_handle import get_comm
from shmem.collectives.validation import Counts
from shmem.collectives.variable_count import exchange_rows, issue_collect
from shmem.job.communicator import Communicator
from shmem.job.lifecycle import get_current_job
from shmem.memory.foreign import try_view_foreign
from shmem.scheduling import recording
from shmem.scheduling.call_scope import collective_call
from shmem.scheduling.frameless import OptionalArgument, arg, fast_path
from shmem.scheduling.operands import Operand, parse_operand, parse_pe
from shmem.scheduling.stream import Stream

__all__ = [
    "allgather", "allreduce", "alltoall", "alltoallv", "barrier", "barrier_all", "broadcast",
    "collect", "gather", "gatherv", "reduce_scatter", "reduce_to", "scan", "scatter", "scatterv",
]  # fmt: skip


@collective_call
@fast_path("run_cached", BARRIER, None, None, None, None, None, arg.stream)
def barrier_all(stream: Stream | None = None) -> None:
    """Wait for all PEs. All writes before the barrier are visible to every PE after it."""
    issue_collective(BARRIER, None, None, None, None, None, stream)


@collective_call
@fast_path("run_cached", BARRIER, None, None, None, None, arg.team, arg.stream)
def barrier(team: Team | None = None, stream: Stream | None = None) -> None:
    """Wait for the members of `team`, with the guarantees of `barrier_all`."""
    issue_collective(BARRIER, None, None, None, None, team, stream)


@collective_call
@fast_path("run_cached", ALLGATHER, arg.target, arg.source, None, None, arg.team, arg.stream)
def allgather(
    target: Operand, source: Operand, team: Team | None = None, stream: Stream | None = None
) -> None:
    """Concatenate every PE's `source`, in PE order, into every PE's `target`."""
    issue_collective(ALLGATHER, target, source, None, None, team, stream)


@collective_call
@fast_path("run_cached", ALLREDUCE, arg.target, arg.source, arg.op, None, arg.team, arg.stream)
def allreduce(
    target: Operand,
    source: Operand,
    op: str = "sum",
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Reduce `source` element-wise with `op` into every PE's `target`, with identical bits."""
    issue_collective(ALLREDUCE, target, source, op, None, team, stream)


@collective_call
@fast_path("run_cached", REDUCE_SCATTER, arg.target, arg.source, arg.op, None, arg.team, arg.stream)
def reduce_scatter(
    target: Operand,
    source: Operand,
    op: str = "sum",
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Reduce block j of every PE's `source` with `op` into PE j's `target`."""
    issue_collective(REDUCE_SCATTER, target, source, op, None, team, stream)


@collective_call
@fast_path(
    "run_cached", ALLTOALL, arg.target, arg.source, None, None, arg.team, arg.stream, arg.size
)
def alltoall(
    target: Operand,
    source: Operand,
    size: int | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Copy block j of PE i's `source` to block i of PE j's `target`. `size` counts one block."""
    issue_collective(ALLTOALL, target, source, None, None, team, stream, size)


@collective_call
@fast_path(
    "run_cached",
    BROADCAST,
    arg.target,
    OptionalArgument(arg.source, arg.target),
    None,
    arg.root,
    arg.team,
    arg.stream,
    arg.size,
)
def broadcast(
    target: Operand,
    source: Operand | None,
    root: int,
    size: int | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Copy the `source` of `root` to every PE's `target`. `source=None` means `target`."""
    source = target if source is None else source
    issue_collective(BROADCAST, target, source, None, root, team, stream, size)


@collective_call
@fast_path("run_cached", GATHER, arg.target, arg.source, None, arg.root, arg.team, arg.stream)
def gather(
    target: Operand | None,
    source: Operand,
    root: int,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Concatenate every PE's `source` into the `target` of `root`. Other PEs ignore `target`."""
    issue_collective(GATHER, target, source, None, root, team, stream)


@collective_call
@fast_path("run_cached", SCATTER, arg.target, arg.source, None, arg.root, arg.team, arg.stream)
def scatter(
    target: Operand,
    source: Operand | None,
    root: int,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Copy block j of the `source` of `root` to PE j's `target`.

    The other PEs ignore `source`, so their `target` sets the count.
    """
    issue_collective(SCATTER, target, source, None, root, team, stream)


@collective_call
@fast_path("run_cached", REDUCE_TO, arg.target, arg.source, arg.op, arg.root, arg.team, arg.stream)
def reduce_to(
    target: Operand | None,
    source: Operand,
    root: int,
    op: str = "sum",
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Reduce every PE's `source` into the `target` of `root`. Other PEs ignore `target`."""
    issue_collective(REDUCE_TO, target, source, op, root, team, stream)


@collective_call
def scan(
    target: Operand,
    source: Operand,
    op: str = "sum",
    exclusive: bool = False,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Reduce the `source` of PEs 0 to j with `op` into PE j's `target`.

    With `exclusive`, reduce PEs 0 to j - 1; PE 0 gets the identity of `op`.
    """
    collective = EXCLUSIVE_SCAN if exclusive else SCAN
    if not dispatch.run_cached(collective, target, source, op, None, team, stream):
        issue_collective(collective, target, source, op, None, team, stream)


@collective_call
def alltoallv(
    target: Operand,
    source: Operand,
    send_counts: Counts,
    recv_counts: Counts | None = None,
    send_displs: Counts | None = None,
    recv_displs: Counts | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> np.ndarray:
    """Send `send_counts[j]` rows of `source` to PE j, and return the receive counts.

    Blocks are consecutive unless displacements are given. On a stream or in a graph, each execution
    reads the count arrays and fills the returned array.
    """
    return exchange_rows(
        "alltoallv", target, source, None, team, stream,
        send_counts, recv_counts, send_displs, recv_displs,
    )  # fmt: skip


def _parse_rooted_call(
    call: str, role: str, operand: Any, root: int, team: Team | None
) -> tuple[Communicator, int, np.ndarray]:
    """Return the communicator, `root`, and `operand` as an array."""
    job = get_current_job()
    comm = get_comm(job, team)
    if type(operand) is not np.ndarray:
        operand = parse_operand(job, operand, f"{call}: {role}")
    if type(root) is not int or not 0 <= root < comm.size:
        root = parse_pe(f"{call}: root", root, comm.size)
    return comm, root, operand


@collective_call
def gatherv(
    target: Operand | None,
    source: Operand,
    root: int,
    counts: Counts | None = None,
    displs: Counts | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> np.ndarray | None:
    """Copy all rows of every PE's `source` into the `target` of `root`, and return their counts.

    `counts` and `displs` are the receive counts and displacements of `alltoallv`. The other PEs
    ignore those and `target`, and get None.
    """
    comm, root, array = _parse_rooted_call("gatherv", "source", source, root, team)
    sent = [0] * comm.size
    if comm.rank != root:
        target, counts, displs = np.empty((0, *array.shape[1:]), array.dtype), sent.copy(), None
    sent[root] = len(array) if array.ndim else 0
    received = exchange_rows(
        "gatherv", target, source, root, team, stream, sent, counts, None, displs
    )
    return received if comm.rank == root else None


@collective_call
def scatterv(
    target: Operand,
    source: Operand | None,
    counts: Counts | None,
    root: int,
    displs: Counts | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> int | np.ndarray:
    """Copy `counts[j]` rows of the `source` of `root` to PE j's `target`, and return that count.

    The other PEs ignore `source`, `counts` and `displs`. On a stream or in a graph, the result is
    a 0-dimensional array that each execution fills.
    """
    comm, root, array = _parse_rooted_call("scatterv", "target", target, root, team)
    if comm.rank != root:
        source, counts, displs = np.empty((0, *array.shape[1:]), array.dtype), [0] * comm.size, None
    received = exchange_rows(
        "scatterv", target, source, root, team, stream, counts, None, displs, None
    )
    return received[root, ...] if stream or recording.state.recording else received.item(root)


@collective_call
def collect(
    target: Operand,
    source: Operand,
    size: int | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Run an `allgather` whose count may differ between PEs: `size`, or all of `source`."""
    job = get_current_job()
    comm = get_comm(job, team)
    if not type(target) is type(source) is np.ndarray:
        target, source = try_view_foreign(target), try_view_foreign(source)
    key = ("collect", target, source, None, None, team)
    is_flat = type(target) is type(source) is np.ndarray and target.ndim == source.ndim == 1
    count = len(source) if is_flat and size is None else size
    if is_flat and type(count) is int and 0 <= count <= min(len(source), len(target)):
        counts, displs = [count] * comm.size, [0] * comm.size
        if dispatch.run_alltoallv(*key, stream, counts, None, displs, None) is not None:
            return
    issue_collect(job, comm, key, size, stream)
