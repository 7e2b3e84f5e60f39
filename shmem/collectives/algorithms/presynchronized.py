"""Collectives among PEs that already know the addresses of each other's arrays.

The caller emits the synchronizations, so several collectives can share them. Between those, each
collective runs the data phase of its direct protocol in one of two modes:

pull   a receiver reads the senders' sources and writes only its own target.
push   each PE writes its own blocks, or the one slice that it computes, to every target.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shmem.collectives.algorithms.context import (
    AlgorithmContext,
    CollectiveArguments,
    PushProtocol,
    WordLookup,
)
from shmem.collectives.algorithms.registry import (
    ALL_BLOCKS,
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    REDUCE_TO,
    SCATTER,
    Collective,
)
from shmem.collectives.algorithms.transfer import BlockTransfer
from shmem.job.communicator import CommLayout
from shmem.job.tuning import NEVER
from shmem.program.builder import ProgramBuilder, Value

type _Locator = Callable[[Any, Value], Value]  # maps a rank and an operand to that PE's address


def has_source(collective: Collective, pe: int, root: int | None) -> bool:
    return pe == root or collective not in (BROADCAST, SCATTER)


def get_source_bytes(collective: Collective, nbytes: int, size: int) -> int:
    return nbytes * collective.get_block_counts(size, is_root=True)[1]


def is_small(collective: Collective, nbytes: int, comm: CommLayout) -> bool:
    """Return whether packing the source costs less than one more synchronization."""
    limit = min(comm.tuning.direct, comm.tuning.sliced, comm.tuning.tile)
    return get_source_bytes(collective, nbytes, comm.size) <= limit


def requires_intact_source(collective: Collective) -> bool:
    """Return whether an in-place pull would overwrite data that peers still read."""
    return collective in (ALLREDUCE, REDUCE_TO)


def can_push(collective: Collective) -> bool:
    return collective in (ALLREDUCE, REDUCE_TO, BROADCAST, ALLGATHER, ALLTOALL)


def pack_source(
    context: AlgorithmContext, collective: Collective, address: Value, source: int, nbytes: int
) -> None:
    """Copy the blocks of `source` that peers read to `address` in the staging buffer."""
    if collective.source is not ALL_BLOCKS:
        context.plan.copy(address, source, nbytes)
        return
    for first, stop in ((0, context.rank), (context.rank + 1, context.size)):
        if first < stop:
            start = first * nbytes
            context.plan.copy(address + start, source + start, (stop - first) * nbytes)


class _PresynchronizedContext(AlgorithmContext):
    """Selects the direct protocol at every size, and omits its synchronizations."""

    def __init__(
        self, plan: ProgramBuilder, comm: CommLayout, locate: _Locator, pushes: bool
    ) -> None:
        tuning = replace(
            comm.tuning, sliced=0, push=0, broadcast_push=0, reduce_push=0, gather_push=NEVER
        )
        super().__init__(plan, replace(comm, tuning=tuning), 0, 0)
        self._locate, self._pushes = locate, pushes

    def select_protocol(
        self,
        nbytes: Value,
        threshold: int,
        operands: Sequence[Value],
        direct: Callable[[], None],
        staged: Callable[[], None],
        push: PushProtocol | None = None,
    ) -> None:
        (push[1] if push and self._pushes else direct)()

    def exchange_addresses(self, *addresses: Value) -> WordLookup:
        return lambda pe, index: self._locate(pe, addresses[index])

    def synchronize(self) -> None:
        pass


def emit_data_phase(
    plan: ProgramBuilder,
    comm: CommLayout,
    collective: Collective,
    arguments: CollectiveArguments,
    get_source: Callable[[int], Value],
    targets: Sequence[int] | None,
) -> None:
    """Emit a push if `targets` holds each PE's target address, else a pull."""
    if targets:
        # A register distinguishes the target from the source, which may have the same address.
        target = plan.variable(arguments.target)

        def locate(pe: int, operand: Value) -> Value:
            return targets[pe] if operand is target else get_source(pe)

        context = _PresynchronizedContext(plan, comm, locate, True)
        collective.algorithm(context, replace(arguments, target=target))
        return
    context = _PresynchronizedContext(plan, comm, lambda pe, _: get_source(pe), False)
    ranks, root = context.all_ranks, [arguments.root]
    if collective is BROADCAST:
        BlockTransfer(context, arguments, root, ranks).emit_direct()
    elif requires_intact_source(collective):
        receivers = ranks if collective is ALLREDUCE else root
        BlockTransfer(context, arguments, ranks, receivers).emit_direct()
    else:
        collective.algorithm(context, arguments)
