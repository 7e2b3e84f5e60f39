"""Scatter."""

from shmem.collectives.algorithms.context import AlgorithmContext, CollectiveArguments
from shmem.collectives.algorithms.transfer import BlockTransfer


def emit_scatter(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    """Pull block `pe` of the root's `source` into each PE's `target`."""
    senders = [arguments.root]
    BlockTransfer(context, arguments, senders, context.all_ranks, per_peer_blocks=True).emit()
