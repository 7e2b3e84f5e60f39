"""Reduce-scatter."""

from shmem.collectives.algorithms.context import AlgorithmContext, CollectiveArguments
from shmem.collectives.algorithms.transfer import BlockTransfer


def emit_reduce_scatter(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    """Reduce block `pe` of every `source` into each PE's `target`, in one pass."""
    ranks = context.all_ranks
    BlockTransfer(context, arguments, ranks, ranks, per_peer_blocks=True).emit()
