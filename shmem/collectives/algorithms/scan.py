"""Prefix reductions: each PE reduces the sources of the lower ranks, in one pass."""

from shmem.collectives.algorithms.context import (
    IDENTITY_BYTES,
    AlgorithmContext,
    CollectiveArguments,
    StagingLookup,
)
from shmem.collectives.algorithms.transfer import BlockTransfer
from shmem.program.builder import Value


def emit_scan(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    _emit_prefix(context, arguments, context.rank + 1)


def emit_exclusive_scan(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    _emit_prefix(context, arguments, context.rank)
    emit_identity(context, arguments)


def emit_identity(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    """Write the result of an exclusive scan on rank 0."""
    if context.rank == 0 and arguments.identity:
        with context.plan.tiles(arguments.nbytes, IDENTITY_BYTES) as (start, length):
            context.plan.copy(arguments.target + start, arguments.identity, length)


def _emit_prefix(context: AlgorithmContext, arguments: CollectiveArguments, n_sources: int) -> None:
    def consume(fragments: StagingLookup, start: Value, length: Value) -> None:
        if n_sources:
            transfer.reduce_fragments(fragments, start, length, range(n_sources))

    ranks = context.all_ranks
    transfer = BlockTransfer(context, arguments, ranks, ranks, consumer=consume, is_prefix=True)
    transfer.emit()
